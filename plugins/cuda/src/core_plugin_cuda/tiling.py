"""The ways to tile a contraction."""

from __future__ import annotations

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import ceil_div
from core_sdk.algebra.contraction import Contraction


class Tiling(NamedTuple):
    """A configuration. The model fills the numbers with arrays, to judge many at once."""

    unit: str
    """"fma" or "outer" for float32, and "mma" or "wgmma" for the tensor cores."""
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
        return 32 * self.slices * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def registers(self) -> Any:
        """What a thread needs, roughly."""
        sums = self.warp_rows * self.warp_columns // 32
        more = 32 * (sums >= 32) if self.unit == "fma" else 24 * (sums > 64)
        more = more + 16 * (sums == 32) * (self.unit == "outer")
        return np.minimum(sums + 64 - 16 * (sums < 32) + more, 255)

    @property
    def resident(self) -> Any:
        """How many blocks the registers of a multiprocessor should hold."""
        return np.clip(65536 // (self.threads * self.registers), 1, 1024 // self.threads)


class Product(NamedTuple):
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
    def of(cls, w: cc.Workload) -> Product:
        c, anchor = Contraction.of(w), w.group.anchor
        fused = [x for x in w.group.inputs if x.size == anchor.size and x not in anchor.inputs]
        traffic = sum(x.dtype.size for x in (w.group.root, *fused))
        depth, size = c.total_depth, w.inputs[0].dtype.size
        return cls(c.batch, c.rows, c.columns, depth, depth // c.depth[-1], size, traffic)


_WARP_TILES = {
    "fma": [(16, 16), (32, 16), (16, 32), (32, 32), (32, 48), (32, 64), (64, 32), (64, 64)],
    "outer": [(32, 32), (32, 48), (32, 64), (64, 32), (64, 48), (64, 64)],
    "mma": [(16, 16), (16, 32), (32, 16), (32, 32), (16, 48), (32, 48), (32, 64), (64, 64)],
    "wgmma": [*((16, n) for n in (16, 32, 48, 64, 96, 128, 192, 256)), (32, 64), (32, 96), (32, 128)],
}
_DEPTH_BYTES = (32, 64, 96, 128, 192, 256, 320, 384, 512)


@cache
def _well_formed(unit: str, size: int) -> Tiling:
    warps = list(product(_WARP_TILES[unit], (1, 2, 4, 8), (1, 2, 4), (1, 2, 4, 8)))
    shapes = [
        (rows * down, columns * across, nbytes // size, rows, columns, slices)
        for ((rows, columns), down, across, slices), nbytes in product(warps, _DEPTH_BYTES)
        if down * across * slices in (4, 8)
        and nbytes % (slices * 32) == 0
        and max(rows * down, columns * across) <= 256
        and (unit != "wgmma" or down % 4 == 0)
        and (unit != "outer" or nbytes in (32, 64, 128, 256))
        and (slices == 1 or rows * columns * down * across <= 64 * 64)
    ]
    table = [
        (*shape[:5], stages, shape[5], split)
        for shape, stages, split in product(shapes, (2, 3, 4, 6, 12), (1, 2, 4, 8))
        if split == 1 or shape[0] * shape[1] <= 128 * 64
    ]
    return Tiling(unit, *np.array(table).T)


def share(blocks: Any, split: Any, machine: cc.Machine) -> Any:
    """The most blocks that one multiprocessor must take.

    A cluster stays within a group of multiprocessors, so large ones leave some of them unused.
    """
    usable = np.select([split > 4, split > 2], [0.85, 0.91], 1.0)
    return ceil_div(blocks, np.ceil(machine.cores * usable).astype(int))


def sum_pitch(t: Tiling) -> Any:
    """The length of a row of partial sums, which keeps a store of them off one bank."""
    return t.columns + 16 * (t.columns % 32 == 0) * ("mma" in t.unit)


def shared_bytes(t: Tiling, p: Product, steps: Any) -> Any:
    padded = {"fma": t.rows, "outer": t.depth}.get(t.unit, 0)
    tiles = (t.rows + t.columns) * t.depth * p.size + 16 * padded
    sums = 4 * t.rows * sum_pitch(t) * (t.slices * (t.slices > 1) + (t.split > 1))
    return np.minimum(t.stages, steps) * tiles + sums + 512


def _useful(t: Tiling, p: Product, machine: cc.Machine) -> Tiling:
    """Those that fit the machine, repeat no other, and are not mostly padding."""
    steps = ceil_div(p.depth, t.depth * t.split)
    tiles = p.batch * ceil_div(p.rows, t.rows) * ceil_div(p.columns, t.columns)
    fewer = np.select([t.stages == 12, t.stages == 6, t.stages == 2], [6, 4, 0], t.stages - 1)
    keep = (
        (shared_bytes(t, p, steps) <= machine.shared_bytes)
        & (steps > fewer)
        & ((t.stages < 12) | (steps <= 12))
        & ((t.split == 1) | (tiles * t.split <= 4 * machine.cores) & ("clusters" in machine.features))
        & (steps * t.depth * t.split <= max(1.34 * p.depth, p.depth + 32 // p.size - 1))
        & (t.rows <= max(2 * p.rows, 64))
        & (ceil_div(p.columns, t.columns) * t.columns <= max(1.5 * p.columns, p.columns + 15))
    )
    return Tiling(t.unit, *(column[keep] for column in t[1:]))


def tilings(p: Product, machine: cc.Machine) -> list[Tiling]:
    """For each unit that can do the product, all its useful tilings as one of arrays."""
    tensor_cores = ["mma", "wgmma"] if "wgmma" in machine.features else ["mma"]
    units = ["fma", "outer"] if p.size == 4 else tensor_cores
    return [_useful(_well_formed(unit, p.size), p, machine) for unit in units]
