"""The ways to tile a contraction, ranked by a model of the machine."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import Array
from core_sdk.contraction import Contraction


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
    "outer": [(32, 32), (32, 48), (32, 64), (64, 32), (64, 48), (64, 64)],
    "mma": [(16, 16), (16, 32), (32, 16), (32, 32), (16, 48), (32, 48), (32, 64), (64, 64)],
    "wgmma": [*((16, n) for n in (16, 32, 48, 64, 96, 128, 192, 256)), (32, 64), (32, 96), (32, 128)],
}
_SPACE = 1024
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
        and (unit != "outer" or nbytes in (32, 64, 128, 256))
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


def share(blocks: Any, split: Any, machine: cc.Machine) -> Any:
    """The most blocks that one multiprocessor must take.

    A cluster stays within a group of multiprocessors, so large ones leave some of them unused.
    """
    usable = np.select([split > 4, split > 2], [0.85, 0.91], 1.0)
    return _up(blocks, np.ceil(machine.cores * usable).astype(int))


def sum_pitch(t: Tiling) -> Any:
    """The length of a row of partial sums, which keeps a store of them off one bank."""
    return t.columns + 16 * (t.columns % 32 == 0) * ("mma" in t.unit)


def _shared_bytes(t: Tiling, p: Problem, steps: Array) -> Any:
    padded = {"fma": t.rows, "outer": t.depth}.get(t.unit, 0)
    tiles = (t.rows + t.columns) * t.depth * p.size + 16 * padded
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
        & ((t.split == 1) | (tiles * t.split <= 4 * machine.cores) & ("clusters" in machine.features))
        & (steps * t.depth * t.split <= max(1.34 * p.depth, p.depth + 32 // p.size - 1))
        & (t.rows <= max(2 * p.rows, 64))
        & (_up(p.columns, t.columns) * t.columns <= max(1.5 * p.columns, p.columns + 15))
    )
    return Tiling(t.unit, *(column[keep] for column in t[1:]))


def ranked(p: Problem, machine: cc.Machine) -> Iterator[tuple[float, cc.Config]]:
    """The useful tilings, each after its microseconds by the model, the fastest first."""
    units = ["mma", "wgmma"] if "wgmma" in machine.features else ["mma"]
    tables = [
        _useful(_tilings(unit, p.size), p, machine) for unit in (["fma", "outer"] if p.size == 4 else units)
    ]
    times = np.concatenate([microseconds(t, p, machine) for t in tables])
    names = [t.unit for t in tables for _ in range(len(t.rows))]
    numbers = np.concatenate([np.stack(t[1:], 1) for t in tables])
    for n in np.argsort(times, kind="stable"):
        yield float(times[n]), Tiling(names[n], *numbers[n].tolist())._asdict()


def best(timed: Iterator[tuple[float, cc.Config]]) -> Iterator[cc.Config]:
    """As many configurations as a tuner should look at."""
    return (config for _, config in islice(timed, _SPACE))


class Costs(NamedTuple):
    """In nanoseconds on one multiprocessor, fitted to timings of many tilings on an H100."""

    launch: float
    crowded: float
    """More, if the next kernel finds no room to start in."""
    wave: float
    """For a block to get its first tiles and store its results."""
    step: float
    stall: float
    """For a step's tiles to arrive, shared among the steps that are in flight."""
    slices: float
    split: float
    product: float
    """Of a thousand elements. Small warp tiles add `per_row` and `per_column`, as reciprocals."""
    per_row: float
    per_column: float
    uneven: float
    """What a warp tile adds whose width is not a power of two."""
    alone: float
    """What few warps lose for want of others to hide their latency, as a reciprocal too."""
    copy: float
    """To issue the copies of a thousand bytes; a window's bounds and narrow panels add to it."""
    windowed: float
    narrow: float
    left: float
    """For a thousand bytes to come from L2. Then the same for weights, results and sums."""
    right: float
    result: float
    sliced: float
    sent: float
    exposed: float
    """More for results, and for the first tiles, when no other block has work to do meanwhile."""
    filling: float
    memory: float
    """For a thousand bytes of all that the kernel touches, if every multiprocessor took its share."""
    ragged: float
    """The share of a last wave's empty places that is paid for, as blocks bunch in it."""
    overlap: float
    """The power in the norm by which costs that overlap are combined."""


_FITTED = {
    "launch": (559, 499, 585, 143),
    "crowded": (9.18, 12, 82.9, 11.9),
    "wave": (86.6, 134, 90.4, 586),
    "step": (138, 370, 96.5, 59),
    "stall": (58.4, 81.4, 162, 486),
    "slices": (255, 38.1, 68, 227),
    "split": (113, 158, 237, 306),
    "product": (4.05, 3.9, 0.3, 0.24),
    "per_row": (2.42, 0.246, 18.7, 0.636),
    "per_column": (6.13, 4.14, 20.2, 51.2),
    "uneven": (0.16, 0.369, 0.199, 0.0152),
    "alone": (0.424, 0.324, 0.143, 0.0557),
    "copy": (1.3, 1.33, 1.21, 0.59),
    "windowed": (1.05, 11.1, 2.18, 0.8),
    "narrow": (3.89, 1.38, 2.98, 5.46),
    "left": (13.4, 49, 5.3, 4.38),
    "right": (0.201, 0.393, 5.91, 2.1),
    "result": (2.07, 9.18, 2.65, 2.27),
    "sliced": (4.56, 5.21, 6.74, 7.29),
    "sent": (23.2, 24, 45.6, 49.3),
    "exposed": (25.4, 15.3, 12.9, 19.3),
    "filling": (9.5, 23.8, 5.84, 13.9),
    "memory": (20, 27.8, 23.7, 20.5),
    "ragged": (0.255, 0.342, 0.124, 0.366),
    "overlap": (1.15, 1.54, 1.24, 1.34),
}
COSTS = {unit: Costs(**{name: row[n] for name, row in _FITTED.items()}) for n, unit in enumerate(_WARP_TILES)}


def microseconds(t: Tiling, p: Problem, machine: cc.Machine) -> Any:
    """An estimate of the time that the kernel adds to a model's."""
    c, steps = COSTS[t.unit], _up(p.depth, t.depth * t.split)

    def overlapped(*times: Any) -> Any:
        return sum(time**c.overlap for time in times) ** (1 / c.overlap)

    blocks = p.batch * _up(p.rows, t.rows) * _up(p.columns, t.columns) * t.split
    fitting = (machine.shared_bytes + 1024) // (_shared_bytes(t, p, steps) + 1024)
    room = np.clip(fitting, 1, t.resident)
    queue = share(blocks, t.split, machine)
    together = np.minimum(queue, room)

    depth, area = steps * t.depth / 1000, t.rows * t.columns / 1000
    left, right = t.rows * depth * p.size, t.columns * depth * p.size
    slowing = 1 + c.per_row / t.warp_rows + c.per_column / t.warp_columns
    slowing = slowing + c.uneven * (t.warp_columns % 3 == 0)
    slowing = slowing + c.alone * 128 / (t.threads * together)
    panels = 128 / np.gcd(t.depth * p.size, 128) - 1
    issue = c.copy + c.windowed * (p.taps > 1) + c.narrow * panels
    arithmetic = t.rows * t.columns * depth * c.product * slowing + left * issue
    loads = left * c.left * np.minimum(p.rows / t.rows, 1) + right * c.right
    sums = 4 * (c.sliced * t.slices * (t.slices > 1) + c.sent * (t.split > 1))
    busy = overlapped(arithmetic, loads) + area * (c.result * p.traffic / t.split + sums)

    stalls = np.maximum(steps - t.stages, 0) / (t.stages - 1 - (t.unit == "wgmma") * (t.stages > 3))
    latency = c.wave + c.step * steps + c.stall * stalls
    latency = latency + c.slices * (t.slices > 1) + c.split * (t.split > 1)
    first = (t.rows + t.columns) * t.depth * p.size / 1000
    latency = latency + c.filling * first + c.exposed * area * p.traffic / t.split
    touched = (p.rows * p.depth / p.taps + p.depth * p.columns) * p.size
    touched = p.batch * (touched + p.rows * p.columns * p.traffic) / 1000 / machine.cores
    queue = queue + c.ragged * (-queue % together)
    waves = queue / together
    running = overlapped(waves * latency, queue * busy, touched * c.memory)
    return (c.launch + c.crowded * (together == room) + running) / 1000
