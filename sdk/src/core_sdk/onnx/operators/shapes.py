"""Constants, and operators that rearrange a tensor without computing."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ceil_div, ops

from .. import tensors as t
from ..protos import dtype_of
from ..scope import Call
from ..table import operator


@operator("Constant")
def constant(n: Call, **attrs: Any) -> Value:
    ((name, value),) = attrs.items()
    t.expect("string" not in name, "the type string is not supported")
    if isinstance(value, Value):
        return value
    return cc.constant(value, DType.INT64 if "int" in name else DType.FLOAT32)


@operator("ConstantOfShape")
def constant_of_shape(n: Call, shape: Value, *, value: Value | None = None) -> Value:
    return t.broadcast(t.reshape(value or cc.constant(0.0), ()), n.sizes(shape))


@operator("Range")
def arange(n: Call, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    step: int = n.number(delta)
    t.expect(step, "its step is zero")
    if start.dtype.is_integer:
        (first,), (stop,) = n.sizes(start), n.sizes(limit)
        count = ceil_div(stop - first, step) if step > 0 else ceil_div(first - stop, -step)
        if not cc.is_free(first, stop):
            return cc.constant(np.arange(first, stop, step), start.dtype)
        return t.iota([cc.greatest(count, 0)], 0, start.dtype) * step + first
    if start.is_constant and limit.is_constant:
        count = max(math.ceil((n.number(limit) - n.number(start)) / step), 0)
    else:  # Exporters cast a size to a float to get here, which `sizes` sees through.
        length = t.cast(limit, DType.FLOAT64) - t.cast(start, DType.FLOAT64)
        steps = t.cast(ops.ceil(length / step if step != 1 else length), DType.INT64)
        (count,) = n.sizes(ops.maximum(steps, 0))
    origin = t.reshape(t.widen(start), ())
    return t.cast(t.iota([count], 0, origin.dtype) * step + origin, start.dtype)


@operator("EyeLike")
def eye_like(n: Call, x: Value, *, k: int, dtype: int = 0) -> Value:
    diagonal = ops.equal(t.iota(x.shape, 0) + k, t.iota(x.shape, 1))
    return t.cast(diagonal, dtype_of(dtype) if dtype else x.dtype)


@operator("Trilu")
def trilu(n: Call, x: Value, k: Value | None = None, *, upper: int) -> Value:
    diagonal = t.iota(x.shape, -2) + (t.reshape(k, ()) if k else 0)
    column = t.iota(x.shape, -1)
    kept = ops.less_equal(diagonal, column) if upper else ops.less_equal(column, diagonal)
    return ops.where(kept, x, t.full((), 0, x.dtype))


@operator("Shape")
def shape_of(n: Call, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return t.numbers(sizes := x.shape[start:end], (len(sizes),))


@operator("Size")
def size_of(n: Call, x: Value) -> Value:
    return t.numbers([x.size], ())


@operator("Reshape")
def reshape(n: Call, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = n.sizes(shape)
    for size, own in zip(sizes, x.shape, strict=False):
        if cc.is_free(size) and size != own and not allowzero:
            n.assume(size * cc.bound(own) >= own, "a size of 0 stands for the input's")
    return t.reshape(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@operator("Flatten")
def flatten(n: Call, x: Value, *, axis: int) -> Value:
    t.expect(abs(axis) <= x.rank, f"there is no axis {axis} among {x.rank}")
    return t.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(n: Call, x: Value, axes: Value | None = None) -> Value:
    if axes is None:
        for size in filter(cc.is_free, x.shape):
            n.assume(size > 1, "an axis of size 1 is removed")
        return t.reshape(x, [size for size in x.shape if size != 1])
    return t.squeeze(x, *n.numbers(axes))


@operator("Unsqueeze")
def unsqueeze(n: Call, x: Value, axes: Value) -> Value:
    return t.unsqueeze(x, *n.numbers(axes))


@operator("Transpose")
def transpose(n: Call, x: Value, *, perm: list[int] | None = None) -> Value:
    return t.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@operator("Expand")
def expand(n: Call, x: Value, shape: Value) -> Value:
    result = ops.broadcast_shape(x.shape, wanted := tuple(n.sizes(shape)))
    for size, chosen in zip(wanted[::-1], result[::-1], strict=False):
        n.agree(chosen if size == 1 else size, chosen, "the shapes do not broadcast together")
    return t.broadcast(x, result)


@operator("Tile")
def tile(n: Call, x: Value, repeats: Value) -> Value:
    pairs = list(zip(n.sizes(repeats), x.shape, strict=True))
    spread = t.unsqueeze(x, *range(0, 2 * x.rank, 2))
    tiled = t.broadcast(spread, [size for pair in pairs for size in pair])
    return t.reshape(tiled, map(math.prod, pairs))


@operator("Concat")
def concat(n: Call, *parts: Value, axis: int) -> Value:
    return t.concat([part for part in parts if part.shape != (0,)] or parts, axis)


def pieces(n: Call, x: Value, axis: int, sizes: list[int]) -> list[Value]:
    n.agree(
        sum(sizes),
        x.shape[axis],
        problem := f"parts of {cc.sizes.describe(sizes)} do not make {x.shape[axis]}",
    )
    for size in sizes:
        n.assume(size >= 0, problem)
    return [t.narrow(x, axis, *span) for span in pairwise([0, *accumulate(sizes)])]


@operator("Split")
def split(
    n: Call, x: Value, split: Value | None = None, *, axis: int, num_outputs: int = 0
) -> tuple[Value, ...]:
    if split is not None:
        return tuple(pieces(n, x, axis, n.sizes(split)))
    count, extent = num_outputs or n.outputs, x.shape[axis]
    size = ceil_div(extent, count)
    return tuple(
        pieces(n, x, axis, [cc.least(size, cc.greatest(extent - i * size, 0)) for i in range(count)])
    )


def _span(n: Call, extent: int, start: int, end: int, step: int) -> t.Span:
    """The positions that Slice takes from an axis."""

    def position(i: int, least: int, most: int) -> int:
        from_end = sum(cc.sizes.span(i)) < 0
        n.assume(i < 0 if from_end else i >= 0, "a position has changed its sign")
        return cc.least(cc.greatest(i + extent * from_end, least), most)

    t.expect(step, "a step is zero")
    if step > 0:
        first, stop = position(start, 0, extent), position(end, 0, extent)
        return t.Span(first, cc.greatest(ceil_div(stop - first, step), 0), step)
    first, stop = position(start, 0, extent - 1), position(end, -1, extent - 1)
    return t.Span(first, cc.greatest(ceil_div(first - stop, -step), 0), step)


@operator("Slice")
def slice_(
    n: Call, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts = n.sizes(starts)
    chosen = range(len(firsts)) if axes is None else n.numbers(axes)
    strides = n.numbers(steps) if steps else [1] * len(firsts)
    spans = zip(chosen, firsts, n.sizes(ends), strides, strict=True)
    return t.select(x, {axis: _span(n, x.shape[axis], *span) for axis, *span in spans})


@operator("Pad")
def pad(
    n: Call,
    x: Value,
    pads: Value,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    chosen = t.axes_of(n.numbers(axes), x.rank) if axes else range(x.rank)
    counts = n.sizes(pads)
    given = dict(zip(chosen, zip(counts, counts[len(chosen) :], strict=False), strict=True))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode != "constant":
        for axis, (before, after) in given.items():
            x = t.narrow(x, axis, cc.greatest(-before, 0), x.shape[axis] - cc.greatest(-after, 0))
        pairs = [(cc.greatest(before, 0), cc.greatest(after, 0)) for before, after in pairs]
    if not isinstance(value, Value) or not value.size:
        value = t.full((), value if isinstance(value, float) else 0, x.dtype)
    return ops.pad(x, value, pads=pairs, mode=mode)


@operator("DepthToSpace")
def depth_to_space(n: Call, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    b, depth = blocksize, channels // blocksize**2
    layouts = {"DCR": ((b, b, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, b, b), (0, 1, 4, 2, 5, 3))}
    split, order = layouts[mode]
    blocks = t.transpose(t.reshape(x, (batch, *split, height, width)), order)
    return t.reshape(blocks, (batch, depth, height * b, width * b))


@operator("SpaceToDepth")
def space_to_depth(n: Call, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    b = blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    for axis in (2, 3):
        n.assume(x.shape[axis] % b <= 0, f"the image is not made of blocks of {b}")
        x = t.narrow(x, axis, 0, x.shape[axis] // b * b)
    blocks = t.transpose(t.reshape(x, (batch, channels, height // b, b, width // b, b)), order)
    return t.reshape(blocks, (batch, channels * b * b, height // b, width // b))
