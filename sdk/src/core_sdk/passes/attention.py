"""Attention: a product of queries and keys, scaled and biased, a softmax, and a product with values."""

from collections.abc import Mapping
from typing import NamedTuple

import core_compiler as cc
from core_compiler import Value, ops

from .formulas import uncast, unscaled

_MAX_STEPS = 12
"""How many ops may lie between the first product and the softmax."""


class _Scores(NamedTuple):
    """product * scale + bias."""

    product: Value
    scale: float = 1.0
    bias: Value | None = None


def match_attention(value: Value, readers: Mapping[Value, int]) -> Value | None:
    if value.op is not ops.matmul or not value.dtype.is_float:
        return None
    operand, v = value.inputs
    weights = uncast(operand)
    zeroed, guarded = _zeroing(weights) if readers.get(weights) == 1 else (None, None)
    softmax = uncast(guarded or weights)
    if softmax.op is not ops.softmax or softmax.attrs != {"axis": softmax.rank - 1, "log": False}:
        return None
    tested = bool(guarded and not zeroed)
    if readers.get(operand) != 1 or readers.get(guarded or softmax) != (3 if tested else 1):
        return None
    scores = _scores(softmax.inputs[0], readers, _MAX_STEPS)
    if not scores or scores.product.shape != softmax.shape:
        return None
    (q, left), (keys, right) = map(unscaled, scores.product.inputs)
    k = _turned(keys)
    if q.dtype.accumulator is not value.dtype:
        return None
    if not q.dtype is k.dtype is v.dtype:
        q, k, v = (ops.cast(x, dtype=value.dtype) for x in (q, k, v))
    bias = [scores.bias] if scores.bias else []
    operands = [q, k, v, *bias, *filter(None, [zeroed])]
    if (unique := _unrepeated(k)) and (values := _unrepeated(v)) and unique.shape[:3] == values.shape[:3]:
        if all(x.rank <= 4 for x in operands) and q.shape[:2] == k.shape[:2]:
            operands = [_grouped(x, unique.shape[1]) for x in operands]
            operands[1:3] = unique, values
    result = ops.attention(*operands[: 3 + len(bias)], scale=scores.scale * left * right)
    result.origin = (*scores.product.origin, *softmax.origin, *value.origin)
    if guarded:
        # A row of zero weights gives 0 * v, which is NaN only if v is not finite. A softmax that has one
        # NaN has a whole row of them.
        nothing = ops.reduce(operands[2] * 0, kind="sum", axes=[operands[2].rank - 2])
        result = ops.where(operands[-1] if zeroed else ops.invert(ops.equal(result, result)), nothing, result)
    return ops.reshape(result, shape=value.shape) if result.rank > value.rank else result


def _unrepeated(x: Value) -> Value | None:
    """The [batch, heads, 1, keys, features] of which `x` has each head several times in a row."""
    spread = x
    while spread.op is ops.reshape:
        spread = spread.inputs[0]
    if x.rank != 4 or spread.rank != 5 or spread.op is not ops.broadcast:
        return None
    unique = spread.inputs[0]
    if unique.shape != (x.shape[0], spread.shape[1], 1, *x.shape[2:]) or cc.is_free(*spread.shape[1:3]):
        return None
    return unique if x.shape[1] > unique.shape[1] else None


def _grouped(x: Value, groups: int) -> Value:
    """With its axis of heads cut in two."""
    batch, heads, *plane = (1, 1, 1, 1, *x.shape)[-4:]
    return ops.reshape(x, shape=(batch, *((1, 1) if heads == 1 else (groups, heads // groups)), *plane))


def _turned(x: Value) -> Value:
    """With its last two axes exchanged, which may undo the same."""
    axes = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if x.op is ops.transpose and x.attrs["axes"] == axes:
        return x.inputs[0]
    if (
        x.op is ops.reshape
        and (inner := x.inputs[0]).op is ops.transpose
        and inner.shape[-2:] == x.shape[-2:]
    ):
        return ops.reshape(_turned(inner), shape=tuple(x.shape[axis] for axis in axes))
    return ops.transpose(x, axes=axes)


def _zeroing(x: Value) -> tuple[Value | None, Value | None]:
    """The rows and y of where(rows, 0, y), or just the y of where(isnan(y), 0, y)."""
    if x.op is not ops.where or cc.scalar(x.inputs[1]) != 0 or x.inputs[2].shape != x.shape:
        return None, None
    condition, _, y = x.inputs
    if condition.shape[-1:] == (1,):
        return condition, y
    test = condition.inputs[0] if condition.op is ops.invert else condition
    is_nan = test is not condition and test.op is ops.equal and test.inputs == (y, y)
    return None, y if is_nan else None


def _scores(x: Value, readers: Mapping[Value, int], steps: int) -> _Scores | None:
    if not steps or x.is_constant or readers.get(x) != 1:
        return None
    if x.op is ops.matmul:
        return _Scores(x)
    if x.op is ops.add:
        for source, term in (x.inputs, x.inputs[::-1]):
            if source.shape == x.shape and (found := _scores(source, readers, steps - 1)):
                if not found.bias:
                    return found._replace(bias=term)
                return found._replace(bias=_wide(found.bias) + _wide(term))
        return None
    relabelled = x.op is ops.reshape and x.shape[-2:] == x.inputs[0].shape[-2:]
    if not relabelled and unscaled(x)[0] is x:
        return None
    if not (found := _scores(x.inputs[0], readers, steps - 1)):
        return None
    product, scale, bias = found
    if relabelled and bias:
        plane = (1, 1, *bias.shape)[-2:]
        spread = ops.broadcast(bias, shape=(*x.inputs[0].shape[:-2], *plane))
        bias = ops.reshape(spread, shape=(*x.shape[:-2], *plane))
    factor = unscaled(x)[1] / unscaled(x.inputs[0])[1] if x.op in (ops.mul, ops.div) else 1
    return _Scores(product, scale * factor, _wide(bias) * factor if bias and factor != 1 else bias)


def _wide(x: Value) -> Value:
    return ops.cast(x, dtype=x.dtype.accumulator)
