"""Quantised models as integer arithmetic.

DequantizeLinear computes nothing: it gives a `Quantized`. Products of two of those run on the
8-bit integers and give another, of int32, whose zero point has absorbed the operands' zero points
and the bias. QuantizeLinear then needs one addition and one multiplication, which fuse into the
product's store.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..narrow import Narrow, holder_of, limits_of, narrowed
from ..protos import NARROW, dtype_of
from ..scope import Call
from ..table import OPERATORS, Deferred, operator
from .windows import convolve

_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Quantized(Deferred):
    """The tensor (q - zero) * scale, of `dtype`. The zero point and the scale broadcast to `q`."""

    q: Value
    zero: Value
    scale: Value
    dtype: DType = DType.FLOAT32
    reach: int = _INT32
    """Of a product, how far from zero `centred` can be."""

    companions = (Narrow,)

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.q, self.zero, self.scale

    @property
    def centred(self) -> Value:
        if _is_zero(self.zero):
            return self.q
        q, zero = t.cast(self.q, DType.INT32), t.cast(self.zero, DType.INT32)
        return q + ops.negate(zero) if zero.is_constant else q - zero

    @property
    def narrow(self) -> bool:
        return self.q.dtype.size == 1

    @property
    def uniform(self) -> bool:
        """Whether one scale and zero point serve every element."""
        return self.scale.size == self.zero.size == 1

    @property
    def ordered(self) -> bool:
        """Whether a greater integer is known to stand for a greater number."""
        return self.scale.is_constant and bool((self.scale.array() > 0).all())

    def same_along(self, *axes: int) -> bool:
        """Whether neither the scale nor the zero point changes along these axes."""
        shapes = ((1,) * (self.q.rank - x.rank) + x.shape for x in (self.scale, self.zero))
        return all(shape[axis] == 1 for shape in shapes for axis in axes)

    def times(self, factor: Value) -> Value:
        return t.cast(self.centred, factor.dtype) * factor

    def plain(self, n: Call) -> Value:
        return t.cast(self.times(self.scale), self.dtype)


def _is_zero(x: Value) -> bool:
    return x.is_constant and not x.array().any()


def _same(a: Value, b: Value) -> bool:
    if a is b or not (a.is_constant and b.is_constant):
        return a is b
    return a.dtype is b.dtype and np.array_equal(a.array(), b.array())


def _spread(parameter: Value | None, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast to `x`."""
    if parameter is None:
        return t.full((), 0, DType.INT32)
    if parameter.size == 1:
        return t.reshape(parameter, ())
    axis = t.axis_of(axis, x.rank)
    if block_size:
        return ops.gather(parameter, t.iota([x.shape[axis]], 0) / block_size, axis=axis)
    if parameter.rank > 1:
        return parameter
    return t.reshape(parameter, [parameter.size if a == axis else 1 for a in range(x.rank)])


def dequantize(
    n: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Quantized:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    zero, scale = (_spread(p, x, axis, block_size) for p in (zero, t.widen(scale)))
    if x.dtype.size > 2 and not _is_zero(zero):  # the difference may not fit
        wide = DType.INT64 if x.dtype.is_integer else x.dtype
        x, zero = t.cast(x, wide) - t.cast(zero, wide), cc.constant(0)
    return Quantized(x, zero, scale, dtype)


def _rounded(steps: Value, zero: Value, dtype: DType) -> Value:
    whole = t.widen(ops.rint(steps))
    shifted = whole if _is_zero(zero) else whole + t.cast(zero, whole.dtype)
    return t.cast(t.clip(shifted, *dtype.limits), dtype)


@Narrow.rule("QuantizeLinear")
@Quantized.rule("QuantizeLinear")
@operator("QuantizeLinear")
def quantize_to_any(n: Call, x: Any, scale: Any, zero: Any = None, **attrs: Any) -> Value | Narrow:
    kind = zero.kind if isinstance(zero, Narrow) else NARROW.get(attrs.get("output_dtype", 0))
    if kind is None:
        return quantize(n, x, scale, zero, **attrs)
    scale, zero = n.plain(scale), n.plain(zero) or t.full((), 0, holder_of(kind))
    if zero.dtype.is_integer:
        return Narrow(t.clip(quantize(n, x, scale, zero, **attrs), *limits_of(kind)), kind)
    x, real = n.plain(x), dtype_of(attrs["precision"]) if attrs.get("precision") else scale.dtype
    scale, zero = (_spread(p, x, attrs.get("axis", 1), attrs.get("block_size", 0)) for p in (scale, zero))
    steps = t.widen(t.cast(x, real) / t.cast(scale, real))
    return narrowed(steps if _is_zero(zero) else steps + zero, kind, attrs.get("saturate", 1))


def quantize(
    n: Call,
    x: Value | Quantized,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else dtype_of(output_dtype or TensorProto.UINT8)
    like = x.q if isinstance(x, Quantized) else x
    scale, zero = (_spread(p, like, axis, block_size) for p in (n.plain(scale), zero))
    if isinstance(x, Quantized) and x.dtype is DType.FLOAT32 and not precision:
        zeros = _same(x.zero, zero) or (_is_zero(x.zero) and _is_zero(zero))
        if x.q.dtype is dtype and zeros and _same(x.scale, scale):
            return x.q
        if not x.narrow:
            return _rounded(x.times(x.scale / t.cast(scale, x.scale.dtype)), zero, dtype)
    real = dtype_of(precision) if precision else scale.dtype
    real = real if real.is_float else DType.FLOAT64
    return _rounded(t.cast(n.plain(x), real) / t.cast(scale, real), zero, dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(n: Call, x: Value) -> tuple[Value, Value, Value]:
    # One pass finds the greatest of x and of -x, in a few long rows that can run in parallel.
    rows = x if cc.is_free(x.size) else t.reshape(x, (math.gcd(x.size, 32), -1))
    signed = t.unsqueeze(rows, -2) * t.along([1, -1], 0, 2, x.dtype)
    reach = ops.maximum(t.reduce(t.reduce(signed, "max", -1), "max", *range(rows.rank - 1)), 0)
    above, below = (t.reshape(t.at(reach, -2, side), ()) for side in (0, 1))
    scale = ops.where(ops.equal(above + below, 0), 1, (above + below) / 255)
    zero = _rounded(below / scale, cc.constant(0), DType.UINT8)
    return _rounded(x / scale, zero, DType.UINT8), scale, zero


def _symmetric(weights: Quantized) -> Quantized:
    """Weights without a zero point, if int8 can hold them so: that saves summing the other operand."""
    if _is_zero(weights.zero) or not weights.centred.is_constant:
        return weights
    centred = weights.centred.array()
    if (centred.astype(np.int8) != centred).any():
        return weights
    return replace(weights, q=cc.constant(centred.astype(np.int8)), zero=t.full((), 0, DType.INT8))


def _reach(weights: Quantized, *axes: int) -> int:
    """A bound on the sums, along `axes`, of the weights times bytes."""
    loose = 255 * 255 * math.prod(cc.bound(weights.q.shape[axis]) for axis in axes)
    if not weights.centred.is_constant or loose < _INT32 // 2:
        return loose
    return 255 * int(np.abs(weights.centred.array().astype(np.int16)).sum(axes, np.int64).max(initial=0))


def _matmul(a: Quantized, b: Quantized) -> Quantized:
    """sum((a - za) (b - zb)) is sum(a b) less za sum(b - zb) and zb sum(a)."""
    if a.q.rank == 1 or b.q.rank == 1:
        product = t.matmul(*(t.cast(x.centred, DType.INT32) for x in (a, b)))
        return Quantized(product, cc.constant(np.int32(0)), a.scale * b.scale, a.dtype)
    b = _symmetric(b)
    product, zero = ops.matmul(a.q, b.q), cc.constant(np.int32(0))
    if not _is_zero(a.zero):
        zero = t.cast(a.zero, DType.INT32) * t.reduce(t.cast(b.centred, DType.INT32), "sum", -2)
    if not _is_zero(b.zero):
        product -= t.cast(b.zero, DType.INT32) * t.reduce(t.cast(a.q, DType.INT32), "sum", -1)
    return Quantized(product, zero, a.scale * b.scale, a.dtype, _reach(b, -2))


def _conv(x: Quantized, w: Quantized, *, group: int, **attrs: Any) -> Quantized:
    """As `_matmul`. The padding stands for zero, so it holds the input's zero point."""

    def by_filter(parameter: Value) -> Value:
        return t.per_channel(parameter, rank) if parameter.size > 1 else t.reshape(parameter, ())

    w, rank, known = _symmetric(w), x.q.rank, cc.scalar(x.zero)
    fill, filters = int(known or 0), w.q.shape[0]
    product = convolve(x.q, w.q, fill, group=group, **attrs)
    taps = t.reduce(t.cast(w.centred, DType.INT32), "sum", 1)
    if known is None:  # the padding holds 0 instead, so only the taps within the image count
        image = t.full((1, 1, *x.q.shape[2:]), 1, DType.INT32)
        zero = convolve(image, taps, group=1, **attrs) * t.cast(x.zero, DType.INT32)
    else:
        zero = by_filter(t.reduce(taps, "sum", *range(2, rank))) * fill
    if not _is_zero(w.zero):
        ones = t.full((group, *w.q.shape[1:]), 1, DType.INT8)
        sums = convolve(x.q, ones, fill, group=group, **attrs)
        if 1 < group < filters:
            sums = ops.gather(sums, t.along(np.arange(filters) * group // filters, 0, 1), axis=1)
        product -= sums * t.cast(by_filter(w.zero), DType.INT32)
    return Quantized(product, zero, x.scale * by_filter(w.scale), x.dtype, _reach(w, *range(1, rank)))


def plus(y: Quantized, steps: Value) -> Quantized:
    """Adds integers to a product. A dead channel's bias is saturated, so int32 may not hold the sum."""
    if steps.is_constant and np.abs(steps.array(), dtype=np.int64).max(initial=0) + y.reach <= _INT32:
        return replace(y, zero=y.zero - t.cast(steps, DType.INT32))
    real = y.scale.dtype
    return replace(y, q=t.cast(y.centred, real) + t.cast(steps, real), zero=cc.constant(0))


def biased(n: Call, y: Quantized, bias: Any, axis: int) -> Quantized | Value:
    """Adds a bias that broadcasts from `axis`: as an integer, if it has the product's scale."""

    def spread(x: Value) -> Value:
        return t.reshape(x, (*x.shape, *(1,) * (y.q.rank - 1 - axis)))

    if bias is None:
        return y
    if isinstance(bias, Quantized) and bias.scale.is_constant and y.scale.is_constant:
        if np.allclose(spread(bias.scale).array(), y.scale.array(), rtol=1e-6, atol=0):
            return plus(y, spread(bias.centred))
    return y.plain(n) + spread(n.plain(bias))


def _narrow(*operands: object) -> bool:
    return all(isinstance(x, Quantized) and x.narrow for x in operands)


@Quantized.rule("Conv")
def conv(n: Call, x: Quantized, w: Quantized, bias: Any = None, **attrs: Any) -> Any:
    if not (_narrow(x, w) and x.uniform and w.same_along(*range(1, w.q.rank))):
        return NotImplemented
    y = _conv(x, w, **attrs)
    return biased(n, y, bias, 1) if y.reach <= _INT32 else NotImplemented


@Quantized.rule("MatMul")
def matmul(n: Call, a: Quantized, b: Quantized) -> Any:
    if not (_narrow(a, b) and min(a.q.rank, b.q.rank) > 1 and a.same_along(-1) and b.same_along(-2)):
        return NotImplemented
    y = _matmul(a, b)
    return y if y.reach <= _INT32 else NotImplemented


@Quantized.rule("Gemm")
def gemm(n: Call, a: Quantized, b: Quantized, c: Any = None, **attrs: Any) -> Any:
    if not _narrow(a, b) or (a.q.rank, attrs["alpha"], attrs["beta"]) != (2, 1, 1):
        return NotImplemented
    a, b = (transpose(n, x) if attrs[flag] else x for x, flag in ((a, "transa"), (b, "transb")))
    y = matmul(n, a, b)
    return y if y is NotImplemented else biased(n, y, c, 1)


@Quantized.rule("Transpose")
def transpose(n: Call, x: Quantized, **attrs: Any) -> Quantized:
    def moved(part: Value) -> Value:
        whole = t.reshape(part, (1,) * (x.q.rank - part.rank) + part.shape)
        return OPERATORS["Transpose"](n, whole, **attrs) if part.rank else part

    return Quantized(moved(x.q), moved(x.zero), moved(x.scale), x.dtype)


@Quantized.rule(
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Expand", "Tile"),
    *("DepthToSpace", "SpaceToDepth", "MaxPool", "GlobalMaxPool", "Shape", "Size"),
)
def rearrange(n: Call, x: Quantized, *others: Value, **attrs: Any) -> Any:
    """Operators that only pick elements can pick the integers."""
    if n.op in ("Shape", "Size"):
        return OPERATORS[n.op](n, x.q, **attrs)
    if not x.uniform or x.scale.rank or x.zero.rank or ("Max" in n.op and not x.ordered):
        return NotImplemented
    results = OPERATORS[n.op](n, x.q, *others, **attrs)
    if isinstance(results, Value):
        return replace(x, q=results)
    return tuple(y if y.dtype is DType.INT64 else replace(x, q=y) for y in results)


@Quantized.rule("Concat")
def concat(n: Call, first: Quantized, *rest: Quantized, axis: int) -> Any:
    if not _narrow(first, *rest) or not first.uniform:
        return NotImplemented
    for x in rest:
        if x.q.dtype is not first.q.dtype or not all(map(_same, x.parts[1:], first.parts[1:])):
            return NotImplemented
    return replace(first, q=t.concat([x.q for x in (first, *rest)], axis))


@Quantized.rule("Relu")
def relu(n: Call, x: Quantized) -> Any:
    if not x.ordered:
        return NotImplemented
    if x.narrow:
        return replace(x, q=ops.maximum(x.q, t.cast(x.zero, x.q.dtype)))
    return replace(x, q=ops.relu(x.centred), zero=cc.constant(0))


@Quantized.rule("Add")
def add(n: Call, a: Quantized, b: Quantized) -> Any:
    """Counts in steps of the second operand, so that quantising the sum needs no division."""
    if not _narrow(a, b) or not b.ordered:
        return NotImplemented
    steps = a.times(a.scale / b.scale) + t.cast(b.centred, b.scale.dtype)
    return replace(b, q=steps, zero=cc.constant(0))


@Quantized.rule("GlobalAveragePool")
def global_average(n: Call, x: Quantized) -> Any:
    axes, count = range(2, x.q.rank), math.prod(x.q.shape[2:])
    if not x.narrow or not x.same_along(*axes) or cc.bound(count) >= 1 << 23:
        return NotImplemented
    total = t.reduce(t.cast(x.q, DType.INT32), "sum", *axes)
    return Quantized(total, t.cast(x.zero, DType.INT32) * count, x.scale / count, x.dtype)


def _operand(q: Value, scale: Value | None, zero: Value | None, axis: int) -> Quantized:
    return Quantized(q, _spread(zero, q, axis), _spread(t.widen(scale or cc.constant(1.0)), q, axis))


def integer_product(
    a: Value,
    a_scale: Value | None,
    a_zero: Value | None,
    b: Value,
    b_scale: Value | None,
    b_zero: Value | None,
) -> Quantized:
    return _matmul(_operand(a, a_scale, a_zero, -2), _operand(b, b_scale, b_zero, -1))


@operator("MatMulInteger")
def matmul_integer(
    n: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return integer_product(a, None, a_zero, b, None, b_zero).centred


@operator("ConvInteger")
def conv_integer(
    n: Call, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any
) -> Value:
    return _conv(_operand(x, None, x_zero, 1), _operand(w, None, w_zero, 0), **attrs).centred


@operator("QLinearMatMul")
def qlinear_matmul(n: Call, *inputs: Value) -> Value:
    return quantize(n, integer_product(*inputs[:6]), *inputs[6:], axis=-2)


@operator("QLinearConv")
def qlinear_conv(n: Call, *inputs: Value, **attrs: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *optional = inputs
    y = _conv(_operand(x, x_scale, x_zero, 1), _operand(w, w_scale, w_zero, 0), **attrs)
    for bias in filter(None, optional):
        y = plus(y, t.per_channel(bias, y.q.rank))
    return quantize(n, y, scale, zero)
