"""Elementwise ops. Operands broadcast as in NumPy, and must have one dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ... import ir
from ...dtypes import DType
from ...ir import Expr, Tensor
from ..compute import Compute
from ..values import PRIMITIVES, Op, Role
from .base import broadcast_index, broadcast_shape, require


def _elementwise(name: str, function: Callable[..., Expr]) -> Op:
    def define(*inputs: Tensor, **attrs: Any) -> Compute:
        return Compute(
            broadcast_shape(*(x.shape for x in inputs)),
            lambda *i: function(*(x[broadcast_index(i, x.shape)] for x in inputs), **attrs),
        )

    return PRIMITIVES.setdefault(name, Op(name, define, Role.ELEMENTWISE))


def _divide(op: str, a: Expr, b: Expr) -> Expr:
    """Truncating "div" or "rem". Where integer division would trap, it gives 0 or wraps."""
    if a.dtype.is_float or b.lo > 0:
        return ir.binary(op, a, b)
    result = ir.binary(op, a, ir.where(b.eq(0) | b.eq(-1) if b.dtype.is_signed else b.eq(0), 1, b))
    if op == "div":
        result = ir.where(b.eq(0), 0, ir.where(b.eq(-1), -a, result) if b.dtype.is_signed else result)
    return result


def _modulo(a: Expr, b: Expr) -> Expr:
    """The remainder that takes the divisor's sign."""
    rest = _divide("rem", a, b)
    moved = ir.where(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    if not a.dtype.is_float:
        return moved
    return ir.where(rest.eq(0), ir.where(b < 0, ir.const(-0.0, a.dtype), 0), moved)


def _shift(op: str, a: Expr, b: Expr) -> Expr:
    bits = a.dtype.size * 8
    beyond = a >> (bits - 1) if op == "shr" and a.dtype.is_signed else 0
    return ir.where((b >= 0) & (b < bits), ir.binary(op, a, b & (bits - 1)), beyond)


def _absolute(x: Expr) -> Expr:
    return ir.unary("fabs", x) if x.dtype.is_float else ir.where(x < 0, -x, x)


def _bitcast(x: Expr, *, dtype: DType) -> Expr:
    require(DType(dtype).size == x.dtype.size, f"{dtype} is of another size")
    return ir.bitcast(x, dtype)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + ir.unary("exp", -x))


def _gelu(x: Expr) -> Expr:
    return x * ir.fma(ir.unary("erf", x * 0.5**0.5), 0.5, 0.5)


def _widened(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A formula of several steps that rounds a half type once."""
    return lambda x: function(x.cast(DType.FLOAT32)).cast(x.dtype) if x.dtype.is_half else function(x)


def _math(name: str) -> Op:
    return _elementwise(name, partial(ir.unary, name))


def _binary(name: str, op: str | None = None) -> Op:
    return _elementwise(name, partial(ir.binary, op or name))


add, sub, mul, power = _binary("add"), _binary("sub"), _binary("mul"), _binary("power", "pow")
div = _elementwise("div", partial(_divide, "div"))
rem = _elementwise("rem", partial(_divide, "rem"))
mod = _elementwise("mod", _modulo)
minimum, maximum = _binary("minimum", "min"), _binary("maximum", "max")
less, less_equal, equal = _binary("less", "lt"), _binary("less_equal", "le"), _binary("equal", "eq")
bit_and, bit_or, bit_xor = (_binary("bit_and", "and"), _binary("bit_or", "or"), _binary("bit_xor", "xor"))
shift_left = _elementwise("shift_left", partial(_shift, "shl"))
shift_right = _elementwise("shift_right", partial(_shift, "shr"))
where = _elementwise("where", ir.where)

copy = _elementwise("copy", lambda x: x)
cast = _elementwise("cast", lambda x, *, dtype: x.cast(dtype))
bitcast = _elementwise("bitcast", _bitcast)
invert = _elementwise("invert", lambda x: ~x)
negate = _elementwise("negate", lambda x: -x)
absolute = _elementwise("absolute", _absolute)
relu = _elementwise("relu", lambda x: ir.maximum(x, 0))
sigmoid = _elementwise("sigmoid", _widened(_sigmoid))
gelu = _elementwise("gelu", _widened(_gelu))

sqrt, floor, ceil, rint, erf = map(_math, ("sqrt", "floor", "ceil", "rint", "erf"))
exp, expm1, log, log1p = map(_math, ("exp", "expm1", "log", "log1p"))
sin, cos, tan, asin, acos, atan = map(_math, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_math, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
