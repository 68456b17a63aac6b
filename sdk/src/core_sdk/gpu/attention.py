"""Attention in one kernel: a block takes some queries past the keys, with a running softmax."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from operator import add

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Expr, Index, Tensor

from .teams import Team
from .tiles import LANES, Fetch, Matrix, Tile, multiply, zero_unless


def refusal(w: cc.Workload) -> str | None:
    if w.dtype is not cc.DType.FLOAT32:
        return "the sums are not float32"
    return "a head is wider than 256" if max(w.inputs[0].shape[-1], w.shape[-1]) > 256 else None


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    machine, (count, width), length = w.target.machine, w.shape[-2:], w.inputs[1].shape[-2]
    depth, ranked = w.inputs[0].shape[-1], []
    for rows, team, threads, keys in product((4, 2, 1), (8, 16, 32), (128, 256, 64, 32), (128, 64, 32, 16)):
        queries, own_keys = threads // team * rows, keys // team
        own_columns = ceil_div(width, team * LANES) * LANES
        pitch = max(own_columns * team, depth)
        shared = 4 * (Tile.size(queries + keys, pitch) + Tile.size(queries, keys))
        fetched = keys * (depth + width) // threads
        registers = rows * (own_keys + own_columns + LANES) + fetched + 32
        fits = threads <= machine.max_threads and shared <= machine.shared_bytes
        if fits and own_keys and registers <= machine.registers and keys < 2 * max(length, 16):
            # In instructions, with the weights fitted to times on an H100.
            scores = depth * (rows * own_keys + 3.3 * (rows + own_keys))
            values = keys * (rows * own_columns + 3.3 * (rows + own_columns))
            step = scores + values + 20 * rows * own_keys + 15 * fetched
            blocks = math.prod(w.shape[:-2]) * ceil_div(count, queries)
            crowding = max(ceil_div(blocks, machine.cores) * threads / 128, 1) * max(128 / threads, 1) ** 0.2
            config = {"rows": rows, "team": team, "threads": threads, "keys": keys}
            ranked.append((ceil_div(length, keys) * (step * crowding + 290), config))
    return (config for _, config in sorted(ranked, key=lambda pair: pair[0]))


def _element(x: Tensor, head: Index, row: Expr, column: Expr) -> Expr:
    return x[ops.broadcast_index((*head, row, column), x.shape)]


@cc.schedule("attention.gpu", _space)
def attention(k: ir.Builder, w: cc.Workload, rows: int, team: int, threads: int, keys: int) -> None:
    """A `team` of threads shares `rows` queries. The block takes `keys` keys at a time."""
    w = w if cc.is_free(*(x.shape[-1] for x in w.live.inputs[:3])) else w.live
    (*heads, count, width), (length, depth) = w.shape, w.inputs[1].shape[-2:]
    teams, steps = threads // team, ceil_div(length, keys)
    queries, padded_depth = teams * rows, ceil_div(depth, LANES) * LANES
    padded_width = ceil_div(width, team * LANES) * team * LANES
    grid = (*heads, ceil_div(count, queries))

    def tile(height: int, columns: int, memory: ir.Buffer | None = None) -> Tile:
        return Tile(memory or k.shared([Tile.size(height, columns)], w.dtype), 0, height, columns)

    for block, thread in k.grid(math.prod(grid), threads):
        place = ir.unravel(block, grid)
        head, top = place[:-1], place[-1] * queries
        own, member = ir.unravel(thread, (teams, team))
        own_rows = [own + n * teams for n in range(rows)]
        own_keys = [member + n for n in range(0, keys, team)]
        own_columns = [member * LANES + n for n in range(0, padded_width, team * LANES)]
        together = Team(k, thread, threads, team)

        # The values take the keys' place once the scores are known.
        memory = k.shared([Tile.size(keys, max(padded_depth, padded_width))], w.dtype)
        tiles = (
            tile(queries, padded_depth),
            tile(keys, padded_depth, memory),
            tile(keys, padded_width, memory),
        )
        weights = tile(queries, keys)
        fetch_queries, fetch_keys, fetch_values = (
            Fetch(
                k,
                Matrix(x.shape[-2], x.shape[-1], partial(_element, x, head)),
                (t.rows, t.columns),
                thread,
                threads,
            )
            for x, t in zip(w.inputs, tiles, strict=False)
        )
        fetch_queries.begin(top, 0)
        fetch_keys.begin(0, 0)
        fetch_queries.finish(tiles[0])

        peaks = [k.register(-math.inf) for _ in own_rows]
        sums = [k.register(0.0) for _ in own_rows]
        totals = [[k.register(0.0, LANES) for _ in own_columns] for _ in own_rows]
        for step in k.range(steps):
            first = step * keys
            fetch_values.begin(first, 0)
            biases = [[k.let(_bias(w, head, top + i, first + j)) for j in own_keys] for i in own_rows]
            fetch_keys.finish(tiles[1])
            k.barrier()
            products = _products(k, tiles[0], tiles[1], own_rows, own_keys)
            scores = [
                [
                    k.let(ir.where(first + j < length, x * w.attrs["scale"] + bias, -math.inf))
                    for j, x, bias in zip(own_keys, *line, strict=True)
                ]
                for line in zip(products, biases, strict=True)
            ]
            own_peaks = [ir.fold_lanes(greater, ir.join(line)) for line in scores]
            for n, found in enumerate(together.combine(greater, own_peaks)):
                peak = k.let(greater(peaks[n], found))
                shift = k.let(ir.where(peak.eq(-math.inf), 0.0, peak))
                decay = k.let(ir.unary("exp", peaks[n] - shift))
                k.set(peaks[n], peak)
                for register in (sums[n], *totals[n]):
                    k.set(register, register * decay)
                for j, score in zip(own_keys, scores[n], strict=True):
                    weight = k.let(ir.unary("exp", score - shift))
                    k.set(sums[n], sums[n] + weight)
                    weights.store(k, own_rows[n], j, weight)
            k.barrier()
            fetch_values.finish(tiles[2])
            if cc.bound(steps) > 1:
                with k.when(step + 1 < steps):
                    fetch_keys.begin(first + keys, 0)
            k.barrier()
            for start, turns in k.tiles(keys // LANES, 4):
                for turn in range(turns):
                    multiply(k, totals, weights, tiles[2], own_rows, own_columns, (start + turn) * LANES)
            if cc.bound(steps) > 1:
                k.barrier()

        for i, line, total in zip(own_rows, totals, together.combine(add, sums), strict=True):
            for j, value in zip(own_columns, line, strict=True):
                index = (top + i, j + ir.lane(LANES))
                w.store(k, (*head, *index), value * (1 / total), ir.inside(index, (count, width)))


def greater(a: Expr, b: Expr) -> Expr:
    """A quick maximum of scores. It may lose a NaN, which reaches the result through its own weight."""
    return ir.where(a < b, b, a)


def _bias(w: cc.Workload, head: Index, query: Expr, key: Expr) -> Expr:
    if len(w.inputs) < 4:
        return ir.const(0, w.dtype)
    bias = w.inputs[3]
    index = ir.as_index(ops.broadcast_index((*head, query, key), bias.shape))
    return zero_unless(ir.inside(index[-2:], bias.shape[-2:]), bias[index]).cast(w.dtype)


def _products(
    k: ir.Builder, queries: Tile, keys: Tile, own_rows: list[Expr], own_keys: list[Expr]
) -> list[list[ir.Register]]:
    totals = [[k.register(0.0) for _ in own_keys] for _ in own_rows]
    for start, turns in k.tiles(queries.columns // LANES, 4):
        for turn in range(turns):
            lefts = [k.let(queries.vector(i, (start + turn) * LANES)) for i in own_rows]
            rights = [k.let(keys.vector(j, (start + turn) * LANES)) for j in own_keys]
            for a, line in zip(lefts, totals, strict=True):
                for b, total in zip(rights, line, strict=True):
                    value: Expr = total
                    for n in range(LANES):
                        value = ir.fma(ir.lanes_of(a, n), ir.lanes_of(b, n), value)
                    k.set(total, value)
    return totals
