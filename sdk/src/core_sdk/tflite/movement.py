"""The operators that make, pick or rearrange elements."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from ..onnx import tensors as t
from ..onnx.scope import Call
from ..onnx.standard import standard
from .table import builtin, move

_ALIKE = {"TILE": "Tile", "EXPAND_DIMS": "Unsqueeze", "BROADCAST_TO": "Expand", "GATHER_ND": "GatherND"}
_FAR = 2**63 - 1


def _list(*numbers: int) -> Value:
    return cc.constant(numbers, DType.INT64)


@move(*_ALIKE, "DENSIFY")
def alike(n: Call, *inputs: Value, **_: int) -> Any:
    """A sparse tensor was written out when it was read."""
    return standard(n, _ALIKE.get(n.op, "Identity"), *inputs)


@builtin("SHAPE")
def shape_of(n: Call, x: Value, **_: int) -> Any:
    return standard(n, "Shape", x)


@builtin("RANK")
def rank_of(n: Call, x: Value) -> Value:
    return cc.constant(x.rank)


@builtin("BROADCAST_ARGS")
def broadcast_shapes(n: Call, *shapes: Value) -> Any:
    first, second = (t.full(n.numbers(shape), 0, DType.INT32) for shape in shapes)
    return standard(n, "Shape", first + second)


@builtin("FILL")
def filled(n: Call, shape: Value, value: Value) -> Value:
    return t.broadcast(t.reshape(value, ()), n.numbers(shape))


@builtin("ZEROS_LIKE")
def zeros_like(n: Call, x: Value) -> Value:
    return t.full(x.shape, 0, x.dtype)


@builtin("ONE_HOT")
def one_hot(n: Call, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0) -> Value:
    hot = t.unsqueeze(indices, axis)
    shape = [n.number(depth) if a == axis % hot.rank else 1 for a in range(hot.rank)]
    return ops.where(ops.equal(hot, t.iota(shape, axis, hot.dtype)), t.reshape(on, ()), t.reshape(off, ()))


@builtin("WHERE")
def true_places(n: Call, x: Value) -> Any:
    return standard(n, "Transpose", standard(n, "NonZero", x))


@move("RESHAPE")
def reshape(
    n: Call, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = (), **_: int
) -> Value:
    sizes = n.numbers(shape) if shape and shape.rank == 1 else list(new_shape)
    return t.reshape(x, () if sizes == [0] and x.size == 1 else sizes)


@move("SQUEEZE")
def squeeze(n: Call, x: Value, *, squeeze_dims: Sequence[int] = (), **_: int) -> Any:
    return standard(n, "Squeeze", x, _list(*squeeze_dims) if squeeze_dims else None)


@move("TRANSPOSE")
def transpose(n: Call, x: Value, order: Value, **_: int) -> Value:
    return t.transpose(x, n.numbers(order))


@move("REVERSE_V2")
def flip(n: Call, x: Value, axes: Value, **_: int) -> Value:
    return t.flip(x, *n.numbers(axes))


@move("REVERSE_SEQUENCE")
def reverse_sequence(n: Call, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int, **_: int) -> Any:
    return standard(n, "ReverseSequence", x, lengths, time_axis=seq_dim, batch_axis=batch_dim)


@move("CONCATENATION", "PACK")
def concat(n: Call, *parts: Value, axis: int = 0, **_: int) -> Any:
    return standard(n, "Concat", *(t.unsqueeze(x, axis) if n.op == "PACK" else x for x in parts), axis=axis)


@move("UNPACK")
def unpack(n: Call, x: Value, *, axis: int = 0, **_: int) -> tuple[Value, ...]:
    return tuple(t.at(x, axis, place) for place in range(n.outputs))


@move("SPLIT")
def split(n: Call, axis: Value, x: Value, **_: int) -> tuple[Value, ...]:
    return tuple(t.chunks(x, n.number(axis), n.outputs))


@move("SPLIT_V")
def split_unevenly(n: Call, x: Value, sizes: Value, axis: Value, **_: int) -> tuple[Value, ...]:
    along, stated = n.number(axis), n.numbers(sizes)
    ends = [*accumulate(x.shape[along] - sum(stated) - 1 if size == -1 else size for size in stated)]
    return tuple(t.narrow(x, along, *span) for span in pairwise([0, *ends]))


@move("PAD", "PADV2")
def pad(n: Call, x: Value, pads: Value, value: Value | None = None, *, fill: int = 0) -> Any:
    return standard(n, "Pad", x, t.reshape(t.move(pads, 0, 1), [-1]), value or t.full((), fill, x.dtype))


@move("MIRROR_PAD")
def mirror(n: Call, x: Value, pads: Value, *, mode: int = 0, **_: int) -> Any:
    """Mode 1 repeats the element at the edge, and mode 0 does not."""
    if not mode:
        return standard(n, "Pad", x, t.reshape(t.move(pads, 0, 1), [-1]), mode="reflect")
    for axis, (before, after) in enumerate(_pairs(n, pads)):
        if before or after:
            size = x.shape[axis]
            ends = (t.flip(t.narrow(x, axis, *span), axis) for span in ((0, before), (size - after, size)))
            x = t.concat([next(ends), x, next(ends)], axis)
    return x


def _pairs(n: Call, table: Value) -> list[tuple[int, int]]:
    numbers = n.numbers(table)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _window_at(n: Call, x: Value, axis: int, start: Value, size: int) -> Any:
    """A start that comes from data is an index, so it needs no program of its own."""
    if start.is_constant or size == -1:
        first = n.number(start)
        return t.narrow(x, axis, first, x.shape[axis] if size == -1 else first + size)
    return standard(n, "Gather", x, t.iota([size], 0, start.dtype) + start, axis=axis)


@move("SLICE")
def slice_(n: Call, x: Value, starts: Value, sizes: Value, **_: int) -> Value:
    for axis, size in enumerate(n.numbers(sizes)):
        x = x if size == x.shape[axis] else _window_at(n, x, axis, t.at(starts, 0, axis), size)
    return x


@move("STRIDED_SLICE")
def strided_slice(
    n: Call, x: Value, starts: Value, ends: Value, strides: Value, *, offset: int = 0, **masks: int
) -> Value:
    """Each place in the lists is one item of a NumPy subscript."""

    def flagged(name: str, place: int) -> bool:
        return bool(masks.get(f"{name}_mask", 0) >> place & 1)

    steps, axis = n.numbers(strides), 0
    for place, step in enumerate(steps):
        start, end = (t.narrow(bounds, 0, place, place + 1) for bounds in (starts, ends))
        if flagged("ellipsis", place):
            axis = x.rank - sum(not flagged("new_axis", later) for later in range(place + 1, len(steps)))
        elif flagged("new_axis", place):
            x, axis = t.unsqueeze(x, axis), axis + 1
        elif flagged("shrink_axis", place):
            x = standard(
                n, "Gather", x, t.reshape(_list(0) if flagged("begin", place) else start, ()), axis=axis
            )
        else:
            end = (
                _list(_FAR if step > 0 else -_FAR)
                if flagged("end", place)
                else start + end
                if offset
                else end
            )
            start = _list(0 if step > 0 else -1) if flagged("begin", place) else start
            x, axis = standard(n, "Slice", x, start, end, _list(axis), _list(step)), axis + 1
    return x


@move("DYNAMIC_UPDATE_SLICE")
def update_slice(n: Call, x: Value, update: Value, starts: Value, **_: int) -> Value:
    inside = t.full((), True, DType.BOOL)
    for axis, (extent, size) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size != extent:
            source = t.iota([extent], 0, starts.dtype) - t.clip(t.at(starts, 0, axis), 0, extent - size)
            update = ops.gather(update, source, axis=axis)
            inside = ops.bit_and(inside, t.per_channel(t.between(source, 0, size - 1), x.rank, axis))
    return ops.where(inside, update, x)


@move("GATHER")
def gather(n: Call, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0, **_: int) -> Any:
    if not batch_dims:
        return standard(n, "Gather", x, indices, axis=axis)
    axis, batch_dims = t.axis_of(axis, x.rank), batch_dims + indices.rank * (batch_dims < 0)
    rows = standard(
        n, "GatherND", t.move(x, axis, batch_dims), t.unsqueeze(indices, -1), batch_dims=batch_dims
    )
    between = range(indices.rank, indices.rank + axis - batch_dims)
    return t.transpose(
        rows,
        [*range(batch_dims), *between, *range(batch_dims, indices.rank), *range(between.stop, rows.rank)],
    )


@builtin("EMBEDDING_LOOKUP", quantized=True)
def embedding(n: Call, indices: Value, table: Any) -> Any:
    return standard(n, "Gather", table, indices)


@builtin("SCATTER_ND")
def scatter(n: Call, indices: Value, updates: Value, shape: Value) -> Any:
    return standard(
        n, "ScatterND", t.full(n.numbers(shape), 0, updates.dtype), indices, updates, reduction="add"
    )


@builtin("SPARSE_TO_DENSE")
def densify(n: Call, indices: Value, shape: Value, values: Value, default: Value, **_: int) -> Any:
    indices = indices if indices.rank == 2 else t.reshape(indices, (-1, 1))
    empty = t.broadcast(t.reshape(default, ()), n.numbers(shape))
    return standard(n, "ScatterND", empty, indices, t.broadcast(values, indices.shape[:1]))


@builtin("MATRIX_DIAG", "MATRIX_SET_DIAG")
def diagonal(n: Call, *inputs: Value) -> Value:
    line = inputs[-1]
    x = inputs[0] if inputs[1:] else t.full((*line.shape, line.shape[-1]), 0, line.dtype)
    rows = t.pad(line, {-1: (0, x.shape[-2] - line.shape[-1])})
    return ops.where(ops.equal(t.iota(x.shape, -2), t.iota(x.shape, -1)), t.unsqueeze(rows, -1), x)


@move("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks(n: Call, x: Value, *, block_size: int, **_: int) -> Value:
    (batch, height, width, depth), b = x.shape, block_size
    if n.op == "DEPTH_TO_SPACE":
        split = t.reshape(x, (batch, height, width, b, b, depth // b**2))
        return t.reshape(t.move(split, 3, 2), (batch, height * b, width * b, depth // b**2))
    split = t.reshape(x, (batch, height // b, b, width // b, b, depth))
    return t.merge(t.move(split, 2, 3), 3, 6)


@move("SPACE_TO_BATCH_ND")
def space_to_batch(n: Call, x: Value, block: Value, pads: Value, *, fill: int = 0) -> Value:
    sizes, x = n.numbers(block), t.pad(x, dict(enumerate(_pairs(n, pads), 1)), fill)
    count = len(sizes)
    pairs = [
        part for extent, size in zip(x.shape[1:], sizes, strict=False) for part in (extent // size, size)
    ]
    split = t.reshape(x, (x.shape[0], *pairs, *x.shape[1 + count :]))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, split.rank)]
    return t.merge(t.transpose(split, order), 0, count + 1)


@move("BATCH_TO_SPACE_ND")
def batch_to_space(n: Call, x: Value, block: Value, crops: Value, **_: int) -> Value:
    count = len(sizes := n.numbers(block))
    x = t.reshape(x, (*sizes, x.shape[0] // math.prod(sizes), *x.shape[1:]))
    woven = [axis for a in range(count) for axis in (count + 1 + a, a)]
    x = t.transpose(x, [count, *woven, *range(2 * count + 1, x.rank)])
    for axis, (before, after) in enumerate(_pairs(n, crops), 1):
        x = t.merge(x, axis, axis + 2)
        x = t.narrow(x, axis, before, x.shape[axis] - after)
    return x


@move("RESIZE_NEAREST_NEIGHBOR")
def resize(
    n: Call, x: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0, **_: int
) -> Value:
    """It multiplies by a ratio in float32 where ONNX divides, which can pick another pixel."""
    for axis, count in enumerate(n.numbers(size), 1):
        less = int(bool(align_corners) and count != 1)
        old, new = (t.full((), extent - less, DType.FLOAT32) for extent in (x.shape[axis], count))
        source = (t.iota([count], 0, DType.FLOAT32) + 0.5 * half_pixel_centers) * (old / new)
        x = ops.gather(x, t.cast(source + 0.5 * align_corners, DType.INT32), axis=axis)
    return x
