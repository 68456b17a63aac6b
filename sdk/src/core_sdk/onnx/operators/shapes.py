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
    return t.broadcast(t.reshape(value or cc.constant(0.0), ()), n.numbers(shape))


@operator("Range")
def arange(n: Call, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, stop, step = map(n.number, (start, limit, delta))
    t.expect(step, "its step is zero")
    if start.dtype.is_integer:
        return cc.constant(np.arange(first, stop, step), start.dtype)
    wide = t.widen(start).dtype
    count = max(math.ceil((stop - first) / step), 0)
    return t.cast(t.iota([count], 0, wide) * step + first, start.dtype)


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
    return cc.constant(x.shape[start:end], DType.INT64)


@operator("Size")
def size_of(n: Call, x: Value) -> Value:
    return cc.constant(x.size, DType.INT64)


@operator("Reshape")
def reshape(n: Call, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = enumerate(n.numbers(shape))
    return t.reshape(x, [size if size or allowzero else x.shape[axis] for axis, size in sizes])


@operator("Flatten")
def flatten(n: Call, x: Value, *, axis: int) -> Value:
    t.expect(abs(axis) <= x.rank, f"there is no axis {axis} among {x.rank}")
    return t.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(n: Call, x: Value, axes: Value | None = None) -> Value:
    if axes is None:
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
    return t.broadcast(x, np.broadcast_shapes(x.shape, tuple(n.numbers(shape))))


@operator("Tile")
def tile(n: Call, x: Value, repeats: Value) -> Value:
    pairs = list(zip(n.numbers(repeats), x.shape, strict=True))
    spread = t.unsqueeze(x, *range(0, 2 * x.rank, 2))
    tiled = t.broadcast(spread, [size for pair in pairs for size in pair])
    return t.reshape(tiled, map(math.prod, pairs))


@operator("Concat")
def concat(n: Call, *parts: Value, axis: int) -> Value:
    return t.concat([part for part in parts if part.shape != (0,)] or parts, axis)


def pieces(x: Value, axis: int, sizes: list[int]) -> list[Value]:
    valid = sum(sizes) == x.shape[axis] and min(sizes, default=0) >= 0
    t.expect(valid, f"parts of {sizes} do not make {x.shape[axis]}")
    return [t.narrow(x, axis, *span) for span in pairwise([0, *accumulate(sizes)])]


@operator("Split")
def split(
    n: Call, x: Value, split: Value | None = None, *, axis: int, num_outputs: int = 0
) -> tuple[Value, ...]:
    if split is not None:
        return tuple(pieces(x, axis, n.numbers(split)))
    count, extent = num_outputs or n.outputs, x.shape[axis]
    size = ceil_div(extent, count)
    return tuple(pieces(x, axis, [min(size, max(extent - i * size, 0)) for i in range(count)]))


def _span(extent: int, start: int, end: int, step: int) -> range:
    """The positions that Slice takes from an axis."""
    t.expect(step, "a step is zero")
    start, end = (i + extent if i < 0 else i for i in (start, end))
    if step > 0:
        return range(min(max(start, 0), extent), min(max(end, 0), extent), step)
    return range(min(max(start, 0), extent - 1), min(max(end, -1), extent - 1), step)


@operator("Slice")
def slice_(
    n: Call, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts = n.numbers(starts)
    chosen = range(len(firsts)) if axes is None else n.numbers(axes)
    strides = n.numbers(steps) if steps else [1] * len(firsts)
    spans = zip(chosen, firsts, n.numbers(ends), strides, strict=True)
    return t.select(x, {axis: _span(x.shape[axis], *span) for axis, *span in spans})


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
    counts = n.numbers(pads)
    given = dict(zip(chosen, zip(counts, counts[len(chosen) :], strict=False), strict=True))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    kept = {a: range(max(-b, 0), x.shape[a] - max(-e, 0)) for a, (b, e) in given.items()}
    if mode != "constant":
        x, pairs = t.select(x, kept), [(max(b, 0), max(e, 0)) for b, e in pairs]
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
    blocks = t.transpose(t.reshape(x, (batch, channels, height // b, b, width // b, b)), order)
    return t.reshape(blocks, (batch, channels * b * b, height // b, width // b))
