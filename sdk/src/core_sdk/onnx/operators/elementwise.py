"""Arithmetic, logic, activations and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..protos import dtype_of
from ..ranges import as_real, saturated
from ..scope import Call
from ..table import operator


def _hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return t.clip(x * alpha + beta, 0, 1)


def _softplus(x: Value) -> Value:
    return ops.relu(x) + ops.log1p(ops.exp(ops.negate(ops.absolute(x))))


def _below_zero(x: Value, instead: Value) -> Value:
    return ops.where(ops.less(x, 0), instead, x)


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return ops.gelu(x)
    t.expect(approximate == "tanh", f"there is no approximation {approximate!r}")
    return x * ops.sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))


def _sign(x: Value) -> Value:
    negative = _below_zero(x, t.full((), -1, x.dtype))
    return ops.where(ops.less(0, x), 1, negative)


def _total(*terms: Value) -> Value:
    return functools.reduce(ops.add, map(t.widen, terms))


def _shrink(x: Value, lambd: float, bias: float) -> Value:
    y = as_real(x)
    y = ops.where(ops.less(y, -lambd), y + bias, ops.where(ops.less(lambd, y), y - bias, 0))
    return saturated(y, x.dtype)


def _whole(rounding: cc.Op) -> Callable[[Value], Value]:
    return lambda x: rounding(x) if x.dtype.is_float else x


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "Celu": lambda x, alpha: _below_zero(x, ops.expm1(x / alpha) * alpha),
    "Elu": lambda x, alpha=1.0: _below_zero(x, ops.expm1(x) * alpha),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x: x * _hard_sigmoid(x),
    "LeakyRelu": lambda x, alpha=0.01: _below_zero(x, x * alpha),
    "Mish": lambda x: x * ops.tanh(_softplus(x)),
    "Selu": lambda x, alpha, gamma: _below_zero(x, ops.expm1(x) * alpha) * gamma,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (ops.absolute(x) + 1),
    "Swish": lambda x, alpha: x * ops.sigmoid(x * alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(ops.less(alpha, x), x, 0),
}

FORMULAS: dict[str, Callable[..., Value]] = {
    **{
        name.capitalize(): ops.PRIMITIVES[name]
        for name in (
            *("add", "sub", "mul", "div", "equal", "less", "where", "relu", "sigmoid", "sqrt"),
            *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
    **dict.fromkeys(("And", "BitwiseAnd"), ops.bit_and),
    **dict.fromkeys(("Or", "BitwiseOr"), ops.bit_or),
    **dict.fromkeys(("Xor", "BitwiseXor"), ops.bit_xor),
    **dict.fromkeys(("Not", "BitwiseNot"), ops.invert),
    "Abs": ops.absolute,
    "Neg": ops.negate,
    "Sign": _sign,
    "Ceil": _whole(ops.ceil),
    "Floor": _whole(ops.floor),
    "Round": _whole(ops.rint),
    "Erf": lambda x: t.cast(ops.erf(x if x.dtype.is_float else t.cast(x, DType.FLOAT32)), x.dtype),
    "Reciprocal": lambda x: 1 / x,
    "IsNaN": t.is_nan,
    "LessOrEqual": ops.less_equal,
    "Greater": lambda a, b: ops.less(b, a),
    "GreaterOrEqual": lambda a, b: ops.less_equal(b, a),
    "Min": lambda *xs: functools.reduce(ops.minimum, xs),
    "Max": lambda *xs: functools.reduce(ops.maximum, xs),
    "Sum": lambda *xs: t.cast(_total(*xs), xs[0].dtype),
    "Mean": lambda *xs: t.cast(_total(*xs) / len(xs), xs[0].dtype),
    "Shrink": _shrink,
    "PRelu": lambda x, slope: _below_zero(x, x * slope),
    "Mod": lambda a, b, fmod=0: (ops.rem if fmod else ops.mod)(a, b),
    "BitShift": lambda a, b, direction: ops.PRIMITIVES[f"shift_{direction.lower()}"](a, b),
    "Cast": lambda x, to, saturate=1, round_mode="": t.cast(x, dtype_of(to)),
    "CastLike": lambda x, like, saturate=1, round_mode="": t.cast(x, like.dtype),
}

for _name, _formula in (FORMULAS | ACTIVATIONS).items():
    operator(_name, wide=_name in ACTIVATIONS)(
        lambda n, *inputs, formula=_formula, **attrs: formula(*inputs, **attrs)
    )


@operator("IsInf")
def is_inf(n: Call, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    found = t.full(x.shape, False, DType.BOOL)
    for wanted, infinity in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        if wanted:
            found = ops.bit_or(found, ops.equal(x, infinity))
    return found


@operator("Clip")
def clip(n: Call, x: Value, min: Value | float | None = None, max: Value | None = None) -> Value:
    for bound, limit in ((min, ops.maximum), (max, ops.minimum)):
        if bound is not None:
            x = limit(x, t.reshape(bound, ()) if isinstance(bound, Value) else bound)
    return x


def _is_float32(x: Value) -> bool:
    """Whether it is a constant that float32 holds exactly."""
    return x.is_constant and bool((t.cast(x, DType.FLOAT32).array() == x.array()).all())


@operator("Pow")
def power(n: Call, x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        wide = y.dtype if y.dtype is DType.FLOAT64 and not _is_float32(y) else t.widen(x).dtype
        return t.cast(ops.power(t.cast(x, wide), t.cast(y, wide)), x.dtype)
    if y.dtype.is_float:
        return t.cast(ops.power(t.cast(x, DType.FLOAT64), t.cast(y, DType.FLOAT64)), x.dtype)
    # By squaring, which is exact. An exponent of 64 or more leaves only 0, 1 and -1 in range.
    exponent = ops.absolute(y)
    exponent = ops.where(ops.less(exponent, 64), exponent, ops.bit_and(exponent, 1) + 62)
    result, square = t.full(np.broadcast_shapes(x.shape, y.shape), 1, x.dtype), x
    for bit in range(6):
        result = ops.where(ops.equal(ops.bit_and(exponent, 1 << bit), 0), result, result * square)
        square = square * square
    return ops.where(ops.bit_and(ops.less(y, 0), ops.less(1, ops.absolute(x))), 0, result)


@operator("Dropout")
def dropout(
    n: Call, x: Value, ratio: Value | float | None = None, training: Value | None = None, **_: int
) -> tuple[Value, Value]:
    if training and (ratio is None or not (training.is_constant and not n.number(training))):
        idle = ops.invert(training)
        idle = ops.bit_or(idle, ops.equal(ratio, 0)) if ratio else idle
        n.require(idle, "dropping at random is for training; export the model for inference")
    return x, t.full(x.shape, 1, DType.BOOL if n.opset >= 10 else x.dtype)


@operator("BitCast")
def bitcast(n: Call, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    bits = t.cast(x, DType.UINT8) if x.dtype is DType.BOOL else x
    return t.cast(ops.bitcast(bits, dtype=DType.UINT8 if dtype is DType.BOOL else dtype), dtype)


POINTWISE = frozenset({*FORMULAS, *ACTIVATIONS, "BitCast", "Clip", "IsInf", "Pow"})
"""The operators whose inputs broadcast together, and meet only at one index."""
