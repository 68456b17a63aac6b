"""64-bit integers as pairs of uint32, for machines that lack them."""

from __future__ import annotations

from typing import NamedTuple

from ..dtypes import DType
from .arith import binary, const, splat, unary, where
from .builder import Builder
from .nodes import Expr

_U32, _I32 = DType.UINT32, DType.INT32
_ZERO = const(0, _U32)


class Pair(NamedTuple):
    low: Expr
    high: Expr

    @property
    def is_negative(self) -> Expr:
        return self.high.cast(_I32) < 0


def extended(x: Expr) -> Pair:
    """An int32 or a uint32."""
    return Pair(x.cast(_U32), (x >> 31).cast(_U32) if x.lo < 0 else _ZERO)


def literal(value: int) -> Pair:
    return Pair(const(value % 2**32, _U32), const((value >> 32) % 2**32, _U32))


def choose(condition: Expr, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.low, b.low), where(condition, a.high, b.high))


def compare(op: str, a: Pair, b: Pair, *, signed: bool) -> Expr:
    if op in ("eq", "ne"):
        return binary(op, (a.low ^ b.low) | (a.high ^ b.high), 0)
    top = _I32 if signed else _U32
    return where(a.high.eq(b.high), binary(op, a.low, b.low), a.high.cast(top) < b.high.cast(top))


def combine(k: Builder, op: str, a: Pair, b: Pair, *, signed: bool) -> Pair:
    """An operation that gives an integer. Only division writes statements."""
    match op:
        case "add":
            low = a.low + b.low
            return Pair(low, a.high + b.high + (low < a.low).cast(_U32))
        case "sub":
            return _subtract(a, b)
        case "mul":
            return Pair(a.low * b.low, _carry(a.low, b.low) + a.low * b.high + a.high * b.low)
        case "min" | "max":
            return choose(compare("lt", a, b, signed=signed), *((a, b) if op == "min" else (b, a)))
        case "shl":
            return _shift_left(a, b.low)
        case "shr":
            return _shift_right(a, b.low, signed)
        case "div" | "rem" if signed:
            result = _divide(k, op, _negated(a.is_negative, a), _negated(b.is_negative, b))
            return _negated(a.is_negative ^ b.is_negative if op == "div" else a.is_negative, result)
        case "div" | "rem":
            return _divide(k, op, a, b)
    return Pair(binary(op, a.low, b.low), binary(op, a.high, b.high))


def _subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - (a.low < b.low).cast(_U32))


def _negated(condition: Expr, x: Pair) -> Pair:
    return choose(condition, _subtract(literal(0), x), x)


def _carry(a: Expr, b: Expr) -> Expr:
    """The high word of a product of words."""
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def _shift_left(x: Pair, count: Expr) -> Pair:
    n = count & 31
    near = Pair(x.low << n, x.high << n | x.low >> 1 >> 31 - n)
    return choose(count < 32, near, Pair(_ZERO, near.low))


def _shift_right(x: Pair, count: Expr, signed: bool) -> Pair:
    n, top = count & 31, x.high.cast(_I32 if signed else _U32)
    near = Pair(x.low >> n | x.high << 1 << 31 - n, (top >> n.cast(top.dtype)).cast(_U32))
    return choose(count < 32, near, Pair(near.high, extended(top).high))


def _divide(k: Builder, op: str, a: Pair, b: Pair) -> Pair:
    """Long division, unsigned. The dividend's bits move into the remainder as the quotient's come in."""
    lanes, one = max(x.lanes for x in (*a, *b)), const(1, _U32)
    b = Pair(k.let(b.low), k.let(b.high))
    state = [k.register(splat(x, lanes)) for x in (*a, _ZERO, _ZERO)]
    bits, rest = Pair(*state[:2]), Pair(*state[2:])
    for _ in k.range(64):
        moved, grown = _shift_left(bits, one), _shift_left(rest, one)
        grown = Pair(k.let(grown.low | bits.high >> 31), k.let(grown.high))
        goes = k.let(rest.is_negative | compare("le", b, grown, signed=False))
        after = (moved.low | goes.cast(_U32), moved.high, *choose(goes, _subtract(grown, b), grown))
        for register, value in zip(state, [k.let(x) for x in after], strict=True):
            k.set(register, value)
    return bits if op == "div" else rest


def to_float(x: Pair, dtype: DType, *, signed: bool) -> Expr:
    """Rounded once: the two terms of the sum are exact."""
    low, high = _negated(x.is_negative, x) if signed else x
    if dtype is DType.FLOAT64:
        size = high.cast(dtype) * 2.0**32 + low.cast(dtype)
    else:
        # Past 48 bits, all that matters of the last 16 is whether any is set.
        large, sticky = high >= 1 << 16, (low & 0xFFFF).ne(0).cast(_U32)
        low, high = choose(large, Pair(high << 16 | low >> 16 | sticky, high >> 16), Pair(low, high))
        size = (high << 8 | low >> 24).cast(dtype) * 2.0**24 + (low & 0xFF_FFFF).cast(dtype)
        size = where(large, size * 2.0**16, size)
    return where(x.is_negative, -size, size) if signed else size


def from_float(x: Expr) -> Pair:
    size = unary("fabs", x)
    high = unary("floor", size * 2.0**-32)
    return _negated(x < 0, Pair((size - high * 2.0**32).cast(_U32), high.cast(_U32)))
