"""`precision="fp16"` and `"bf16"`, as a graph pass for any target.

Products take half operands and sum in float32, and whatever is fused after them computes in
float32. A tensor that a product reads is rounded once, by the store of the kernel that makes it,
and its other readers widen it as they load. So no kernel is added except to round a model's input.
What only sensitive ops read, such as softmax, normalisation and reductions, stays float32.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops
from core_compiler.ir import Tensor

_HALVES = {"fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}


def _widened(x: Tensor) -> cc.Compute:
    return cc.Compute(x.shape, lambda *i: x[i].cast(DType.FLOAT32))


widen = cc.Op("widen", _widened, cc.Role.VIEW)
"""A cast that fuses as a view does: into each of its readers, and never into the store before it."""


def _factors(value: Value, machine: cc.Machine, half: DType) -> tuple[Value, ...]:
    """The operands that an op takes in half precision. On a CPU only dense products gain by it."""
    if machine.execution == "grid":
        multiplies = value.op in (ops.matmul, ops.conv, ops.attention)
    else:
        multiplies = value.op is ops.matmul or (value.op is ops.conv and value.attrs["groups"] == 1)
    factors = value.inputs[:3] if multiplies and not value.is_constant else ()
    return factors if all(x.dtype is DType.FLOAT32 and _fits(x, half) for x in factors) else ()


def _fits(x: Value, half: DType) -> bool:
    """Weights that float16 cannot hold, as when a large scale is folded in, keep their product."""
    if half is not DType.FLOAT16 or not x.is_constant or not x.size:
        return True
    weights = x.array()
    return bool(max(-weights.min(), weights.max()) <= np.finfo(np.float16).max)


def _viewed(value: Value) -> Value:
    """The tensor behind a chain of views."""
    while value.op.role is cc.Role.VIEW and not value.is_constant:
        value = value.inputs[0]
    return value


def _stored_in_half(
    graph: cc.Graph, machine: cc.Machine, factors: Mapping[Value, tuple[Value, ...]]
) -> set[Value]:
    """The computed tensors that products read, and on a grid those that pass between products."""
    groups = cc.fuse(graph)
    chosen = {_viewed(x) for group in groups for x in factors[group.anchor]}
    if machine.execution == "grid":
        readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for group in groups:
            for x in group.inputs:
                readers[x].append(group.anchor)
        chosen |= {
            group.root
            for group in groups
            if factors[group.anchor] and all(x.op is ops.pool or factors[x] for x in readers[group.root])
        }
    exact = {*graph.inputs.values(), *graph.results, *map(_viewed, graph.results)}
    return {x for x in chosen - exact if x.dtype is DType.FLOAT32 and not x.is_constant}


def narrow(graph: cc.Graph, target: cc.Target, precision: cc.Precision | None) -> cc.Graph:
    if precision is None:
        return graph
    half, machine = _HALVES[precision], target.machine
    products = {value: _factors(value, machine, half) for value in graph.values()}
    stored = _stored_in_half(graph, machine, products)
    new: dict[Value, Value] = {}

    def rounded(old: Value) -> Value:
        if new[old].dtype is half:
            return new[old]
        if old is not _viewed(old) and _viewed(old).inputs:
            return old.with_inputs(rounded(old.inputs[0]))
        return ops.cast(new[old], dtype=half)

    def restored(old: Value) -> Value:
        return new[old] if new[old].dtype is old.dtype else widen(new[old])

    for old in graph.values():
        if old.is_constant or not old.inputs:
            new[old] = old
            continue
        if factors := products[old]:
            operands = [*map(rounded, factors), *map(restored, old.inputs[len(factors) :])]
        elif old.op.role is cc.Role.VIEW or old.op is ops.pool:
            operands = [new[x] for x in old.inputs]
        else:
            operands = [restored(x) for x in old.inputs]
        value = old.with_inputs(*operands)
        new[old] = (ops.cast(value, dtype=half) if old in stored else value).label(*old.origin)
    return graph.replaced({value: restored(value) for value in (*graph.results, *graph.kept.values())})


PASSES = [cc.Pass("precision", "lower", narrow, priority=50)]
