"""Reductions and softmax."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index, Tensor

from .launches import fills
from .rows import Row, axes_of, layouts, space


def _reduce(
    k: ir.Builder, x: Tensor, axes: cc.Shape, kind: cc.ReductionKind,
    store: Callable[[Index, Expr, Expr], None], layout: cc.Config,
) -> None:  # fmt: skip
    for row in Row.launch(k, x, axes, **layout):
        store(row.index, row.reduce(kind), row.exists & row.member.eq(0))


def fill_stages(k: ir.Builder, definition: cc.Compute, machine: cc.Machine, runs: int = 1) -> None:
    """Writes the kernels that a reduction's `stage` needs before it is read: none for a constant."""
    for stage in () if cc.is_constant(definition) else (*definition.stages, definition.stage):
        step = stage.definition.live
        assert step.reduction
        terms = cc.Compute(step.shape + step.extents, step.element)
        axes = tuple(range(step.rank, terms.rank))

        def store(index: Index, value: Expr, mask: Expr, stage: ir.Buffer = stage) -> None:
            k.store(stage, index[: stage.rank], value, mask)

        _reduce(
            k, terms, axes, step.reduction.kind, store, {**layouts(terms, axes, machine)[0], "runs": runs}
        )


def _pieces(x: Tensor, axes: cc.Shape, kind: cc.ReductionKind, splits: int) -> tuple[Tensor, cc.Shape]:
    """`x` with a new first axis for `splits` pieces of each row, and the axes left to reduce."""
    axis = max(axes, key=x.shape.__getitem__)
    size = ceil_div(x.shape[axis], splits * 4) * 4

    def element(split: Expr, *index: Expr) -> Expr:
        at = split * size + index[axis]
        value = x[(*index[:axis], at, *index[axis + 1 :])]
        return ir.guard(at < x.shape[axis], value, cc.Reduction(kind, ()).identity(x.dtype))

    shape = (splits, *x.shape[:axis], size, *x.shape[axis + 1 :])
    return cc.Compute(shape, element), tuple(axis + 1 for axis in axes)


def _reduce_space(w: cc.Workload) -> Iterator[cc.Config]:
    """A few long rows cannot fill the machine, so then each is split between blocks."""
    x, axes, machine = w.inputs[0], axes_of(w), w.target.machine
    rows, longest = w.definition.size, max(x.shape[axis] for axis in axes)
    splits = min(x.size // rows // 4096, longest // 4, ceil_div(8 * machine.cores, rows))
    if splits >= 4 and not fills(machine, rows * 256):
        for layout in layouts(*_pieces(x, axes, w.attrs["kind"], splits), machine):
            yield {**layout, "splits": splits}
    yield from space(w)


@cc.schedule("reduce.gpu", _reduce_space)
def reduce(k: ir.Builder, w: cc.Workload, splits: int = 1, **layout: int) -> None:
    x, axes, kind = w.inputs[0], axes_of(w), w.attrs["kind"]
    if splits == 1:
        _reduce(k, w.live.inputs[0], axes, kind, partial(w.store, k), layout)
        return
    parts = k.workspace((splits, *w.shape), w.dtype)
    _reduce(k, *_pieces(x, axes, kind, splits), kind, partial(k.store, parts), layout)

    def store(index: Sequence[Expr], value: Expr, mask: Expr) -> None:
        w.store(k, index[1:], value, mask)

    _reduce(k, parts, (0,), kind, store, layouts(parts, (0,), w.target.machine)[0])


@cc.schedule("softmax.gpu", space)
def softmax(k: ir.Builder, w: cc.Workload, **layout: int) -> None:
    for row in Row.launch(k, w.live.inputs[0], axes_of(w), **layout):
        finish = (_log_softmax if w.attrs["log"] else _softmax)(row, row.reduce("max"))
        for index, x, valid in row.elements():
            w.store(k, index, finish(x), valid)


def _softmax(row: Row, peak: Expr) -> Callable[[Expr], Expr]:
    scale = row.k.let(1 / row.reduce("sum", lambda x: ir.unary("exp", x - peak)))
    return lambda x: ir.unary("exp", x - peak) * scale


def _log_softmax(row: Row, peak: Expr) -> Callable[[Expr], Expr]:
    """The peak's own 1 is kept out of the sum, where it would swamp small probabilities."""
    peaks = row.reduce("sum", lambda x: (x - peak).eq(0).cast(x.dtype))
    rest = row.reduce("sum", lambda x: ir.where((x - peak).eq(0), 0, ir.unary("exp", x - peak)))
    logarithm = row.k.let(ir.unary("log1p", rest + (peaks - 1)))
    return lambda x: x - peak - logarithm
