"""How threads share a row: the elements that are reduced together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from copy import copy
from itertools import product

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index, Tensor

from .launches import widest
from .teams import Team

_HELD = 32
"""A thread keeps up to this many elements of its row in registers. Longer rows are read again."""
_RUN = 256
"""A thread's share of a row is summed in runs of this many turns, so that error stays small."""


def axes_of(w: cc.Workload) -> cc.Shape:
    return tuple(w.attrs["axes"]) if "axes" in w.attrs else (w.attrs["axis"],)


def fastest(shape: cc.Shape) -> int:
    """The last axis that has more than one element."""
    return max((axis for axis, n in enumerate(cc.bounds(shape)) if n > 1), default=len(shape) - 1)


class Row:
    """One thread's share of a row of `x`, or of `lanes` neighbouring rows.

    Vectors, and neighbouring threads, run along the last axis, whether it is reduced or kept.
    """

    def __init__(
        self, k: ir.Builder, x: Tensor, axes: cc.Shape, block: Expr, thread: Expr,
        lanes: int, team: int, threads: int,
    ) -> None:  # fmt: skip
        self.k, self.x, self.axes, self.lanes = k, x, axes, lanes
        self.along = fastest(x.shape) in axes
        self.length = math.prod(x.shape[axis] for axis in axes)
        teams = threads // team
        self.team = Team(k, thread, threads, team, 1 if self.along else teams)
        own, self.member = (
            (thread // team, thread % team) if self.along else (thread % teams, thread // teams)
        )
        self.step = lanes if self.along else 1
        self.turns = ceil_div(cc.bound(self.length), team * self.step)
        row = (block * teams + own) * (1 if self.along else lanes)
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        self.exists = row < math.prod(kept)
        self.index = ir.unravel(row if self.along else row + ir.lane(lanes), kept)
        """The row's place in a tensor whose reduced axes have size 1."""
        self._hold()

    def _hold(self) -> None:
        turns = range(self.turns if self.turns * self.lanes <= _HELD else 0)
        self.held = [self.k.let(self._read(*self._place(turn))) for turn in turns]

    def of(self, x: Tensor) -> Row:
        """The same share of another tensor of this shape."""
        other = copy(self)
        other.x = x
        other._hold()
        return other

    @classmethod
    def launch(
        cls, k: ir.Builder, x: Tensor, axes: cc.Shape, lanes: int, team: int, threads: int, runs: int = 1
    ) -> Iterator[Row]:
        rows = math.prod(n for axis, n in enumerate(x.shape) if axis not in axes)
        per_block = threads // team * (1 if fastest(x.shape) in axes else lanes)
        for block, thread in k.grid(ceil_div(rows, per_block) * runs, threads):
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
            live = ceil_div(self.length, self.team.size * self.step)
            for start, length in self._tiles(first, count or self.turns, live):
                places = [self._place(first + start + n) for n in range(length)]
                values = [self.k.let(self._read(*place)) for place in places]
                yield from ((i, value, valid) for (i, valid), value in zip(places, values, strict=True))

    def _tiles(self, first: Expr | int, count: int, live: int) -> Iterator[tuple[Expr, int]]:
        """Fours of `count` turns from the `first`, as far as the row goes."""
        if not cc.is_free(live):
            return self.k.tiles(count, 4)
        left = ir.clamp(ir.as_index(live)[0] - first, 0, count)
        return ((n * 4, 4) for n in self.k.range((left + 3) // 4))

    def reduce(self, kind: cc.ReductionKind, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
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


def layouts(x: Tensor, axes: cc.Shape, machine: cc.Machine) -> list[cc.Config]:
    """Small teams while the rows fill the machine, and larger ones when they do not."""
    shape, last = cc.bounds(x.shape), fastest(x.shape)
    length, along, ranked = math.prod(shape[axis] for axis in axes), last in axes, []
    most = 1 if cc.is_free(x.shape[last]) else min(widest(shape[last], x.dtype), 4)
    for lanes, threads, power in product({most, 1}, (128, 256, 64, 16, 1), range(9)):
        team, vectors = 1 << power, length // lanes if along else length
        if team <= threads <= machine.max_threads and team < 2 * vectors:
            # Estimates, in memory latencies.
            turns, launched = ceil_div(vectors, team), math.prod(shape) // lanes // vectors * team
            waves = max(launched / (1024 * machine.cores), 1)
            passes = ceil_div(turns, 4) * (1 if turns * lanes <= _HELD else 2) + turns / 8
            run = (team if along else threads // team) * lanes * x.dtype.size
            waste = max(min(64, shape[last] * x.dtype.size) / run, 1) * max(64 / threads, 1)
            crosses_warps = team > 1 and (team if along else threads) > machine.warp
            exchange = power / 16 * (1 if along else lanes) + crosses_warps / 4
            cost = waves * (passes * waste + exchange + 1)
            ranked.append((cost, {"lanes": lanes, "team": team, "threads": threads}))
    return [config for _, config in sorted(ranked, key=lambda pair: pair[0])]


def refusal(w: cc.Workload) -> str | None:
    length = math.prod(w.inputs[0].shape[axis] for axis in axes_of(w))
    return "there is nothing to reduce" if length == 1 else None


def space(w: cc.Workload) -> list[cc.Config]:
    return layouts(w.live.inputs[0], axes_of(w), w.target.machine)
