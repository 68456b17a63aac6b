"""Reductions, softmax and normalisation. A row is the elements that are reduced together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Literal, TypeAlias

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Expr, Index, Tensor

from .launches import fills, widest
from .teams import Team
from .tiles import ceil_div

ReductionKind: TypeAlias = Literal["sum", "prod", "max", "min"]

_HELD = 32
"""A thread keeps up to this many elements of its row in registers. Longer rows are read again."""
_RUN = 256
"""A thread's share of a row is summed in runs of this many turns, so that error stays small."""


def _axes(w: cc.Workload) -> cc.Shape:
    return tuple(w.attrs["axes"]) if "axes" in w.attrs else (w.attrs["axis"],)


def _fastest(shape: cc.Shape) -> int:
    """The last axis that has more than one element."""
    return max((axis for axis, n in enumerate(shape) if n > 1), default=len(shape) - 1)


class Row:
    """One thread's share of a row of `x`, or of `lanes` neighbouring rows.

    Vectors, and neighbouring threads, run along the last axis, whether it is reduced or kept.
    """

    def __init__(
        self, k: ir.Builder, x: Tensor, axes: cc.Shape, block: Expr, thread: Expr,
        lanes: int, team: int, threads: int,
    ) -> None:  # fmt: skip
        self.k, self.x, self.axes, self.lanes = k, x, axes, lanes
        self.along = _fastest(x.shape) in axes
        self.length = math.prod(x.shape[axis] for axis in axes)
        teams = threads // team
        self.team = Team(k, thread, threads, team, 1 if self.along else teams)
        own, self.member = (
            (thread // team, thread % team) if self.along else (thread % teams, thread // teams)
        )
        self.step = lanes if self.along else 1
        self.turns = ceil_div(self.length, team * self.step)
        row = (block * teams + own) * (1 if self.along else lanes)
        self.exists = row < x.size // self.length
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        self.index = ir.unravel(row if self.along else row + ir.lane(lanes), kept)
        """The row's place in a tensor whose reduced axes have size 1."""
        self.held = []
        if self.turns * lanes <= _HELD:
            self.held = [k.let(self._read(*self._place(turn))) for turn in range(self.turns)]

    @classmethod
    def launch(
        cls, k: ir.Builder, x: Tensor, axes: cc.Shape, lanes: int, team: int, threads: int
    ) -> Iterator[Row]:
        rows = math.prod(n for axis, n in enumerate(x.shape) if axis not in axes)
        per_block = threads // team * (1 if _fastest(x.shape) in axes else lanes)
        for block, thread in k.grid(ceil_div(rows, per_block), threads):
            yield cls(k, x, axes, block, thread, lanes, team, threads)

    def _place(self, turn: Expr | int) -> tuple[Index, Expr]:
        at = (turn * self.team.size + self.member) * self.step
        reduced = ir.unravel(at + ir.lane(self.step), [self.x.shape[axis] for axis in self.axes])
        changes = dict(zip(self.axes, reduced, strict=True))
        index = tuple(changes.get(axis, i) for axis, i in enumerate(self.index))
        return index, self.exists & (at < self.length)

    def _read(self, index: Index, valid: Expr) -> Expr:
        value = ir.splat(ir.masked(valid, self.x[index]), self.lanes)
        return value.cast(cc.DType.FLOAT32) if value.dtype.is_half else value

    def elements(self, first: Expr | int = 0, count: int = 0) -> Iterator[tuple[Index, Expr, Expr]]:
        """The (index, value, whether there is one) of each vector of the thread's share."""
        for turn, value in enumerate(self.held):
            index, valid = self._place(turn)
            yield index, value, valid
        if not self.held:
            for start, length in self.k.tiles(count or self.turns, 4):
                places = [self._place(first + start + n) for n in range(length)]
                values = [self.k.let(self._read(*place)) for place in places]
                yield from ((i, value, valid) for (i, valid), value in zip(places, values, strict=True))

    def reduce(self, kind: ReductionKind, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        """The reduction of `term(element)` over the row, in every thread of its team."""
        k, reduction, dtype = self.k, cc.Reduction(kind, ()), self.x.dtype
        identity = reduction.identity(cc.DType.FLOAT32 if dtype.is_half else dtype)
        total = k.register(identity, self.lanes)
        for first, count in k.tiles(self.turns, _RUN):
            part = k.register(identity, self.lanes) if self.turns > _RUN else total
            for _, value, valid in self.elements(first, count):
                k.set(part, reduction.combine(part, ir.where(valid, term(value), identity)))
            if part is not total:
                k.set(total, reduction.combine(total, part))
        own = ir.fold_lanes(reduction.combine, total) if self.along else total
        return self.team.combine(reduction.combine, [own])[0]


def _layouts(x: Tensor, axes: cc.Shape, machine: cc.Machine) -> list[cc.Config]:
    """Small teams while the rows fill the machine, and larger ones when they do not."""
    length, last = math.prod(x.shape[axis] for axis in axes), _fastest(x.shape)
    along, ranked = last in axes, []
    most = min(widest(x.shape[last], x.dtype), 4)
    for lanes, threads, power in product({most, 1}, (128, 256, 64, 16, 1), range(9)):
        team, vectors = 1 << power, length // lanes if along else length
        if team <= threads <= machine.max_threads and team < 2 * vectors:
            # Estimates, in memory latencies.
            turns, launched = ceil_div(vectors, team), x.size // lanes // vectors * team
            waves = max(launched / (1024 * machine.cores), 1)
            passes = ceil_div(turns, 4) * (1 if turns * lanes <= _HELD else 2) + turns / 8
            run = (team if along else threads // team) * lanes * x.dtype.size
            waste = max(min(64, x.shape[last] * x.dtype.size) / run, 1) * max(64 / threads, 1)
            crosses_warps = team > 1 and (team if along else threads) > machine.warp
            exchange = power / 16 * (1 if along else lanes) + crosses_warps / 4
            cost = waves * (passes * waste + exchange + 1)
            ranked.append((cost, {"lanes": lanes, "team": team, "threads": threads}))
    return [config for _, config in sorted(ranked, key=lambda pair: pair[0])]


def refusal(w: cc.Workload) -> str | None:
    length = math.prod(w.inputs[0].shape[axis] for axis in _axes(w))
    return "there is nothing to reduce" if length == 1 else None


def _space(w: cc.Workload) -> list[cc.Config]:
    return _layouts(w.inputs[0], _axes(w), w.target.machine)


def _reduce(
    k: ir.Builder, x: Tensor, axes: cc.Shape, kind: ReductionKind,
    store: Callable[[Index, Expr, Expr], None], layout: cc.Config,
) -> None:  # fmt: skip
    for row in Row.launch(k, x, axes, **layout):
        store(row.index, row.reduce(kind), row.exists & row.member.eq(0))


def _pieces(x: Tensor, axes: cc.Shape, kind: ReductionKind, splits: int) -> tuple[Tensor, cc.Shape]:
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
    x, axes, machine = w.inputs[0], _axes(w), w.target.machine
    rows, longest = w.definition.size, max(x.shape[axis] for axis in axes)
    splits = min(x.size // rows // 4096, longest // 4, ceil_div(8 * machine.cores, rows))
    if splits >= 4 and not fills(machine, rows * 256):
        for layout in _layouts(*_pieces(x, axes, w.attrs["kind"], splits), machine):
            yield {**layout, "splits": splits}
    yield from _space(w)


@cc.schedule("reduce.gpu", _reduce_space)
def reduce(k: ir.Builder, w: cc.Workload, splits: int = 1, **layout: int) -> None:
    x, axes, kind = w.inputs[0], _axes(w), w.attrs["kind"]
    if splits == 1:
        _reduce(k, x, axes, kind, partial(w.store, k), layout)
        return
    parts = k.workspace((splits, *w.shape), w.dtype)
    _reduce(k, *_pieces(x, axes, kind, splits), kind, partial(k.store, parts), layout)

    def store(index: Sequence[Expr], value: Expr, mask: Expr) -> None:
        w.store(k, index[1:], value, mask)

    _reduce(k, parts, (0,), kind, store, _layouts(parts, (0,), w.target.machine)[0])


@cc.schedule("softmax.gpu", _space)
def softmax(k: ir.Builder, w: cc.Workload, **layout: int) -> None:
    for row in Row.launch(k, w.inputs[0], _axes(w), **layout):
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


@cc.schedule("normalize.gpu", _space)
def normalize(k: ir.Builder, w: cc.Workload, **layout: int) -> None:
    for row in Row.launch(k, w.inputs[0], _axes(w), **layout):
        mean = k.let(row.reduce("sum") * (1 / row.length)) if w.attrs["center"] else 0
        squares = row.reduce("sum", partial(_squared_distance, mean))
        scale = k.let(1 / ir.unary("sqrt", squares * (1 / row.length) + w.attrs["epsilon"]))
        for index, x, valid in row.elements():
            w.store(k, index, (x - mean) * scale, valid)


def _squared_distance(mean: ir.Operand, x: Expr) -> Expr:
    return (x - mean) * (x - mean)
