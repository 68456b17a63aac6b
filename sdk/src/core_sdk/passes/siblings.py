"""Joins products that share their left operand, as queries, keys and values do, into one launch."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import core_compiler as cc
from core_compiler import Value, ops


def _linear(value: Value) -> tuple[Value, Value, Value | None] | None:
    """The x, w and b of x @ w + b, for a constant matrix and a constant vector, if any."""
    product, bias = value.inputs if value.op is ops.add else (value, None)
    if product.op is not ops.matmul or not product.dtype.is_float:
        return None
    x, weights = product.inputs
    plain = weights.is_constant and weights.rank == 2 and weights.dtype is x.dtype
    if not plain or (bias and not (bias.is_constant and bias.shape == weights.shape[1:])):
        return None
    return x, weights, bias


def join_products(graph: cc.Graph, _target: cc.Target, _precision: cc.Precision | None) -> cc.Graph:
    """Only products that are next viewed are joined: any other would lose what fuses into its store."""
    readers = graph.readers()
    computed = [value for value in graph.values() if not value.is_constant and value.inputs]
    views = Counter(value.inputs[0] for value in computed if value.op.role is cc.Role.VIEW)
    families: defaultdict[object, list[tuple[Value, Value | None]]] = defaultdict(list)
    for value in computed:
        if views[value] == readers[value] and (linear := _linear(value)):
            x, weights, bias = linear
            if not bias or readers[value.inputs[0]] == 1:
                families[x, bias is None].append((weights, bias))
    family_of = {pair: tuple(pairs) for pairs in families.values() if pairs[1:] for pair in pairs}
    joined: dict[object, Value] = {}

    def join(value: Value, _: Mapping[Value, int]) -> Value | None:
        if not (linear := _linear(value)) or not (family := family_of.get(linear[1:])):
            return None
        x, (weights, biases) = linear[0], zip(*family, strict=True)
        if (x, family) not in joined:
            product = x @ ops.concat(*weights, axis=1)
            joined[x, family] = product + ops.concat(*biases, axis=0) if biases[0] else product
        start = sum(w.shape[1] for w in weights[: family.index(linear[1:])])
        starts, steps = (*(0,) * (value.rank - 1), start), (1,) * value.rank
        return ops.strided_slice(joined[x, family], starts=starts, steps=steps, shape=value.shape)

    return graph.rewrite(join) if family_of else graph
