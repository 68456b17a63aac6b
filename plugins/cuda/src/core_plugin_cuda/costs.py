"""A model of a product's running time, which puts its tilings in order."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import ceil_div

from .tiling import Product, Tiling, share, shared_bytes, tilings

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


_UNITS = ("fma", "outer", "mma", "wgmma")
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
COSTS = {unit: Costs(**{name: row[n] for name, row in _FITTED.items()}) for n, unit in enumerate(_UNITS)}


def microseconds(t: Tiling, p: Product, machine: cc.Machine) -> Any:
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


def ranked(p: Product, machine: cc.Machine) -> Iterator[tuple[float, cc.Config]]:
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
