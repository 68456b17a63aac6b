"""Operators that read or write at positions given by data."""

import math
from collections.abc import Callable
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator
from .windows import window_of


@operator("Gather")
def gather(n: Call, x: Value, indices: Value, *, axis: int) -> Value:
    axis = t.axis_of(axis, x.rank)
    extent = x.shape[axis]
    checked = n.indices(indices, extent)
    if indices.is_constant and indices.size and (run := _run(indices, extent)):
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return t.reshape(t.select(x, {axis: run}), shape)
    return ops.gather(x, checked, axis=axis)


def _run(indices: Value, extent: int) -> t.Span | None:
    """Constant indices as a span, if they are evenly spaced."""
    places = indices.array().ravel().astype("int64")
    if not cc.is_free(extent):
        places = places % extent
    first, step = int(places[0]), int(places[1] - places[0]) if places.size > 1 else 1
    even = step and (places[1:] - places[:-1] == step).all() and (first < 0) == (places[-1] < 0)
    return t.Span(first + extent * (first < 0), places.size, step) if even else None


@operator("GatherElements")
def gather_elements(n: Call, x: Value, indices: Value, *, axis: int) -> Value:
    axis = t.axis_of(axis, x.rank)
    return ops.gather_elements(x, n.indices(indices, x.shape[axis]), axis=axis)


def _flat_places(n: Call, indices: Value, shape: cc.Shape) -> Value:
    """Tuples of indices, along the last axis, as row-major positions within `shape`."""
    places = t.full(indices.shape[:-1], 0, DType.INT64)
    for axis, extent in enumerate(shape):
        part = n.positions(t.at(indices, -1, axis), extent)
        places = places * extent + part if axis else part
    return places


@operator("GatherND")
def gather_nd(n: Call, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    stop = batch_dims + indices.shape[-1]
    t.expect(stop <= x.rank, "the indices have more parts than the tensor has axes")
    places = _flat_places(n, indices, x.shape[batch_dims:stop])
    if batch_dims:
        batches = t.reshape(t.iota([math.prod(x.shape[:batch_dims])], 0), x.shape[:batch_dims])
        starts = batches * math.prod(x.shape[batch_dims:stop])
        places += t.unsqueeze(starts, *range(batch_dims, places.rank))
    return ops.gather(t.merge(x, 0, stop), places, axis=0)


def _scattered(put: Callable[[Value, Value, str], Value], x: Value, updates: Value, how: str) -> Value:
    if not updates.size:
        return x
    if how != "mean":
        kind = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}[how]
        return put(x, updates, kind)
    wide = DType.INT64 if x.dtype.is_integer and x.dtype.size < 8 else x.dtype.accumulator

    def total(part: Callable[[Value], Value]) -> Value:
        return put(part(t.cast(x, wide)), part(t.cast(updates, wide)), "sum")

    count = total(lambda y: t.full(y.shape, 1, wide))
    if wide.is_float:
        return t.cast(total(lambda y: y) / count, x.dtype)
    # Long division, of the sums of the upper and the lower halves, which do not overflow.
    upper, lower = total(lambda y: ops.shift_right(y, 32)), total(lambda y: ops.bit_and(y, 2**32 - 1))
    rest = ops.mod(upper, count)
    return t.cast((upper - rest) / count * 2**32 + (rest * 2**32 + lower) / count, x.dtype)


@operator("ScatterND")
def scatter_nd(n: Call, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    stop = indices.shape[-1]
    wanted, problem = indices.shape[:-1] + x.shape[stop:], "each index needs one update"
    t.expect(updates.rank == len(wanted), problem)
    for pair in zip(updates.shape, wanted, strict=True):
        n.agree(*pair, problem)
    places = _flat_places(n, indices, x.shape[:stop])

    def put(data: Value, news: Value, kind: str) -> Value:
        return t.reshape(t.put(t.merge(data, 0, stop), places, news, kind), x.shape)

    return _scattered(put, x, updates, reduction)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    n: Call, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    axis = t.axis_of(axis, x.rank)
    spare = [x.shape[a] - indices.shape[a] for a in range(x.rank) if a != axis]
    t.expect(indices.shape == updates.shape, problem := "the shapes do not agree")
    for size in spare:
        n.assume(size >= 0, problem)
    places = n.positions(indices, x.shape[axis])

    def lines(y: Value) -> Value:
        return t.merge(t.merge(y, axis + 1, y.rank), 0, axis)

    def put(data: Value, news: Value, kind: str) -> Value:
        if not any(spare):
            return t.reshape(ops.scatter(*map(lines, (data, places, news)), kind=kind), x.shape)
        flat = t.full((), 0, DType.INT64)
        for a, extent in enumerate(x.shape):
            flat = flat * extent + (places if a == axis else t.iota(places.shape, a))
        return t.reshape(t.put(t.reshape(data, [-1]), flat, news, kind), x.shape)

    return _scattered(put, x, updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    n: Call, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = t.axis_of(axis, cache.rank)
    room, count = cache.shape[axis], update.shape[axis]
    start = t.per_channel(starts, axis, 0) if starts else t.full((), 0, DType.INT64)
    if mode != "circular":
        n.require(t.between(start, 0, room - count), "an update does not fit in the cache")
        return ops.update(cache, update, start, axis=axis) if update.size else cache
    if not update.size:
        return cache
    source = ops.mod(t.iota(cache.shape, axis) - t.unsqueeze(start, *range(start.rank, cache.rank)), room)
    moved = ops.gather_elements(update, t.broadcast(source, cache.shape), axis=axis)
    return ops.where(ops.less(source, count), moved, cache)


@operator("MaxUnpool")
def max_unpool(n: Call, x: Value, indices: Value, shape: Value | None = None, **attrs: Any) -> Value:
    window = window_of(x.shape[2:], **attrs)
    axes = zip(x.shape[2:], window.strides, window.size, window.pads, strict=True)
    sizes = n.sizes(shape) if shape else [*x.shape[:2], *((m - 1) * s + k - sum(p) for m, s, k, p in axes)]
    total = math.prod(sizes)
    n.require(t.between(indices, 0, total - 1), "an index is out of range")
    return t.reshape(t.put(t.full([total], 0, x.dtype), indices, x), sizes)


@operator("OneHot")
def one_hot(n: Call, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    count, hot = n.sizes(t.cast(depth, DType.INT64))[0], t.unsqueeze(t.cast(indices, DType.INT64), axis)
    if n.opset >= 11:
        hot = ops.where(ops.less(hot, 0), hot + count, hot)
    chosen = ops.equal(hot, t.iota([count] * hot.rank, axis))
    return ops.where(chosen, t.at(values, 0, 1), t.at(values, 0, 0))


@operator("ReverseSequence")
def reverse_sequence(n: Call, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    n.require(t.between(lengths, 0, x.shape[time_axis]), "a length is out of range")
    length = t.per_channel(t.cast(lengths, DType.INT64), x.rank, batch_axis)
    time = t.iota(x.shape, time_axis)
    source = ops.where(ops.less(time, length), length - 1 - time, time)
    return ops.gather_elements(x, t.broadcast(source, x.shape), axis=time_axis)


@operator("TopK")
def top_k(
    n: Call, x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    axis, count = t.axis_of(axis, x.rank), n.sizes(k)[0]
    for condition in (count >= 0, count <= x.shape[axis]):
        n.assume(condition, f"it cannot take {count} of {x.shape[axis]} elements")
    count = cc.least(count, x.shape[axis]) if cc.is_free(count) else count
    order = t.argsort(x, axis, count, descending=bool(largest))
    return ops.gather_elements(x, order, axis=axis), order


@operator("CumSum", "CumProd", wide=True)
def accumulate(n: Call, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    along, kind = t.axis_of(n.number(axis), x.rank), n.op.removeprefix("Cum").lower()
    x = t.flip(x, along) if reverse else x
    if exclusive:
        x = t.pad(x, {along: (1, -1)}, kind == "prod")
    y = ops.scan(x, kind=kind, axis=along)
    return t.flip(y, along) if reverse else y
