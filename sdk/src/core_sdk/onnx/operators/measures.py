"""The shapes of ragged tensors. Arithmetic on them keeps a bound, so what they size is ragged too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..protos import dtype_of
from ..scope import Call
from ..table import OPERATORS, Deferred
from .indexing import top_k
from .ragged import Ragged, Size, as_tensor, cut, ragged, regrouped, same, sizes_of, whole
from .shapes import slice_

_MONOTONIC: dict[str, tuple[cc.Op, Callable[..., int]]] = {
    "Add": (ops.add, sum),
    "Mul": (ops.mul, math.prod),
    "Min": (ops.minimum, min),
    "Max": (ops.maximum, max),
}
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}


@dataclass(frozen=True)
class Measures(Deferred):
    """A small tensor of sizes, some known only at run time."""

    sizes: tuple[Size, ...]
    shape: cc.Shape
    dtype: DType = DType.INT64

    @property
    def parts(self) -> tuple[Value, ...]:
        return tuple(size.value for size in self.sizes)

    def plain(self, n: Call) -> Value:
        return t.cast(t.reshape(t.stack(self.parts, 0), self.shape), self.dtype)


Ragged.companions, Measures.companions = (Measures,), (Ragged,)


def _measures(sizes: list[Size], shape: cc.Shape, dtype: DType = DType.INT64) -> Value | Measures:
    if all(size.value.is_constant for size in sizes):
        return cc.constant(np.reshape([size.bound for size in sizes], shape), dtype)
    return Measures(tuple(sizes), shape, dtype)


def _sizes(x: Any) -> list[Size] | None:
    """The elements of measures, or of a small constant of integers."""
    if isinstance(x, Measures):
        return list(x.sizes)
    if isinstance(x, Value) and x.is_constant and x.dtype.is_integer and x.size <= 64:
        return [Size.of(number) for number in x.array().ravel().tolist()]
    return None


def _free(sizes: list[Size] | None) -> int | None:
    """The position of the only size that is not constant."""
    free = [axis for axis, size in enumerate(sizes or []) if not size.value.is_constant]
    return free[0] if len(free) == 1 else None


def _combined(op: str, sizes: list[Size]) -> Size:
    primitive, exact = _MONOTONIC[op]
    neutral = {"Add": 0, "Mul": 1}.get(op)
    sizes = [x for x in sizes if not (x.value.is_constant and x.bound == neutral)] or sizes[:1]
    value = functools.reduce(primitive, (size.value for size in sizes))
    return Size(value, exact(size.bound for size in sizes))


@Ragged.rule("Shape")
def shape_of(n: Call, x: Ragged, *, start: int = 0, end: int | None = None) -> Any:
    sizes = x.sizes[start:end]
    return _measures(sizes, (len(sizes),))


@Ragged.rule("Size")
def size_of(n: Call, x: Ragged) -> Any:
    return _measures([_combined("Mul", x.sizes)], ())


@Measures.rule("Gather", "Squeeze", "Unsqueeze", "Concat", "Shape", "Size")
def pick(n: Call, *inputs: Any, **attrs: Any) -> Any:
    """Runs the operator on the elements' numbers, to see where each goes."""
    count = len(inputs) if n.op == "Concat" else 1
    if any(isinstance(x, Deferred) or (x and not x.is_constant) for x in inputs[count:]):
        return NotImplemented
    pool: list[Size] = []
    numbered = []
    for x in inputs[:count]:
        if (sizes := _sizes(x)) is None:
            return NotImplemented
        numbered.append(cc.constant(np.arange(len(pool), len(pool) + len(sizes)).reshape(x.shape)))
        pool += sizes
    y = OPERATORS[n.op](n, *numbered, *inputs[count:], **attrs)
    if n.op in ("Shape", "Size"):
        return y
    return _measures([pool[number] for number in n.numbers(y)], y.shape, inputs[0].dtype)


@Measures.rule("Cast")
def cast(n: Call, x: Measures, *, to: int, **_: Any) -> Any:
    dtype = dtype_of(to)
    fits = dtype.is_integer and all(0 <= size.bound <= dtype.limits[1] for size in x.sizes)
    return Measures(x.sizes, x.shape, dtype) if fits else NotImplemented


@Measures.rule(*_MONOTONIC)
def arithmetic(n: Call, *inputs: Any) -> Any:
    operands = [_sizes(x) or [Size.of(-1)] for x in inputs]
    if any(size.bound < 0 for sizes in operands for size in sizes):
        return NotImplemented
    numbers = np.broadcast_arrays(*(np.arange(math.prod(x.shape)).reshape(x.shape) for x in inputs))
    sizes = [
        _combined(n.op, [operand[i] for operand, i in zip(operands, place, strict=True)])
        for place in zip(*(x.ravel() for x in numbers), strict=True)
    ]
    fits = all(size.bound <= inputs[0].dtype.limits[1] for size in sizes)
    return _measures(sizes, numbers[0].shape, inputs[0].dtype) if fits else NotImplemented


@Measures.rule(*_REDUCTIONS)
def reduce(n: Call, x: Any, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
    if not isinstance(x, Measures) or len(x.shape) != 1 or noop_with_empty_axes:
        return NotImplemented
    if any(size.bound < 0 for size in x.sizes):
        return NotImplemented
    return _measures([_combined(_REDUCTIONS[n.op], list(x.sizes))], (1,) * keepdims, x.dtype)


@Measures.rule("ConstantOfShape")
def constant_of_shape(n: Call, shape: Measures, *, value: Value | None = None) -> Any:
    return expand(n, t.reshape(value or cc.constant(0.0), ()), shape)


@Measures.rule("Expand")
@Ragged.rule("Expand")
def expand(n: Call, x: Any, shape: Any) -> Any:
    if not (wanted := _sizes(shape)):
        return NotImplemented
    x = as_tensor(n, x)
    sizes: list[Size] = []
    for a, b in zip_longest(reversed(sizes_of(x)), reversed(wanted), fillvalue=Size.of(1)):
        ones = [size.value.is_constant and size.bound == 1 for size in (a, b)]
        if not any(ones) and not (a.bound == b.bound and same(a.value, b.value)):
            return NotImplemented
        sizes.insert(0, b if ones[0] else a)
    if (axis := _free(sizes)) is None:
        return NotImplemented
    return ragged(t.broadcast(whole(x), (size.bound for size in sizes)), axis, sizes[axis].value)


@Measures.rule("Range")
def arange(n: Call, start: Any, limit: Any, step: Any, **_: Any) -> Any:
    plain = isinstance(start, Value) and isinstance(step, Value)
    if not plain or cc.scalar(start) != 0 or cc.scalar(step) != 1 or not isinstance(limit, Measures):
        return NotImplemented
    (size,) = limit.sizes
    return ragged(t.iota([size.bound], 0, limit.dtype), 0, size.value)


@Measures.rule("Reshape")
@Ragged.rule("Reshape")
def reshape(n: Call, x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    if not isinstance(x, Ragged):
        return pick(n, x, shape, allowzero=allowzero)
    if not (sizes := _sizes(shape)):
        return NotImplemented
    if not allowzero:
        own = x.sizes
        sizes = [own[a] if s.value.is_constant and not s.bound else s for a, s in enumerate(sizes)]
    bounds, axis = [size.bound for size in sizes], _free(sizes)
    if axis is None and -1 in bounds and all(size.value.is_constant for size in sizes):
        axis = bounds.index(-1)
    elif axis is None or not same(sizes[axis].value, x.size) or bounds[axis] != x.sizes[x.axis].bound:
        return NotImplemented
    known = abs(math.prod(bounds))
    if not known or x.value.size % known:
        return NotImplemented
    return regrouped(x, t.reshape(x.value, bounds), axis)


@Measures.rule("Slice")
@Ragged.rule("Slice")
def slice_of(n: Call, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    given = (starts, ends, axes)  # lists, before opset 10
    starts, ends, axes = (cc.constant(y, DType.INT64) if isinstance(y, list) else y for y in given)
    if isinstance(x, Measures):
        return pick(n, x, starts, ends, axes, steps)
    stops = _sizes(ends)
    if not stops or isinstance(starts, Deferred) or not starts.is_constant:
        return NotImplemented
    firsts = n.numbers(starts)
    chosen = t.axes_of(n.numbers(axes) if axes else range(len(firsts)), x.rank)
    free = {axis for axis, stop in zip(chosen, stops, strict=True) if not stop.value.is_constant}
    (axis, *more) = free | ({x.axis} if isinstance(x, Ragged) else set())
    if more:
        return NotImplemented
    if axis not in chosen:
        return x.holding(slice_(n, x.value, starts, ends, axes, steps))
    i, strides = chosen.index(axis), n.numbers(steps) if steps else [1] * len(firsts)
    if strides[i] != 1 or firsts[i] < 0 or stops[i].bound < 0:
        return NotImplemented
    start, limits = firsts[i], [stop.bound for stop in stops]
    firsts[i], limits[i] = 0, whole(x).shape[axis]
    others = slice_(n, whole(x), *(cc.constant(y, DType.INT64) for y in (firsts, limits, chosen, strides)))
    return cut(Ragged(others, axis, x.size) if isinstance(x, Ragged) else others, axis, start, stops[i])


@Measures.rule("TopK")
@Ragged.rule("TopK")
def top(n: Call, x: Any, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    x = as_tensor(n, x)
    axis = t.axis_of(axis, x.rank)
    (count,) = k.sizes if isinstance(k, Measures) else [Size.of(n.number(k))]
    if isinstance(x, Ragged) and x.axis != axis:
        if not count.value.is_constant:
            return NotImplemented
        found = top_k(n, x.value, count.bound, axis=axis, largest=largest)
        return tuple(Ragged(y, x.axis, x.size) for y in found)
    own, keys = sizes_of(x)[axis], x
    n.require(ops.less_equal(count.value, own.value), "k is greater than the size of the axis")
    if isinstance(x, Ragged):  # what does not count must sort last; being later, it loses ties
        least, greatest = x.value.dtype.limits
        last = math.nan if x.value.dtype.is_float else greatest
        keys = x.filled(least if largest else last)
    found = top_k(n, keys, min(count.bound, own.bound), axis=axis, largest=largest)
    return tuple(ragged(y, axis, count.value) for y in found)
