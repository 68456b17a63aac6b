"""Matmul and convolution: register tiles over packed panels of the right operand.

A chunk of a panel stays in the second-level cache while a block of tiles passes over it. Meanwhile
the next chunk is prefetched, which after the last is the next kernel's weights.
"""

from collections.abc import Iterator
from itertools import product as combinations

import core_compiler as cc
from core_compiler import ceil_div, ir

from ..algebra.contraction import is_depthwise
from .panels import Panels, Problem
from .tile import Tile, cover_cycles, tile_shapes
from .vectors import balanced

_OWN_ROWS = 48
"""With this many rows each, cores can all read every weight, and keep their rows from layer to layer."""


def check(w: cc.Workload) -> str | None:
    if is_depthwise(w):
        return "each channel has one filter, so there is no panel to share"
    if w.op == "matmul" and w.shape[-1] < 4 and w.inputs[0].shape[-1] >= 32:
        return "so few columns would leave the lanes empty"
    return None


def space(w: cc.Workload) -> Iterator[cc.Config]:
    problem, machine = Problem.of(w.target, *w.inputs, **w.attrs), w.target.machine
    c, size = problem.contraction, w.inputs[1].dtype.size

    def cycles(shape: tuple[int, int]) -> float:
        # Rows that are not evenly spaced each need a pointer, of which few fit in registers.
        crowded = shape[0] > 8 and (w.op == "conv" and c.total_depth > c.depth[-1] and w.shape[-2] % shape[0])
        return cover_cycles(c.rows, problem.vectors, shape) * (1.2 if crowded else 1)

    def loops(rows: int, vectors: int) -> Iterator[cc.Config]:
        tiles, panels = ceil_div(c.rows, rows), c.batch * ceil_div(problem.vectors, vectors)
        panel_bytes = c.total_depth * vectors * problem.dot.lanes * size
        cuts = [n for n in range(1, 65) if problem.steps % n == 0]
        enough = next((n for n in cuts if panel_bytes / n <= machine.l2_bytes / 4), 1)
        by_rows = c.rows * c.depth[-1] > c.columns * c.total_depth or c.rows >= _OWN_ROWS * machine.cores
        most = max(machine.l2_bytes // 2 // (rows * c.depth[-1] * size), 48 // rows)

        def finish_time(block: int) -> float:
            """In tiles. Each task costs a little more for bringing in its panel."""
            blocks = ceil_div(tiles, block)
            rounds = ceil_div(blocks * panels, machine.cores)
            shared = by_rows and blocks % machine.cores  # then cores trade rows between layers
            return rounds * (tiles / blocks + 0.25) * (1.05 if shared else 1) + 0.05 * block

        blocks = sorted({balanced(tiles, n) for n in range(1, min(most, tiles, 64) + 1)}, key=finish_time)
        others = [n for n in cuts if n in (enough // 2, enough * 2, enough * 4)]
        sizes = dict.fromkeys([blocks[0], *(balanced(tiles, n) for n in (1, 4, 12, 40))])
        for block, chunks, order in combinations(sizes, [enough, *others], (by_rows, not by_rows)):
            yield {"rows": rows, "vectors": vectors, "block": block, "chunks": chunks, "by_rows": order}

    for shape in sorted(tile_shapes(machine, c.rows, problem.vectors), key=cycles)[:10]:
        yield from loops(*shape)


def build(
    k: ir.Builder, w: cc.Workload, *, rows: int, vectors: int, block: int, chunks: int, by_rows: bool
) -> None:
    """A task is `block` tiles of one panel. `by_rows`: neighbouring tasks share rows, not a panel."""
    problem = Problem.of(w.target, *w.inputs, **w.attrs)
    panels = Panels(k, w.target.machine, problem, vectors, chunks)
    c, lanes = problem.contraction, problem.dot.lanes
    tiles = ceil_div(c.rows, rows)
    order = (ceil_div(tiles, block), panels.count)[:: 1 if by_rows else -1]
    for batch, *task in k.parallel(c.batch, *order):
        part, panel = task if by_rows else reversed(task)
        partial = k.local((block, rows, vectors, lanes), w.dtype) if chunks > 1 else None
        for n, columns in k.tile(panel, c.columns, panels.width):
            for chunk in k.range(chunks):
                for turn in k.range(ir.minimum(tiles - part * block, block)):
                    for m, height in k.tile(k.assume(part * block + turn, 0, tiles - 1), c.rows, rows):
                        tile = Tile(k, problem.dot, height, ceil_div(columns, lanes))
                        if partial:
                            with k.when(chunk > 0):
                                tile.load(lambda i, j: partial[turn, i, j, ir.lane(lanes)])
                        panels.accumulate(tile, batch, m, n, chunk, (turn, block))
                        with k.when(chunk.eq(chunks - 1)):
                            for row, column, total in panels.results(tile, m, n, columns):
                                w.store(k, c.place(batch, row, column), total)
                        if partial:
                            with k.otherwise():
                                for i, j, total in tile:
                                    k.store(partial, (turn, i, j, ir.lane(lanes)), total)


matmul = cc.Schedule("matmul.cpu", build, space)
conv = cc.Schedule("conv.cpu", build, space)
