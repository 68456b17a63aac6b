"""Normalisation: in one kernel, or in two when a few long rows are split between blocks."""

import math
from collections.abc import Iterator
from operator import add

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index, Tensor

from .rows import Row, axes_of, fastest, layouts

_PIECE = 4096
"""The elements for a block, when rows are split."""


class _Pieces:
    """`x` with a new first axis, for `count` equal pieces of the longest reduced one."""

    def __init__(self, w: cc.Workload, count: int) -> None:
        x, self.axis = w.inputs[0], _longest(w)
        self.size = x.shape[self.axis] // count
        shape = (count, *x.shape[: self.axis], self.size, *x.shape[self.axis + 1 :])
        self.x: Tensor = cc.Compute(shape, lambda *index: x[self.whole(index)])
        self.axes = tuple(axis + 1 for axis in axes_of(w))

    def whole(self, index: Index) -> Index:
        piece, *rest = index
        rest[self.axis] += piece * self.size
        return tuple(rest)


def _longest(w: cc.Workload) -> int:
    return max(axes_of(w), key=w.shape.__getitem__)


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    machine, size, extent = w.target.machine, w.definition.size, w.shape[_longest(w)]
    rows = size // math.prod(w.shape[axis] for axis in axes_of(w))
    blocks = rows if fastest(w.shape) in axes_of(w) else ceil_div(rows, 32)
    wanted = min(size / _PIECE, 4 * machine.cores) / blocks
    counts = [1]
    if wanted >= 2:
        counts += [n for n in range(2, min(int(4 * wanted), extent // 2) + 1) if extent % n == 0]
        counts.sort(key=lambda n: abs(math.log2(n / wanted)) + (n > 1))
    for count in counts[:4]:
        pieces = _Pieces(w, count)
        for layout in layouts(pieces.x, pieces.axes, machine):
            yield {**layout, "splits": count} if count > 1 else layout


@cc.schedule("normalize.gpu", _space)
def normalize(k: ir.Builder, w: cc.Workload, splits: int = 1, **layout: int) -> None:
    pieces, center = _Pieces(w, splits), w.attrs["center"]
    kept = [1 if axis in pieces.axes else n for axis, n in enumerate(pieces.x.shape)]
    moments = k.workspace((2, *kept), w.dtype.accumulator)
    if splits > 1:
        for row in Row.launch(k, pieces.x, pieces.axes, **layout):
            for n, moment in enumerate(_moments(row, center)):
                k.store(moments, (n, *row.index), moment, row.exists & row.member.eq(0))
    for row in Row.launch(k, pieces.x, pieces.axes, **layout):
        mean, variance = _pooled(row, moments) if splits > 1 else _moments(row, center)
        scale = k.let(1 / ir.unary("sqrt", variance + w.attrs["epsilon"]))
        for index, x, valid in row.elements():
            w.store(k, pieces.whole(index), (x - mean) * scale, valid)


def _moments(row: Row, center: bool) -> tuple[Expr, Expr]:
    """A row's mean, and its variance about that."""
    mean = row.k.let(row.reduce("sum") * (1 / row.length)) if center else ir.const(0, row.x.dtype.accumulator)
    return mean, row.reduce("sum", lambda x: (x - mean) * (x - mean)) * (1 / row.length)


def _pooled(row: Row, moments: ir.Buffer) -> tuple[Expr, Expr]:
    """The whole row's mean and variance, from those of its pieces."""
    count, size = moments.shape[1], row.team.size
    own = [(first + row.member, row.exists & (first + row.member < count)) for first in range(0, count, size)]
    means, variances = (
        [row.k.let(ir.masked(valid, moments[(n, piece, *row.index[1:])])) for piece, valid in own]
        for n in range(2)
    )

    def average(terms: list[Expr]) -> Expr:
        total = sum((ir.where(valid, term, 0) for term, (_, valid) in zip(terms, own, strict=True)), 0)
        return row.k.let(row.team.combine(add, [ir.as_expr(total)])[0] * (1 / count))

    mean = average(means)
    return mean, average([v + (m - mean) * (m - mean) for m, v in zip(means, variances, strict=True)])
