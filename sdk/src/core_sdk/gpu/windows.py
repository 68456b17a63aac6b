"""Depthwise convolution and pooling: a thread has some channels of a patch of pixels.

The taps are unrolled, so that neighbouring pixels share the loads that they have in common.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index

from .launches import block_sizes, spread, widest

_MOST_TAPS = 64
_MOST_TERMS = 3200
"""Of all a thread's sums together, which are unrolled."""
_PATCHES = ((1, 1), (1, 2), (2, 2), (1, 4), (2, 4), (1, 7), (4, 4), (2, 7))


def _group(w: cc.Workload) -> tuple[int, int]:
    """The channels and the filters in each group."""
    return (w.inputs[1].shape[-2], w.shape[-1] // w.attrs["groups"]) if w.op == "conv" else (1, 1)


def refusal(w: cc.Workload) -> str | None:
    taps, (channels, filters) = math.prod(w.attrs["window"].size), _group(w)
    if channels * filters > (64 if w.attrs.get("groups", 1) > 1 else 16) or channels > 16:
        return "a group has enough channels to be a matrix product"
    most = _MOST_TAPS * (4 if w.op == "conv" else 1)
    return "the window is too large to unroll" if taps * channels > most else None


class _Share(NamedTuple):
    """A thread's results: some channels of a patch of pixels."""

    lanes: int
    height: int
    width: int

    def along(self, shape: cc.Shape) -> cc.Shape:
        """Its extent along each axis of a result."""
        return (*(1,) * len(shape), self.height, self.width, self.lanes)[-len(shape) :]

    def grid(self, shape: cc.Shape) -> list[int]:
        return list(map(ceil_div, shape, self.along(shape)))


def _terms_of_a_sum(w: cc.Workload) -> int:
    return math.prod(w.attrs["window"].size) * _group(w)[0]


def _memory_cost(w: cc.Workload, share: _Share) -> float:
    """For small windows: a thread has more to do as the work grows, in more pixels sooner than channels."""
    words = max(w.inputs[0].dtype.size, w.output.dtype.size) / 4
    most = 16 if max(w.attrs["window"].strides, default=1) == 1 else 4
    wanted = min(max(w.definition.size * words / (768 * w.target.machine.cores), 2), most)
    work, vector = words * math.prod(share) / wanted, words * share.lanes / 1.4
    return abs(math.log2(work)) + abs(math.log2(vector)) / 2 + 10 * (share.height > 2 or share.width > 4)


def _instruction_cost(w: cc.Workload, share: _Share) -> float:
    """For large windows: the instructions that a multiprocessor issues, fitted to times on an H100."""
    window, machine, terms = w.attrs["window"], w.target.machine, _terms_of_a_sum(w)
    axes = zip(share.along(w.shape)[1:-1], window.strides, window.size, strict=True)
    reach = [min((n - 1) * stride + size, n * size) for n, stride, size in axes]
    loads, sums = terms + math.prod(reach), math.prod(share)
    instructions = terms * sums + loads * (4 + 1.5 * share.lanes * w.inputs[0].dtype.size)
    held = sums + share.height * reach[-1] * max(share.lanes, _group(w)[0])
    crowded = 8 * sums > machine.registers + 1 or held > machine.registers
    warps = math.prod(share.grid(w.shape)) / (machine.warp * machine.cores)
    return instructions * (warps + 4) * (1 + crowded)


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    (channels, filters), terms = _group(w), _terms_of_a_sum(w)
    has_rows = len(w.shape) > 3 and w.shape[-3] > 1
    shares = [
        _Share(lanes, height, width)
        for lanes, (height, width) in product((1, 2, 4, 8), _PATCHES)
        if lanes <= widest(filters if channels > 1 else w.shape[-1], w.inputs[0].dtype)
        and width <= w.shape[-2]
        and (height == 1 or has_rows)
        and lanes * height * width <= min(64, _MOST_TERMS // terms)
    ]
    shares.sort(key=partial(_instruction_cost if terms > 9 else _memory_cost, w))
    for threads, share in product(block_sizes(w.target.machine), shares):
        yield {**share._asdict(), "threads": threads}


def _build(k: ir.Builder, w: cc.Workload, lanes: int, height: int, width: int, threads: int) -> None:
    definition, share = w.definition, _Share(lanes, height, width)
    assert isinstance(definition, cc.Compute) and definition.reduction
    reduction, patch = definition.reduction, share.along(w.shape)
    for origin in spread(k, share.grid(w.shape), threads):
        first = origin[-1] * lanes
        pixels = [
            tuple(at * size + n for at, size, n in zip(origin, patch, offsets, strict=False))
            for offsets in product(*map(range, patch[:-1]))
        ]
        totals = [reduction.identity(definition.dtype)] * len(pixels)
        # A pixel past the edge reads only what the window's own test of the padding lets it.
        for tap in product(*map(range, w.attrs["window"].size)):
            for n, pixel in enumerate(pixels):
                totals[n] = k.let(reduce(reduction.combine, _terms(w, pixel, tap, first, lanes), totals[n]))
        for pixel, total in zip(pixels, totals, strict=True):
            w.store(k, (*pixel, first + ir.lane(lanes)), total, ir.inside(pixel, w.shape[:-1]))


def _terms(w: cc.Workload, pixel: Index, tap: cc.Shape, first: Expr, lanes: int) -> list[Expr]:
    """What one tap adds to some neighbouring results. A group's channels are read as one vector."""
    assert isinstance(w.definition, cc.Compute)
    (channels, filters), results = _group(w), first + ir.lane(lanes)
    if channels == 1:
        return [w.definition.term(ir.as_index((*pixel, results, *tap, *[0] * (w.op == "conv"))))]
    x, weights = w.inputs
    group = first // filters * channels + ir.lane(channels)
    values = ir.splat(w.attrs["window"].read(x, pixel, tap, group, w.attrs["fill"]).cast(w.dtype), channels)
    return [ir.lanes_of(values, c) * weights[(*tap, c, results)].cast(w.dtype) for c in range(channels)]


depthwise = cc.Schedule("conv.gpu.depthwise", _build, _space)
pool = cc.Schedule("pool.gpu", _build, _space)
