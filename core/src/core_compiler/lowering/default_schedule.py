"""The default schedule: one task for each element. It is legal on every target."""

import math
from collections.abc import Callable
from functools import partial

from .. import ir
from ..dtypes import DType, ceil_div
from ..graph.compute import Compute, Procedure, Reduction
from ..ir import Builder, Expr, Index
from ..sizes import bound, bounds, is_free
from .strategy import schedule
from .workload import Workload

_RUN = 512
"""Floats are summed in runs of this length, and the runs likewise, so that error stays small."""


@schedule("default")
def default(k: Builder, w: Workload) -> None:
    w = w.live
    definition = w.definition
    if isinstance(definition, Procedure):
        result = k.workspace(w.shape, w.dtype) if w.has_epilogue else w.output
        definition.build(k, result)
        if result is w.output:
            return
        definition = Compute(w.shape, lambda *i: result[i])
    for stage in definition.stages:
        fill(k, stage.definition, partial(k.store, stage))
    fill(k, definition, partial(w.store, k))


def fill(k: Builder, tensor: Compute, store: Callable[[Index, Expr], None]) -> None:
    """One kernel that computes every element of `tensor` and hands it to `store`."""
    for index in k.parallel(*tensor.live.shape):
        store(index, element(k, tensor, index))


def element(k: Builder, tensor: Compute, index: Index) -> Expr:
    """The value of `tensor` at a scalar or vector `index`, running its reduction if it has one."""
    if not tensor.reduction:
        return tensor.term(index)
    lanes = max((i.lanes for i in index), default=1)
    return accumulate(
        k, tensor.live.reduction or tensor.reduction, tensor.dtype, lambda r: tensor.term(index + r), lanes
    )


def accumulate(
    k: Builder, reduction: Reduction, dtype: DType, term: Callable[[Index], Expr], lanes: int = 1
) -> Expr:
    """Loops over the reduction's extents, combining `term(r)` lane by lane."""
    long_sum = reduction.kind == "sum" and dtype.is_float

    def nest(outer: Index, extents: tuple[int, ...], total: ir.Register) -> None:
        if not extents:
            k.set(total, reduction.combine(total, term(outer)))
        else:
            runs(outer, extents, ir.as_expr(0), extents[0], total)

    def runs(outer: Index, extents: tuple[int, ...], start: Expr, length: int, total: ir.Register) -> None:
        """Covers `length` positions of the first extent, from `start`."""
        inner = max(math.prod(bounds(extents[1:])), 1)
        if not long_sum or bound(length) * inner <= _RUN:
            for i in k.range(length):
                nest((*outer, start + i), extents[1:], total)
            return
        size = max(_RUN // inner, ceil_div(bound(length), _RUN), 1)
        if is_free(length):
            for number in k.range(ceil_div(length, size)):
                part = k.register(reduction.identity(dtype), lanes)
                for i in k.range(number * size, ir.minimum(number * size + size, length)):
                    nest((*outer, start + i), extents[1:], part)
                k.set(total, total + part)
            return
        for offset, count in k.tiles(length, size):
            part = k.register(reduction.identity(dtype), lanes)
            if count == 1:
                nest((*outer, start + offset), extents[1:], part)
            else:
                runs(outer, extents, start + offset, count, part)
            k.set(total, total + part)

    total = k.register(reduction.identity(dtype), lanes)
    nest((), reduction.extents, total)
    return total
