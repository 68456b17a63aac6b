"""Keeps a large transpose out of the store of the kernel before it."""

from collections.abc import Mapping
from dataclasses import replace

import core_compiler as cc
from core_compiler import ops

_apart = replace(ops.transpose, forward=None)


def detach_transposes(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    """A store would scatter each vector's lanes, where a kernel of its own transposes in registers."""

    def detach(value: cc.Value, _: Mapping[cc.Value, int]) -> cc.Value | None:
        if value.op is not ops.transpose or value.attrs["axes"][-1] == value.rank - 1:
            return None
        return (
            _apart(*value.inputs, **value.attrs) if cc.bound(value.nbytes) > target.machine.l1_bytes else None
        )

    return graph.rewrite(detach)
