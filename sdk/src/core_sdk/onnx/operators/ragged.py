"""Tensors whose size along one axis depends on data.

Such a tensor is held at its greatest possible size, beside a scalar that says how much of it
counts; the rest holds anything. One program thus serves every size. An operator without a rule here
asks for the size, and is compiled for each that occurs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..ranges import average
from ..scope import Call
from ..table import OPERATORS, Deferred
from .elementwise import POINTWISE
from .reductions import REDUCTIONS, reduced_axes

_MAX_ELEMENTS = 1 << 26
"""Beyond this, the greatest possible size costs more than compiling for the true one."""


class Size(NamedTuple):
    """An int64 scalar, between 0 and `bound` unless it is constant."""

    value: Value
    bound: int

    @classmethod
    def of(cls, number: int) -> Size:
        return cls(cc.constant(number, DType.INT64), number)


@dataclass(frozen=True)
class Ragged(Deferred):
    value: Value
    axis: int
    size: Value

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.value, self.size

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def sizes(self) -> list[Size]:
        sizes = [Size.of(extent) for extent in self.value.shape]
        sizes[self.axis] = Size(self.size, self.value.shape[self.axis])
        return sizes

    @property
    def valid(self) -> Value:
        return ops.less(t.iota(self.value.shape, self.axis), self.size)

    def filled(self, fill: Any) -> Value:
        return ops.where(self.valid, self.value, t.full((), fill, self.value.dtype))

    def holding(self, value: Value, axis: int | None = None) -> Any:
        """Another tensor with this one's run-time size."""
        if value.size > _MAX_ELEMENTS:
            return NotImplemented
        return Ragged(value, self.axis if axis is None else axis, self.size)

    def plain(self, n: Call) -> Value:
        return t.narrow(self.value, self.axis, 0, n.number(self.size))


def ragged(value: Value, axis: int, size: Value) -> Value | Ragged:
    if size.is_constant or not value.shape[axis]:
        return t.narrow(value, axis, 0, size.array().item() if value.shape[axis] else 0)
    return Ragged(value, axis, t.reshape(size, ()))


def whole(x: Any) -> Any:
    return x.value if isinstance(x, Ragged) else x


def sizes_of(x: Value | Ragged) -> list[Size]:
    return x.sizes if isinstance(x, Ragged) else [Size.of(extent) for extent in x.shape]


def as_tensor(n: Call, x: Any) -> Any:
    """A ragged tensor as it is, and any other form plain."""
    return x if isinstance(x, Ragged) else n.plain(x)


def _valid_along(x: Value | Ragged, axis: int) -> Value:
    """Which positions along `axis` count, as a vector."""
    if isinstance(x, Ragged):
        return t.reshape(x.valid, [-1])
    return t.full([x.shape[axis]], True, DType.BOOL)


def true_places(mask: Value) -> tuple[Value, Value]:
    """The positions at which a vector is true, then zeros; and how many they are."""
    if not mask.size:
        return t.full([0], 0, DType.INT64), cc.constant(0, DType.INT64)
    counts = ops.scan(t.cast(mask, DType.INT64), kind="sum", axis=0)
    slots = ops.where(mask, counts - 1, mask.size)
    places = t.put(t.full([mask.size + 1], 0, DType.INT64), slots, t.iota(mask.shape, 0))
    return t.narrow(places, 0, 0, mask.size), t.at(counts, 0, mask.size - 1)


def same(a: Value, b: Value, depth: int = 12) -> bool:
    """Whether two values are evidently equal."""
    if a is b or a.shape != b.shape:
        return a is b
    if a.is_constant and b.is_constant:
        return np.array_equal(a.array(), b.array())
    alike = (a.op, a.attrs, len(a.inputs)) == (b.op, b.attrs, len(b.inputs))
    pairs = zip(a.inputs, b.inputs, strict=False)
    return bool(depth and alike and a.inputs) and all(same(x, y, depth - 1) for x, y in pairs)


def _equal_sizes(n: Call, a: Value, b: Value) -> bool:
    """Asked of the run if it is not evident: that has two answers, where a size has many."""
    return same(a, b) or bool(n.number(ops.equal(a, b)))


def _aligned(n: Call, inputs: Sequence[Any]) -> Ragged | None:
    """One of the ragged inputs, if they all have one size, on one axis counted from the last."""
    first, *rest = (x for x in inputs if isinstance(x, Ragged))
    back, room = first.axis - first.rank, first.value.shape[first.axis]
    fit = all(x.axis - x.rank == back and x.value.shape[back] == room for x in rest)
    return first if fit and all(_equal_sizes(n, x.size, first.size) for x in rest) else None


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rule that applies when only the first input is ragged."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        def apply(n: Call, x: Any, *others: Any, **attrs: Any) -> Any:
            if any(isinstance(other, Ragged) for other in others):
                return NotImplemented
            return rule(n, x, *others, **attrs)

        Ragged.rule(*names)(apply)
        return rule

    return register


def _ordinary(n: Call, *inputs: Any, **attrs: Any) -> Any:
    return OPERATORS[n.op](n, *(n.plain(whole(x)) for x in inputs), **attrs)


def _axis_after(x: Ragged, removed: Sequence[int]) -> int:
    return x.axis - sum(axis < x.axis for axis in removed)


@Ragged.rule(*POINTWISE - {"CastLike"})
def pointwise(n: Call, *inputs: Any, **attrs: Any) -> Any:
    inputs = tuple(as_tensor(n, x) for x in inputs)
    if not (x := _aligned(n, inputs)):
        return NotImplemented
    back = x.axis - x.rank
    if any(isinstance(y, Value) and y.shape[back:][:1] != (1,) and y.rank >= -back for y in inputs):
        return NotImplemented
    y = _ordinary(n, *inputs, **attrs)
    return x.holding(y, y.rank + back)


@Ragged.rule("CastLike")
def cast_like(n: Call, x: Any, like: Any, **attrs: Any) -> Any:
    y = _ordinary(n, x, like, **attrs)
    return x.holding(y) if isinstance(x, Ragged) else y


@_rule("Transpose")
def transpose(n: Call, x: Ragged, *, perm: list[int] | None = None) -> Any:
    order = perm or list(reversed(range(x.rank)))
    return x.holding(t.transpose(x.value, order), order.index(x.axis))


@_rule("Squeeze")
def squeeze(n: Call, x: Ragged, axes: Any = None) -> Any:
    if axes is None or x.axis in (gone := t.axes_of(n.numbers(axes), x.rank)):
        return NotImplemented
    return x.holding(t.squeeze(x.value, *gone), _axis_after(x, gone))


@_rule("Unsqueeze")
def unsqueeze(n: Call, x: Ragged, axes: Any) -> Any:
    y = t.unsqueeze(x.value, *n.numbers(axes))
    new = t.axes_of(n.numbers(axes), y.rank)
    return x.holding(y, [axis for axis in range(y.rank) if axis not in new][x.axis])


@_rule("Flatten")
def flatten(n: Call, x: Ragged, *, axis: int) -> Any:
    y = _ordinary(n, x, axis=axis)
    return regrouped(x, y, int(x.axis >= (axis + x.rank if axis < 0 else axis)))


def regrouped(x: Ragged, y: Value, axis: int) -> Any:
    """A reshape `y` of the whole of `x`, if what counts is still the start of its `axis`."""
    before, after = (math.prod(v.shape[a + 1 :]) for v, a in ((x.value, x.axis), (y, axis)))
    if math.prod(x.value.shape[: x.axis]) != math.prod(y.shape[:axis]) or not after or before % after:
        return NotImplemented
    return Ragged(y, axis, x.size * (before // after) if before != after else x.size)


@_rule("Split", "Softmax", "LogSoftmax", "LpNormalization", "ArgMax", "ArgMin")
def along_another_axis(n: Call, x: Ragged, *others: Any, axis: int, **attrs: Any) -> Any:
    axis = t.axis_of(axis, x.rank)
    if axis == x.axis or ("Softmax" in n.op and n.opset < 13 and axis < x.axis):
        return NotImplemented
    results = _ordinary(n, x, *others, axis=axis, **attrs)
    kept = x.axis if attrs.get("keepdims", 1) else _axis_after(x, [axis])
    return tuple(Ragged(y, kept, x.size) for y in (results if n.op == "Split" else [results]))


@_rule(
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "Gemm", "MatMul"),
)
def item_by_item(n: Call, x: Ragged, *others: Any, **attrs: Any) -> Any:
    mixes = attrs.get("transa") or n.outputs > 1 or x.rank < 2
    if x.axis or mixes or (n.op == "MatMul" and n.plain(others[0]).rank > 2):
        return NotImplemented
    if n.op == "Gemm" and any(math.prod(n.plain(bias).shape[:-1]) > 1 for bias in others[1:] if bias):
        return NotImplemented
    y = _ordinary(n, x, *others, **attrs)
    return x.holding(y[0] if isinstance(y, tuple) else y)


@Ragged.rule("RoiAlign")
def roi_align(n: Call, x: Any, rois: Any, images: Any, **attrs: Any) -> Any:
    if isinstance(x, Ragged) or not all(isinstance(y, Ragged) and not y.axis for y in (rois, images)):
        return NotImplemented
    if rois.value.shape[0] != images.value.shape[0] or not _equal_sizes(n, rois.size, images.size):
        return NotImplemented
    return rois.holding(_ordinary(n, x, rois.filled(0), images.filled(0), **attrs))


@_rule(*REDUCTIONS)
def reduce(n: Call, x: Ragged, axes: Any = None, **attrs: Any) -> Any:
    over = reduced_axes(n, x.rank, axes, attrs.get("noop_with_empty_axes", 0))
    if x.axis not in over:
        kept = x.axis if attrs["keepdims"] else _axis_after(x, over)
        return x.holding(_ordinary(n, x, axes, **attrs), kept)
    dtype = x.value.dtype
    if n.op == "ReduceMean":
        count = x.size * math.prod(x.value.shape[axis] for axis in over if axis != x.axis)
        mean = average(x.filled(0), count, *over)
        return mean if attrs["keepdims"] else t.squeeze(mean, *over)
    least, greatest = dtype.limits
    neutral = {"ReduceProd": 1, "ReduceMax": least, "ReduceLogSumExp": least, "ReduceMin": greatest}
    return _ordinary(n, x.filled(neutral.get(n.op, 0)), axes, **attrs)


@Ragged.rule("Concat")
def concat(n: Call, *parts: Any, axis: int) -> Any:
    parts = tuple(as_tensor(n, x) for x in parts)
    parts = tuple(x for x in parts if whole(x).shape != (0,))
    axis = t.axis_of(axis, parts[0].rank)
    if all(x.axis == axis for x in parts if isinstance(x, Ragged)):
        if len(parts) == 1:
            return parts[0]
        places, _ = true_places(t.concat([_valid_along(x, axis) for x in parts], 0))
        sizes = [x.size if isinstance(x, Ragged) else Size.of(x.shape[axis]).value for x in parts]
        joined = ops.gather(t.concat([whole(x) for x in parts], axis), places, axis=axis)
        return ragged(joined, axis, t.reduce(t.stack(sizes, 0), "sum", 0))
    if not all(isinstance(x, Ragged) for x in parts) or not (x := _aligned(n, parts)):
        return NotImplemented
    return x.holding(t.concat([whole(part) for part in parts], axis))


def _positions(n: Call, indices: Value | Ragged, sizes: Sequence[Size]) -> Value:
    """Tuples of indices along the last axis, checked where they count, and counted from the start."""
    extents = t.stack([size.value for size in sizes], 0)
    given = t.cast(whole(indices), DType.INT64)
    inside = t.between(given, ops.negate(extents), extents - 1)
    spare = ops.invert(indices.valid) if isinstance(indices, Ragged) else cc.constant(False)
    n.require(ops.bit_or(inside, spare), "an index is out of range")
    return ops.where(spare, 0, ops.where(ops.less(given, 0), given + extents, given))


@Ragged.rule("Gather")
def gather(n: Call, x: Any, indices: Any, *, axis: int) -> Any:
    x, indices = as_tensor(n, x), as_tensor(n, indices)
    axis = t.axis_of(axis, x.rank)
    if not whole(x).shape[axis]:
        return NotImplemented
    if isinstance(x, Ragged) and x.axis != axis:
        if isinstance(indices, Ragged):
            return NotImplemented
        kept = x.axis + (indices.rank - 1) * (axis < x.axis)
        return x.holding(_ordinary(n, x, indices, axis=axis), kept)
    places = t.reshape(_positions(n, indices, [sizes_of(x)[axis]]), whole(indices).shape)
    y = ops.gather(whole(x), places, axis=axis)
    return indices.holding(y, axis + indices.axis) if isinstance(indices, Ragged) else y


def _flat_places(n: Call, x: Value | Ragged, indices: Ragged) -> Value:
    count = indices.value.shape[-1]
    strides = [math.prod(whole(x).shape[axis + 1 : count]) for axis in range(count)]
    places = _positions(n, indices, sizes_of(x)[:count]) * cc.constant(strides, DType.INT64)
    return t.squeeze(t.reduce(places, "sum", -1), -1)


@Ragged.rule("GatherND")
def gather_nd(n: Call, x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    if batch_dims or not isinstance(indices, Ragged) or indices.axis == indices.rank - 1:
        return NotImplemented
    x, count = as_tensor(n, x), indices.value.shape[-1]
    if (isinstance(x, Ragged) and x.axis >= count) or not whole(x).size:
        return NotImplemented
    return indices.holding(ops.gather(t.merge(whole(x), 0, count), _flat_places(n, x, indices), axis=0))


@Ragged.rule("ScatterND")
def scatter_nd(n: Call, x: Any, indices: Any, updates: Any, **attrs: Any) -> Any:
    """What does not count is written to a spare row."""
    if not isinstance(x, Value) or not isinstance(indices, Ragged) or not isinstance(updates, Ragged):
        return NotImplemented
    fits = updates.value.shape[: indices.rank - 1] == indices.value.shape[:-1]
    if not fits or indices.axis != updates.axis or indices.axis == indices.rank - 1:
        return NotImplemented
    n.require(ops.equal(indices.size, updates.size), "each index needs one update")
    rows = t.merge(x, 0, indices.value.shape[-1])
    places = t.unsqueeze(_flat_places(n, x, indices), -1)
    places = ops.where(indices.valid, places, rows.shape[0])
    y = _ordinary(n, t.pad(rows, {0: (0, 1)}), places, updates, **attrs)
    return t.reshape(t.narrow(y, 0, 0, rows.shape[0]), x.shape)


def cut(x: Value | Ragged, axis: int, start: int, stop: Size) -> Value | Ragged:
    """Elements from `start` up to `stop`, or to the end, along an axis that is or becomes ragged."""
    own = sizes_of(x)[axis]
    kept = t.narrow(whole(x), axis, start, max(min(own.bound, stop.bound), start))
    beyond = stop.value.is_constant and stop.bound >= own.bound
    size = own.value if beyond else ops.minimum(own.value, stop.value)
    return ragged(kept, axis, ops.maximum(size - start, 0) if start else size)
