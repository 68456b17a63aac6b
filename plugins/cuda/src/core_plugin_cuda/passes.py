"""Graph rewrites that keep tensors out of memory, or let the kernels copy them as they lie."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops
from core_compiler.ir import Tensor
from core_sdk.passes.precision import widen

_Readers = Mapping[Value, int]


def _half_under(x: Value) -> Value | None:
    """The half tensor that `x` is a wider copy of."""
    if x.op in (ops.reshape, ops.transpose) and not x.is_constant:
        half = _half_under(x.inputs[0])
        return half and x.with_inputs(half)
    widens = x.op in (ops.cast, widen) and x.dtype is DType.FLOAT32 and x.inputs[0].dtype.is_half
    return x.inputs[0] if widens and not x.is_constant else None


def _cancel_casts(value: Value, _: _Readers) -> Value | None:
    half = _half_under(value.inputs[0]) if value.op is ops.cast else None
    return half if half and half.dtype is value.dtype else None


def _wide_normalize(x: Tensor, **attrs: Any) -> Any:
    return ops.normalize.define(widen.define(x), **attrs)


_normalize_half = cc.Op("normalize", _wide_normalize)


def _read_half(value: Value, _: _Readers) -> Value | None:
    """A normalisation widens its operand as it loads it."""
    half = _half_under(value.inputs[0]) if value.op is ops.normalize else None
    return half and _normalize_half(half, **value.attrs)


def _cast_outside_groups(value: Value, _: _Readers) -> Value | None:
    """Puts a half model's casts outside a group norm's reshapes, so that it can stay channels-last."""
    x = value.inputs[0]
    if value.op is ops.normalize and x.op is ops.cast and x.inputs[0].op is ops.reshape:
        (grouped,) = x.inputs
        return value.with_inputs(grouped.with_inputs(x.with_inputs(*grouped.inputs)))
    if value.op is ops.reshape and x.op is ops.cast:
        (source,) = x.inputs
        for op in (ops.add, ops.mul):
            source = source.inputs[0] if source.op is op and not source.is_constant else source
        return x.with_inputs(value.with_inputs(*x.inputs)) if source.op is ops.normalize else None
    return None


def _negate_after_concat(value: Value, _: _Readers) -> Value | None:
    """A rotary embedding's negated half then needs no kernel of its own."""
    if value.op is not ops.concat or not any(negated := [x.op is ops.negate for x in value.inputs]):
        return None
    axis = value.attrs["axis"]
    if axis != value.rank - 1 or not value.dtype.is_float or cc.is_free(value.shape[axis]):
        return None
    signs = np.repeat(np.where(negated, -1, 1), [x.shape[axis] for x in value.inputs])
    parts = (x.inputs[0] if x.op is ops.negate else x for x in value.inputs)
    return value.with_inputs(*parts) * signs.astype(value.dtype.numpy)


def _counts_up(x: Value) -> bool:
    """Whether `x` is evidently a tensor of positions, none of which is negative."""
    while x.op is ops.reshape or (x.op is ops.add and cc.scalar(x.inputs[1]) == 0):
        x = x.inputs[0]
    return x.op is ops.arange and cc.scalar(x.inputs[0]) == 0


def _unrepeated(x: Value, depth: int = 8) -> Value:
    """`x`, without the axes along which it is known only to repeat itself."""
    if x.is_constant and x.size:
        array = x.array()
        for axis in range(x.rank):
            if (array == (first := array.take([0], axis))).all():
                array = first
        return x if array.shape == x.shape else cc.constant(array)
    if x.op is ops.less_equal and cc.scalar(x.inputs[0]) == 0 and _counts_up(x.inputs[1]):
        return cc.constant(True)
    if depth and x.op is ops.reshape and (small := _unrepeated(x.inputs[0], depth - 1)).size == 1:
        return ops.reshape(small, shape=())
    if depth and x.op is ops.broadcast:
        return _unrepeated(x.inputs[0], depth - 1)
    if depth and x.op.role is cc.Role.ELEMENTWISE:
        return x.with_inputs(*(_unrepeated(y, depth - 1) for y in x.inputs))
    return x


def _shrink_bias(value: Value, _: _Readers) -> Value | None:
    """Exporters spread a mask of the keys over the queries, and give a mask of zeros for none."""
    if value.op is not ops.attention or len(value.inputs) < 4:
        return None
    *operands, bias = value.inputs
    small = _unrepeated(bias)
    if cc.scalar(small) != 0 and small.shape == bias.shape:
        return None
    found = value.with_inputs(*operands, *[small] * (cc.scalar(small) != 0))
    return found if found.shape == value.shape else None


def _padded(x: Value, axis: int) -> Value:
    """`x` with zeros up to a multiple of four along an axis that is counted from the end."""
    if x.op is ops.cast:
        return x.with_inputs(_padded(x.inputs[0], axis))
    return ops.pad(x, 0, pads=[(0, -x.shape[a] % 4 * (a == axis)) for a in range(-x.rank, 0)])


def _pad_channels(value: Value, _: _Readers) -> Value | None:
    """The kernel that rounds the image to a half type does the padding too."""
    if value.op is not ops.conv or value.attrs["groups"] > 1:
        return None
    x, weights = value.inputs
    if not x.dtype.is_half or x.shape[-1] % 2 == 0 or not weights.is_constant:
        return None
    return value.with_inputs(_padded(x, -1), _padded(weights, -2))


def _pass(name: str, phase: Any, priority: int, *rules: Any) -> cc.Pass:
    return cc.Pass(name, phase, lambda graph, *_: graph.rewrite(*rules), "cuda", priority)


PASSES = [
    _pass("expose_groups", "match", -1, _cast_outside_groups),
    _pass("shrink_operands", "match", -3, _negate_after_concat, _shrink_bias),
    _pass("keep_halves", "lower", 10, _cancel_casts, _read_half),
    _pass("pad_channels", "lower", 0, _pad_channels),
]
