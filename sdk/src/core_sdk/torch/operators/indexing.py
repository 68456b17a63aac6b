"""Operators that read or write at positions given by data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ...onnx.operators import indexing as onnx, selection
from ..table import operator
from .elementwise import typed

if TYPE_CHECKING:
    from ..scope import Site

_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@operator("embedding")
def embedding(n: Site, table: Value, indices: Value, *_for_gradients: Any) -> Value:
    return index_select(n, table, 0, indices)


@operator("index_select.default", lifted=True)
def index_select(n: Site, x: Value, axis: int, indices: Value) -> Value:
    return ops.gather(x, n.places(indices, x.shape[axis]), axis=t.axis_of(axis, x.rank))


@operator("gather.default", lifted=True)
def gather(n: Site, x: Value, axis: int, indices: Value, *, sparse_grad: bool) -> Value:
    return ops.gather_elements(x, n.places(indices, x.shape[axis]), axis=t.axis_of(axis, x.rank))


def _indexed(n: Site, x: Value, indices: Sequence[Value | None]) -> tuple[list[int], int, Value, Value]:
    """NumPy's advanced indexing as one index along one axis.

    Gives an order of the axes in which the indexed ones are neighbours, the place there of the first,
    `x` in that order with those merged, and the positions along them.
    """
    given = {axis: index for axis, index in enumerate(indices) if index}
    t.expect(all(index.dtype.size > 1 for index in given.values()), "the data decides what a mask selects")
    first = min(given) if max(given) - min(given) < len(given) else 0
    order = [axis for axis in range(x.rank) if axis not in given]
    order[first:first] = given
    places = None
    for axis, index in given.items():
        own = n.positions(index, x.shape[axis])
        places = places * x.shape[axis] + own if places else own
    assert places
    return order, first, t.merge(t.transpose(x, order), first, first + len(given)), places


@operator("index.Tensor", "_unsafe_index.Tensor")
def index(n: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    (*whole, mask), first = indices, len(indices) - 1
    if mask and mask.dtype is DType.BOOL and not any(whole):
        return selection.compress(
            n, t.merge(x, first, first + mask.rank), t.reshape(mask, [mask.size]), axis=first
        )
    given = {axis: index for axis, index in enumerate(indices) if index and index.dtype.size > 1}
    # Indices that make a grid, as when an image is resized, go an axis at a time in any layout.
    spreads = [(index.size, *(1,) * (max(given) - axis)) for axis, index in given.items()]
    if spreads == [index.shape for index in indices if index] and max(given) - min(given) < len(given):
        for axis, index in reversed(given.items()):
            x = onnx.gather(n, x, t.reshape(index, [index.size]), axis=axis)
        return x
    _, axis, merged, places = _indexed(n, x, indices)
    return ops.gather(merged, places, axis=axis)


@operator("nonzero.default")
def nonzero(n: Site, x: Value) -> Value:
    return t.move(selection.non_zero(n, x), 0, 1)


@operator("masked_select.default")
def masked_select(n: Site, x: Value, mask: Value) -> Value:
    shape = ops.broadcast_shape(x.shape, mask.shape)
    x, mask = (t.merge(t.broadcast(y, shape), 0, len(shape)) for y in (x, mask))
    return selection.compress(n, x, mask, axis=0)


@operator("masked_scatter")
def masked_scatter(n: Site, x: Value, mask: Value, source: Value) -> Value:
    flags = t.reshape(t.cast(t.broadcast(mask, n.shape), DType.INT64), [-1])
    counts = t.reshape(ops.scan(flags, kind="sum", axis=0), n.shape)
    n.require(ops.less_equal(counts, source.size), "the source has too few elements")
    return ops.where(mask, ops.gather(t.reshape(source, [-1]), counts - 1, axis=0), x)


def _spread(x: Value, shape: Sequence[int]) -> Value:
    """What is assigned may have more leading axes of size 1 than its place."""
    return t.broadcast(t.squeeze(x, *range(x.rank - len(shape))), shape)


@operator("index_put", "_unsafe_index_put")
def index_put(n: Site, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    new, (*whole, mask) = t.cast(new, x.dtype), indices
    if mask and mask.dtype is DType.BOOL and not any(whole) and new.size == 1:
        mask, new = t.unsqueeze(mask, *range(len(whole) + mask.rank - x.rank, 0)), t.reshape(new, ())
        return ops.where(mask, x + new if accumulate else new, x)
    order, axis, merged, places = _indexed(n, x, indices)
    new = _spread(new, (*merged.shape[:axis], *places.shape, *merged.shape[axis + 1 :]))
    if new.size == 0:
        return x
    lines = t.merge(t.merge(merged, axis + 1, merged.rank), 0, axis)
    batch, _, width = lines.shape
    where = t.broadcast(t.reshape(places, (1, places.size, 1)), (batch, places.size, 1))
    new = t.reshape(new, (batch, places.size, width))
    written = ops.scatter(lines, where, new, kind="sum" if accumulate else "set")
    return t.transpose(t.reshape(written, [x.shape[a] for a in order]), map(order.index, range(x.rank)))


@operator("put", lifted=True)
def put(n: Site, x: Value, indices: Value, new: Value, accumulate: bool) -> Value:
    flat, places, news = (t.reshape(y, [y.size]) for y in (x, indices, new))
    return t.reshape(index_put(n, flat, [places], news, accumulate), x.shape)


@operator("_embedding_bag", "_embedding_bag_forward_only", wide=True)
def embedding_bag(n: Site, table: Value, indices: Value, starts: Value, *options: Any) -> Any:
    _scale_gradients, mode, _sparse, weights, has_end, padding = options
    bags, count, starts = n.shape[0], indices.size, t.cast(starts, DType.INT64)
    edges = starts if has_end else t.pad(starts, {0: (0, 1)}, count)
    rising = ops.less_equal(t.narrow(edges, 0, 0, bags), t.narrow(edges, 0, 1, bags + 1))
    whole = t.all_of(ops.equal(t.at(edges, 0, 0), 0), ops.equal(t.at(edges, 0, bags), count))
    n.require(t.all_of(rising, whole), "the offsets do not share out the indices")
    marks = t.put(t.full([count + 1], 0, DType.INT64), starts, t.full(starts.shape, 1, DType.INT64), "sum")
    owners = t.narrow(ops.scan(marks, kind="sum", axis=0), 0, 0, count) - 1
    owners = ops.where(ops.equal(indices, padding), bags, owners)  # a spare bag takes the padding
    rows = index_select(n, table, 0, indices)
    rows = rows * t.unsqueeze(weights, 1) if weights else rows
    kind, empty = ("max", -math.inf) if mode == 2 else ("sum", 0)
    y = t.put(t.full((bags + 1, table.shape[1]), empty, rows.dtype), owners, rows, kind)
    sizes = t.put(t.full((bags + 1, 1), 0, y.dtype), owners, t.full((count, 1), 1, y.dtype), "sum")
    y = ops.where(ops.equal(sizes, 0), 0, y / sizes if mode == 1 else y)
    return t.narrow(y, 0, 0, bags), None, None, None


def _scattered(n: Site, x: Value, axis: int, indices: Value, new: Any, how: str) -> Value:
    if indices.size == 0:
        return x
    new = typed(new, x.dtype)
    new = (
        t.select(new, {a: t.Span(0, size) for a, size in enumerate(indices.shape)}) if new.size != 1 else new
    )
    places = n.places(indices, x.shape[axis])
    return onnx.scatter_elements(n, x, places, t.broadcast(new, indices.shape), axis=axis, reduction=how)


@operator("scatter", "scatter_add", wide=True, lifted=True)
def scatter(n: Site, x: Value, axis: int, indices: Value, new: Any, *, reduce: str = "") -> Value:
    how = "add" if n.op == "scatter_add" else _REDUCTIONS[reduce] if reduce else "none"
    return _scattered(n, x, axis, indices, new, how)


@operator("scatter_reduce", wide=True, lifted=True)
def scatter_reduce(
    n: Site, x: Value, axis: int, indices: Value, new: Value, reduce: str, *, include_self: bool
) -> Value:
    how = "add" if reduce == "mean" else _REDUCTIONS[reduce]
    if not include_self:
        least, greatest = x.dtype.limits
        x = _scattered(n, x, axis, indices, {"add": 0, "mul": 1, "max": least, "min": greatest}[how], "none")
    y = _scattered(n, x, axis, indices, new, how)
    if reduce != "mean":
        return y
    counts = ops.maximum(_scattered(n, t.full(x.shape, include_self, x.dtype), axis, indices, 1, "add"), 1)
    return (y if y.dtype.is_float else y - ops.mod(y, counts)) / counts


@operator("index_reduce", wide=True, lifted=True)
def index_reduce(
    n: Site, x: Value, axis: int, indices: Value, new: Value, how: str, **options: bool
) -> Value:
    places = t.broadcast(t.per_channel(t.cast(indices, DType.INT64), x.rank, axis), new.shape)
    return scatter_reduce(n, x, axis, places, new, how, **options)
