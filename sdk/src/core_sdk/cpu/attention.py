"""Fused attention. The scores of a block of queries never leave the task that makes them.

Queries lie along the lanes. So keys and values are read in place, an element at a time, whatever
their strides; the softmax needs no sum across lanes; and only queries and results are transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Buffer, Expr, Tensor

from .tile import Dot, Tile, cover_cycles, tile_shapes
from .vectors import transposed


def check(w: cc.Workload) -> str | None:
    lanes = Dot.plain(w.target.machine, w.dtype).lanes
    return None if w.shape[-2] * 4 >= lanes else "so few queries would leave the lanes empty"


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
    w = w.live
    assert isinstance(w.definition, cc.Compute)
    q, keys, values, *bias = w.inputs
    machine, dot = w.target.machine, Dot.plain(w.target.machine, w.dtype)
    lanes, span = dot.lanes, vectors * dot.lanes
    *batches, queries, features = w.shape
    (length,), depth = w.definition.extents, keys.shape[-1]

    def product(
        rows: int, steps: int, left: Callable[[Expr, Expr], Expr], right: Buffer, count: int
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """(row, lanes, total) for left(row, step) times the first `count` vectors of `right`."""
        most = min(cc.bound(rows), 8) if cc.is_free(rows) else rows
        shapes = (shape for shape in tile_shapes(machine, most, count) if shape[1] == count)
        height = min(shapes, key=lambda shape: cover_cycles(most, count, shape))[0]
        for first, tall in k.tiles(rows, height):
            tile = Tile(k, dot, tall, count)
            for step in k.range(steps):
                tile.multiply(
                    lambda i: left(first + i, step), lambda j: right[step, j * lanes + ir.lane(lanes)]
                )
            yield from ((first + i, j * lanes + ir.lane(lanes), total) for i, j, total in tile)

    for *batch, part in k.parallel(*batches, ceil_div(queries, span)):

        def read(x: Tensor, row: Expr, column: Expr) -> Expr:
            return x[ops.broadcast_index((*batch, row, column), x.shape)].cast(w.dtype)

        flipped, scores, results = (k.local((n, span), w.dtype) for n in (depth, length, features))
        for start, size in k.tile(part, queries, span):
            count = ceil_div(size, lanes)

            def transpose_into(buffer: Buffer, x: Tensor, width: int, factor: float) -> None:
                """The block's rows of `x` become lanes. Spare lanes repeat the last query."""
                for j in k.range(count):
                    rows = [ir.minimum(start + j * lanes + i, queries - 1) for i in range(lanes)]
                    for first, wide in k.tiles(width, lanes):
                        square = [ir.splat(read(x, row, first + ir.lane(wide)), wide) for row in rows]
                        for n, column in enumerate(transposed(k, square, lanes)):
                            k.store(buffer, (first + n, j * lanes + ir.lane(lanes)), column * factor)

            transpose_into(flipped, q, depth, w.attrs["scale"])
            varies = bool(bias) and bias[0].rank > 1 and bias[0].shape[-2] != 1
            if varies:
                transpose_into(scores, bias[0], length, 1)
            for t, at, total in product(length, depth, lambda t, d: read(keys, t, d), flipped, count):
                extra = scores[t, at] if varies else read(bias[0], start, t) if bias else 0
                k.store(scores, (t, at), total + extra)

            shares = _exponentiate(k, scores, length, count, lanes)
            for e, at, total in product(features, length, lambda e, t: read(values, t, e), scores, count):
                k.store(results, (e, at), total * shares[at])

            for row, tall in k.tiles(size, lanes):
                for first, wide in k.tiles(features, lanes):
                    square = [results[first + n, row + ir.lane(tall)] for n in range(wide)]
                    for i, line in enumerate(transposed(k, square, lanes)):
                        w.store(k, (*batch, start + row + i, first + ir.lane(wide)), line)


def _exponentiate(k: ir.Builder, scores: Buffer, length: int, count: int, lanes: int) -> Buffer:
    """Replaces each column by exp(score - its greatest), and gives one over each column's sum."""
    columns = [j * lanes + ir.lane(lanes) for j in range(count)]
    peaks = [k.register(scores[0, at]) for at in columns]
    for t in k.range(1, length):
        for at, peak in zip(columns, peaks, strict=True):
            score = k.let(scores[t, at])
            k.set(peak, ir.where(peak < score, score, peak))  # a NaN reaches the sum without this
    totals = [k.register(ir.const(0, scores.dtype), lanes) for _ in columns]
    for t in k.range(length):
        for at, peak, total in zip(columns, peaks, totals, strict=True):
            weight = k.let(ir.unary("exp", scores[t, at] - peak))
            k.store(scores, (t, at), weight)
            k.set(total, total + weight)
    shares = k.local((count * lanes,), scores.dtype)
    for at, total in zip(columns, totals, strict=True):
        k.store(shares, at, ir.where(ir.as_expr(length) > 0, 1 / total, 0))
    return shares
