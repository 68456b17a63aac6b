"""Arithmetic on shapes, done while a graph is built: the elements of small tensors, as formulas."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from .. import ir
from ..dtypes import DType
from ..ir import Expr, Index
from ..sizes import FreeSizeError, greatest, is_free, least, span
from . import ops
from .compute import Compute
from .values import Value, constant

_SMALL = 64
_DEPTH = 10
_SCALE = 1 << 10
"""Floats are followed as multiples of one over this, which below `_EXACT` never round."""
_EXACT = 1 << 24

Unknown = Callable[[Value], int | None]


class _UnknownError(Exception):
    """An element that no formula gives."""


class _Scaled(NamedTuple):
    """A float: `steps` over `_SCALE`."""

    steps: int


def sizes_in(value: Value, unknown: Unknown = lambda _: None) -> list[int | None]:
    """Each element of a small tensor of integers, if sizes and constants decide it, or else None.

    `unknown` may give the size for a scalar that they do not decide.
    """
    found = _elements(value, _DEPTH, unknown, {}) if _is_small(value) else [None]
    return [None if isinstance(x, _Scaled) else x for x in found]


def measured(value: Value) -> Value:
    """An equal value that reads no tensor, where sizes and constants decide all its elements."""
    if value.is_constant or not _is_small(value) or value.op is ops.measure:
        return value
    found = _elements(value, _DEPTH, lambda _: None, {})
    numbers = [x.steps if isinstance(x, _Scaled) else x for x in found]
    if None in found or (is_free(*numbers) and not value.dtype.is_integer):
        return value
    if is_free(*numbers):
        return ops.measure(constant(0, value.dtype), sizes=numbers, shape=value.shape)
    elements = [x / _SCALE for x in numbers] if value.dtype.is_float else numbers
    return ops.reshape(constant(elements, value.dtype), shape=value.shape)


def _is_small(value: Value) -> bool:
    return not is_free(*value.shape) and 0 < value.size <= _SMALL


def _elements(value: Value, depth: int, unknown: Unknown, known: dict[Value, list[Any]]) -> list[Any]:
    if value.is_constant:
        return [_number(x, value.dtype) for x in value.array().ravel().tolist()]
    if value.op is ops.measure:
        return list(value.attrs["sizes"])
    if value not in known:
        found: list[Any] = [None] * value.size
        if depth and value.inputs and all(map(_is_small, value.inputs)):
            found = _computed(value, [_elements(x, depth - 1, unknown, known) for x in value.inputs])
        known[value] = [unknown(value)] if found == [None] and value.dtype.is_integer else found
    return known[value]


def _computed(value: Value, operands: list[list[Any]]) -> list[Any]:
    """Follows the op's definition at each index."""
    stand_ins: dict[Expr, Any] = {}

    def tensor(x: Value, elements: list[Any]) -> Compute:
        def element(*index: Expr) -> Expr:
            place = ir.ravel(index, x.shape)
            number = elements[place.lo] if 0 <= place.lo == place.hi < x.size else None
            if type(number) is int:
                return ir.const(number, x.dtype)
            stand_ins[var := ir.Var("x", x.dtype)] = number
            return var

        return Compute(x.shape, element)

    if all(x is None for elements in operands for x in elements):
        return [None] * value.size
    definition = value.define(list(map(tensor, value.inputs, operands)))
    if not isinstance(definition, Compute):
        return [None] * value.size

    def element(index: Index) -> Any:
        terms = [definition.term(index + ir.as_index(r)) for r in _indices(definition.extents)]
        total = reduce(definition.reduction.combine, terms) if definition.reduction else terms[0]
        try:
            return _formula(total, stand_ins)
        except (_UnknownError, FreeSizeError):
            return None

    return [element(ir.as_index(index)) for index in _indices(value.shape)]


def _indices(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, shape)))


def _number(x: float, dtype: DType) -> Any:
    if not dtype.is_float:
        return int(x)
    return _Scaled(int(x * _SCALE)) if abs(x) < _EXACT and (x * _SCALE).is_integer() else None


def _formula(x: Expr, known: dict[Expr, Any]) -> Any:
    if x not in known:
        known[x] = _number(x.value, x.dtype) if isinstance(x, ir.Const) else None
        if isinstance(x, ir.Apply) and not x.dtype.is_half:
            known[x] = _applied(x, known)
    if known[x] is None:
        raise _UnknownError
    return known[x]


def _applied(x: ir.Apply, known: dict[Expr, Any]) -> Any:
    if x.op == "select":
        if ordered := _extreme(x, known):
            return ordered
        return _formula(x.args[1 if _formula(x.args[0], known) else 2], known)
    floats = x.args[0].dtype.is_float
    args = [found.steps if floats else found for found in (_formula(arg, known) for arg in x.args)]
    if x.op == "cast" and floats != x.dtype.is_float:
        result = _truncated(args[0], _SCALE) if floats else args[0] * _SCALE
    elif x.op in ("mul", "div") and floats:
        top, bottom = (args[0] * args[1], _SCALE) if x.op == "mul" else (args[0] * _SCALE, args[1])
        result = top // bottom if bottom and not is_free(bottom) and top % bottom == 0 else None
    else:
        result = _MEANINGS[x.op](*args) if x.op in _MEANINGS else None
    if result is None:
        return None
    lo, hi = span(result)
    if x.dtype.is_float:  # it must have few enough bits
        step = next(n for n in (_SCALE >> n for n in range(11)) if result % n == 0)
        return _Scaled(result) if max(-lo, hi) // step < _EXACT else None
    return result if x.dtype.limits[0] <= lo and hi <= x.dtype.limits[1] else None


def _extreme(x: ir.Apply, known: dict[Expr, Any]) -> _Scaled | None:
    """The IR spells the least or the greatest of two floats as a choice."""
    for op, pick in (("min", least), ("max", greatest)):
        if x.dtype.is_float and x is ir.binary(op, x.args[2], x.args[1]):
            return _Scaled(pick(*(_formula(arg, known).steps for arg in x.args[1:])))
    return None


def _truncated(a: int, b: int) -> int | None:
    return greatest(a, 0) // b - greatest(-a, 0) // b if b and span(b)[0] >= 0 else None


def _remainder(a: int, b: int) -> int | None:
    return a % b if b and min(span(a)[0], span(b)[0]) >= 0 else None


def _equal(a: int, b: int) -> int:
    return int(bool(a <= b) and bool(a >= b)) if (a < b) is not True and (a > b) is not True else 0


_MEANINGS: dict[str, Callable[..., int | None]] = {
    "cast": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _truncated,
    "rem": _remainder,
    "min": least,
    "max": greatest,
    "floor": lambda a: a // _SCALE * _SCALE,
    "ceil": lambda a: (a + _SCALE - 1) // _SCALE * _SCALE,
    "lt": lambda a, b: int(bool(a < b)),
    "le": lambda a, b: int(bool(a <= b)),
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
    "and": operator.and_,
    "or": lambda a, b: int(a) | int(b),
    "xor": lambda a, b: int(a) ^ int(b),
}
