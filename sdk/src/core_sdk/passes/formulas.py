"""Layer and RMS normalisation, softmax and GELU, however their products are bracketed."""

import math
from collections.abc import Mapping

import core_compiler as cc
from core_compiler import Value, ops


def uncast(x: Value) -> Value:
    """`x` before the casts that take a half type to float32 and back."""
    while x.op is ops.cast and {y.dtype.accumulator for y in (x, *x.inputs)} == {cc.DType.FLOAT32}:
        x = x.inputs[0]
    return x


def unscaled(x: Value) -> tuple[Value, float]:
    """`x` as a tensor times a number."""
    x = uncast(x)
    if x.op in (ops.mul, ops.div) and x.dtype.is_float and x.inputs[0].shape == x.shape:
        number = cc.scalar(x.inputs[1])
        if number and math.isfinite(number):
            source, factor = unscaled(x.inputs[0])
            return source, factor * number if x.op is ops.mul else factor / number
    return x, 1.0


def _close(number: float, expected: float, dtype: cc.DType) -> bool:
    """Whether they differ by no more than rounding to `dtype` explains."""
    return math.isclose(number, expected, rel_tol={2: 2e-3, 4: 2e-7, 8: 1e-15}[dtype.size])


def _like(result: Value, value: Value) -> Value | None:
    if result.shape != value.shape:
        return None
    return result if result.dtype is value.dtype else ops.cast(result, dtype=value.dtype)


def _averaged(x: Value) -> tuple[Value, cc.Shape] | None:
    """The tensor and the axes of which `x` is the mean."""
    total, factor = unscaled(x)
    if not (summed := _reduced(total, "sum")) or not total.dtype.is_float:
        return None
    count = math.prod(summed[0].shape[axis] for axis in summed[1])
    return summed if _close(factor * count, 1, total.dtype) else None


def _under_root(divisor: Value, inverted: bool) -> Value | None:
    """What `divisor` is the square root of, or if `inverted` one over that."""
    x = uncast(divisor)
    if not inverted:
        return uncast(x.inputs[0]) if x.op is ops.sqrt else None
    if x.op is ops.power and cc.scalar(x.inputs[1]) == -0.5:
        return uncast(x.inputs[0])
    reciprocal = x.op is ops.div and cc.scalar(x.inputs[0]) == 1
    return _under_root(x.inputs[1], False) if reciprocal else None


def match_normalize(value: Value, _: Mapping[Value, int]) -> Value | None:
    """y / sqrt(mean(y * y) + epsilon), where y is x or x - mean(x)."""
    if value.op not in (ops.mul, ops.div):
        return None
    orders = (value.inputs, value.inputs[::-1]) if value.op is ops.mul else (value.inputs,)
    for numerator, divisor in orders:
        y, padded = uncast(numerator), _under_root(divisor, value.op is ops.mul)
        if not padded or padded.op is not ops.add:
            continue
        epsilon, averaged = cc.scalar(padded.inputs[1]), _averaged(padded.inputs[0])
        if epsilon is None or not averaged:
            continue
        square, axes = averaged
        if square.op is not ops.mul or any(uncast(factor) is not y for factor in square.inputs):
            continue
        center = y.op is ops.sub and _averaged(y.inputs[1]) == (uncast(y.inputs[0]), axes)
        x = ops.cast(y.inputs[0] if center else y, dtype=value.dtype)
        return _like(ops.normalize(x, axes=axes, epsilon=epsilon, center=center), value)
    return None


def _reduced(x: Value, kind: str) -> tuple[Value, cc.Shape] | None:
    x = uncast(x)
    is_kind = x.op is ops.reduce and x.attrs["kind"] == kind
    return (uncast(x.inputs[0]), x.attrs["axes"]) if is_kind else None


def match_softmax(value: Value, _: Mapping[Value, int]) -> Value | None:
    """exp(y) / sum(exp(y)), or y - log(sum(exp(y))), where y is x - max(x)."""
    if value.op not in (ops.div, ops.sub):
        return None
    first, total = map(uncast, value.inputs)
    if log := value.op is ops.sub:
        if total.op is not ops.log:
            return None
        total = total.inputs[0]
    if not (summed := _reduced(total, "sum")) or summed[0].op is not ops.exp:
        return None
    (powers, axes), y = summed, uncast(summed[0].inputs[0])
    if first is not (y if log else powers) or y.op is not ops.sub or len(axes) != 1:
        return None
    if _reduced(y.inputs[1], "max") != (uncast(y.inputs[0]), axes):
        return None
    return _like(ops.softmax(y.inputs[0], axis=axes[0], log=log), value)


def match_gelu(value: Value, _: Mapping[Value, int]) -> Value | None:
    """x * (erf(x / sqrt(2)) + 1) / 2."""
    product, outer = unscaled(value)
    if product.op is not ops.mul or not value.dtype.is_float:
        return None
    factors = [unscaled(factor) for factor in product.inputs]
    for (x, left), (gate, right) in (factors, factors[::-1]):
        if outer * left * right != 0.5 or gate.op is not ops.add or cc.scalar(gate.inputs[1]) != 1:
            continue
        if (erf := uncast(gate.inputs[0])).op is ops.erf:
            source, inner = unscaled(erf.inputs[0])
            if source is x and _close(inner, 0.5**0.5, value.dtype):
                return _like(ops.gelu(ops.cast(x, dtype=value.dtype)), value)
    return None
