"""Matmul and implicit-GEMM convolution: tiles in shared memory, then in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Protocol

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index

from ..algebra.contraction import Contraction
from .launches import spread
from .tiles import LANES, Fetch, Matrix, Tile, multiply
from .tilings import Extents, Tiling, tilings


class Store(Protocol):
    """Takes finished results, as `Workload.store` does."""

    def __call__(self, k: ir.Builder, index: Index, value: Expr, mask: Expr, /) -> None: ...


def operands(c: Contraction, batch: Expr) -> tuple[Matrix, Matrix]:
    depth = c.total_depth
    return (
        Matrix(c.rows, depth, lambda m, r: c.left(batch, m, ir.unravel(r, c.depth))),
        Matrix(depth, c.columns, lambda r, n: c.right(batch, ir.unravel(r, c.depth), n)),
    )


def preload(k: ir.Builder, w: cc.Workload, index: Index, mask: Expr) -> None:
    """Starts the loads that `w.store` will need at `index`, so that it does not wait for them."""
    lanes = max((i.lanes for i in index), default=1)
    final = ir.masked(mask, w.finish(index, ir.Var("result", w.dtype, lanes))[1])
    for x in ir.walk(final):
        if isinstance(x, ir.Load) and not any(isinstance(y, ir.Load) for y in ir.walk(*x.args)):
            k.let(x)


def contract(
    k: ir.Builder,
    c: Contraction,
    dtype: cc.DType,
    t: Tiling,
    store: Store,
    prepare: Callable[[Index, Expr], None] | None = None,
) -> None:
    """Sums in `dtype`. `prepare(index, mask)` is told early where a thread will store."""
    grid = (t.splits, c.batch, ceil_div(c.rows, t.rows), ceil_div(c.columns, t.columns))
    steps = ceil_div(c.total_depth, t.depth * t.splits)
    parts = split_workspace(k, c, dtype, t.splits)
    down, across = t.rows // t.thread_rows, t.columns // t.thread_columns
    for block, thread in k.grid(math.prod(grid), t.threads):
        split, batch, tile_row, tile_column = ir.unravel(block, grid)
        top, first_column = tile_row * t.rows, tile_column * t.columns
        team, row, column = _seat(thread, t.slices, down, across)
        rows = [row + n * down for n in range(t.thread_rows)]
        columns = [(column + n * across) * LANES for n in range(t.thread_columns // LANES)]
        memory = k.shared([int(t.shared)], dtype)

        a, b = operands(c, batch)
        left = Fetch(k, a, (t.rows, t.depth), thread, t.threads)
        right = Fetch(k, b, (t.depth, t.columns), thread, t.threads)
        right.begin(split * steps * t.depth, first_column)
        left.begin(top, split * steps * t.depth)

        # Where this thread's finished vectors lie in the block's tile.
        spots = [(i, j) for i in rows for j in columns] if t.slices == 1 else _shares(t, thread)
        places = []
        for i, j in spots:
            m, n = top + i, first_column + j + ir.lane(LANES)
            places.append((m, n, (i < t.rows) & (m < c.rows) & (n < c.columns)))
        if prepare and t.splits == 1 and len(places) <= 4:
            for m, n, mask in places:
                prepare(c.place(batch, m, n), mask)

        totals = [[k.register(ir.const(0, dtype), LANES) for _ in columns] for _ in rows]
        for step in k.range(steps):
            start = step % t.buffers * t.staged
            lefts = Tile(memory, start, t.rows, t.depth)
            rights = Tile(memory, start + Tile.size(t.rows, t.depth), t.depth, t.columns)
            right.finish(rights)
            left.finish(lefts)
            k.barrier()
            if steps > 1:
                with k.when(step + 1 < steps):
                    right.begin((split * steps + step + 1) * t.depth, first_column)
                    left.begin(top, (split * steps + step + 1) * t.depth)
            for turn in k.range(t.depth // (t.slices * LANES), unroll=True):
                multiply(k, totals, lefts, rights, rows, columns, (turn * t.slices + team) * LANES)
            if t.buffers == 1 and (steps > 1 or t.slices > 1):
                k.barrier()

        values: Sequence[Expr] = [total for line in totals for total in line]
        if t.slices > 1:
            if t.buffers > 1:
                k.barrier()
            sums = Tile(memory, 0, t.slices * t.rows, t.columns)
            for (i, j), value in zip(((i, j) for i in rows for j in columns), values, strict=True):
                sums.store(k, team * t.rows + i, j, value)
            k.barrier()
            values = [
                ir.masked(i < t.rows, _sum([sums.vector(s * t.rows + i, j) for s in range(t.slices)]))
                for i, j in spots
            ]
        for (m, n, mask), value in zip(places, values, strict=True):
            if t.splits > 1:
                k.store(parts, (split, batch, m, n), value, mask)
            else:
                store(k, c.place(batch, m, n), value, mask)
    if t.splits > 1:
        add_splits(k, c, parts, store, t.threads)


def _seat(thread: Expr, slices: int, down: int, across: int) -> Index:
    """A thread's (team, row, column). Each four threads are a square, so that their reads pair up."""
    if min(down, across) < 2:
        return ir.unravel(thread, (slices, down, across))
    team, row, column, i, j = ir.unravel(thread, (slices, down // 2, across // 2, 2, 2))
    return team, row * 2 + i, column * 2 + j


def _shares(t: Tiling, thread: Expr) -> list[tuple[Expr, Expr]]:
    """The (row, column) of each vector whose slices a thread adds. A row may be past the tile."""
    groups = t.columns // LANES
    positions = (first + thread for first in range(0, t.rows * groups, t.threads))
    return [(position // groups, position % groups * LANES) for position in positions]


def _sum(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if len(terms) > 4 else reduce(add, terms)


def split_workspace(k: ir.Builder, c: Contraction, dtype: cc.DType, splits: int) -> ir.Buffer:
    """Memory for partial sums, at [split, batch, row, column]."""
    return k.workspace((splits, c.batch, c.rows, ceil_div(c.columns, LANES) * LANES), dtype)


def add_splits(k: ir.Builder, c: Contraction, parts: ir.Buffer, store: Store, threads: int) -> None:
    """A kernel that adds the partial sums in a `split_workspace`, and stores the results."""
    for batch, m, group in spread(k, (c.batch, c.rows, ceil_div(c.columns, LANES)), min(threads, 128)):
        n = group * LANES + ir.lane(LANES)
        total = k.register(ir.const(0, parts.dtype), LANES)
        for first, length in k.tiles(parts.shape[0], 16):
            terms = [parts[first + s, batch, m, n] for s in range(length)]
            k.set(total, total + ir.masked(n < c.columns, _sum(terms)))
        store(k, c.place(batch, m, n), total, n < c.columns)


def problem(c: Contraction, dtype: cc.DType) -> Extents:
    batch, row, group = ir.counters((c.batch, c.rows, ceil_div(c.total_depth, LANES)))
    vector = operands(c, batch)[0].vector(row, group * LANES)
    loads = sum(isinstance(x, ir.Load) for x in ir.walk(vector))
    return Extents(c.batch, c.rows, c.columns, c.total_depth, dtype.size, loads)


def implement(k: ir.Builder, w: cc.Workload, c: Contraction, tiling: cc.Config) -> None:
    """`contract`, for a contraction that gives a workload's result."""
    contract(k, c, w.dtype, Tiling(**tiling), w.store, partial(preload, k, w))


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    return tilings(problem(Contraction.of(w), w.dtype), w.target.machine)


def _build(k: ir.Builder, w: cc.Workload, **tiling: int) -> None:
    implement(k, w, Contraction.of(w), tiling)


matmul = cc.Schedule("matmul.gpu", _build, _space)
conv = cc.Schedule("conv.gpu", _build, _space)
