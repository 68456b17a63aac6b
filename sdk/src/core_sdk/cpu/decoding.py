"""Attention for a few queries, whose cost is that of reading the keys and values.

Features lie along the lanes. Heads that share their keys go through them together, and where there are too
few of those for the cores, the keys are cut into parts, whose results a second kernel joins.
"""

import math
from functools import reduce
from operator import add

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Buffer, Expr, Index, Tensor

from .heads import Heads, higher
from .tile import Tile
from .vectors import scattered

_RUN = 64
"""The keys whose scores are held at once."""
_LINE = 64


def most_queries(h: Heads) -> int:
    """How many queries count as few: none, unless each key and value is a run of memory."""
    if cc.is_free(h.depth, h.features) or not h.depth:
        return 0
    rows = (x[(*ir.counters(x.shape[:-1]), ir.lane(x.shape[-1]))] for x in (h.keys, h.values))
    return 0 if scattered(*rows) else min(max(h.dot.lanes // 4, 1), cc.bound(h.queries))


class Decoding:
    """A task is one of the `parts` of the keys, for one of the `groups` of heads that go `together`."""

    def __init__(self, k: ir.Builder, h: Heads, most: int) -> None:
        self.k, self.h, self.most = k, h, most
        *outer, last = h.batches or [1]
        shared = all(x.shape[-3:-2] in ((), (1,)) for x in (h.keys, h.values, *h.band))
        sizes = range(1, 9) if shared and not cc.is_free(last) else [1]
        self.together = max(n for n in sizes if last % n == 0)
        self.groups = (*outer, last // self.together)
        known = math.prod(n for n in self.groups if not cc.is_free(n))
        self.parts = min(
            h.machine.cores // math.gcd(known, h.machine.cores), ceil_div(cc.bound(h.length), _RUN)
        )
        self.parts = max(self.parts, 1)
        shape = (*outer, last, most, self.parts)
        self.sums = k.workspace((*shape, h.features), h.w.dtype)
        self.peaks, self.totals = (k.workspace(shape, h.w.dtype) for _ in range(2))

    def attend(self, group: Index, part: Expr) -> None:
        k, h, lanes, real = self.k, self.h, self.h.dot.lanes, self.h.w.dtype
        head = (*group[:-1], group[-1] * self.together)
        for query in k.range(ir.minimum(ir.as_expr(h.queries), self.most)):
            first, stop = map(k.let, h.edges((*head, query)))
            runs = k.let(ir.maximum(stop - first + _RUN - 1, 0) // _RUN)
            scaled = k.local((self.together, h.depth), real)
            products, weights = (
                k.local((self.together, _RUN, lanes), real),
                k.local((self.together, _RUN), real),
            )
            sums, peaks = k.local((self.together, h.features), real), k.local((self.together,), real)
            totals = k.local((self.together, lanes), real)
            for n in k.range(self.together):
                for at in k.vectors(h.depth, lanes):
                    row = (*head[:-1], head[-1] + n, query)
                    k.store(scaled, (n, at), h.read(h.q, *row, at) * h.w.attrs["scale"])
                for at in k.vectors(h.features, lanes):
                    k.store(sums, (n, at), 0)
                k.store(peaks, n, h.lowest)
                k.store(totals, (n, ir.lane(lanes)), 0)
            for run in k.range(runs * part // self.parts, runs * (part + 1) // self.parts):
                start = k.assume(first + run * _RUN, 0, cc.bound(h.length) - 1)
                count = k.assume(ir.minimum(stop - start, _RUN), 1, min(_RUN, cc.bound(h.length)))
                self._multiply(products, scaled, head, start, count)
                for n in k.range(self.together):
                    row = (*head[:-1], head[-1] + n, query)
                    scores = self._scores(products, n, row, start, count)
                    most = reduce(lambda a, b: k.let(higher(a, b)), scores, ir.splat(peaks[n], lanes))
                    top = ir.fold_lanes(higher, most)
                    peak = k.let(top)
                    fade, powers = k.let(ir.unary("exp", peaks[n] - peak)), []
                    for number, score in enumerate(scores):
                        powers.append(k.let(ir.unary("exp", score - peak)))
                        k.store(weights, (n, number * lanes + ir.lane(lanes)), powers[-1])
                    k.store(totals, (n, ir.lane(lanes)), sum(powers, totals[n, ir.lane(lanes)] * fade))
                    k.store(peaks, n, peak)
                    for at in k.vectors(h.features, lanes):
                        k.store(sums, (n, at), sums[n, at] * fade)
                self._weigh(sums, weights, head, start, count)
            for n in k.range(self.together):
                place = (*head[:-1], head[-1] + n, query, part)
                k.store(self.peaks, place, peaks[n])
                k.store(self.totals, place, ir.fold_lanes(add, k.let(totals[n, ir.lane(lanes)])))
                for at in k.vectors(h.features, lanes):
                    k.store(self.sums, (*place, at), sums[n, at])

    def _key(self, position: Expr) -> Expr:
        return self.k.assume(position, 0, cc.bound(self.h.length) - 1)

    def _vector(self, x: Tensor, *index: Expr, start: Expr | int) -> Expr:
        """A whole vector of a row, with zeros past its end."""
        at = start + ir.lane(self.h.dot.lanes)
        return ir.guard(at < x.shape[-1], self.h.read(x, *index, at))

    def _prefetch(self, x: Tensor, *row: Expr, ahead: int) -> None:
        element, strides = x[ops.broadcast_index((*row, 0), x.shape)], cc.strides_of(x)
        if strides and isinstance(element, ir.Load):
            for line in range(0, x.shape[-1], _LINE // x.dtype.size):
                self.k.prefetch(element.buffer, element.index + ahead * strides[-2] + line)

    def _multiply(self, products: Buffer, scaled: Buffer, head: Index, start: Expr, count: Expr) -> None:
        """For each head and key, a vector whose lanes add up to their product."""
        k, h, lanes = self.k, self.h, ir.lane(self.h.dot.lanes)
        starts = range(0, h.depth, h.dot.lanes)
        queries = [
            [k.let(self._vector(scaled, ir.as_expr(n), start=d)) for d in starts]
            for n in range(self.together)
        ]
        for t in k.range(count):
            key = self._key(start + t)
            self._prefetch(h.values, *head, key, ahead=0)
            vectors = [k.let(self._vector(h.keys, *head, key, start=d)) for d in starts]
            for n, query in enumerate(queries):
                total = vectors[0] * query[0]
                for pair in zip(vectors[1:], query[1:], strict=True):
                    total = ir.fma(*pair, total)
                k.store(products, (n, t, lanes), total)
        for t in k.range(count, _RUN):
            for n in range(self.together):
                k.store(products, (n, t, lanes), 0)

    def _scores(self, products: Buffer, n: Expr, row: Index, start: Expr, count: Expr) -> list[Expr]:
        """Each round adds the neighbouring lanes of two vectors into one, until a lane is a whole sum."""
        k, h, lanes, scores = self.k, self.h, self.h.dot.lanes, []
        for first in range(0, _RUN, lanes):
            vectors = [products[n, first + t, ir.lane(lanes)] for t in range(lanes)]
            while len(vectors) > 1:
                pairs = zip(vectors[::2], vectors[1::2], strict=True)
                vectors = [add(*(ir.shuffle(x, range(i, 2 * lanes, 2)) for i in (0, 1))) for x in pairs]
            at = first + ir.lane(lanes)
            bias = ir.masked(at < count, h.read(h.bias, *row, start + at)) if h.bias else 0
            scores.append(k.let(ir.where(at < count, vectors[0] + bias, -math.inf)))
        return scores

    def _weigh(self, sums: Buffer, weights: Buffer, head: Index, start: Expr, count: Expr) -> None:
        k, h, lanes = self.k, self.h, self.h.dot.lanes
        width = max(min((h.machine.registers - 1) // (self.together + 1), 8), 1) * lanes
        for first in range(0, h.features, width):
            wide = min(h.features - first, width)
            tile = Tile(k, h.dot, self.together, ceil_div(wide, lanes))
            for t in k.range(count):
                key = self._key(start + t)
                if not first:
                    self._prefetch(h.keys, *head, key, ahead=_RUN)
                tile.multiply(
                    lambda n: weights[n, t],
                    lambda j: self._vector(h.values, *head, key, start=first + j * lanes),
                )
            for n, j, total in tile:
                at = first + j * lanes + ir.lane(live := min(wide - j * lanes, lanes))
                k.store(sums, (n, at), sums[n, at] + ir.lanes_of(total, 0, live))

    def join(self) -> None:
        """The kernel that stores the results, if the queries are few."""
        k, h = self.k, self.h
        for head in k.parallel(*(h.batches or [1])):
            queries = ir.as_expr(h.queries)
            for query in k.range(k.assume(ir.where(queries <= self.most, queries, 0), 0, self.most)):
                peak, total = k.register(h.lowest), k.register(ir.const(0, h.w.dtype))
                for part in k.range(self.parts):
                    k.set(peak, higher(peak, self.peaks[(*head, query, part)]))
                fades = k.local((self.parts,), h.w.dtype)
                for part in k.range(self.parts):
                    k.store(fades, part, ir.unary("exp", self.peaks[(*head, query, part)] - peak))
                    k.set(total, total + fades[part] * self.totals[(*head, query, part)])
                for at in k.vectors(h.features, h.dot.lanes):
                    result = k.register(ir.const(0, h.w.dtype), at.lanes)
                    for part in k.range(self.parts):
                        k.set(result, ir.fma(self.sums[(*head, query, part, at)], fades[part], result))
                    h.w.store(k, (*head[: len(h.batches)], query, at), h.mean(result, total))
