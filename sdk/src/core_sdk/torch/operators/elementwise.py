"""Arithmetic, logic and casts, with PyTorch's promotion of types."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ...onnx.operators import elementwise as onnx
from ..table import operator

if TYPE_CHECKING:
    from ..scope import Site


def typed(x: Any, dtype: DType) -> Value:
    """A tensor or a number as `dtype`."""
    if not isinstance(x, Value):
        t.expect(not dtype.is_integer or dtype.limits[0] <= x <= dtype.limits[1], f"{x} is no {dtype}")
        with np.errstate(over="ignore"):
            return t.full((), x, dtype)
    if x.dtype.is_float and dtype.is_integer and dtype.size < 4:
        x = t.cast(x, DType.INT32)  # what does not fit wraps
    return t.cast(x, dtype)


def operand(x: Any, dtype: DType) -> Value:
    """What a result of `dtype` is computed from. A number is not rounded to a half type first."""
    wide = DType.FLOAT32 if dtype.is_half else dtype
    return typed(typed(x, dtype) if isinstance(x, Value) and x.rank else x, wide)


def _sign_bit(x: Value) -> Value:
    if x.dtype.is_float:
        x = ops.bitcast(x, dtype=DType(f"int{8 * x.dtype.size}"))
    return t.full(x.shape, False, DType.BOOL) if x.dtype is DType.BOOL else ops.less(x, 0)


def _copy_sign(x: Value, sign: Value) -> Value:
    return ops.where(_sign_bit(sign), ops.negate(ops.absolute(x)), ops.absolute(x))


def _trunc(x: Value) -> Value:
    return ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x)) if x.dtype.is_float else x


def _sign(x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return x
    return t.cast(ops.less(0, x), x.dtype) - t.cast(ops.less(x, 0), x.dtype)


def _logarithm(base: int) -> Callable[[Value], Value]:
    """It is exact at the powers of the base."""

    def formula(x: Value) -> Value:
        y = ops.log(x) / math.log(base)
        return ops.where(ops.equal(ops.power(base, ops.rint(y)), x), ops.rint(y), y)

    return formula


def _atan2(y: Value, x: Value) -> Value:
    high, wide = ops.absolute(y), ops.absolute(x)
    slope = ops.where(ops.equal(high, wide), t.cast(ops.less(0, high), y.dtype), high / wide)
    return _copy_sign(ops.where(_sign_bit(x), math.pi - ops.atan(slope), ops.atan(slope)), y)


def _hypot(a: Value, b: Value) -> Value:
    a, b = ops.absolute(a), ops.absolute(b)
    long = ops.maximum(a, b)
    ratio = ops.where(ops.equal(long, 0), 0, ops.minimum(a, b) / long)
    endless = ops.bit_or(ops.equal(a, math.inf), ops.equal(b, math.inf))
    return ops.where(endless, math.inf, long * ops.sqrt(ratio * ratio + 1))


def _ignoring_nan(extreme: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.where(t.is_nan(a), b, ops.where(t.is_nan(b), a, extreme(a, b)))


def _clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = ops.maximum(x, low) if low else x
    return ops.minimum(x, high) if high else x


def _scaled(x: Value, alpha: Any) -> Value:
    return x if alpha == 1 else x * typed(alpha, x.dtype)


def _round(x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return onnx.FORMULAS["Round"](x)
    scale = 10.0 ** abs(decimals)
    return ops.rint(x * scale) / scale if decimals > 0 else ops.rint(x / scale) * scale


_ALIKE = ("sqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tan", "asin", "acos", "atan")
_SHARED: dict[str, Callable[..., Value]] = {
    **{name: ops.PRIMITIVES[name] for name in (*_ALIKE, "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name.lower(): onnx.FORMULAS[name] for name in ("Abs", "Neg", "Ceil", "Floor", "Reciprocal", "Mul")},
    **{f"bitwise_{name.lower()}": onnx.FORMULAS[name] for name in ("And", "Or", "Xor", "Not")},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "minimum": ops.minimum,
    "maximum": ops.maximum,
    "fmin": _ignoring_nan(ops.minimum),
    "fmax": _ignoring_nan(ops.maximum),
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "exp2": lambda x: ops.power(2, x),
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "atan2": _atan2,
    "hypot": _hypot,
    "sign": _sign,
    "trunc": _trunc,
    "round": _round,
}
_FORMULAS: dict[str, Callable[..., Value]] = {
    **_SHARED,
    **{f"prims.{name}": formula for name, formula in _SHARED.items()},
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "gelu": onnx.ACTIVATIONS["Gelu"],
    "ldexp": lambda x, power: x * ops.power(2, power),
    "angle": lambda x: ops.where(t.is_nan(x), x, t.cast(ops.less(x, 0), x.dtype) * math.pi),
    "clamp": _clamp,
    "hardtanh": _clamp,
    "copysign": _copy_sign,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), ops.shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), ops.shift_right),
}
_COMPARISONS: dict[str, Callable[..., Value]] = {
    "eq": ops.equal,
    "ne": lambda a, b: ops.invert(ops.equal(a, b)),
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": onnx.FORMULAS["Greater"],
    "ge": onnx.FORMULAS["GreaterOrEqual"],
}


@operator(*_FORMULAS)
def formula(n: Site, *operands: Any, **options: Any) -> Value:
    return _FORMULAS[n.op](*(None if x is None else operand(x, n.dtype) for x in operands), **options)


@operator(*_COMPARISONS, *(f"prims.{name}" for name in _COMPARISONS))
def compare(n: Site, a: Any, b: Any) -> Value:
    common = n.promoted(0, 1)
    return _COMPARISONS[n.op](typed(a, common), typed(b, common))


@operator("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(n: Site, *operands: Value) -> Value:
    return _SHARED[n.op.replace("logical", "bitwise")](*(t.cast(x, DType.BOOL) for x in operands))


@operator("isnan")
def is_nan(n: Site, x: Value) -> Value:
    return t.is_nan(x)


@operator("isinf")
def is_inf(n: Site, x: Value) -> Value:
    return ops.equal(ops.absolute(x), math.inf) if x.dtype.is_float else t.full(x.shape, False, DType.BOOL)


@operator("signbit", "prims.signbit")
def sign_bit(n: Site, x: Value) -> Value:
    return _sign_bit(x)


@operator("where.self", "prims.where")
def where(n: Site, condition: Value, a: Any, b: Any) -> Value:
    return ops.where(t.cast(condition, DType.BOOL), typed(a, n.dtype), typed(b, n.dtype))


def _division(n: Site, a: Any, b: Any) -> tuple[Value, Value]:
    if n.dtype.is_integer:
        n.require(t.cast(operand(b, n.dtype), DType.BOOL), "it divides an integer by zero")
    return operand(a, n.dtype), operand(b, n.dtype)


@operator("div", "true_divide", "prims.div")
def divide(n: Site, a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    return _quotient(n, *_division(n, a, b), rounding_mode)


def _quotient(n: Site, a: Value, b: Value, rounding_mode: str | None) -> Value:
    if rounding_mode != "floor":
        return _trunc(t.widen(t.cast(a / b, n.dtype))) if rounding_mode else a / b
    # The quotient itself may round up to a whole number, as 1 / 0.1 does.
    rest = ops.rem(a, b)
    short = ops.bit_and(t.cast(rest, DType.BOOL), ops.bit_xor(ops.less(rest, 0), ops.less(b, 0)))
    whole = (a - rest) / b - t.cast(short, a.dtype)
    if not a.dtype.is_float:
        return whole
    return ops.where(ops.equal(b, 0), a / b, _copy_sign(ops.rint(whole), a / b))


@operator("floor_divide")
def floor_divide(n: Site, a: Any, b: Any) -> Value:
    return divide(n, a, b, rounding_mode="floor")


@operator("remainder", "fmod", "prims.remainder", "prims.fmod")
def remainder(n: Site, a: Any, b: Any) -> Value:
    if n.dtype.is_half:
        b = typed(b, n.dtype)
    return (ops.rem if n.op == "fmod" else ops.mod)(*_division(n, a, b))


_POWERS: dict[float, Callable[[Value], Value]] = {
    0.5: ops.sqrt,
    -0.5: _SHARED["rsqrt"],
    -1: _SHARED["reciprocal"],
}


@operator("pow", "prims.pow")
def power(n: Site, x: Any, y: Any) -> Value:
    base, exponent = operand(x, n.dtype), operand(y, n.dtype)
    if n.dtype.is_float:
        return _POWERS[y](base) if y in _POWERS else ops.power(base, exponent)
    t.expect(n.dtype.is_integer and (isinstance(y, Value) or y >= 0), "PyTorch has no such power")
    n.require(ops.bit_or(ops.less(exponent, 64), ops.less_equal(ops.absolute(base), 1)), "it overflows")
    return onnx.power(n, base, exponent)


@operator("_to_copy", "prims.convert_element_type")
def convert(n: Site, x: Value, _dtype: Any = None) -> Value:
    return typed(x, n.dtype)


@operator("copy")
def copy(n: Site, _old: Value, new: Any, _non_blocking: bool) -> Value:
    return t.broadcast(typed(new, n.dtype), n.shape)


@operator("_assert_async", "_assert_scalar")
def check(n: Site, condition: Any, message: str = "an assertion fails") -> None:
    if isinstance(condition, Value):
        n.require(t.cast(condition, DType.BOOL), message)
    else:
        n.assume(condition, message)


@operator("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def traced(n: Site, *_facts: Any, **_more: Any) -> None:
    """These only tell the tracer what it may assume."""
