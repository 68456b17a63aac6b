"""Gives 8-bit products the signs that the target's dot instruction takes."""

from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import DType, ir, ops

_OTHER = {DType.INT8: DType.UINT8, DType.UINT8: DType.INT8}


def _signed(x: ir.Tensor) -> cc.Compute:
    return cc.Compute(x.shape, lambda *i: (x[i].cast(DType.INT32) - 128).cast(DType.INT8))


signed = cc.Op("signed", _signed, cc.Role.VIEW)
"""An int8 tensor that is stored as uint8, 128 higher. It fuses into each of its readers."""


def _stored_unsigned(x: cc.Value) -> cc.Value | None:
    """`x`, if it is a requantised result, with the 128 in its zero point and its bounds."""
    steps, numbers = x.inputs[0] if x.op is ops.cast else x, []
    for op, neutral in ((ops.minimum, None), (ops.maximum, None), (ops.add, 0)):
        number = cc.scalar(steps.inputs[1]) if steps.op is op else None
        steps = steps if number is None else steps.inputs[0]
        numbers.append(neutral if number is None else number)
    if (
        steps.op is not ops.rint
        or steps.dtype is not DType.FLOAT32
        or not set(numbers) <= set(range(-128, 128))
    ):
        return None
    high, low, zero = (float(number or 0) + 128 for number in numbers)
    return signed(
        ops.cast(ops.minimum(ops.maximum(steps + zero if zero else steps, low), high), dtype=DType.UINT8)
    )


def _flipped(x: cc.Value) -> tuple[cc.Value, int]:
    """The other 8-bit type's value `y`, and the offset for which x = y + offset."""
    offset = 128 if x.dtype is DType.UINT8 else -128
    if x.op is signed:
        return x.inputs[0], offset
    return ops.cast(ops.cast(x, dtype=DType.INT32) - offset, dtype=_OTHER[x.dtype]), offset


def _sums(x: cc.Value, axes: range) -> cc.Value:
    return ops.reduce(ops.cast(x, dtype=DType.INT32), kind="sum", axes=axes)


def _one_offset(value: cc.Value, readers: Mapping[cc.Value, int]) -> cc.Value | None:
    """What makes up for a sign joins the bias."""
    if value.op is ops.add and value.dtype is DType.INT32 and value.inputs[1].is_constant:
        inner, last = value.inputs
        if inner.op is ops.add and inner.inputs[1].is_constant and readers.get(inner, 1) == 1:
            return inner.inputs[0] + (inner.inputs[1] + last)
    return None


def match_signs(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    """An operand changes type by an offset of 128; sums of the other operand make up for it."""

    def has_dot(left: DType, right: DType) -> bool:
        return f"dot.{left}.{right}" in target.intrinsics

    def rule(value: cc.Value, _: Mapping[cc.Value, int]) -> cc.Value | None:
        if value.op not in (ops.conv, ops.matmul) or not all(x.dtype in _OTHER for x in value.inputs):
            return None
        a, b = value.inputs
        is_conv, groups = value.op is ops.conv, value.attrs.get("groups", 1)
        if has_dot(a.dtype, b.dtype) or (groups > 1 and b.shape[-2] == 1 and a.op is not signed):
            return None
        if has_dot(_OTHER[a.dtype], b.dtype):
            left, offset = _flipped(a)
            attrs = {"fill": value.attrs["fill"] - offset} if is_conv else {}
            return (
                value.with_inputs(left, b, **attrs)
                + _sums(b, range(0 if is_conv else b.rank - 2, b.rank - 1)) * offset
            )
        if groups > 1 or not (has_dot(a.dtype, _OTHER[b.dtype]) or has_dot(_OTHER[a.dtype], _OTHER[b.dtype])):
            return None
        right, offset = _flipped(b)
        if is_conv:
            ones = cc.constant(np.ones((*b.shape[:-1], 1), right.dtype.numpy))
            sums = value.with_inputs(a, ones)
        else:
            sums = _sums(a, range(a.rank - 1, a.rank))
        product = value.with_inputs(a, right)
        return (rule(product, {}) or product) + sums * offset

    if has_dot(DType.UINT8, DType.INT8) and not has_dot(DType.INT8, DType.INT8):
        graph = _store_unsigned(graph)
    return graph.rewrite(rule, _one_offset)


def _store_unsigned(graph: cc.Graph) -> cc.Graph:
    """Has each layer write what the next product reads, so that no kernel only flips signs."""
    products = (x for x in graph.values() if x.op in (ops.conv, ops.matmul) and not x.is_constant)
    read = {x.inputs[0] for x in products if x.inputs[0].dtype is x.inputs[1].dtype is DType.INT8}
    if not read:
        return graph
    new: dict[cc.Value, cc.Value] = {}
    for old in graph.values():
        value = old if old.is_constant else old.with_inputs(*(new[x] for x in old.inputs))
        stored = _stored_unsigned(value) if old in read and not old.is_constant else None
        new[old] = stored.label(*old.origin) if stored else value
    return graph.replaced(new)
