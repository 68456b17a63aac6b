"""A depthwise convolution inside the loads of the pointwise one after it, which saves a launch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import core_compiler as cc
from core_compiler import ir, ops
from core_compiler.ir import Tensor

from ..algebra.contraction import Contraction
from . import contraction
from .tiles import LANES
from .tilings import tilings

Step: TypeAlias = tuple[cc.Op, tuple[tuple[str, Any], ...], tuple[int, ...]]
"""An elementwise op, its attributes, and its operands: see `_applied`."""

_POINTWISE = ops.Window.square(1)
_MOST_WORK = 1 << 19
"""Multiply-adds of the pointwise product for each multiprocessor, past which a launch is cheap."""


def _applied(x: Tensor, steps: Sequence[Step], constants: Sequence[Tensor]) -> Tensor:
    """`x` after the steps. Operand 0 is the running result, and operand n is `constants[n - 1]`."""
    for op, attrs, operands in steps:
        x = op.define(*([x, *constants][n] for n in operands), **dict(attrs))
    return x


@cc.op
def separable_conv(
    x: Tensor, depthwise: Tensor, pointwise: Tensor, *constants: Tensor,
    window: ops.Window, steps: Sequence[Step],
) -> cc.Compute:  # fmt: skip
    filtered = ops.conv.define(x, depthwise, window=window, groups=x.shape[-1])
    result = ops.conv.define(_applied(filtered, steps, constants), pointwise, window=_POINTWISE)
    assert isinstance(result, cc.Compute)
    return result


def _contraction(w: cc.Workload) -> Contraction:
    x, depthwise, pointwise, *constants = w.inputs
    filtered = ops.conv.define(x, depthwise, window=w.attrs["window"], groups=x.shape[-1])
    assert isinstance(filtered, cc.Compute)

    def element(*index: ir.Expr) -> ir.Expr:
        assert filtered.reduction
        total = filtered.reduction.identity(filtered.dtype)
        for tap in product(*map(range, filtered.extents)):
            total = filtered.reduction.combine(total, filtered.term(ir.as_index((*index, *tap))))
        return total

    left = _applied(cc.Compute(filtered.shape, element), w.attrs["steps"], constants)
    return Contraction.conv(left, pointwise, window=_POINTWISE)


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    return tilings(contraction.problem(_contraction(w), w.dtype), w.target.machine)


@cc.schedule("separable_conv.gpu", _space)
def schedule(k: ir.Builder, w: cc.Workload, **tiling: int) -> None:
    contraction.implement(k, w, _contraction(w), tiling)


def fuse_separable(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    """Each tile of columns repeats the depthwise work, so this pays only while that is small.

    It is a pass for targets whose launches are costly, and which register it for their own key.
    """
    machine = target.machine

    def rule(value: cc.Value, readers: Mapping[cc.Value, int]) -> cc.Value | None:
        if value.op is not ops.conv or value.attrs["window"] != _POINTWISE:
            return None
        x, pointwise = value.inputs
        chain: list[cc.Value] = []
        if value.attrs["groups"] > 1 or x.dtype is not cc.DType.FLOAT32 or x.shape[-1] % LANES:
            return None
        while x.op.role is cc.Role.ELEMENTWISE and readers[x] == 1:
            varying = {y for y in x.inputs if not y.is_constant}
            if len(varying) != 1 or next(iter(varying)).shape != x.shape:
                return None
            chain.insert(0, x)
            (x,) = varying
        if x.op is not ops.conv or readers[x] != 1 or x.attrs["fill"]:
            return None
        source, depthwise = x.inputs
        is_small = x.size * value.shape[-1] <= _MOST_WORK * machine.cores
        is_depthwise = x.attrs["groups"] == source.shape[-1] == x.shape[-1]
        if not (is_small and is_depthwise and math.prod(depthwise.shape[:-1]) <= 9):
            return None
        constants = list(dict.fromkeys(y for step in chain for y in step.inputs if y.is_constant))
        numbers = {y: n for n, y in enumerate(constants, 1)}
        steps = [
            (step.op, tuple(step.attrs.items()), [numbers.get(y, 0) for y in step.inputs]) for step in chain
        ]
        fused = separable_conv(
            source, depthwise, pointwise, *constants, window=x.attrs["window"], steps=steps
        )
        return fused.label(*(name for member in (x, *chain, value) for name in member.origin))

    return graph.rewrite(rule)
