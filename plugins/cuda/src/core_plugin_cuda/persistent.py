"""Large products on Hopper: a block stays on each multiprocessor, and takes one tile after another.

Its copier keeps a ring full, from one tile into the next. Its warps work on a tile together, or as
two `teams`, each of which stores its own tile while the other multiplies. The two blocks of a
`cluster` take neighbouring rows, and get the right operand by one copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Builder, Expr, Tensor
from core_sdk.algebra.contraction import Contraction
from core_sdk.gpu.elementwise import staged

from . import copier, rings, tensormaps
from .epilogue import Epilogue, place
from .intrinsics import CHUNK
from .multipliers import Stage, Wgmma, WgmmaAsStored, warpgroup
from .tensormaps import Source, Strided
from .tiles import Team, only, pointer
from .tiling import Problem, Tiling

UNIT = "persistent"
_STEP_BYTES = 128
_BAND = 2048
"""Tiles go down so many rows before they go across, so that those in progress share what L2 holds."""


class Layout(NamedTuple):
    """A configuration. A team's warpgroups each have `4 * warp_rows` rows of its tile."""

    rows: int
    columns: int
    warp_rows: int
    stages: int
    teams: int
    cluster: int

    @property
    def team(self) -> int:
        return 32 * self.rows // self.warp_rows

    @property
    def spare(self) -> int:
        """The registers that the sums leave."""
        return copier.registers(self.team * self.teams)[0] - self.warp_rows * self.columns // 32


class Operands(NamedTuple):
    """How the copier reads one batch's matrices. `right` is None for weights, which are packed."""

    left: Strided
    window: ops.Window | None
    right: Strided | None
    deep: bool
    """Whether the right operand's rows are steps of depth, and not the result's columns."""

    @classmethod
    def of(cls, w: cc.Workload, x: Tensor, batch: Expr) -> Operands | None:
        """`x` stands for the workload's first input."""
        y = w.inputs[1]
        c = Contraction.matmul(x, y) if w.op == "matmul" else Contraction.conv(x, y, **w.attrs)
        left, window, depth = None, None, c.total_depth
        if depth == c.depth[-1]:
            left = Strided.of((c.rows, depth), lambda m, r: c.left(batch, m, ir.unravel(r, c.depth)))
        if not left and w.op == "conv" and c.batch == 1 and not w.attrs["fill"]:
            left, window = tensormaps.windows(x, w.attrs["window"]), w.attrs["window"]
        if left and cc.is_constant(y):
            return cls(left, window, None, False)
        if not left or depth > c.depth[-1]:
            return None
        if right := Strided.of((c.columns, depth), lambda n, r: c.right(batch, ir.unravel(r, c.depth), n)):
            return cls(left, window, right, False)
        right = Strided.of((depth, c.columns), lambda r, n: c.right(batch, ir.unravel(r, c.depth), n))
        return cls(left, window, right, True) if right and y.dtype.is_half else None

    @classmethod
    def in_place(cls, w: cc.Workload) -> Operands | None:
        return cls.of(w, w.inputs[0], *ir.counters([Contraction.of(w).batch]))


def _restaged(x: Tensor, stage: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, read from a copy whose rows are whole chunks."""
    width, lanes = x.shape[-1], CHUNK // x.dtype.size
    shape = (*x.shape[:-1], lanes * ceil_div(width, lanes))
    copy = stage(cc.Compute(shape, lambda *i: only(i[-1] < width, x[i])))
    return cc.Compute(x.shape, lambda *i: copy[i])


def layouts(w: cc.Workload) -> Iterator[Layout]:
    """Those that can compute a workload, and are not mostly padding."""
    c, machine = Contraction.of(w), w.target.machine
    if "wgmma" not in machine.features or w.inputs[0].dtype is DType.FLOAT32:
        return
    copied = _restaged(w.inputs[0], lambda x: ir.Buffer("copy", x.shape, x.dtype, "global"))
    if not (operands := Operands.in_place(w) or Operands.of(w, copied, *ir.counters([c.batch]))):
        return
    shapes = [(1, 2, 16), (1, 3, 16), (1, 2, 32), (2, 1, 16), (2, 1, 32), (2, 1, 48)]
    widths = range(64, 257, 64 if operands.deep else 32)
    for (teams, groups, warp_rows), columns, cluster in product(shapes, widths, (1, 2)):
        rows = 4 * groups * warp_rows
        stages = min((machine.shared_bytes - 1024) // ((rows + columns) * _STEP_BYTES), 8)
        layout = Layout(rows, columns, warp_rows, stages, teams, cluster)
        # The assembler wants one instruction's sums to fit the registers that a thread starts with.
        fits = layout.spare >= 32 and (groups < 3 or columns <= 192) and cluster <= machine.cores
        if fits and (cluster - 1) * rows < c.rows and columns < c.columns + 64:
            yield layout


class Costs(NamedTuple):
    """In nanoseconds on one multiprocessor, fitted as `costs.Costs` are."""

    launch: float = 1330
    cluster: float = 325
    coupled: float = 162
    """For each step of a cluster's blocks, which wait for each other."""
    product: float = 18.8
    """Of a step, for a thousand sums. Narrow instructions add `narrow`, as a reciprocal."""
    narrow: float = 0.0758
    left: float = 1.25
    """For a step's row to arrive. Then what a window adds, and the same for a column."""
    windowed: float = 0.253
    right: float = 0.591
    end: float = 270
    """For a team to store its tile."""
    result: float = 28.9
    """For a thousand bytes of results. Then for as many of other operands, and a thousand operations."""
    operand: float = 16.2
    operation: float = 4.72
    cramped: float = 2.18
    """What operands add when few registers are spare, as a reciprocal."""
    shared: float = 0.577
    """The share of those that is left when several warpgroups store together."""
    memory: float = 30.7
    overlap: float = 2.8


COSTS = Costs()


class _Work(NamedTuple):
    problem: Problem
    steps: int
    stored: int
    """The bytes in an element of the result."""
    operations: int
    """Roughly, that the fused ops take for each element."""
    copied: float
    """The thousands of bytes that are restaged."""

    @classmethod
    def of(cls, w: cc.Workload) -> _Work:
        _, final = w.finish(ir.counters(w.shape), ir.Var("sum", w.dtype))
        names = [x.op for x in ir.walk(final) if isinstance(x, ir.Apply) and x.dtype is not DType.INDEX]
        operations = sum(8 if name in ir.MATH_FUNCTIONS else 1 for name in names)
        steps = math.prod(steps_of(Contraction.of(w), w.inputs[0].dtype))
        copied = 0 if Operands.in_place(w) else w.inputs[0].nbytes / 1000
        return cls(Problem.of(w), steps, w.output.dtype.size, operations, copied)


def microseconds(t: Layout, work: _Work, cores: int, c: Costs = COSTS) -> float:
    """An estimate that compares with `costs.microseconds`."""
    p, area = work.problem, t.rows * t.columns / 1000

    def overlapped(*times: float) -> float:
        return float(sum(time**c.overlap for time in times) ** (1 / c.overlap))

    tiles = p.batch * ceil_div(p.rows, t.rows * t.cluster) * ceil_div(p.columns, t.columns)
    turns = ceil_div(tiles, cores // t.cluster)
    loads = t.rows * (c.left + c.windowed * (p.taps > 1)) + t.columns * c.right / t.cluster
    loop = work.steps * overlapped(
        area * c.product * (1 + c.narrow / t.columns), loads, c.coupled * (t.cluster > 1)
    )
    operands = (p.traffic - work.stored) * c.operand * (1 + c.cramped * 64 / t.spare)
    each = work.stored * c.result + operands + work.operations * c.operation
    end = c.end + area * each * (c.shared if t.teams == 1 else 1)
    running = turns * (loop + end)
    if t.teams > 1:
        running = loop + end + overlapped((turns - 1) * loop, (turns - 1) * (loop + end) / 2)
    touched = (p.rows * p.depth / p.taps + p.depth * p.columns) * p.size + p.rows * p.columns * p.traffic
    running = overlapped(running, p.batch * touched / 1000 / cores * c.memory)
    restaging = c.launch * (work.copied > 0) + 2.5 * work.copied / cores * c.memory
    return (c.launch + c.cluster * (t.cluster > 1) + running + restaging) / 1000


def ranked(w: cc.Workload) -> list[tuple[float, cc.Config]]:
    """The layouts, each after its microseconds by the model, the fastest first."""
    if not (found := list(layouts(w))):
        return []
    work, cores = _Work.of(w), w.target.machine.cores
    timed = [(microseconds(t, work, cores), {"unit": UNIT, **t._asdict()}) for t in found]
    return sorted(timed, key=lambda pair: pair[0])


def steps_of(c: Contraction, dtype: DType) -> cc.Shape:
    """The depth's factors, with the last counted in steps."""
    return (*c.depth[:-1], ceil_div(c.depth[-1] * dtype.size, _STEP_BYTES))


def contract(k: Builder, w: cc.Workload, layout: Layout) -> None:
    c, threads = Contraction.of(w), layout.team * layout.teams
    tiles = (c.batch, ceil_div(c.rows, layout.rows * layout.cluster), ceil_div(c.columns, layout.columns))
    clusters = min(math.prod(tiles), w.target.machine.cores // layout.cluster)
    x = w.inputs[0] if Operands.in_place(w) else _restaged(w.inputs[0], lambda x: staged(k, x, w.target))
    for block, thread in k.grid(clusters * layout.cluster, threads, cluster=layout.cluster):
        _Block(Team(k, thread, threads), w, x, layout, tiles).write(block, clusters)


def _start(tile: Expr, size: int, extent: int, multiple: int = 1) -> Expr:
    """Where a tile starts. The last overlaps the one before if it can, so that no store needs a mask."""
    if extent < size or extent % multiple:
        return tile * size
    step = math.gcd(size, extent)
    return ir.minimum(tile * (size // step), (extent - size) // step) * step


class _Block:
    def __init__(self, block: Team, w: cc.Workload, x: Tensor, t: Layout, tiles: cc.Shape) -> None:
        self.k, self.block, self.w, self.x, self.t, self.tiles = block.k, block, w, x, t, tiles
        self.c = c = Contraction.of(w)
        self.dtypes = w.inputs[0].dtype, w.inputs[1].dtype
        self.steps, self.depth = steps_of(c, self.dtypes[0]), _STEP_BYTES // self.dtypes[0].size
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
        count = k.let((math.prod(self.tiles) - 1 - cluster) // clusters + 1)
        for turn in k.range(count):
            with k.when(own.eq(turn % t.teams)):
                batch, down, across = self._place(turn * clusters + cluster)
                top = _start(down * t.cluster + rank, t.rows, self.c.rows)
                self._tile(turn * steps, rank, batch, top, across)
            k.call(copier.handover(self.block.size))
        self.ring.close(self.block, count * steps)

    def _place(self, number: Expr) -> ir.Index:
        k, (batches, height, width) = self.k, self.tiles
        band = min(_BAND // (self.t.rows * self.t.cluster), height) if width > 8 else 1
        batch, number = ir.unravel(k.assume(number, 0, batches * height * width - 1), (0, height * width))
        top, number = ir.unravel(number, (0, band * width))
        tall = ir.minimum(height - top * band, band)
        down = k.assume(top * band + ir.binary("rem", number, tall), 0, height - 1)
        return batch, down, k.assume(ir.binary("div", number, tall), 0, width - 1)

    def _left(self, across: Expr) -> Expr:
        return _start(across, self.t.columns, self.c.columns, CHUNK // self.dtypes[1].size)

    def _tile(self, first: Expr, rank: Expr, batch: Expr, top: Expr, across: Expr) -> None:
        k, c, t, ring, steps = self.k, self.c, self.t, self.ring, math.prod(self.steps)
        operands = Operands.of(self.w, self.x, batch)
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
        stage, signal = self.ring.claim(number, (t.rows + t.columns) * _STEP_BYTES)
        *tap, part = ir.unravel(step, self.steps)
        left = Source("left", operands.left, unit.left, window=operands.window)
        left.copy(k, self.lefts.address((stage, 0)), signal, top, part * self.depth, tap)
        to, asks = self.rights.address((stage, 0)), (number % t.cluster).eq(rank)
        if operands.right:
            corner = (self._left(across), part * self.depth)[:: -1 if operands.deep else 1]
            Source("right", operands.right, unit.right, t.cluster).copy(k, to, signal, *corner, asks=asks)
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
