"""NumPy-like shorthands over the primitive ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

_MAX_PARTS = 24
"""The most tensors that one kernel concatenates: devices limit a kernel's arguments."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise cc.ModelError(problem)


def axis_of(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in axes]


def full(shape: Iterable[int], value: Any, dtype: DType) -> Value:
    if cc.is_free(value):
        return broadcast(cast(numbers([value], ()), dtype), shape)
    return broadcast(cc.constant(np.array(value).astype(dtype.numpy)), shape)


def numbers(sizes: Sequence[int], shape: cc.Shape) -> Value:
    """Sizes, which may be free, as a tensor of int64."""
    if cc.is_free(*sizes):
        return ops.measure(cc.constant(0, DType.INT64), sizes=sizes, shape=shape)
    return cc.constant(np.array(sizes, np.int64).reshape(shape))


def along(values: Any, axis: int, rank: int, dtype: DType = DType.INT64) -> Value:
    """A constant vector, laid along one of `rank` axes."""
    array = np.asarray(values).astype(dtype.numpy)
    return cc.constant(array.reshape([array.size if a == axis % rank else 1 for a in range(rank)]))


@functools.lru_cache(maxsize=64)
def _counting(extent: int, axis: int, rank: int, dtype: DType) -> Value:
    return along(np.arange(extent), axis, rank, dtype)


def iota(shape: Sequence[int], axis: int, dtype: DType = DType.INT64) -> Value:
    """Each element's position along `axis`, in a form that broadcasts to `shape`."""
    if cc.is_free(extent := shape[axis]):
        counting = ops.arange(cc.constant(0, dtype if dtype.is_integer else DType.INT32), count=extent)
        return reshape(
            cast(counting, dtype), [extent if a == axis % len(shape) else 1 for a in range(len(shape))]
        )
    return _counting(extent, axis % len(shape), len(shape), dtype)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def widen(x: Value) -> Value:
    return cast(x, DType.FLOAT32) if x.dtype.is_half else x


def reshape(x: Value, shape: Iterable[int]) -> Value:
    sizes = list(shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // (-math.prod(sizes) or 1)
    return x if tuple(sizes) == x.shape else ops.reshape(x, shape=sizes)


def merge(x: Value, start: int, stop: int) -> Value:
    """Makes one axis of those from `start` up to `stop`."""
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def unsqueeze(x: Value, *axes: int) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    new = set(axes_of(axes, rank))
    expect(len(new) == len(axes), "an axis is repeated")
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Value, *axes: int) -> Value:
    gone = axes_of(axes, x.rank)
    expect(
        all(x.shape[axis] == 1 or cc.is_free(x.shape[axis]) for axis in gone),
        f"axes {gone} of {x.shape} are not of size 1",
    )
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in gone])


def broadcast(x: Value, shape: Iterable[int]) -> Value:
    sizes = tuple(shape)
    return x if sizes == x.shape else ops.broadcast(x, shape=sizes)


def transpose(x: Value, axes: Iterable[int]) -> Value:
    order = axes_of(axes, x.rank)
    return x if order == list(range(x.rank)) else ops.transpose(x, axes=order)


def move(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    axis = order.pop(axis_of(source, x.rank))
    order.insert(axis_of(destination, x.rank), axis)
    return transpose(x, order)


def per_channel(x: Value, rank: int, axis: int = 1) -> Value:
    """A vector, shaped to broadcast along `axis`."""
    return reshape(x, (x.size, *(1,) * (rank - axis_of(axis, rank) - 1)))


class Span(NamedTuple):
    """A `range` whose start and length may be free."""

    start: int
    length: int
    step: int = 1


def select(x: Value, spans: Mapping[int, range | Span]) -> Value:
    """The positions `spans[axis]` along some of the axes."""
    every = [Span(0, n) for n in x.shape]
    for axis, span in spans.items():
        start, length, step = Span(span.start, len(span), span.step) if isinstance(span, range) else span
        every[axis_of(axis, x.rank)] = Span(
            start if length else 0, length, step if cc.bound(length) > 1 else 1
        )
    if every == [Span(0, n) for n in x.shape]:
        return x
    starts, shape, steps = zip(*every, strict=True)
    return ops.strided_slice(x, starts=starts, steps=steps, shape=shape)


def narrow(x: Value, axis: int, start: int, stop: int) -> Value:
    return select(x, {axis: Span(start, cc.greatest(stop - start, 0))})


def at(x: Value, axis: int, position: int) -> Value:
    return squeeze(narrow(x, axis, position, position + 1), axis)


def step(x: Value, position: int) -> Value:
    """`at(x, 0, position)`, with the position as data, so that a loop's steps share their kernels.

    The position is stored twice because a constant of one element would become part of the code.
    """
    if x.is_constant or x.shape[0] == 1:
        return at(x, 0, position)
    return at(ops.gather(x, cc.constant([position] * 2, DType.INT32), axis=0), 0, 0)


def flip(x: Value, *axes: int) -> Value:
    return select(x, {axis: Span(x.shape[axis] - 1, x.shape[axis], -1) for axis in axes})


def chunks(x: Value, axis: int, count: int) -> list[Value]:
    size, rest = divmod(x.shape[axis], count)
    expect(rest <= 0, f"{x.shape[axis]} elements do not make {count} equal parts")
    return [narrow(x, axis, n * size, (n + 1) * size) for n in range(count)]


def concat(parts: Sequence[Value], axis: int) -> Value:
    expect(len({part.dtype for part in parts}) == 1, "it takes one or more tensors of one type")
    if len(parts) > _MAX_PARTS:
        starts = range(0, len(parts), _MAX_PARTS)
        return concat([concat(parts[n : n + _MAX_PARTS], axis) for n in starts], axis)
    return ops.concat(*parts, axis=axis_of(axis, parts[0].rank)) if parts[1:] else parts[0]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Value, pads: dict[int, tuple[int, int]], fill: Any = 0) -> Value:
    chosen = {axis_of(axis, x.rank): pair for axis, pair in pads.items()}
    pairs = [chosen.get(axis, (0, 0)) for axis in range(x.rank)]
    return ops.pad(x, full((), fill, x.dtype), pads=pairs) if any(map(any, pairs)) else x


def reduce(x: Value, kind: Literal["sum", "prod", "max", "min"], *axes: int) -> Value:
    return ops.reduce(x, kind=kind, axes=sorted(set(axes_of(axes, x.rank))))


def all_of(*conditions: Value) -> Value:
    return functools.reduce(ops.bit_and, conditions)


def argsort(x: Value, axis: int, count: int | None = None, *, descending: bool = False) -> Value:
    last = move(x, axis, -1)
    count = last.shape[-1] if count is None else count
    # Past a free size come elements that sort last, and being later they lose ties.
    fill = x.dtype.limits[0] if descending else math.nan if x.dtype.is_float else x.dtype.limits[1]
    room = max(cc.bound(last.shape[-1]), most := cc.bound(count))
    rows = merge(pad(last, {-1: (0, room - last.shape[-1])}, fill), 0, x.rank - 1)
    order = reshape(ops.argsort(rows, count=most, descending=descending), (*last.shape[:-1], most))
    return move(narrow(order, -1, 0, count), -1, axis)


def put(x: Value, places: Value, updates: Value, kind: str = "set") -> Value:
    """`x` with `updates` at the `places` along its first axis."""
    if not updates.size:
        return x
    rows = merge(x, 1, x.rank)
    news = reshape(updates, (1, places.size, rows.shape[1]))
    result = ops.scatter(unsqueeze(rows, 0), reshape(places, (1, -1, 1)), news, kind=kind)
    return reshape(result, x.shape)


def mean(x: Value, *axes: int) -> Value:
    total = reduce(x, "sum", *axes)
    return total / math.prod(x.shape[axis] for axis in set(axes_of(axes, x.rank)))


def clip(x: Value, low: Any, high: Any) -> Value:
    return ops.minimum(ops.maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return ops.invert(ops.equal(x, x))


def between(x: Value, low: Any, high: Any) -> Value:
    """Whether low <= x <= high."""
    return ops.bit_and(ops.less_equal(low, x), ops.less_equal(x, high))


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`, in the operands' accumulator type."""
    product = ops.matmul(unsqueeze(a, 0) if a.rank == 1 else a, unsqueeze(b, 1) if b.rank == 1 else b)
    return squeeze(product, *[-2] * (a.rank == 1), *[-1] * (b.rank == 1))
