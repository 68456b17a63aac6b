"""Requantisation without floats.

The front end gives `cast(clip(rint(sum) + zero))`, where the sum is of integers times constant
scales: one term after a product or a pool, and two for an addition or a batch norm. This pass
computes that sum in 32-bit fixed point, which can move a result that lies next to a tie by one step.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ir, ops

BYTES = (DType.UINT8, DType.INT8)

_FRACTION = 20
"""The most bits after the point, which leaves room for sums of up to 2048 steps."""


def _multiply_high(x: ir.Tensor, factor: ir.Tensor) -> cc.Compute:
    def element(*index: ir.Expr) -> ir.Expr:
        a, b = (y[ops.broadcast_index(index, y.shape)].cast(DType.INT64) for y in (x, factor))
        return (a * b >> 31).cast(DType.INT32)

    return cc.Compute(np.broadcast_shapes(x.shape, factor.shape), element)


multiply_high = cc.Op("multiply_high", _multiply_high, cc.Role.ELEMENTWISE)
"""x * factor / 2 ** 31, rounded down."""


def _to_fixed(x: ir.Tensor, *, bits: int) -> cc.Compute:
    def element(*index: ir.Expr) -> ir.Expr:
        word = ir.bitcast(x[index], DType.INT32)
        digits = ((word & 0x7F_FFFF) | 0x80_0000) << 7
        size = digits >> ir.clamp(127 + 30 - bits - (word >> 23 & 0xFF), 0, 31)
        return ir.where(word < 0, -size, size)

    return cc.Compute(x.shape, element)


to_fixed = cc.Op("to_fixed", _to_fixed, cc.Role.ELEMENTWISE)
"""A float32 times 2 ** bits, truncated, from its bits alone. Past 2 ** 30 only the sign is kept."""


def high_factors(x: ir.Expr) -> list[ir.Expr] | None:
    """The two int32 operands, if `x` is an element of `multiply_high`."""
    match x:
        case ir.Apply(
            op="cast",
            dtype=DType.INT32,
            args=[ir.Apply(op="shr", args=[ir.Apply(op="mul") as product, ir.Const(value=31)])],
        ) if product.dtype is DType.INT64:
            narrow = [y.args[0] if isinstance(y, ir.Apply) and y.op == "cast" else y for y in product.args]
            if all(y.lo >= -(2**31) and y.hi < 2**31 for y in narrow):
                return [y.cast(DType.INT32) for y in narrow]
    return None


class _Term(NamedTuple):
    """`integers * scale`. No integer is further than `reach` from zero."""

    integers: Value
    scale: cc.Array
    reach: int


def _reach(x: Value) -> int:
    if x.is_constant:
        return int(np.abs(x.array().astype(np.int64)).max(initial=0))
    if x.op is ops.add and x.dtype is DType.INT32:
        return min(sum(map(_reach, x.inputs)), 2**31)
    if x.op is ops.cast and x.dtype is DType.INT32 and x.inputs[0].dtype.is_integer:
        return min(_reach(x.inputs[0]), 2**31)
    return max(-int(x.dtype.limits[0]), int(x.dtype.limits[1]))


def _terms(x: Value) -> list[_Term] | None:
    if x.is_constant:
        return [_Term(cc.constant(1, DType.INT32), x.array().astype(np.float64), 1)]
    if x.op is ops.cast and x.inputs[0].dtype.is_integer and _reach(x.inputs[0]) <= 2**31:
        return [_Term(ops.cast(x.inputs[0], dtype=DType.INT32), np.array(1.0), _reach(x.inputs[0]))]
    if x.op in (ops.mul, ops.div) and x.inputs[1].is_constant and (terms := _terms(x.inputs[0])):
        factor = x.inputs[1].array().astype(np.float64)
        with np.errstate(all="ignore"):
            factor = factor if x.op is ops.mul else 1 / factor
            return [term._replace(scale=term.scale * factor) for term in terms]
    if x.op is ops.add and (left := _terms(x.inputs[0])) and (right := _terms(x.inputs[1])):
        return left + right
    if x.op in (ops.pool, ops.reduce) and x.attrs["kind"] == "sum":
        window = x.attrs.get("window")
        count = math.prod(window.size) if window else x.inputs[0].size // x.size
        match _terms(x.inputs[0]):
            case [_Term(integers, scale, reach)] if scale.size == 1 and reach * count < 2**31:
                return [_Term(x.with_inputs(integers), scale, reach * count)]
    return None


def _float_term(x: Value) -> list[_Term] | None:
    """Floats over one scale, as for a model's input. Only a true division finds exact ties."""
    scale = cc.scalar(x.inputs[1]) if x.op is ops.div else None
    if not scale or not 2.0**-60 < scale < 2.0**60 or _can_tie(np.array(scale)):
        return None
    bits = 21 - math.frexp(scale)[1]
    return [_Term(to_fixed(x.inputs[0], bits=bits), np.array(2.0**-bits / scale), 2**31)]


def _integers(array: cc.Array) -> Value:
    return cc.constant(np.rint(array).astype(np.int32))


def _can_tie(scale: cc.Array) -> bool:
    """Whether a multiple below 512 can lie exactly between two steps: few bits make that so."""
    return bool(((np.frexp(scale)[0] * 2**11 % 1 == 0) & (scale != 0)).any())


def _fixed(terms: list[_Term], ties: bool) -> tuple[Value, int] | None:
    """The sum, or one as far outside 8 bits, and how many of its bits lie after the point."""
    if all(term.reach < 1024 for term in terms):
        most = sum(term.reach * np.abs(term.scale).max() for term in terms)
        bits = min(30 - int(np.frexp(most)[1]), _FRACTION)
        first, *rest = (x * _integers(scale * 2.0**bits) for x, scale, _ in terms)
        return (sum(rest, first), bits) if bits >= 14 else None
    (x, scale, _), *rest_terms = terms
    exponent = np.frexp(np.maximum(np.abs(scale), 2.0**-40))[1]
    if rest_terms or exponent.max() > 6:
        return None
    bits = min(-int(exponent.max()) - 1, _FRACTION)
    if ties or bits < 1:  # these need more bits after the point, so the integers move up first
        bits = _FRACTION
        up = 2.0 ** np.maximum(bits + exponent + 1, 0)
        limit = 2**31 / up - 1
        x = ops.minimum(ops.maximum(x, _integers(-limit)), _integers(limit)) * _integers(up)
        scale = scale / up
    return multiply_high(x, _integers(scale * 2.0 ** (31 + bits))), bits


def _rounded(terms: list[_Term], zero: Value) -> Value | None:
    """rint(sum) + zero."""
    ties = all(_can_tie(term.scale) for term in terms)
    if not all(np.isfinite(term.scale).all() for term in terms) or not (found := _fixed(terms, ties)):
        return None
    total, bits = found
    offset = (zero * 2 + 1) * 2 ** (bits - 1)
    if ties:  # which go to the even step
        total, offset = total + ops.bit_and(ops.shift_right(total, bits), 1), offset - 1
    return ops.shift_right(total + offset, bits)


def _peel(x: Value, op: cc.Op) -> tuple[Value, Value | None]:
    """`x` without a last `op` by small whole numbers, and those."""
    if x.op is op and x.inputs[1].is_constant:
        if np.isin(x.inputs[1].array(), range(-255, 256)).all():
            return x.inputs[0], _integers(x.inputs[1].array())
    return x, None


def _requantize(value: Value, _: Mapping[Value, int]) -> Value | None:
    if value.op is not ops.cast or value.dtype not in BYTES:
        return None
    x, high = _peel(value.inputs[0], ops.minimum)
    x, low = _peel(x, ops.maximum)
    x, zero = _peel(x, ops.add)
    if not (high and low and x.op is ops.rint and x.dtype is DType.FLOAT32):
        return None
    x, zero = x.inputs[0], zero or cc.constant(0, DType.INT32)
    if x.op is ops.mul and x.inputs[0].op is ops.relu and (cc.scalar(x.inputs[1]) or 0) > 0:
        x, low = x.with_inputs(x.inputs[0].inputs[0], x.inputs[1]), ops.maximum(low, zero)
    for terms in (_terms(x), _float_term(x)):
        if terms and (steps := _rounded(terms, zero)):
            return value.with_inputs(ops.minimum(ops.maximum(steps, low), high))
    return None


def _requantize_parts(value: Value, readers: Mapping[Value, int]) -> Value | None:
    """Quantises each part of a concatenation by itself, since each has a scale of its own."""
    if value.dtype not in BYTES:
        return None
    chain, x = [], value
    while x.op.role is cc.Role.ELEMENTWISE and not any(y.rank for y in x.inputs[1:]):
        chain.append(x)
        x = x.inputs[0]
    if x.op is not ops.concat or not x.dtype.is_float:
        return None
    parts = list(x.inputs)
    for step in reversed(chain):
        parts = [step.with_inputs(part, *step.inputs[1:]) for part in parts]
    return x.with_inputs(*(_requantize(part, readers) or part for part in parts))


def use_fixed_point(graph: cc.Graph, _target: cc.Target, _precision: object) -> cc.Graph:
    return graph.rewrite(_requantize_parts, _requantize)
