"""Shorter sequences, with the same results, for the rounding and saturation that end a quantised layer."""

from typing import NamedTuple

from core_compiler import DType, ir
from core_compiler.ir import Expr

_MAGIC = 1.5 * 2**23
"""Adding this to a small float leaves the nearest whole number in the low bits of the sum."""


class _Quantised(NamedTuple):
    """The byte rint(clamped) + zero."""

    clamped: Expr
    zero: int


def _constant_in(x: Expr, op: str) -> tuple[Expr, int | None]:
    """(y, c) if `x` is the "add", "min" or "max" of y and a small whole number c, and else (x, None)."""
    match x:
        case ir.Apply(op="add", args=[y, ir.Const() as c]) if op == "add":
            pass
        case ir.Apply(op="select", args=[_, ir.Const() as c, y]) if op != "add" and ir.binary(op, y, c) is x:
            pass
        case _:
            return x, None
    return (y, int(c.value)) if c.value in range(-255, 256) else (x, None)


def _quantised(x: Expr) -> _Quantised | None:
    if not (isinstance(x, ir.Apply) and x.op == "cast" and x.dtype in (DType.UINT8, DType.INT8)):
        return None
    y, high = _constant_in(x.args[0], "min")
    y, low = _constant_in(y, "max")
    y, zero = _constant_in(y, "add")
    if low is None or high is None or not x.dtype.limits[0] <= low <= high <= x.dtype.limits[1]:
        return None
    if not (isinstance(y, ir.Apply) and y.op == "rint" and y.dtype is DType.FLOAT32):
        return None
    return _Quantised(ir.clamp(y.args[0], low - (zero or 0), high - (zero or 0)), zero or 0)


def quicken_rounding(value: Expr) -> Expr:
    """An equal expression for a stored byte."""
    value = ir.rewrite(value, _skip_byte)
    if not (found := _quantised(value)):
        return value
    return (ir.bitcast(found.clamped + _MAGIC, DType.INT32) + found.zero).cast(value.dtype)


def rint(x: Expr) -> Expr:
    """Of a float32, by arithmetic: from 2 ** 23 on, every float is whole."""
    size, sign = ir.unary("fabs", x), ir.bitcast(x, DType.UINT32) & 1 << 31
    whole = ir.where(size < 2.0**23, size + 2.0**23 - 2.0**23, size)
    return ir.bitcast(ir.bitcast(whole, DType.UINT32) | sign, DType.FLOAT32)


def _skip_byte(x: Expr) -> Expr:
    """A value that is quantised and at once widened again, as before an addition, can stay a float."""
    if isinstance(x, ir.Apply) and x.op == "cast" and x.dtype is DType.FLOAT32:
        y, offset = _constant_in(x.args[0], "add")
        if isinstance(y, ir.Apply) and y.op == "cast" and y.dtype is DType.INT32:
            y = y.args[0]
        elif offset is not None:
            return x
        if found := _quantised(y):
            return ir.unary("rint", found.clamped) + (found.zero + (offset or 0))
    return x
