"""Finds the run of keys that each query's mask leaves it, so that attention can skip the rest."""

import math
from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ir, ops
from core_compiler.ir import Expr, Tensor

from .rivals import is_rivalled

_HIDES = -1e30
"""A bias as low as this leaves a key no weight beside any other's."""
_WORTH_SEARCHING = 128
"""Keys, for a mask whose formula does not tell."""


@cc.op
def banded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    firsts: Tensor,
    stops: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    zeroes: bool = False,
) -> cc.Compute:
    """`attention`, in which a query sees the keys from its entry of the [..., S, 1] `firsts` to its stop.

    If it `zeroes`, a query whose softmax is NaN, as when it sees no key, gives zeros.
    """
    real = q.dtype.accumulator

    def element(*i: Expr) -> Expr:
        first, stop = (x[ops.broadcast_index(i, x.shape)] for x in (firsts, stops))
        given = bias[ops.broadcast_index(i, bias.shape)].cast(real) if bias else ir.const(0, real)
        return ir.where(
            (first <= i[-1].cast(first.dtype)) & (i[-1].cast(stop.dtype) < stop), given, -math.inf
        )

    shape = ops.broadcast_shape(firsts.shape, stops.shape, k.shape[-2:-1], bias.shape if bias else ())
    ones = cc.Compute((*v.shape[:-1], 1), lambda *_: ir.const(1, v.dtype))
    result, total = (
        ops.attention.define(q, k, x, cc.Compute(shape, element), scale=scale) for x in (v, ones)
    )
    assert isinstance(result, cc.Compute)
    if not zeroes:
        return result
    return cc.Compute(result.shape, lambda *i: ir.where(total[(*i[:-1], 0)] > 0, result[i], 0))


def _plain(x: Value) -> Value:
    """`x` without the axes of size 1 that were put before its last two."""
    while x.op is ops.reshape and x.inputs[0].shape[-2:] == x.shape[-2:]:
        x = x.inputs[0]
    return x


def _counts_keys(x: Value, keys: int) -> bool:
    if x.shape[-1:] != (keys,) or x.size != keys:
        return False
    while x.op is ops.reshape:
        x = x.inputs[0]
    if x.is_constant:
        return np.array_equal(x.array().ravel(), np.arange(x.size))
    return x.op is ops.arange and cc.scalar(x.inputs[0]) == 0


def _stated(visible: Value, keys: int) -> tuple[Value, Value] | None:
    """The band of comparisons between a key's position and what does not depend on the key."""
    if visible.op is ops.bit_and:
        a, b = (_stated(x, keys) for x in visible.inputs)
        return a and b and (ops.maximum(a[0], b[0]), ops.minimum(a[1], b[1]))
    if visible.op not in (ops.less, ops.less_equal) or visible.inputs[0].dtype is not DType.INT32:
        return None
    (low, high), strict, most = visible.inputs, visible.op is ops.less, cc.bound(keys)
    if _counts_keys(low, keys) and high.shape[-1:] == (1,):
        return cc.constant(0, DType.INT32), ops.minimum(high, most) + int(not strict)
    if _counts_keys(high, keys) and low.shape[-1:] == (1,):
        return ops.minimum(low, most) + int(strict), cc.constant(most, DType.INT32)
    return None


def _searched(bias: Value) -> tuple[Value, Value]:
    """A query from which every key is hidden keeps them all."""
    most, axes = cc.bound(bias.shape[-1]), [bias.rank - 1]
    hidden = ops.less_equal(ops.cast(bias, dtype=bias.dtype.accumulator), _HIDES)
    key = ops.arange(cc.constant(0, DType.INT32), count=bias.shape[-1])
    firsts = ops.reduce(ops.where(hidden, most, key), kind="min", axes=axes)
    stops = ops.reduce(ops.where(hidden, 0, key + 1), kind="max", axes=axes)
    some = ops.less(firsts, stops)
    return ops.where(some, firsts, 0), ops.where(some, stops, most)


def _banded(value: Value, _: Mapping[Value, int]) -> Value | None:
    if value.op is not ops.attention or len(value.inputs) < 4:
        return None
    q, k, v, bias = value.inputs
    keys, mask = k.shape[-2], _plain(bias)
    if bias.rank < 2 or bias.shape[-1] != keys or cc.is_free(q.shape[-1], v.shape[-1]):
        return None
    if mask.op is ops.where and [cc.scalar(x) for x in mask.inputs[1:]] == [0, -math.inf]:
        if band := _stated(mask.inputs[0], keys):
            spread = (ops.broadcast(x, shape=(*mask.shape[:-1], 1)) for x in band)
            edges = (ops.reshape(x, shape=(*bias.shape[:-1], 1)) for x in spread)
            return banded_attention(q, k, v, *edges, **value.attrs)
    shared = math.prod(cc.bounds(bias.shape[:-2])) < math.prod(cc.bounds(value.shape[:-2]))
    if not shared or bias.shape[-2] == 1 or cc.bound(keys) < _WORTH_SEARCHING or bias.dtype is DType.FLOAT16:
        return None
    if bias.is_constant and not (bias.array() <= _HIDES).any():
        return None
    return banded_attention(q, k, v, *_searched(bias), bias, **value.attrs)


def _zeroing(value: Value, _: Mapping[Value, int]) -> Value | None:
    """PyTorch's guard against rows of NaN, whose `0 * v` would take one more pass over a whole cache."""
    if value.op is not ops.where or value.inputs[2].op not in (ops.attention, banded_attention):
        return None
    test, nothing, result = value.inputs
    q, k, v, *rest = result.inputs
    if not (cc.is_free(k.shape[-2]) or cc.bound(q.shape[-2]) == 1) or cc.is_free(q.shape[-1], v.shape[-1]):
        return None
    if (
        test.op is not ops.invert
        or test.inputs[0].op is not ops.equal
        or {*test.inputs[0].inputs} != {result}
    ):
        return None
    if nothing.op is not ops.reduce or nothing.attrs != {"kind": "sum", "axes": (v.rank - 2,)}:
        return None
    if (
        (term := nothing.inputs[0]).op is not ops.mul
        or term.inputs[0] is not v
        or cc.scalar(term.inputs[1]) != 0
    ):
        return None
    whole = [cc.constant(n, DType.INT32) for n in (0, cc.bound(k.shape[-2]))] * (result.op is ops.attention)
    return banded_attention(q, k, v, *whole, *rest, scale=result.attrs["scale"], zeroes=True)


def find_bands(graph: cc.Graph, target: cc.Target, _: cc.Precision | None = None) -> cc.Graph:
    return graph if is_rivalled(target, "attention") else graph.rewrite(_banded).rewrite(_zeroing)
