"""Large products on Hopper: a block stays on each multiprocessor, and takes one tile after another.

Its copier keeps a ring full, from one tile into the next. Its warps work on a tile together, or as
two `teams`, each of which stores its own tile while the other multiplies. The two blocks of a
`cluster` take neighbouring rows, and get the right operand by one copy.
"""

from __future__ import annotations

import math

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Builder, Expr, Tensor
from core_sdk.algebra.contraction import Contraction
from core_sdk.gpu.elementwise import staged

from . import copier, rings, tensormaps
from .epilogue import Epilogue, place
from .intrinsics import CHUNK
from .layouts import STEP_BYTES, Layout, Operands, restaged, steps_of
from .multipliers import Stage, Wgmma, WgmmaAsStored, warpgroup
from .tensormaps import Source
from .tiles import Team, only, pointer
from .tiling import Tiling

_BAND = 2048
"""Tiles go down so many rows before they go across, so that those in progress share what L2 holds."""


def contract(k: Builder, w: cc.Workload, layout: Layout, right: Tensor, runs: int = 1) -> None:
    """`right` stands for the second input. `runs` is 1, or a size that says whether the kernel is wanted."""
    c, threads, (outer, inner) = Contraction.of(w), layout.team * layout.teams, row_runs(w)
    height = math.prod(outer) * ceil_div(inner, layout.rows * layout.cluster)
    tiles = (c.batch, height, ceil_div(c.columns, layout.columns))
    clusters = min(cc.bound(math.prod(tiles)), w.target.machine.cores // layout.cluster)
    x = w.inputs[0] if Operands.in_place(w) else restaged(w.inputs[0], lambda x: staged(k, x, w.target))
    for block, thread in k.grid(clusters * layout.cluster * runs, threads, cluster=layout.cluster):
        _Block(Team(k, thread, threads), w, (x, right), layout, tiles).write(block, clusters)


def row_runs(w: cc.Workload) -> tuple[cc.Shape, int]:
    """The rows that count are runs of neighbours: the axes that count those, and the length of each."""
    shape = w.live.shape[:-1]
    if not cc.is_free(*shape):
        return (), Contraction.of(w).rows
    last = max(axis for axis, n in enumerate(shape) if cc.is_free(n))
    return shape[:last], math.prod(shape[last:])


def _start(tile: Expr, size: int, extent: int, multiple: int = 1) -> Expr:
    """Where a tile starts. The last overlaps the one before if it can, so that no store needs a mask."""
    if extent < size or extent % multiple:
        return tile * size
    step = math.gcd(size, extent)
    return ir.minimum(tile * (size // step), (extent - size) // step) * step


class _Block:
    def __init__(
        self, block: Team, w: cc.Workload, inputs: tuple[Tensor, Tensor], t: Layout, tiles: cc.Shape
    ) -> None:
        self.k, self.block, self.w, self.inputs, self.t, self.tiles = block.k, block, w, inputs, t, tiles
        self.c = c = Contraction.of(w)
        self.dtypes = w.inputs[0].dtype, w.inputs[1].dtype
        self.steps, self.depth = steps_of(c, self.dtypes[0]), STEP_BYTES // self.dtypes[0].size
        self.lefts = self.k.shared((t.stages, t.rows * self.depth), self.dtypes[0])
        self.rights = self.k.shared((t.stages, t.columns * self.depth), self.dtypes[1])
        self.team = Team(self.k, block.thread % t.team, t.team)
        self.ring = rings.Ring(self.team, t.stages, t.cluster)

    def write(self, block: Expr, clusters: int) -> None:
        k, t, steps = self.k, self.t, math.prod(self.steps)
        cluster, rank = ir.unravel(block, (clusters, t.cluster))
        rings.begin(self.block, [self.ring])
        own = warpgroup(k, self.block.thread) if t.teams > 1 else ir.as_expr(0)
        self.turns = rings.Turns(k, own, t.teams) if t.teams > 1 else None
        count = k.let((clusters - 1 - cluster + math.prod(self.tiles)) // clusters)
        for turn in k.range(count):
            with k.when(own.eq(turn % t.teams)):
                batch, down, across = self._place(turn * clusters + cluster)
                self._tile(turn * steps, rank, batch, self._top(down, rank), across)
            k.call(copier.handover(self.block.size))
        self.ring.close(self.block, count * steps)

    def _place(self, number: Expr) -> ir.Index:
        k, (_, height, width) = self.k, self.tiles
        band = min(_BAND // (self.t.rows * self.t.cluster), cc.bound(height)) if width > 8 else 1
        number = k.assume(number, 0, cc.bound(math.prod(self.tiles)) - 1)
        batch, number = ir.unravel(number, (self.tiles[0], height * width))
        top, number = ir.unravel(number, (0, band * width))
        tall = ir.clamp(-top * band + height, 1, band)
        down = k.assume(top * band + ir.binary("rem", number, tall), 0, cc.bound(height) - 1)
        return batch, down, k.assume(ir.binary("div", number, tall), 0, width - 1)

    def _top(self, down: Expr, rank: Expr) -> Expr:
        t, rows, (outer, inner) = self.t, self.c.rows, row_runs(self.w)
        if not outer:
            return _start(down * t.cluster + rank, t.rows, rows)
        *run, down = ir.unravel(down, (*outer, ceil_div(inner, t.rows * t.cluster)))
        top = ir.ravel(run, cc.bounds(outer)) * cc.bound(inner) + (down * t.cluster + rank) * t.rows
        return self.k.let(ir.minimum(top, max(rows - t.rows, 0)))

    def _left(self, across: Expr) -> Expr:
        return _start(across, self.t.columns, self.c.columns, CHUNK // self.dtypes[1].size)

    def _tile(self, first: Expr, rank: Expr, batch: Expr, top: Expr, across: Expr) -> None:
        k, c, t, ring, steps = self.k, self.c, self.t, self.ring, math.prod(self.steps)
        operands = Operands.of(self.w, *self.inputs, batch)
        assert operands
        tiling = Tiling("wgmma", t.rows, t.columns, self.depth, t.warp_rows, t.columns, t.stages, 1, 1)
        run = min(max(16 // self.w.output.dtype.size, 2), 8)
        if operands.right:
            unit: Wgmma = WgmmaAsStored(k, self.team.thread, tiling, self.dtypes, run, operands.deep)
        else:
            unit = Wgmma(k, self.team.thread, tiling, self.dtypes, run)
        # Column by column, so that no column's bias is held for long.
        parts = unit.parts()
        order = sorted(range(len(parts)), key=lambda n: ir.terms_of(parts[n].column)[1])
        epilogue = Epilogue(k, self.w, (place(c, batch, top, self._left(across), parts[n]) for n in order))
        epilogue.fetch("input", t.spare - 32)

        if self.turns:
            self.turns.take()
        for step in k.range(steps):
            with copier.ahead(self.team):
                self._copy(unit, operands, first + step, rank, (batch, top, across, step))
            stage = ring.wait(first + step)
            left = Stage(self.lefts, stage * unit.left.size)
            unit.step(left, Stage(self.rights, stage * unit.right.size), lambda: None)
            with k.when(step >= unit.lag):
                ring.release(k.assume(first + step - unit.lag, 0, (first + step).hi))
        if self.turns:
            self.turns.give()
        epilogue.fetch("constant", t.spare - 32)
        unit.finish()
        if unit.lag:
            k.call(copier.handover(self.team.size))
            ring.release(first + steps - 1)
        epilogue.store(unit.result(parts[n]) for n in order)

    def _copy(self, unit: Wgmma, operands: Operands, number: Expr, rank: Expr, at: ir.Index) -> None:
        k, t, (batch, top, across, step) = self.k, self.t, at
        stage, signal = self.ring.claim(number, (t.rows + t.columns) * STEP_BYTES)
        *tap, part = ir.unravel(step, self.steps)
        left = Source("left", operands.left, unit.left, window=operands.window)
        left.copy(k, self.lefts.address((stage, 0)), signal, top, part * self.depth, tap)
        to, asks = self.rights.address((stage, 0)), (number % t.cluster).eq(rank)
        if operands.right:
            row, column = (self._left(across), step * self.depth)[:: -1 if operands.deep else 1]
            Source("right", operands.right, unit.right, t.cluster).copy(k, to, signal, row, column, asks=asks)
        else:
            packed = self._packed(unit)
            start = pointer(packed, ir.ravel((batch, across, step, 0), packed.shape))
            k.call(tensormaps.packed_copy(packed.dtype, unit.right.size, t.cluster), to, start, signal, asks)

    def _packed(self, unit: Wgmma) -> ir.Buffer:
        c = self.c

        def element(batch: Expr, across: Expr, step: Expr, offset: Expr) -> Expr:
            (*tap, part), (r, n) = ir.unravel(step, self.steps), unit.operand(*unit.right.index(offset))
            r, n = part * self.depth + r, self._left(across) + n
            return only((r < c.depth[-1]) & (n < c.columns), c.right(batch, (*tap, r), n))

        return cc.Compute((c.batch, self.tiles[2], math.prod(self.steps), unit.right.size), element).stage
