"""Sorting and top-k, and a scatter that sorts its indices so that it needs no atomics.

Blocks sort runs in shared memory by Batcher's bitonic network, and longer runs are merged by ranking.
The first few of a long row lie in the first few of its groups, ranked by their least, so only those
groups are sorted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Buffer, Expr, Tensor

from .launches import block_sizes, power_of_two, spread
from .reductions import fill_stages

_Entry = tuple[Expr, Expr]
"""A key, and the int32 position that settles ties."""


def _key(x: Expr, descending: bool) -> Expr:
    """An integer that is less for an element that comes first."""
    x = x.cast(DType.FLOAT32) if x.dtype.is_half else x
    if x.dtype.is_float:
        bits = ir.bitcast(x, f"int{8 * x.dtype.size}")
        size = bits & bits.dtype.limits[1]
        x = ir.where(x.ne(x), ir.const(bits.dtype.limits[1], bits.dtype), ir.where(bits < 0, -size, size))
    x = x.cast(DType.INT32) if x.dtype.size < 4 else x
    return ~x if descending else x


def _precedes(a: _Entry, b: _Entry) -> Expr:
    return (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


def _bisect(k: ir.Builder, length: Expr, holds: Callable[[Expr], Expr]) -> Expr:
    """For how many of the first `length` places a condition `holds`, if those come first."""
    found, most = k.register(0), max(length.hi, 1)
    for bit in k.range(most.bit_length()):
        more = k.assume(found + (ir.as_expr(1 << most.bit_length() - 1) >> bit), 1, 2 * most)
        k.set(found, ir.where(ir.guard(more <= length, holds(more - 1), False), more, found))
    return k.assume(found, 0, most)


@dataclass(frozen=True)
class _Sorter:
    """It sorts up to `tile` entries in a block."""

    k: ir.Builder
    machine: cc.Machine
    tile: int

    def first(self, keys: cc.Compute, count: int) -> Tensor:
        """The positions of the least `count` in each row."""
        k, (rows, length) = self.k, keys.shape
        size, last = min(max(power_of_two(self.tile // 2 // count + 1) // 2, 8), 64), keys.dtype.limits[1]

        def key(row: Expr, i: Expr) -> Expr:
            return ir.guard(i < length, keys[row, i], ir.const(last, keys.dtype))

        if length < max(2 * count * size, self.tile // 2):
            if keys.reduction:
                fill_stages(k, keys, self.machine)
            return self.sorted(lambda row, i: (keys[row, i], i.cast(DType.INT32)), rows, length, count)[1]
        shape, least = (rows, ceil_div(length, size)), cc.Reduction("min", (size,))
        groups = self.first(cc.Compute(shape, lambda row, n, i: key(row, n * size + i), least), count)

        def candidate(row: Expr, i: Expr) -> _Entry:
            at = ir.clamp(groups[row, i // size], 0, shape[1] - 1).cast(DType.INDEX) * size + i % size
            return key(row, at), at.cast(DType.INT32)

        return self.sorted(candidate, rows, count * size, count)[1]

    def sorted(
        self, entry: Callable[[Expr, Expr], _Entry], rows: int, length: int, count: int
    ) -> list[Tensor]:
        """The keys and the positions of each row's first `count` entries."""
        width, dtypes = min(power_of_two(length), self.tile), [x.dtype for x in entry(*ir.counters((2, 2)))]

        def workspace(width: int) -> list[Buffer]:
            return [self.k.workspace((rows, ceil_div(length, width), min(width, count)), x) for x in dtypes]

        self._sort_runs(entry, length, width, runs := workspace(width))
        while width < length:
            self._merge(runs, length, width, merged := workspace(2 * width))
            runs, width = merged, 2 * width
        return [cc.Compute((rows, count), lambda row, i, x=x: x[row, 0, i]) for x in runs]

    def _sort_runs(
        self, entry: Callable[[Expr, Expr], _Entry], length: int, width: int, out: list[Buffer]
    ) -> None:
        k, (rows, runs, kept), tile = self.k, out[0].shape, max(width, self.tile // 8)
        threads = min(tile // 2, self.machine.max_threads)
        for block, thread in k.grid(ceil_div(rows * runs * width, tile), threads):
            memory = [k.shared((tile,), x.dtype) for x in out]
            places = {
                at: ir.unravel(block * tile + at, (rows, runs, width))
                for at in (start + thread for start in range(0, tile, threads))
            }
            for at, (row, run, i) in places.items():
                present = (row < rows) & (run * width + i < length)
                for part, x in zip(memory, entry(row, run * width + i), strict=True):
                    k.store(part, at, ir.guard(present, x, ir.const(x.dtype.limits[1], x.dtype)))
            for level in range(width.bit_length() - 1):
                for gap in (1 << n for n in range(level, -1, -1)):
                    k.barrier()
                    for turn in k.range(tile // 2 // threads):
                        pair = turn * threads + thread
                        low = pair // gap * 2 * gap + pair % gap
                        self._order(memory, low, low ^ (2 * gap - 1) if gap == 1 << level else low + gap)
            k.barrier()
            for at, (row, run, i) in places.items():
                for part, source in zip(out, memory, strict=True):
                    k.store(part, (row, run, i), source[at], (row < rows) & (i < kept))

    def _order(self, memory: list[Buffer], low: Expr, high: Expr) -> None:
        k, (keys, positions) = self.k, memory
        a, b = ((k.let(keys[i]), k.let(positions[i])) for i in (low, high))
        with k.when(_precedes(b, a)):
            for part, x, y in zip(memory, a, b, strict=True):
                k.store(part, low, y)
                k.store(part, high, x)

    def _merge(self, runs: list[Buffer], length: int, width: int, out: list[Buffer]) -> None:
        """An entry's place is its own, and one more for each of the other run's that precede it."""
        k, (keys, positions), kept = self.k, runs, runs[0].shape[2]
        for row, run, i in spread(k, keys.shape, block_sizes(self.machine)[0]):
            with k.when(run * width + i < length):
                own, other = (k.let(keys[row, run, i]), k.let(positions[row, run, i])), run ^ 1
                others = k.let(ir.clamp(length - other * width, 0, kept))
                ahead = _bisect(
                    k, others, lambda j: _precedes((keys[row, other, j], positions[row, other, j]), own)
                )
                for part, x in zip(out, own, strict=True):
                    k.store(part, (row, run // 2, i + ahead), x, i + ahead < part.shape[2])


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    room = w.target.machine.shared_bytes // (4 + max(w.inputs[0].dtype.size, 4))
    return ({"tile": tile} for tile in (2048, 1024, 512, 128, 32) if tile <= room)


@cc.schedule("argsort.gpu", _space)
def argsort(k: ir.Builder, w: cc.Workload, tile: int) -> None:
    (x,), machine = w.inputs, w.target.machine
    keys = cc.Compute(x.shape, lambda *i: _key(x[i], w.attrs["descending"]))
    order = _Sorter(k, machine, tile).first(keys, w.shape[1])
    for index in spread(k, w.shape, block_sizes(machine)[0]):
        k.store(w.output, index, order[index].cast(DType.INT64))


def scatter_refusal(w: cc.Workload) -> str | None:
    count, extent = w.inputs[1].shape[1], w.shape[1]
    if max(count, extent) >= 2**31:
        return "a place does not fit in 32 bits"
    return "so few updates are quicker made in turn" if count < 64 else None


@cc.schedule("scatter.gpu", _space)
def scatter(k: ir.Builder, w: cc.Workload, tile: int) -> None:
    """The thread with the first of a place's updates makes them all, in their order."""
    (x, indices, updates), machine, kind = w.inputs, w.target.machine, w.attrs["kind"]
    (batch, count, lines), threads = indices.shape, block_sizes(machine)[0]

    def entry(row: Expr, m: Expr) -> _Entry:
        place = cc.ops.position(indices[row // lines, m, row % lines], x.shape[1])
        return place.cast(DType.INT32), m.cast(DType.INT32)

    places, order = _Sorter(k, machine, tile).sorted(entry, batch * lines, count, count)
    for index in spread(k, x.shape, threads):
        k.store(w.output, index, x[index])
    for b, first, c in spread(k, updates.shape, threads):
        row = b * lines + c % lines
        place = k.let(places[row, first])
        index = b, k.assume(place, 0, x.shape[1] - 1), c

        def update(j: Expr) -> Expr:
            return updates[b, k.assume(order[row, j], 0, count - 1), c]

        if kind == "set":  # Only the last counts.
            with k.when(ir.guard(first + 1 < count, places[row, first + 1], -1).ne(place)):
                k.store(w.output, index, update(first))
        else:
            with k.when(ir.guard(first > 0, places[row, first - 1], -1).ne(place)):
                total = k.register(x[index])
                for j in k.range(first, _bisect(k, ir.as_expr(count), lambda j: places[row, j] <= place)):
                    k.set(total, cc.Reduction(kind, ()).combine(total, update(j)))
                k.store(w.output, index, total)
