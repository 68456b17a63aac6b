"""Matmul and convolution: register tiles over packed panels of the right operand.

A chunk of a panel stays in the second-level cache while a block of tiles passes over it. Meanwhile
the next chunk is prefetched, which after the last is the next kernel's weights.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby, product as combinations
from operator import itemgetter
from typing import NamedTuple

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr

from ..algebra.contraction import Contraction, is_depthwise
from .panels import Operands, Panels
from .tile import Tile, cover_cycles, tile_shapes
from .vectors import balanced

_OWN_ROWS = 48
"""With this many rows each, cores can all read every weight, and keep their rows from layer to layer."""
_LIKELY_ROWS = (8, 13, 21, 34, 55, 89, 144)
"""What a tile is judged on, where the rows are free."""


def check(w: cc.Workload) -> str | None:
    if is_depthwise(w):
        return "each channel has one filter, so there is no panel to share"
    if w.op == "matmul" and w.shape[-1] < 4 and w.inputs[0].shape[-1] >= 32:
        return "so few columns would leave the lanes empty"
    return None


def _operands(w: cc.Workload) -> Operands:
    return Operands.of(w.target, *w.live.inputs, **w.attrs)


def _short(height: int) -> int:
    """Where the rows are free, the last tile is whole or has this many."""
    return ceil_div(height, 2) if height > 3 else height


def _likely_cycles(vectors: int, shape: tuple[int, int]) -> float:
    height = shape[0]
    covered = (
        (n, n - n % height + (n % height and (height if n % height > _short(height) else _short(height))))
        for n in _LIKELY_ROWS
    )
    return sum(cover_cycles(rows, vectors, shape) / n for n, rows in covered) * (2 if height > 8 else 1)


def _tile_cycles(w: cc.Workload, c: Contraction, vectors: int, shape: tuple[int, int]) -> float:
    height = shape[0]
    if cc.is_free(c.rows):
        return _likely_cycles(vectors, shape)
    # Rows that are not evenly spaced each need a pointer, of which few fit in registers.
    crowded = height > 8 and w.op == "conv" and c.total_depth != c.depth[-1] and w.shape[-2] % height
    return cover_cycles(c.rows, vectors, shape) * (1.2 if crowded else 1)


def _loops(w: cc.Workload, operands: Operands, rows: int, vectors: int) -> Iterator[cc.Config]:
    """The ways to run a tile over the whole product, best first."""
    c, machine, size = operands.contraction, w.target.machine, w.inputs[1].dtype.size
    batch, height, width, depth, run = cc.bounds((c.batch, c.rows, c.columns, c.total_depth, c.depth[-1]))
    tiles, panels = ceil_div(height, rows), batch * ceil_div(width, vectors * operands.dot.lanes)
    panel_bytes = depth * vectors * operands.dot.lanes * size
    cuts = [n for n in range(1, 65) if operands.steps % n == 0]
    enough = next((n for n in cuts if panel_bytes / n <= machine.l2_bytes / 4), 1)
    by_rows = height * run > width * depth or height >= _OWN_ROWS * machine.cores
    most = max(machine.l2_bytes // 2 // (rows * run * size), 48 // rows)

    def finish_time(block: int) -> float:
        """In tiles. Each task costs a little more for bringing in its panel."""
        blocks = ceil_div(tiles, block)
        rounds = ceil_div(blocks * panels, machine.cores)
        shared = by_rows and blocks % machine.cores  # then cores trade rows between layers
        return rounds * (tiles / blocks + 0.25) * (1.05 if shared else 1) + 0.05 * block

    best = min({balanced(tiles, n) for n in range(1, min(most, tiles, 64) + 1)}, key=finish_time)
    best = min(most, tiles, ceil_div(2 * _OWN_ROWS - 1, rows)) if cc.is_free(c.rows) else best
    others = [n for n in cuts if n in (enough // 2, enough * 2, enough * 4)]
    blocks = dict.fromkeys([best, *(balanced(tiles, n) for n in (1, 4, 12, 40))])
    for block, chunks, order in combinations(blocks, [enough, *others], (by_rows, not by_rows)):
        yield {"rows": rows, "vectors": vectors, "block": block, "chunks": chunks, "by_rows": order}


def space(w: cc.Workload) -> Iterator[cc.Config]:
    operands = _operands(w)
    c, vectors = operands.contraction, cc.bound(operands.vectors)
    shapes = tile_shapes(w.target.machine, cc.bound(c.rows), vectors)
    ranked = sorted(shapes, key=lambda shape: _tile_cycles(w, c, vectors, shape))
    if w.op == "matmul" and cc.is_constant(w.inputs[1]):
        # The width decides how weights are packed. With one for any rows, a model's programs share them.
        every = tile_shapes(w.target.machine, _LIKELY_ROWS[-1], vectors)
        _, width = min(every, key=lambda shape: _likely_cycles(vectors, shape))
        ranked.insert(0, next(shape for shape in ranked if shape[1] == width))
    for shape in list(dict.fromkeys(ranked))[:10]:
        yield from _loops(w, operands, *shape)


class _Rows(NamedTuple):
    """A tile's `height` rows, from `start`. It stores none before `first`, or past a free size."""

    start: Expr
    height: int
    first: Expr


def _rows_of(k: ir.Builder, number: Expr, extent: int, height: int) -> Iterator[_Rows]:
    """A branch for each height that a tile may have."""
    if not cc.is_free(extent):
        yield from (_Rows(start, tall, start) for start, tall in k.tile(number, extent, height))
        return
    first, short = number * height, _short(height)
    with k.when(first + short < extent if short < height else True):
        yield _Rows(k.let(ir.minimum(first, cc.bound(extent) - height)), height, first)
    if short < height:
        with k.otherwise():
            yield _Rows(k.let(ir.minimum(first, cc.bound(extent) - short)), short, first)


@dataclass
class _Task:
    """Some tiles of one panel. Between chunks, their totals wait in `partial`."""

    k: ir.Builder
    w: cc.Workload
    panels: Panels
    batch: Expr
    partial: ir.Buffer | None

    def add_chunk(self, rows: _Rows, n: Expr, columns: int, chunk: Expr, turn: tuple[Expr, int]) -> None:
        k, partial, dot = self.k, self.partial, self.panels.dot
        tile = Tile(k, dot, rows.height, ceil_div(columns, dot.lanes))
        if partial:
            with k.when(chunk > 0):
                tile.load(lambda i, j: partial[turn[0], i, j, ir.lane(dot.lanes)])
        self.panels.accumulate(tile, self.batch, rows.start, n, chunk, turn)
        with k.when(chunk.eq(self.panels.chunks - 1)):
            self.store(tile, rows, n, columns)
        if partial:
            with k.otherwise():
                for i, j, total in tile:
                    k.store(partial, (turn[0], i, j, ir.lane(dot.lanes)), total)

    def store(self, tile: Tile, rows: _Rows, n: Expr, columns: int) -> None:
        k, c = self.k, self.panels.contraction
        for row, results in groupby(self.panels.results(tile, rows.start, n, columns), key=itemgetter(0)):
            with k.when((rows.first <= row) & (row < c.rows)) if cc.is_free(c.rows) else nullcontext():
                for _, column, total in results:
                    self.w.store(k, c.place(self.batch, row, column), total)


def build(
    k: ir.Builder, w: cc.Workload, *, rows: int, vectors: int, block: int, chunks: int, by_rows: bool
) -> None:
    """A task is `block` tiles of one panel. `by_rows`: neighbouring tasks share rows, not a panel."""
    panels = Panels(k, w.target.machine, _operands(w), vectors, chunks)
    c = panels.contraction
    tiles = ceil_div(c.rows, rows)
    parts = ceil_div(tiles, block)
    each = (tiles + parts - 1) // parts if cc.is_free(parts) else block
    for batch, *place in k.parallel(c.batch, *(parts, panels.count)[:: 1 if by_rows else -1]):
        part, panel = place if by_rows else reversed(place)
        partial = k.local((block, rows, vectors, panels.dot.lanes), w.dtype) if chunks > 1 else None
        task, first = _Task(k, w, panels, batch, partial), part * each
        turns = ir.minimum(ir.minimum(tiles - first, each), block)
        for n, columns in k.tile(panel, c.columns, panels.width):
            for chunk, turn in ((chunk, turn) for chunk in k.range(chunks) for turn in k.range(turns)):
                for own in _rows_of(k, k.assume(first + turn, 0, cc.bound(tiles) - 1), c.rows, rows):
                    task.add_chunk(own, n, columns, chunk, (turn, each))


matmul = cc.Schedule("matmul.cpu", build, space)
conv = cc.Schedule("conv.cpu", build, space)
