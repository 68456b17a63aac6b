"""The ways to tile a contraction, ranked by a model of the machine."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import Array, DType
from core_sdk.contraction import Contraction


class Tiling(NamedTuple):
    """A configuration. The model fills the numbers with arrays, to judge many at once."""

    unit: str
    """"fma", "mma" or "wgmma"."""
    rows: Any
    columns: Any
    depth: Any
    warp_rows: Any
    warp_columns: Any
    stages: Any
    slices: Any
    """Among how many warps each step's depth is divided."""
    split: Any
    """Among how many blocks the steps are divided."""

    @property
    def threads(self) -> Any:
        return (
            32 * self.slices * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)
        )

    @property
    def registers(self) -> Any:
        """What a thread needs, roughly."""
        sums = self.warp_rows * self.warp_columns // 32
        return np.minimum(sums + 64 - 16 * (sums < 32) + 24 * (sums > 64), 255)

    @property
    def resident(self) -> Any:
        """How many blocks the registers of a multiprocessor should hold."""
        return np.clip(65536 // (self.threads * self.registers), 1, 1024 // self.threads)


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    taps: int
    size: int
    """The bytes in an element of an operand."""
    traffic: int
    """The bytes of the result and of the fused ops' operands, for each element of the result."""

    @classmethod
    def of(cls, w: cc.Workload) -> Problem:
        c, anchor = Contraction.of(w), w.group.anchor
        fused = [x for x in w.group.inputs if x.size == anchor.size and x not in anchor.inputs]
        traffic = sum(x.dtype.size for x in (w.group.root, *fused))
        depth, size = c.total_depth, w.inputs[0].dtype.size
        return cls(c.batch, c.rows, c.columns, depth, depth // c.depth[-1], size, traffic)


_WARP_TILES = {
    "fma": [(16, 16), (32, 16), (16, 32), (32, 32), (32, 48), (32, 64), (64, 32), (64, 64)],
    "mma": [(16, 16), (16, 32), (32, 16), (32, 32), (16, 48), (32, 48), (32, 64), (64, 64)],
    "wgmma": [
        *((16, n) for n in (16, 32, 48, 64, 96, 128, 192, 256)),
        (32, 64),
        (32, 96),
        (32, 128),
    ],
}
_DEPTH_BYTES = (32, 64, 96, 128, 192, 256, 320, 384, 512)


@cache
def _tilings(unit: str, size: int) -> Tiling:
    """Every tiling that is well formed."""
    warps = list(product(_WARP_TILES[unit], (1, 2, 4, 8), (1, 2, 4), (1, 2, 4, 8)))
    shapes = [
        (rows * down, columns * across, nbytes // size, rows, columns, slices)
        for ((rows, columns), down, across, slices), nbytes in product(warps, _DEPTH_BYTES)
        if down * across * slices in (4, 8)
        and nbytes % (slices * 32) == 0
        and max(rows * down, columns * across) <= 256
        and (unit != "wgmma" or down % 4 == 0)
        and (slices == 1 or rows * columns * down * across <= 64 * 64)
    ]
    table = [
        (*shape[:5], stages, shape[5], split)
        for shape, stages, split in product(shapes, (2, 3, 4, 6, 12), (1, 2, 4, 8))
        if split == 1 or shape[0] * shape[1] <= 128 * 64
    ]
    return Tiling(unit, *np.array(table).T)


def _up(count: Any, size: Any) -> Any:
    return -(-count // size)


def sum_pitch(t: Tiling) -> Any:
    """The length of a row of partial sums, which keeps a store of them off one bank."""
    return t.columns + 16 * (t.columns % 32 == 0) * (t.unit != "fma")


def _shared_bytes(t: Tiling, p: Problem, steps: Array) -> Any:
    tiles = (t.rows + t.columns) * t.depth * p.size + 16 * t.rows * (t.unit == "fma")
    sums = 4 * t.rows * sum_pitch(t) * (t.slices * (t.slices > 1) + (t.split > 1))
    return np.minimum(t.stages, steps) * tiles + sums + 512


def _useful(t: Tiling, p: Problem, machine: cc.Machine) -> Tiling:
    """Those that fit the machine, repeat no other, and are not mostly padding."""
    steps = _up(p.depth, t.depth * t.split)
    tiles = p.batch * _up(p.rows, t.rows) * _up(p.columns, t.columns)
    fewer = np.select([t.stages == 12, t.stages == 6, t.stages == 2], [6, 4, 0], t.stages - 1)
    keep = (
        (_shared_bytes(t, p, steps) <= machine.shared_bytes)
        & (steps > fewer)
        & ((t.stages < 12) | (steps <= 12))
        & (
            (t.split == 1)
            | (tiles * t.split <= 4 * machine.cores) & ("clusters" in machine.features)
        )
        & (steps * t.depth * t.split <= max(1.34 * p.depth, p.depth + 32 // p.size - 1))
        & (t.rows <= max(2 * p.rows, 64))
        & (_up(p.columns, t.columns) * t.columns <= max(1.5 * p.columns, p.columns + 15))
    )
    return Tiling(t.unit, *(column[keep] for column in t[1:]))


def microseconds(t: Tiling, p: Problem, machine: cc.Machine) -> Any:
    """An estimate of the time that the kernel adds to a model's."""
    steps = _up(p.depth, t.depth * t.split)
    blocks = p.batch * _up(p.rows, t.rows) * _up(p.columns, t.columns) * t.split
    room = np.minimum(
        t.resident, (machine.shared_bytes + 1024) // (_shared_bytes(t, p, steps) + 1024)
    )
    queue = _up(blocks, machine.cores)
    waves = _up(queue, np.maximum(room, 1))
    rate = {"fma": 110, "mma": 1200, "wgmma": 1900}[t.unit]
    reads = 1 + {"fma": 12, "mma": 16, "wgmma": 2}[t.unit] * (1 / t.warp_rows + 1 / t.warp_columns)
    math = t.rows * t.columns * t.depth * steps / rate * reads
    loads = (t.rows + t.columns) * t.depth * steps * p.size / 40
    stalls = np.maximum(steps - t.stages, 0) * 600 / (t.stages - 1)
    fixed = 2000 + 80 * steps + stalls + 200 * (t.slices > 1) + 600 * (t.split > 1)
    stores = (
        t.rows
        * t.columns
        * (p.traffic / 20 / t.split + (t.slices > 1) * t.slices / 16 + (t.split > 1) / 8)
    )
    return (waves * fixed + queue * (np.maximum(math, loads) + stores)) / 1750


def space(w: cc.Workload) -> Iterator[cc.Config]:
    p, machine = Problem.of(w), w.target.machine
    units = ["mma", "wgmma"] if "wgmma" in machine.features else ["mma"]
    if w.inputs[0].dtype is DType.FLOAT32:
        units = ["fma"]
    tables = [_useful(_tilings(unit, p.size), p, machine) for unit in units]
    times = np.concatenate([microseconds(t, p, machine) for t in tables])
    names = [t.unit for t in tables for _ in t.rows]
    numbers = np.concatenate([np.stack(t[1:], 1) for t in tables])
    for n in np.argsort(times, kind="stable"):
        yield Tiling(names[n], *numbers[n].tolist())._asdict()
