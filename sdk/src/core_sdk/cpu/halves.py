"""Keeps float32 weights in a half type that holds them exactly. The tile widens them, so no result changes.

Most language models are trained in half precision, and exported in float32.
"""

import math
from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from ..algebra.packed import packed_matmul
from .rivals import is_rivalled

_LARGE = 1 << 12
"""Elements, of which so many are also tried first."""
_FEW_ROWS = 8
"""With no more, a product waits for memory, and widening is free."""


def _holds(half: DType, numbers: cc.Array) -> bool:
    with np.errstate(all="ignore"):
        parts = np.split(numbers, range(_LARGE, numbers.size, 64 * _LARGE))
        return all(np.array_equal(x.astype(half.numpy).astype(x.dtype), x) for x in parts)


def _narrowed(x: Value, *, search: bool) -> Value | None:
    if not x.is_constant or x.dtype is not DType.FLOAT32 or x.size < _LARGE:
        return None
    if x.op in (ops.reshape, ops.transpose):
        return (source := _narrowed(x.inputs[0], search=search)) and x.with_inputs(source)
    if x.op is ops.cast and x.inputs[0].dtype.is_half:
        return x.inputs[0]
    halves = (DType.BFLOAT16, DType.FLOAT16) if search and not x.inputs else ()
    return next((ops.cast(x, dtype=half) for half in halves if _holds(half, x.array().reshape(-1))), None)


def keep_halves(graph: cc.Graph, target: cc.Target, _: cc.Precision | None = None) -> cc.Graph:
    def rule(value: Value, _: Mapping[Value, int]) -> Value | None:
        if value.op not in (ops.matmul, packed_matmul) or value.inputs[0].dtype is not DType.FLOAT32:
            return None
        operands, place = list(value.inputs), 1 if value.op is ops.matmul else 2
        streams = place == 2 or bool(graph.kept) or math.prod(cc.bounds(value.shape[:-1])) <= _FEW_ROWS
        if not (narrow := _narrowed(operands[place], search=streams)):
            return None
        operands[place] = narrow
        return value.with_inputs(*operands)

    is_scalar = target.machine.vector_bytes < 16
    return graph if is_scalar or is_rivalled(target, "matmul") else graph.rewrite(rule)
