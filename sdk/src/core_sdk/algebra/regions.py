"""RoiAlign as one op, whose loops take as many samples as each region needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Expr, Tensor

MOST_SAMPLES = 1024
"""Along each side of a bin. A region that asks for more gets none, so that wild data costs no time."""

Taps = list[tuple[Expr, Expr]]
"""Two neighbouring positions along an axis, each with its weight."""


@dataclass(frozen=True)
class _Side:
    """One axis of one bin of a region."""

    k: ir.Builder
    start: Expr
    step: Expr
    count: Expr
    extent: int

    def samples(self) -> Iterator[tuple[Expr, Taps]]:
        """For each: whether it is near enough to the image to count, and its taps."""
        k, last = self.k, ir.as_expr(cc.greatest(self.extent - 1, 0))
        for n in k.range(k.assume(self.count.cast("int32"), 0, MOST_SAMPLES)):
            position = k.let(self.start + (n.cast(self.step.dtype) + 0.5) * self.step / self.count)
            end = last.cast(position.dtype)
            near = k.let((position >= -1) & (position <= end + 1))
            inside = k.let(ir.where(near, ir.clamp(position, 0, end), 0))
            low = k.let(ir.clamp(inside.cast("int32").cast(DType.INDEX), 0, last))
            share = k.let(inside - low.cast(inside.dtype))
            yield near, [(low, 1 - share), (ir.minimum(low + 1, last), share)]


def align(
    k: ir.Builder, out: ir.Buffer, operands: Sequence[Tensor], *, bins: cc.Shape, kind: str, lanes: int = 1
) -> None:
    """A task for each bin and each run of `lanes` channels."""
    x, starts, steps, counts, images = operands
    channels = x.shape[3]
    for region, *place, part in k.parallel(starts.shape[0], *bins, ceil_div(channels, lanes)):
        image, sides = (
            k.let(ir.clamp(images[region], 0, cc.greatest(x.shape[0] - 1, 0)).cast(DType.INDEX)),
            [],
        )
        for axis, number in enumerate(place):
            step, count = k.let(steps[region, axis]), counts[region, axis]
            start = k.let(starts[region, axis] + number.cast(step.dtype) * step)
            count = k.let(ir.where((count > 0) & (count <= MOST_SAMPLES), count, 0))
            sides.append(_Side(k, start, step, count, x.shape[1 + axis]))
        samples = k.let(sides[0].count * sides[1].count)
        for first, width in k.tile(part, channels, lanes):
            c = first + ir.lane(width)
            total = k.register(ir.const(0 if kind == "mean" else -math.inf, x.dtype), width)
            for near, rows in sides[0].samples():
                for also_near, columns in sides[1].samples():
                    with k.when(near & also_near):
                        for (i, a), (j, b) in product(rows, columns):
                            pixel, weight = x[image, i, j, c], a * b
                            added = ir.fma(pixel, weight, total)
                            k.set(total, added if kind == "mean" else ir.maximum(total, pixel * weight))
                    if kind == "max":
                        with k.otherwise():
                            k.set(total, ir.maximum(total, 0))
            result = total / samples if kind == "mean" else total
            k.store(out, (region, *place, c), ir.where(samples > 0, result, 0))


def _meaning(*arrays: cc.Array, bins: cc.Shape, kind: str) -> cc.Array:
    x, starts, steps, counts, images = arrays
    result = np.zeros((len(images), *bins, x.shape[3]), x.dtype)

    def side(region: int, axis: int) -> tuple[Any, Any, Any]:
        """Whether each [bin, sample, tap] counts, and its position and weight."""
        step, count, last = (
            steps[region, axis],
            counts[region, axis],
            x.shape[1 + axis] - 1,
        )
        start = starts[region, axis] + np.arange(bins[axis], dtype=step.dtype)[:, None, None] * step
        position = start + (np.arange(int(count), dtype=step.dtype)[:, None] + 0.5) * step / count
        near = (position >= -1) & (position <= last + 1)
        share, low = np.modf(np.where(near, position, 0).clip(0, last))
        return near, np.minimum(low.astype(int) + np.arange(2), last), np.concatenate([1 - share, share], 2)

    for region in np.flatnonzero(((counts >= 1) & (counts <= MOST_SAMPLES)).all(1)).tolist():
        down, across = side(region, 0), side(region, 1)
        near, rows, weights = (part[..., None, None, None] for part in down)
        pixels = x[images[region].clip(0, len(x) - 1), rows, across[1]]
        with np.errstate(invalid="ignore"):
            terms = np.where((near & across[0])[..., None], pixels * (weights * across[2])[..., None], 0)
        result[region] = terms.mean((1, 2, 4, 5)) * 4 if kind == "mean" else terms.max((1, 2, 4, 5))
    return result


def _define(*operands: Tensor, bins: cc.Shape, kind: str) -> cc.Procedure:
    """[R, *bins, C], of `x` [N, H, W, C], the `starts`, `steps` and `counts` [R, 2], and `images` [R].

    A region's bins lie `steps` apart from `starts`, and each has `counts` evenly spaced bilinear samples.
    `kind` is the "mean" of those, or the "max" of their weighted corners.
    """
    x, *sides, images = operands
    if x.rank != 4 or not all(x.shape[:3]) or {y.shape for y in sides} != {(*images.shape, 2)}:
        raise cc.ModelError(
            "it takes images [N, H, W, C] with pixels, and one image's number for each region"
        )
    build = partial(align, operands=operands, bins=bins, kind=kind)
    shape = (*images.shape, *bins, x.shape[3])
    return cc.Procedure(shape, x.dtype, build, partial(_meaning, bins=bins, kind=kind))


roi_align = cc.Op("roi_align", _define, cc.Role.OPAQUE)
