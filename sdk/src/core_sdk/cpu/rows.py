"""Softmax and normalisation over the last axes: all of a row's passes in one task."""

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Expr

from .vectors import lanes_for, lanes_to_reduce, reduce_along


def _leading(w: cc.Workload) -> int:
    """The first axis that is reduced."""
    return int(min(w.attrs.get("axes") or [w.attrs.get("axis", 0)]))


def check(w: cc.Workload) -> str | None:
    axes = w.attrs["axes"] if w.op == "normalize" else (w.attrs["axis"],)
    if not axes or axes != tuple(range(_leading(w), len(w.shape))):
        return "the reduced axes are not the last ones"
    return None if w.shape[-1] >= 8 else "the rows are too short for vectors"


def build(k: ir.Builder, w: cc.Workload) -> None:
    w = w.live
    definition, split = w.definition, _leading(w)
    assert isinstance(definition, cc.Compute)
    lanes, wide = lanes_for(w.target.machine, w.dtype), lanes_to_reduce(w.target.machine, w.dtype)
    known: dict[ir.Buffer, Expr] = {}

    def with_known(expr: Expr) -> Expr:
        """Reads this row's reductions from registers, not from their stages."""
        return ir.rewrite(expr, lambda x: known.get(x.buffer, x) if isinstance(x, ir.Load) else x)

    for row in k.parallel(*w.shape[:split]):
        for stage in definition.stages:
            index = ir.as_index(row + (0,) * (stage.rank - split))
            known[stage] = k.let(reduce_along(k, stage.definition, index, wide, with_known))
        for middle in k.nest(*w.shape[split:-1]):
            for last in k.vectors(w.shape[-1], lanes):
                w.store(k, (*row, *middle, last), with_known(definition[(*row, *middle, last)]))


softmax = cc.Schedule("softmax.cpu", build)
normalize = cc.Schedule("normalize.cpu", build)
