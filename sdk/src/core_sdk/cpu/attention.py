"""Fused attention. The scores of a block of queries never leave the task that makes them.

Queries lie along the lanes. So keys and values are read in place, an element at a time, whatever
their strides; the softmax needs no sum across lanes; and only queries and results are transposed.
A few queries would leave the lanes empty, and go another way, which is chosen as the kernel runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Buffer, Expr, Index, Tensor

from .decoding import Decoding, most_queries
from .heads import Heads, higher
from .tile import Dot, Tile, cover_cycles, tile_shapes
from .vectors import transposed

_RUN = 512
"""About how many keys have their scores held at once."""


def check(w: cc.Workload) -> str | None:
    h = Heads(w)
    if not cc.bound(h.length):
        return "there are no keys"
    return None if w.shape[-2] * 4 >= h.dot.lanes or most_queries(h) else "the lanes would be empty"


def space(w: cc.Workload) -> Iterator[cc.Config]:
    machine = w.target.machine
    needed = ceil_div(w.shape[-2], Dot.plain(machine, w.dtype).lanes)
    widths = [4, 3, 5, 2, 1] if machine.registers >= 32 else [2, 3, 1]
    if cc.is_free(w.live.shape[-2]):  # a block is computed whole, however few of its queries count
        widths.sort(key=lambda n: n != 2)
    widths.sort(key=lambda n: n == 1 or needed % n == 1)  # a block of one vector runs at half speed
    return ({"vectors": vectors} for vectors in dict.fromkeys(min(n, needed) for n in widths))


@cc.schedule("attention.cpu", space)
def attention(k: ir.Builder, w: cc.Workload, *, vectors: int) -> None:
    h = Heads(w)
    span = vectors * h.dot.lanes
    blocks, most = ceil_div(h.queries, span), most_queries(h)

    def attend(head: Index, block: Expr) -> None:
        for start, size in k.tile(block, h.queries, span):
            _Block(k, h, head[: len(h.batches)], start, size).attend()

    if not most or (not cc.is_free(h.queries) and h.queries > most):
        for *head, block in k.parallel(*h.batches, blocks):
            attend(tuple(head), block)
        return
    few, many = Decoding(k, h, most), cc.bound(h.queries) > most
    # With a few queries the units are the parts, and with more they are each head's blocks.
    units = cc.sizes.greatest(
        few.parts, cc.sizes.least(blocks * few.together, (h.queries - most) * cc.bound(blocks) * few.together)
    )
    for *group, unit in k.parallel(*few.groups, units):
        with k.when(ir.as_expr(h.queries) <= most):
            few.attend(tuple(group), k.assume(unit, 0, few.parts - 1))
        if many:
            with k.otherwise(), k.when(unit // few.together < blocks):
                block = k.assume(unit // few.together, 0, cc.bound(blocks) - 1)
                attend((*group[:-1], group[-1] * few.together + unit % few.together), block)
    few.join()


class _Block:
    """`size` queries of one head, from `start`. Spare lanes repeat the last query."""

    def __init__(self, k: ir.Builder, h: Heads, head: Index, start: Expr, size: int) -> None:
        self.k, self.h, self.head, self.start, self.size = k, h, head, start, size
        self.lanes, self.count = h.dot.lanes, ceil_div(size, h.dot.lanes)
        self.columns = [j * self.lanes + ir.lane(self.lanes) for j in range(self.count)]
        self.height = self._height(h.length)
        self.grain = math.lcm(self.height, self.lanes)
        """Divides the first key of every run."""
        self.run = ceil_div(min(_RUN, cc.bound(h.length)), self.grain) * self.grain
        self.flipped, self.scores, self.results = map(self._local, (h.depth, self.run, h.features))
        self.peaks, self.totals, self.fades = (
            k.local((self.count * self.lanes,), h.w.dtype) for _ in range(3)
        )

    def _local(self, rows: int, dtype: DType | None = None) -> Buffer:
        return self.k.local((rows, self.count * self.lanes), dtype or self.h.w.dtype)

    def _query(self, lane: Expr) -> Expr:
        return ir.minimum(self.start + lane, self.h.queries - 1)

    def _height(self, rows: int) -> int:
        most = min(cc.bound(rows), 8) if cc.is_free(rows) else rows
        shapes = (x for x in tile_shapes(self.h.machine, most, self.count) if x[1] == self.count)
        return min(shapes, key=lambda shape: cover_cycles(most, self.count, shape))[0]

    def _tiles(self, first: Expr, stop: Expr, extent: int, size: int) -> Iterator[tuple[Expr, int]]:
        """Those of `range(extent)` that reach from `first`, where one starts, to `stop`."""
        for number in self.k.range(first // size, (stop + size - 1) // size):
            yield from self.k.tile(self.k.assume(number, 0, (cc.bound(extent) - 1) // size), extent, size)

    def _transpose(
        self, x: Tensor, first: Expr, stop: Expr, write: Callable[[Expr, Expr, Expr], None]
    ) -> None:
        """Makes lanes of the block's rows of `x`, for `write(column, lanes, elements)`."""
        k, lanes = self.k, self.lanes
        for j in k.range(self.count):
            rows = [self._query(j * lanes + i) for i in range(lanes)]
            for column, wide in self._tiles(
                first, stop, self.h.depth if x is self.h.q else self.h.length, lanes
            ):
                square = [
                    ir.splat(self.h.read(x, *self.head, row, column + ir.lane(wide)), wide) for row in rows
                ]
                for n, elements in enumerate(transposed(k, square, lanes)):
                    write(column + n, j * lanes + ir.lane(lanes), elements)

    def _edges(self) -> tuple[Buffer | None, Expr, Expr]:
        """Each query's first key and its stop, and then those of the whole block."""
        k, h = self.k, self.h
        if not h.band:
            return None, *h.edges(())
        edges = self._local(2, DType.INT32)
        for lane in k.range(edges.shape[1]):
            for side, edge in enumerate(h.edges((*self.head, self._query(lane)))):
                k.store(edges, (side, lane), edge.cast(DType.INT32))
        first, stop = (
            ir.fold_lanes(pick, k.let(reduce(pick, [edges[side, at] for at in self.columns])))
            for side, pick in enumerate((ir.minimum, ir.maximum))
        )
        first, stop = (k.assume(x, 0, cc.bound(h.length)) for x in (first, stop))
        return edges, first // self.grain * self.grain, stop

    def attend(self) -> None:
        k, h, scale = self.k, self.h, self.h.w.attrs["scale"]
        zero, depth = ir.as_expr(0), ir.as_expr(h.depth)
        self._transpose(h.q, zero, depth, lambda d, at, x: k.store(self.flipped, (d, at), x * scale))
        edges, first, stop = self._edges()
        for at in self.columns:
            k.store(self.peaks, at, h.lowest)
            k.store(self.totals, at, 0)
        for number in k.range(ir.maximum((ir.maximum(stop - first, 0) + self.run - 1) // self.run, 1)):
            base = first + number * self.run
            count = ir.clamp(stop - base, 0, self.run)
            self._score(base, ir.minimum(stop, base + self.run), edges)
            self._exponentiate(count)
            for feature, tall in k.tiles(h.features, self._height(h.features)):
                tile = Tile(k, h.dot, tall, self.count)
                for t in k.range(count):
                    key = k.assume(base + t, 0, cc.bound(h.length) - 1)
                    tile.multiply(
                        lambda i: h.read(h.values, *self.head, key, feature + i),
                        lambda j: self.scores[t, self.columns[j]],
                    )
                for i, j, total in tile:
                    place = (feature + i, self.columns[j])
                    earlier = ir.guard(number > 0, self.results[place] * self.fades[place[1]])
                    k.store(self.results, place, total + earlier)
        self._store()

    def _score(self, base: Expr, stop: Expr, edges: Buffer | None) -> None:
        k, h, scores = self.k, self.h, self.scores

        def row(key: Expr) -> Expr:
            return k.assume(key - base, 0, self.run - 1)

        varies = h.bias is not None and h.bias.rank > 1 and h.bias.shape[-2] != 1
        if h.bias and varies:
            self._transpose(h.bias, base, stop, lambda key, at, x: k.store(scores, (row(key), at), x))
        for first, tall in self._tiles(base, stop, h.length, self.height):
            tile, top = Tile(k, h.dot, tall, self.count), k.assume(first - base, 0, self.run - tall)
            for d in k.range(h.depth):
                tile.multiply(
                    lambda i: h.read(h.keys, *self.head, first + i, d),
                    lambda j: self.flipped[d, self.columns[j]],
                )
            for i, j, total in tile:
                at, key = self.columns[j], first + i
                score: Expr = total
                if h.bias:
                    score += scores[top + i, at] if varies else h.read(h.bias, *self.head, self.start, key)
                if edges:
                    seen = (edges[0, at] <= key.cast(DType.INT32)) & (key.cast(DType.INT32) < edges[1, at])
                    score = ir.where(seen, score, -math.inf)
                k.store(scores, (top + i, at), score)

    def _exponentiate(self, count: Expr) -> None:
        """Replaces each score by exp(score - the greatest so far). What came before `fades` to match."""
        k, scores, columns = self.k, self.scores, self.columns
        peaks = [k.register(self.peaks[at]) for at in columns]
        for t in k.range(count):
            for at, peak in zip(columns, peaks, strict=True):
                k.set(peak, higher(peak, k.let(scores[t, at])))
        totals = [k.register(ir.const(0, scores.dtype), self.lanes) for _ in columns]
        for t in k.range(count):
            for at, peak, total in zip(columns, peaks, totals, strict=True):
                weight = k.let(ir.unary("exp", scores[t, at] - peak))
                k.store(scores, (t, at), weight)
                k.set(total, total + weight)
        for at, peak, total in zip(columns, peaks, totals, strict=True):
            k.store(self.fades, at, ir.unary("exp", self.peaks[at] - peak))
            k.store(self.totals, at, self.totals[at] * self.fades[at] + total)
            k.store(self.peaks, at, peak)

    def _store(self) -> None:
        k, h, lanes = self.k, self.h, self.lanes
        for row, tall in k.tiles(self.size, lanes):
            total = k.let(self.totals[row + ir.lane(tall)])
            for first, wide in k.tiles(h.features, lanes):
                square = [h.mean(self.results[first + n, row + ir.lane(tall)], total) for n in range(wide)]
                for i, line in enumerate(transposed(k, square, lanes)):
                    h.w.store(k, (*self.head, self.start + row + i, first + ir.lane(wide)), line)
