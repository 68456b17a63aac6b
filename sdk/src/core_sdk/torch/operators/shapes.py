"""Constants, and operators that rearrange a tensor without computing. Most read the traced shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ...onnx.operators import shapes as onnx
from ..calls import evaluate
from ..table import operator
from .elementwise import typed

if TYPE_CHECKING:
    from ..scope import Site


@operator("clone", "alias", "detach", "lift_fresh_copy", "prims.clone", "prims.view_of")
def same(n: Site, x: Value) -> Value:
    return x


@operator("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty_strided")
def empty(n: Site, *_layout: Any) -> Value:
    return t.full(n.shape, 0, n.dtype)


@operator("full", "full_like", "scalar_tensor", "fill")
def full(n: Site, *args: Any) -> Value:
    return t.broadcast(typed(args[-1], n.dtype), n.shape)


@operator("arange.start_step")
def arange(n: Site, start: Any, _end: Any, step: Any) -> Value:
    exact = not any(
        isinstance(x, float) or (isinstance(x, Value) and x.dtype.is_float) for x in (start, step)
    )
    t.expect(exact or n.dtype.is_float, "a range of integers needs a whole start and step")
    wide = DType.INT64 if exact else DType.FLOAT64
    return t.iota(n.shape, 0, wide) * typed(step, wide) + typed(start, wide)


@operator("prims.iota")
def iota(n: Site, _length: int, *, start: Any, step: Any, requires_grad: bool) -> Value:
    return arange(n, start, None, step)


@operator("tril_indices", "triu_indices")
def triangle(n: Site, rows: int, columns: int, offset: int) -> Value:
    return cc.constant(np.stack(getattr(np, n.op)(rows, offset, columns)))


@operator("view.default", "_unsafe_view", "view_copy.default", "squeeze", "unsqueeze")
@operator("prims.squeeze", "prims.split_dim", "prims.collapse_view", "prims.reshape")
def view(n: Site, x: Value, *_sizes: Any) -> Value:
    return t.reshape(x.inputs[0] if x.op is ops.reshape else x, n.shape)


@operator("view.dtype", "view_copy.dtype")
def reinterpret(n: Site, x: Value, _dtype: Any) -> Value:
    t.expect(DType.BOOL not in (x.dtype, n.dtype), "a bool has no bits to keep")
    return ops.bitcast(x, dtype=n.dtype)


@operator("expand")
def expand(n: Site, x: Value, _sizes: Any, *, implicit: bool) -> Value:
    return t.broadcast(x, n.shape)


@operator("prims.broadcast_in_dim")
def broadcast_in_dim(n: Site, x: Value, shape: Sequence[int], kept: Sequence[int]) -> Value:
    return t.broadcast(t.unsqueeze(x, *(axis for axis in range(len(shape)) if axis not in kept)), n.shape)


@operator("permute", "permute_copy", "prims.transpose")
def permute(n: Site, x: Value, axes: Sequence[int]) -> Value:
    return t.transpose(x, axes)


@operator("t", "transpose.int")
def swap(n: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = list(range(x.rank))
    if x.rank:
        axes[first], axes[second] = axes[second], axes[first]
    return t.transpose(x, axes)


@operator("flip", "prims.rev", lifted=True)
def flip(n: Site, x: Value, axes: Sequence[int]) -> Value:
    return t.flip(x, *axes)


@operator("repeat")
def repeat(n: Site, x: Value, repeats: Any) -> Value:
    return onnx.tile(n, t.unsqueeze(x, *range(len(repeats) - x.rank)), repeats)


def _start(n: Site, start: int | None, extent: int) -> int:
    """Counted from the beginning. One that is free is taken to keep the sign that it can have."""
    if not start:
        return 0
    backwards = (start <= 0) is True
    n.assume(start < 0 if backwards else start >= 0, "a position changes its sign")
    return cc.greatest(start + extent, 0) if backwards else start


def _sliced(x: Value, axis: int, start: int, step: int, count: int) -> Value:
    return t.select(x, {axis: t.Span(start, count, step)})


@operator("slice.Tensor", "slice_copy")
def slice_(n: Site, x: Value, axis: int, start: int | None, _end: int | None, step: int) -> Value:
    return _sliced(x, axis, _start(n, start, x.shape[axis]), step, n.shape[axis])


@operator("select.int", "select_copy")
def select(n: Site, x: Value, axis: int, place: int) -> Value:
    return _sliced(x, axis, _start(n, place, x.shape[axis]), 1, 1)


@operator("split_with_sizes")
def split(n: Site, x: Value, sizes: list[int], axis: int) -> list[Value]:
    return onnx.pieces(n, x, axis, sizes)


@operator("cat", "prims.cat")
def concat(n: Site, parts: Sequence[Value], axis: int) -> Value:
    return onnx.concat(n, *(t.cast(part, n.dtype) for part in parts), axis=axis)


@operator("slice_scatter")
def slice_scatter(n: Site, x: Value, new: Value, axis: int, start: int | None, _end: Any, step: int) -> Value:
    start, count, new = _start(n, start, x.shape[axis]), new.shape[axis], t.cast(new, x.dtype)
    if count == 0 or count == x.shape[axis]:
        return x if count == 0 else new
    if step == 1:
        after = _sliced(x, axis, start + count, 1, x.shape[axis] - start - count)
        return t.concat([_sliced(x, axis, 0, 1, start), new, after], axis)
    places = t.iota([count], 0) * step + start
    return t.move(t.put(t.move(x, axis, 0), places, t.move(new, axis, 0)), 0, axis)


@operator("constant_pad_nd")
@operator(*(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def pad(n: Site, x: Value, counts: Sequence[int], fill: Any = 0) -> Value:
    pairs = [*zip(counts[::2], counts[1::2], strict=True), *[(0, 0)] * (x.rank - len(counts) // 2)]
    mode = {"constant": "constant", "reflection": "reflect", "replication": "edge"}[n.op.partition("_")[0]]
    return ops.pad(x, typed(fill, x.dtype), pads=pairs[::-1], mode=mode)


def _places(n: Site, shape: Sequence[int], strides: Sequence[int], offset: int, extent: int) -> Value:
    """Where the elements of a strided view lie among `extent`."""
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    for holds in (offset >= 0, last < extent):
        n.assume(holds, "the view reaches beyond its tensor")
    terms = (t.iota(shape, axis) * stride for axis, stride in enumerate(strides))
    return t.broadcast(sum(terms, t.full((), offset, DType.INT64)), shape)


def _in_memory(
    n: Site, x: Value, shape: Sequence[int], strides: Sequence[int], offset: Any
) -> tuple[Value, Value]:
    """`x` as it lies in memory, and the places there of a view of it."""
    kind = n.type_of(0)
    t.expect(kind.dense and (offset is None or kind.offset is not None), "it depends on its input's storage")
    offset = 0 if offset is None else offset - evaluate(kind.offset, n.scope.known)
    return t.transpose(x, kind.order), _places(n, shape, strides, offset, x.size)


@operator("as_strided", "as_strided_copy", "prims.as_strided")
def as_strided(n: Site, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Value:
    memory, places = _in_memory(n, x, shape, strides, offset)
    if places.size == x.size and n.result.dense:  # as after a mean of a channels-last image
        order = n.result.order
        return t.transpose(t.reshape(memory, [shape[a] for a in order]), map(order.index, range(len(order))))
    return ops.gather(t.reshape(memory, [-1]), places, axis=0)


@operator("as_strided_scatter")
def as_strided_scatter(n: Site, x: Value, new: Value, *layout: Any) -> Value:
    memory, places = _in_memory(n, x, *layout)
    written = t.put(t.reshape(memory, [-1]), places, t.cast(new, x.dtype))
    return t.transpose(t.reshape(written, memory.shape), map(n.type_of(0).order.index, range(x.rank)))


def _diagonal(x: Value, offset: int, *axes: int) -> tuple[Value, Value]:
    """`x` with two of its axes merged as the last, and the places there of their diagonal."""
    rows, columns = (x.shape[axis] for axis in axes)
    flat = t.merge(t.transpose(x, _last(x.rank, axes)), x.rank - 2, x.rank)
    count = cc.greatest(cc.least(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return flat, t.iota([count], 0) * (columns + 1) + (offset if offset >= 0 else -offset * columns)


def _last(rank: int, axes: Sequence[int]) -> list[int]:
    moved = t.axes_of(axes, rank)
    return [*(axis for axis in range(rank) if axis not in moved), *moved]


@operator("diagonal.default")
def diagonal(n: Site, x: Value, offset: int, first: int, second: int) -> Value:
    return ops.gather(*_diagonal(x, offset, first, second), axis=x.rank - 2)


@operator("diagonal_scatter")
def diagonal_scatter(n: Site, x: Value, new: Value, offset: int, first: int, second: int) -> Value:
    (flat, places), order = _diagonal(x, offset, first, second), _last(x.rank, (first, second))
    written = t.move(t.put(t.move(flat, -1, 0), places, t.move(t.cast(new, x.dtype), -1, 0)), 0, -1)
    return t.transpose(t.reshape(written, [x.shape[axis] for axis in order]), map(order.index, range(x.rank)))


@operator("unfold", lifted=True)
def unfold(n: Site, x: Value, axis: int, size: int, step: int) -> Value:
    axis = t.axis_of(axis, x.rank)
    places = _places(n, ((x.shape[axis] - size) // step + 1, size), (step, 1), 0, x.shape[axis])
    return t.move(ops.gather(x, places, axis=axis), axis + 1, -1)
