"""Normalisation: in one kernel, or in two when a few long rows are split between blocks."""

import math
from collections.abc import Callable, Iterator
from operator import add

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index, Tensor

from .elementwise import write
from .launches import fills, widest
from .rows import Row, axes_of, fastest, layouts

_PIECE = 4096
"""The elements for a block, when rows are split."""


class _Pieces:
    """`x` with a new first axis, for `count` equal pieces of the longest reduced one."""

    def __init__(self, w: cc.Workload, count: int) -> None:
        x, self.axis = w.live.inputs[0], _longest(w)
        self.size = x.shape[self.axis] // count
        shape = (count, *x.shape[: self.axis], self.size, *x.shape[self.axis + 1 :])
        self.x: Tensor = cc.Compute(shape, lambda *index: x[self.whole(index)])
        self.axes = tuple(axis + 1 for axis in axes_of(w))

    def whole(self, index: Index) -> Index:
        piece, *rest = index
        rest[self.axis] = ir.ravel((piece, rest[self.axis]), (cc.bound(piece.hi + 1), self.size))
        return tuple(rest)


def _longest(w: cc.Workload) -> int:
    return max(axes_of(w), key=w.shape.__getitem__)


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    yield from _by_column(w)
    machine, size, extent = w.target.machine, w.definition.size, w.shape[_longest(w)]
    rows = size // math.prod(w.shape[axis] for axis in axes_of(w))
    blocks = rows if fastest(w.shape) in axes_of(w) else ceil_div(rows, 32)
    wanted = min(size / _PIECE, 4 * machine.cores) / blocks
    counts = [1]
    if wanted >= 2 and not cc.is_free(w.live.shape[_longest(w)]):
        counts += [n for n in range(2, min(int(4 * wanted), extent // 2) + 1) if extent % n == 0]
        counts.sort(key=lambda n: abs(math.log2(n / wanted)) + (n > 1))
    for count in counts[:4]:
        pieces = _Pieces(w, count)
        for layout in layouts(pieces.x, pieces.axes, machine):
            yield {**layout, "splits": count} if count > 1 else layout


@cc.schedule("normalize.gpu", _space)
def normalize(k: ir.Builder, w: cc.Workload, splits: int = 1, pixels: int = 0, **layout: int) -> None:
    if pixels:
        _normalize_groups(k, w, pixels, layout)
        return
    pieces, center = _Pieces(w, splits), w.attrs["center"]
    kept = [1 if axis in pieces.axes else n for axis, n in enumerate(pieces.x.shape)]
    moments = k.workspace((2, *cc.bounds(kept)), w.dtype.accumulator)
    if splits > 1:
        for row in Row.launch(k, pieces.x, pieces.axes, **layout):
            for n, moment in enumerate(_moments(row, center)):
                k.store(moments, (n, *row.index), moment, row.exists & row.member.eq(0))
    for row in Row.launch(k, pieces.x, pieces.axes, **layout):
        mean, variance = _pooled(row, moments) if splits > 1 else _moments(row, center)
        scale = k.let(1 / ir.unary("sqrt", variance + w.attrs["epsilon"]))
        for index, x, valid in row.elements():
            w.store(k, pieces.whole(index), (x - mean) * scale, valid)


def _mean(row: Row, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
    total = row.reduce("sum", term)
    if cc.is_free(row.length):
        return row.k.let(total / ir.as_index(row.length)[0].cast(total.dtype))
    return row.k.let(total * (1 / row.length))


def _moments(row: Row, center: bool) -> tuple[Expr, Expr]:
    """A row's mean, and its variance about that."""
    mean = _mean(row) if center else ir.const(0, row.x.dtype.accumulator)
    return mean, _mean(row, lambda x: (x - mean) * (x - mean))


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


def _by_column(w: cc.Workload) -> Iterator[cc.Config]:
    """For large groups of a channels-last image, [batch, pixels, groups, channels], whose runs are short."""
    machine, x = w.target.machine, w.inputs[0]
    if axes_of(w) != (1, 3) or x.rank != 4 or w.live is not w or not fills(machine, x.size // 16):
        return
    threads, lanes = min(256, machine.max_threads), min(widest(x.shape[2] * x.shape[3], x.dtype), 4)
    sizes = [n for n in range(16, 257) if x.shape[1] % n == 0]
    for pixels in sorted(sizes, key=lambda n: abs(math.log2(n / 60)))[:2]:
        yield {"pixels": pixels, "lanes": lanes, "team": min(8, threads), "threads": threads}


def _normalize_groups(k: ir.Builder, w: cc.Workload, pixels: int, layout: cc.Config) -> None:
    """Reads whole pixels: for each channel's moments in runs of `pixels`, and later to apply the groups'."""
    (x,), (batch, count, groups, size), center = w.inputs, w.shape, w.attrs["center"]
    runs, dtype = (batch, count // pixels, pixels, groups * size), w.dtype.accumulator
    columns = cc.Compute(runs, lambda b, n, i, c: x[b, n * pixels + i, c // size, c % size])
    parts = [k.workspace((*runs[:2], groups, size), dtype) for _ in range(2)]
    for row in Row.launch(k, columns, (2,), **layout):
        b, n, _, c = row.index
        for part, moment in zip(parts, _moments(row, center), strict=True):
            k.store(part, (b, n, c // size, c % size), moment, row.exists & row.member.eq(0))

    pooling = layouts(parts[0], (1, 3), w.target.machine)[0] if size > 1 else {**layout, "lanes": 1}
    means, scales = (k.workspace((batch, groups * size), dtype) for _ in range(2))
    for row in Row.launch(k, parts[0], (1, 3), **pooling):
        mean, between = _moments(row, center)
        variance = between + _mean(row.of(parts[1]))
        scale, (b, _, group, _) = k.let(1 / ir.unary("sqrt", variance + w.attrs["epsilon"])), row.index
        for turn in k.range(ceil_div(size, row.team.size)):
            c = turn * row.team.size + row.member
            for out, value in ((means, mean), (scales, scale)):
                k.store(out, (b, group * size + c), value, row.exists & (c < size))

    def element(b: Expr, i: Expr, c: Expr) -> Expr:
        return (x[b, i, c // size, c % size].cast(dtype) - means[b, c]) * scales[b, c]

    def store(index: Index, value: Expr, mask: Expr) -> None:
        w.store(k, (*index[:2], index[2] // size, index[2] % size), value, mask)

    write(k, cc.Compute((batch, count, groups * size), element), store, w.target)
