"""Depthwise convolution and pooling: a thread has some channels of a patch of pixels.

The taps are unrolled, so that neighbouring pixels share the loads that they have in common.
"""

import math
from collections.abc import Iterator
from itertools import product

import core_compiler as cc
from core_compiler import ir

from .launches import block_sizes, spread, widest
from .tiles import ceil_div

_MOST_TAPS = 64
_MOST_TERMS = 3200
"""Of all a thread's sums together, which are unrolled."""
_PATCHES = ((1, 1), (1, 2), (2, 2), (1, 4), (2, 4), (1, 7), (4, 4), (2, 7))


def refusal(w: cc.Workload) -> str | None:
    taps = math.prod(w.attrs["window"].size)
    if w.op == "conv" and w.inputs[1].shape[-2] * w.shape[-1] // w.attrs["groups"] > 16:
        return "a group has enough channels to be a matrix product"
    if w.op == "conv" and taps * w.inputs[1].shape[-2] > 4 * _MOST_TAPS:
        return "the window is too large to unroll"
    return "the window is too large to unroll" if w.op == "pool" and taps > _MOST_TAPS else None


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    """A thread has more to do as the work grows, and in more pixels sooner than in more channels."""
    machine, dtype = w.target.machine, w.inputs[0].dtype
    assert isinstance(w.definition, cc.Compute)
    terms, has_rows = math.prod(w.definition.extents), len(w.shape) > 3 and w.shape[-3] > 1
    shapes = [
        (lanes, height, width)
        for lanes in (1, 2, 4, 8)
        for height, width in _PATCHES
        if lanes <= widest(w.shape[-1], dtype)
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
        channel = origin[-1] * lanes + ir.lane(lanes)
        corner = [at * size for at, size in zip(origin[:-1], patch, strict=False)]
        pixels = list(
            product(
                *(ir.as_index([at + n for n in range(size)]) for at, size in zip(corner, patch, strict=False))
            )
        )
        totals = [reduction.identity(definition.dtype)] * len(pixels)
        # A pixel past the edge reads only what the window's own test of the padding lets it.
        for tap in product(*map(range, reduction.extents)):
            terms = [definition.term(ir.as_index((*pixel, channel, *tap))) for pixel in pixels]
            totals = [k.let(reduction.combine(*pair)) for pair in zip(totals, terms, strict=True)]
        for pixel, total in zip(pixels, totals, strict=True):
            w.store(k, (*pixel, channel), total, ir.inside(pixel, w.shape[:-1]))


depthwise = cc.Schedule("conv.gpu.depthwise", _build, _space)
pool = cc.Schedule("pool.gpu", _build, _space)
