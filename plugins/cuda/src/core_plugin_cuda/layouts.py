"""The ways to lay out a persistent product, and a model of their running times."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Expr, Tensor
from core_sdk.algebra.contraction import Contraction

from . import copier, tensormaps
from .intrinsics import CHUNK
from .tensormaps import Strided
from .tiles import only
from .tiling import Product

UNIT = "persistent"
STEP_BYTES = 128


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
    def of(cls, w: cc.Workload, x: Tensor, y: Tensor, batch: Expr) -> Operands | None:
        """`x` and `y` stand for the workload's inputs."""
        c = contraction(w, x, y)
        left, window, depth = None, None, c.total_depth
        if depth == c.depth[-1]:
            left = Strided.of((c.rows, depth), lambda m, r: c.left(batch, m, ir.unravel(r, c.depth)))
        if not left and w.op == "conv" and c.batch == 1 and not w.attrs["fill"]:
            left, window = tensormaps.windows(x, w.attrs["window"]), w.attrs["window"]
        if left and cc.is_constant(y) and not has_free_rows(w):
            return cls(left, window, None, False)
        if not left or (depth > c.depth[-1] and c.depth[-1] * y.dtype.size % STEP_BYTES):
            return None
        if right := Strided.of((c.columns, depth), lambda n, r: c.right(batch, ir.unravel(r, c.depth), n)):
            return cls(left, window, right, False)
        right = Strided.of((depth, c.columns), lambda r, n: c.right(batch, ir.unravel(r, c.depth), n))
        return cls(left, window, right, True) if right and y.dtype.is_half else None

    @classmethod
    def in_place(cls, w: cc.Workload) -> Operands | None:
        return cls.of(w, w.inputs[0], shared_weights(w), *ir.counters([Contraction.of(w).batch]))


def contraction(w: cc.Workload, x: Tensor, y: Tensor) -> Contraction:
    """A workload's, with stand-ins for its inputs."""
    return Contraction.matmul(x, y) if w.op == "matmul" else Contraction.conv(x, y, **w.attrs)


def has_free_rows(w: cc.Workload) -> bool:
    """Whether a product's only free sizes are among its rows, so that it gets a kernel for each tier."""
    x, y = w.live.inputs
    if not cc.is_free(*w.live.shape[:-1]) or cc.is_free(x.shape[-1], *y.shape):
        return False
    return w.op == "conv" or y.rank == 2


def shared_weights(w: cc.Workload) -> Tensor:
    """The second input. Weights that serve several kernels are laid out once, with depth along their rows."""
    y = w.inputs[1]
    if not has_free_rows(w) or not cc.is_constant(y):
        return y
    if y.dtype is DType.FLOAT32:
        return cc.Compute(y.shape, lambda *i: y[i]).stage
    stage = cc.Compute((y.shape[-1], *y.shape[:-1]), lambda n, *r: y[(*r, n)]).stage
    return cc.Compute(y.shape, lambda *i: stage[(i[-1], *i[:-1])])


def restaged(x: Tensor, stage: Callable[[cc.Compute], Tensor]) -> Tensor:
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
    operands = Operands.in_place(w)
    if w.live is not w and (c.batch > 1 or not has_free_rows(w) or c.rows < 256):
        return
    if not operands and w.live is w:
        copied = restaged(w.inputs[0], lambda x: ir.Buffer("copy", x.shape, x.dtype, "global"))
        operands = Operands.of(w, copied, w.inputs[1], *ir.counters([c.batch]))
    if not operands:
        return
    shapes = [(1, 2, 16), (1, 3, 16), (1, 2, 32), (2, 1, 16), (2, 1, 32), (2, 1, 48)]
    widths = range(64, 257, 64 if operands.deep else 32)
    for (teams, groups, warp_rows), columns, cluster in product(shapes, widths, (1, 2)):
        rows = 4 * groups * warp_rows
        stages = min((machine.shared_bytes - 1024) // ((rows + columns) * STEP_BYTES), 8)
        layout = Layout(rows, columns, warp_rows, stages, teams, cluster)
        # The assembler wants one instruction's sums to fit the registers that a thread starts with.
        fits = layout.spare >= 32 and (groups < 3 or columns <= 192) and cluster <= machine.cores
        pairs = rows < c.rows and not operands.window  # which is slow to collect, and would hold up both
        if fits and (cluster == 1 or pairs) and columns < c.columns + 64:
            yield layout


def steps_of(c: Contraction, dtype: DType) -> cc.Shape:
    """The depth's factors, with the last counted in steps."""
    return (*c.depth[:-1], ceil_div(c.depth[-1] * dtype.size, STEP_BYTES))


class Costs(NamedTuple):
    """In nanoseconds on one multiprocessor, fitted as `costs.Costs` are."""

    launch: float = 951
    cluster: float = 860
    coupled: float = 209
    """For each step of a cluster's blocks, which wait for each other."""
    product: float = 14.5
    """Of a step, for a thousand sums. Narrow instructions add `narrow`, as a reciprocal."""
    narrow: float = 0.0507
    left: float = 1.4
    """For a step's row to arrive. Then what a window adds, and the same for a column."""
    windowed: float = 0.246
    right: float = 0.891
    end: float = 230
    """For a team to store its tile."""
    result: float = 38.5
    """For a thousand bytes of results. Then for as many of other operands, and a thousand operations."""
    operand: float = 8.93
    operation: float = 5.09
    cramped: float = 4.62
    """What operands add when few registers are spare, as a reciprocal."""
    exposed: float = 56.5
    """For the tensor cores to drain and start again, if no other team has work for them."""
    shared: float = 1.03
    """The share of those that is left when several warpgroups store together."""
    memory: float = 31
    overlap: float = 2.57


COSTS = Costs()


class Work(NamedTuple):
    problem: Product
    steps: int
    stored: int
    """The bytes in an element of the result."""
    operations: int
    """Roughly, that the fused ops take for each element."""
    copied: float
    """The thousands of bytes that are restaged."""

    @classmethod
    def of(cls, w: cc.Workload) -> Work:
        _, final = w.finish(ir.counters(w.shape), ir.Var("sum", w.dtype))
        names = [x.op for x in ir.walk(final) if isinstance(x, ir.Apply) and x.dtype is not DType.INDEX]
        operations = sum(8 if name in ir.MATH_FUNCTIONS else 1 for name in names)
        steps = math.prod(steps_of(Contraction.of(w), w.inputs[0].dtype))
        copied = 0 if Operands.in_place(w) else w.inputs[0].nbytes / 1000
        return cls(Product.of(w), steps, w.output.dtype.size, operations, copied)


def microseconds(t: Layout, work: Work, cores: int, c: Costs = COSTS) -> float:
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
    running = turns * (loop + end + c.exposed)
    if t.teams > 1:
        running = loop + end + overlapped((turns - 1) * loop, (turns - 1) * (loop + end) / 2)
    touched = (p.rows * p.depth / p.taps + p.depth * p.columns) * p.size + p.rows * p.columns * p.traffic
    running = overlapped(running, p.batch * touched / 1000 / cores * c.memory)
    restaging = c.launch * (work.copied > 0) + 2.5 * work.copied / cores * c.memory
    return (c.launch + c.cluster * (t.cluster > 1) + running + restaging) / 1000


def ranked(w: cc.Workload, rows: int | None = None) -> list[tuple[float, cc.Config]]:
    """The layouts, each after its microseconds by the model, the fastest first: for all `rows`, or some."""
    if not (found := list(layouts(w))):
        return []
    work, cores = Work.of(w), w.target.machine.cores
    work = work._replace(problem=work.problem._replace(rows=rows or work.problem.rows))
    timed = [(microseconds(t, work, cores), {"unit": UNIT, **t._asdict()}) for t in found]
    return sorted(timed, key=lambda pair: pair[0])
