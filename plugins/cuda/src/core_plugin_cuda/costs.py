"""A model of a product's running time, which puts its tilings in order."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import ceil_div

from .tiling import Problem, Tiling, share, shared_bytes, tilings

_SPACE = 1024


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
    arrival: float
    """More, for each thousand bytes in those tiles."""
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
    fused: float
    """For each instruction of the fused ops on a thousand results."""
    serial: float
    """For each of them on one result of a thread's own, which it finishes one after another."""
    memory: float
    """For a thousand bytes of all that the kernel touches, if every multiprocessor took its share."""
    ragged: float
    """The share of a last wave's empty places that is paid for, as blocks bunch in it."""
    overlap: float
    """The power in the norm by which costs that overlap are combined."""


_UNITS = ("fma", "outer", "mma", "wgmma")
_FITTED = {
    "launch": (641, 552, 659, 202),
    "crowded": (9.09, 12, 141, 8.94),
    "wave": (91, 138, 267, 652),
    "step": (92.7, 334, 61.9, 44.7),
    "stall": (66.2, 72.4, 124, 267),
    "arrival": (0.55, 1.28, 12.3, 6.83),
    "slices": (137, 38, 61.2, 132),
    "split": (152, 164, 221, 426),
    "product": (3.84, 3.84, 0.18, 0.0744),
    "per_row": (3.68, 0.248, 18.4, 0.631),
    "per_column": (4.73, 4.24, 23.7, 122),
    "uneven": (0.131, 0.266, 0.201, 0.0154),
    "alone": (0.336, 0.413, 0.156, 0.0474),
    "copy": (1.27, 1.32, 1.3, 0.592),
    "windowed": (1.04, 10.4, 6.81, 5.91),
    "narrow": (3.02, 1.29, 3.78, 3.75),
    "left": (12.1, 48, 6.65, 5.83),
    "right": (0.208, 0.402, 3.05, 1.09),
    "result": (2.05, 9.24, 2.36, 2.79),
    "sliced": (5.88, 5.21, 5.25, 4.6),
    "sent": (26, 24, 63.1, 34.3),
    "exposed": (23.1, 15.7, 7.2, 9.8),
    "filling": (13, 26.4, 6.02, 4.42),
    "fused": (1.01, 0.975, 3.36, 2.52),
    "serial": (0.55, 1.09, 0.657, 1.47),
    "memory": (21.9, 28.9, 34.3, 36),
    "ragged": (0.208, 0.488, 0.0755, 0.262),
    "overlap": (1.1, 1.52, 1.27, 1.23),
}
COSTS = {unit: Costs(**{name: row[n] for name, row in _FITTED.items()}) for n, unit in enumerate(_UNITS)}


def microseconds(t: Tiling, p: Problem, machine: cc.Machine) -> Any:
    """An estimate of the time that the kernel adds to a model's."""
    c, steps = COSTS[t.unit], ceil_div(p.depth, t.depth * t.split)

    def overlapped(*times: Any) -> Any:
        return sum(time**c.overlap for time in times) ** (1 / c.overlap)

    blocks = p.batch * ceil_div(p.rows, t.rows) * ceil_div(p.columns, t.columns) * t.split
    fitting = (machine.shared_bytes + 1024) // (shared_bytes(t, p, steps) + 1024)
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
    busy = overlapped(arithmetic, loads) + area * ((c.result * p.traffic + c.fused * p.work) / t.split + sums)

    first = (t.rows + t.columns) * t.depth * p.size / 1000
    stalls = np.maximum(steps - t.stages, 0) / (t.stages - 1 - (t.unit == "wgmma") * (t.stages > 3))
    latency = c.wave + c.step * steps + (c.stall + c.arrival * first) * stalls
    latency = latency + c.slices * (t.slices > 1) + c.split * (t.split > 1)
    latency = latency + c.filling * first + c.exposed * area * p.traffic / t.split
    latency = latency + c.serial * p.work * t.rows * t.columns / (t.threads * t.split)
    touched = (p.rows * p.depth / p.taps + p.depth * p.columns) * p.size
    touched = p.batch * (touched + p.rows * p.columns * p.traffic) / 1000 / machine.cores
    queue = queue + c.ragged * (-queue % together)
    waves = queue / together
    running = overlapped(waves * latency, queue * busy, touched * c.memory)
    return (c.launch + c.crowded * (together == room) + running) / 1000


def ranked(p: Problem, machine: cc.Machine) -> Iterator[tuple[float, cc.Config]]:
    """The useful tilings, each after its microseconds by the model, the fastest first."""
    tables = tilings(p, machine)
    times = np.concatenate([microseconds(t, p, machine) for t in tables])
    names = [t.unit for t in tables for _ in range(len(t.rows))]
    numbers = np.concatenate([np.stack(t[1:], 1) for t in tables])
    for n in np.argsort(times, kind="stable"):
        yield float(times[n]), Tiling(names[n], *numbers[n].tolist())._asdict()


def best(timed: Iterator[tuple[float, cc.Config]]) -> Iterator[cc.Config]:
    """As many configurations as a tuner should look at."""
    return (config for _, config in islice(timed, _SPACE))
