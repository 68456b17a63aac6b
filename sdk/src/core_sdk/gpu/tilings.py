"""The ways to tile a contraction, in the order of a model of their running time."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc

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
        return -(-self.rows * self.depth // each) - (-self.columns * self.depth // each)

    @property
    def registers(self) -> Any:
        operands = self.thread_rows * LANES + 2 * self.thread_columns
        return self.thread_rows * self.thread_columns + operands + 6 * self.fetched + 16


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int = 4
    """The bytes of a sum."""
    gathers: bool = False
    """Whether the left operand is read an element at a time."""


class Costs(NamedTuple):
    """In cycles of a multiprocessor that issues four warps at once."""

    launch: float = 3000
    second_launch: float = 4000
    latency: float = 700
    barrier: float = 60
    lone_issue: float = 1.5
    shared_read: float = 2.0
    fetch: float = 12
    gather: float = 60
    byte: float = 0.025
    store: float = 30
    finish: float = 800
    fold: float = 8
    part_byte: float = 0.05
    overlap: float = 2.0
    transform_byte: float = 0.08


def cycles(t: Tiling, p: Problem, machine: cc.Machine, c: Costs) -> Any:
    """The model, for arrays of tilings."""
    blocks = p.batch * -(-p.rows // t.rows) * -(-p.columns // t.columns) * t.splits
    steps = -(-p.depth // (t.depth * t.splits))
    queued = -(-blocks // machine.cores)
    room = np.minimum((256 * machine.registers) // (t.registers * t.threads), 2048 // t.threads)
    room = np.minimum(room, max(machine.shared_bytes, 228 << 10) // (t.shared * p.itemsize + 1024))
    together = np.clip(room, 1, queued)
    warps = together * t.threads / 32

    terms = t.depth / t.slices
    reads = terms * (t.thread_rows + t.thread_columns) / LANES
    gathers = p.gathers * t.rows * t.depth / (t.threads * LANES)
    work = (
        terms * t.thread_rows * t.thread_columns + reads + c.fetch * t.fetched + c.gather * gathers
    )
    alone = c.lone_issue * work + c.barrier * (3 - t.buffers)
    limits = (
        alone,
        work * warps / 4,
        (c.shared_read * reads + 4 * t.fetched) * warps,
        c.byte * p.itemsize * together * (t.rows + t.columns) * t.depth,
        c.latency,
    )
    step = sum(limit**c.overlap for limit in limits) ** (1 / c.overlap)

    vectors = t.rows * t.columns / LANES
    stores = c.store * np.maximum(vectors / t.threads, together * vectors / 128)
    folds = (
        (t.slices > 1) * c.fold * t.slices * np.ceil(vectors / t.threads) * np.maximum(warps / 4, 1)
    )
    block = steps * step + c.finish + stores + folds
    parts = c.part_byte * p.itemsize * p.batch * p.rows * p.columns * t.splits / machine.cores
    return c.launch + queued / together * block + (t.splits > 1) * (c.second_launch + parts)


@cache
def _every_tiling() -> Tiling:
    found = []
    for (tm, tn), rows, columns, threads, terms, buffers, splits in product(
        ((8, 8), (8, 4), (4, 4), (2, 4), (1, 4)),
        (1, 2, 4, 8, 16, 32, 64, 128),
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


def tilings(p: Problem, machine: cc.Machine) -> Iterator[cc.Config]:
    """Each sensible `Tiling` that fits the machine, the fastest by the model first."""
    t = _every_tiling()
    steps = -(-p.depth // (t.depth * t.splits))
    blocks = p.batch * -(-p.rows // t.rows) * -(-p.columns // t.columns)
    sensible = (
        (t.threads <= machine.max_threads)
        & (t.threads >= min(64, machine.max_threads // 4))
        & (t.shared * p.itemsize <= machine.shared_bytes // 128 * 128)
        & (t.registers * p.itemsize <= 4 * machine.registers)
        & (t.fetched <= 16)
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
