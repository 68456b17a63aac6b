"""The ways to tile a contraction, in the order of a model of their running time."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import ceil_div

from .tiles import LANES, Tile


class Tiling(NamedTuple):
    """A block computes `rows` x `columns` results, from `depth` terms of their sums at a time.

    Its threads form `slices` equal teams, which share out those terms; each thread of a team has
    `thread_rows` x `thread_columns` results. With 2 `buffers` a step needs one barrier, not two.
    `splits` blocks share each sum, and if that is more than 1 a second kernel adds their parts.
    """

    rows: Any
    columns: Any
    depth: Any
    thread_rows: Any
    thread_columns: Any
    slices: Any = 1
    buffers: Any = 1
    splits: Any = 1

    @property
    def threads(self) -> Any:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns) * self.slices

    @property
    def staged(self) -> Any:
        """The elements of shared memory for one step's operands."""
        return Tile.size(self.rows, self.depth) + Tile.size(self.depth, self.columns)

    @property
    def shared(self) -> Any:
        """The elements of shared memory in all. The slices' sums reuse that of the operands."""
        sums = (self.slices > 1) * self.slices * Tile.size(self.rows, self.columns)
        return np.maximum(self.staged * self.buffers, sums)

    @property
    def fetched(self) -> Any:
        """The vectors that each thread fetches in a step."""
        each = self.threads * LANES
        return ceil_div(self.rows * self.depth, each) + ceil_div(self.columns * self.depth, each)

    @property
    def registers(self) -> Any:
        return 2 * self.thread_rows * self.thread_columns + LANES * self.fetched + 16


class Extents(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int = 4
    """The bytes of a sum."""
    loads: int = 1
    """The loads that it takes to get a vector of the left operand."""


class Costs(NamedTuple):
    """In cycles of a multiprocessor that issues four warps at once, fitted to times on an H100."""

    launch: float = 8100
    issue: float = 1.26
    """An instruction, among enough warps to hide each other's waits."""
    lone_issue: float = 1.69
    """An instruction, in a warp that is alone."""
    step: float = 43
    gather: float = 18
    """The instructions for a step's addresses, and for each further load of a left vector."""
    barrier: float = 160
    shared_read: float = 0.92
    line: float = 1.83
    byte: float = 0.014
    """A cache line that a step touches, and a byte that it fetches."""
    reread: float = 0.137
    """The share of the further loads that miss the first cache."""
    finish: float = 700
    fold: float = 21
    """The end of a block, and each vector that a thread moves to add the slices."""
    memory_byte: float = 0.052
    part_byte: float = 0.07
    """A byte of device memory, and one of partial sums."""
    overlap: float = 2.2
    """The power of the mean by which a step's limits combine: 1 adds them, and infinity picks one."""


_SHARED_BYTES, _THREADS, _REGISTERS = 228 << 10, 2048, 1 << 16
"""What a multiprocessor has room for."""


def cycles(t: Tiling, p: Extents, machine: cc.Machine, c: Costs) -> Any:
    """The model, for a tiling or for arrays of them."""
    blocks = p.batch * ceil_div(p.rows, t.rows) * ceil_div(p.columns, t.columns) * t.splits
    steps = ceil_div(p.depth, t.depth * t.splits)
    shared = (t.shared * p.itemsize + 1024) / _SHARED_BYTES
    share = np.maximum(shared, t.threads * np.maximum(t.registers / _REGISTERS, 1 / _THREADS))
    room = np.maximum(1 // share, 1)

    terms, results = t.depth / t.slices, t.thread_rows * t.thread_columns
    reads = terms * (t.thread_rows + t.thread_columns) / LANES
    gathers = (p.loads - 1) * np.ceil(t.rows * t.depth / (t.threads * LANES))
    instructions = terms * results + 1.4 * reads + c.gather * gathers + c.step
    rows = t.rows * (1 + c.reread * (p.loads - 1))
    lines = rows * np.ceil(t.depth / 32) + t.depth * np.ceil(t.columns / 32)
    traffic = c.byte * p.itemsize * (rows + t.columns) * t.depth + c.line * lines
    folds = t.slices * np.ceil(t.rows * t.columns / (LANES * t.threads)) + results / LANES

    def wave(together: Any) -> Any:
        """The time for blocks that share a multiprocessor."""
        warps = together * t.threads / 32
        limits = (
            c.issue * instructions * np.ceil(warps / 4),
            c.lone_issue * instructions + c.barrier * (3 - t.buffers),
            c.shared_read * (reads + 2 * t.fetched) * warps,
            together * traffic,
        )
        step = sum(limit**c.overlap for limit in limits) ** (1 / c.overlap)
        ending = c.finish + (t.slices > 1) * c.fold * folds * np.maximum(warps / 4, 1) ** 0.5
        return steps * step + ending

    waves, rest = divmod(ceil_div(blocks, machine.cores), room)
    column_bytes = p.batch * p.columns * p.itemsize / machine.cores
    memory = c.memory_byte * column_bytes * (p.rows + p.depth)
    parts = (t.splits > 1) * (c.launch + c.part_byte * column_bytes * p.rows * t.splits)
    return c.launch + waves * wave(room) + (rest > 0) * wave(rest) + memory + parts


@cache
def _every_tiling() -> Tiling:
    found = []
    for (tm, tn), rows, columns, threads, terms, buffers, splits in product(
        ((8, 8), (8, 4), (4, 4), (2, 4), (1, 4)),
        (2, 4, 8, 16, 32, 64, 128),
        (4, 8, 16, 32, 64, 128),
        (16, 64, 128, 256),
        (4, 8, 16, 32),
        (1, 2),
        (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 256),
    ):
        team = rows // tm * (columns // tn)
        if 0 < team <= threads and (tm >= 4 or rows <= 32):
            slices = threads // team
            found.append((rows, columns, terms * slices, tm, tn, slices, buffers, splits))
    return Tiling(*np.array(found).T)


def tilings(p: Extents, machine: cc.Machine) -> Iterator[cc.Config]:
    """Each sensible `Tiling` that fits the machine, the fastest by the model first."""
    t = _every_tiling()
    steps = ceil_div(p.depth, t.depth * t.splits)
    blocks = p.batch * ceil_div(p.rows, t.rows) * ceil_div(p.columns, t.columns)
    sensible = (
        (t.threads <= machine.max_threads)
        & (t.threads >= min(64, machine.max_threads // 4))
        & (t.shared * p.itemsize <= machine.shared_bytes // 128 * 128)
        & (t.registers * p.itemsize <= 4 * machine.registers)
        & (t.fetched <= 16)
        & (p.loads * t.rows * t.depth <= 80 * LANES * t.threads)
        & ((t.rows < 2 * p.rows) | (t.rows <= 16))
        & (t.columns < 2 * max(p.columns, 16))
        & ((t.depth < 2 * p.depth) | (t.depth <= 8))
        & ((t.buffers == 1) | (steps > 1))
        & ((t.splits - 1) * steps * t.depth < p.depth)
        & ((t.splits == 1) | (blocks * t.splits <= 8 * machine.cores))
    )
    t = Tiling(*(field[sensible] for field in t))
    for n in np.argsort(cycles(t, p, machine, Costs()), kind="stable"):
        yield {name: int(field[n]) for name, field in zip(t._fields, t, strict=True)}
