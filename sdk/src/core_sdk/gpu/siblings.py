"""Merges products that share their left operand, as those for queries, keys and values do."""

from collections import defaultdict
from itertools import accumulate

import core_compiler as cc
from core_compiler import ops


def merge_siblings(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    """One wide product fills the machine better than several narrow ones, and is one launch.

    It merges only those whose results, after a bias, are next read through a view. Anything else
    after a product would have been computed in its store, and would now need a kernel.
    """
    if "cpu" in target.machine.features:
        return graph
    readers: defaultdict[cc.Value, list[cc.Value]] = defaultdict(list)
    for value in graph.values():
        for x in () if value.is_constant else value.inputs:
            readers[x].append(value)

    families: defaultdict[object, list[tuple[cc.Value, cc.Value, cc.Value]]] = defaultdict(list)
    for product in graph.values():
        if product.op is not ops.matmul or product.is_constant or len(readers[product]) != 1:
            continue
        (left, right), (last,) = product.inputs, readers[product]
        bias = next((x for x in last.inputs if x.is_constant), product)
        if last.op is not ops.add or not bias.is_constant or bias.shape != product.shape[-1:]:
            continue
        if len(readers[last]) == 1 and readers[last][0].op is ops.cast:
            last = readers[last][0]
        viewed = readers[last] and all(x.op.role is cc.Role.VIEW for x in readers[last])
        if viewed and right.is_constant and right.rank == 2 and right.shape[1] % 8 == 0:
            families[left, right.dtype, last.dtype].append((right, bias, last))

    # The rewrite makes new values as it goes, but constants stay, so a bias names its product.
    parts = {}
    for family in filter(lambda family: len(family) > 1, families.values()):
        starts = accumulate((right.shape[1] for right, *_ in family), initial=0)
        for start, (right, bias, last) in zip(starts, family, strict=False):
            parts[right, bias, last.dtype] = (family, start)
    merged: dict[tuple[int, cc.Value], cc.Value] = {}

    def rule(value: cc.Value, _: object) -> cc.Value | None:
        biased = value.inputs[0] if value.op is ops.cast else value
        if biased.op is not ops.add:
            return None
        product, bias = sorted(biased.inputs, key=lambda x: x.is_constant)
        if product.op is not ops.matmul or (product.inputs[1], bias, value.dtype) not in parts:
            return None
        left, right = product.inputs
        family, start = parts[right, bias, value.dtype]
        if (id(family), left) not in merged:
            rights, biases, _ = zip(*family, strict=True)
            whole = left @ ops.concat(*rights, axis=1) + ops.concat(*biases, axis=0)
            merged[id(family), left] = ops.cast(whole, dtype=value.dtype)
        starts = (*(0,) * (value.rank - 1), start)
        whole = merged[id(family), left]
        return ops.strided_slice(whole, starts=starts, steps=(1,) * value.rank, shape=value.shape)

    return graph.rewrite(rule) if parts else graph
