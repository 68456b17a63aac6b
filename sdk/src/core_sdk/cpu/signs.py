"""Gives 8-bit products the signs that the target's dot instruction takes."""

from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import DType, ops

_OTHER = {DType.INT8: DType.UINT8, DType.UINT8: DType.INT8}


def _flipped(x: cc.Value) -> tuple[cc.Value, int]:
    """The other 8-bit type's value `y`, and the offset for which x = y + offset."""
    offset = 128 if x.dtype is DType.UINT8 else -128
    return ops.cast(ops.cast(x, dtype=DType.INT32) - offset, dtype=_OTHER[x.dtype]), offset


def _sums(x: cc.Value, axes: range) -> cc.Value:
    return ops.reduce(ops.cast(x, dtype=DType.INT32), kind="sum", axes=axes)


def match_signs(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    """An operand changes type by an offset of 128; sums of the other operand make up for it."""

    def has_dot(left: DType, right: DType) -> bool:
        return f"dot.{left}.{right}" in target.intrinsics

    def rule(value: cc.Value, _: Mapping[cc.Value, int]) -> cc.Value | None:
        if value.op not in (ops.conv, ops.matmul) or not all(x.dtype in _OTHER for x in value.inputs):
            return None
        a, b = value.inputs
        is_conv, groups = value.op is ops.conv, value.attrs.get("groups", 1)
        if has_dot(a.dtype, b.dtype) or (groups > 1 and b.shape[-2] == 1):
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

    return graph.rewrite(rule)
