"""Depthwise convolution and pooling: a thread has some channels of a patch of pixels.

The taps are unrolled, so that neighbouring pixels share the loads that they have in common.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import product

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


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    """A thread has more to do as the work grows, and in more pixels sooner than in more channels."""
    machine, dtype = w.target.machine, w.inputs[0].dtype
    assert isinstance(w.definition, cc.Compute)
    terms, has_rows = math.prod(w.definition.extents), len(w.shape) > 3 and w.shape[-3] > 1
    channels, filters = _group(w)
    shapes = [
        (lanes, height, width)
        for lanes in (1, 2, 4, 8)
        for height, width in _PATCHES
        if lanes <= widest(filters if channels > 1 else w.shape[-1], dtype)
        and width <= w.shape[-2]
        and (height == 1 or has_rows)
        and lanes * height * width <= 64
        and (height * width == 1 or height * width * terms * lanes <= _MOST_TERMS)
    ]
    most = 16 if max(w.attrs["window"].strides, default=1) == 1 else 4
    words = min(max(w.definition.size * dtype.size / 4 / (768 * machine.cores), 2), most)

    def distance(shape: tuple[int, int, int]) -> float:
        width = shape[0] * dtype.size / 4
        large = shape[1] * shape[2] > 1 and (
            shape[1] * shape[2] * terms > 128 or shape[1] > 2 or shape[2] > 4
        )
        return (
            10 * large + abs(math.log2(width * shape[1] * shape[2] / words)) + abs(math.log2(width / 1.4)) / 2
        )

    for threads, (lanes, height, width) in product(block_sizes(machine), sorted(shapes, key=distance)):
        yield {"lanes": lanes, "height": height, "width": width, "threads": threads}


def _build(k: ir.Builder, w: cc.Workload, lanes: int, height: int, width: int, threads: int) -> None:
    definition = w.definition
    assert isinstance(definition, cc.Compute) and definition.reduction
    reduction = definition.reduction
    patch = (*(1,) * len(w.shape), height, width, lanes)[-len(w.shape) :]
    for origin in spread(k, [ceil_div(n, size) for n, size in zip(w.shape, patch, strict=True)], threads):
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
