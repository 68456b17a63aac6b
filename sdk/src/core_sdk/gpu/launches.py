"""A parallel loop with a stated block size."""

import math
from collections.abc import Iterator, Sequence

import core_compiler as cc
from core_compiler import ceil_div, ir

_PLENTY = 4096
"""Past this size, one kernel suits all."""


def spread(k: ir.Builder, shape: Sequence[int], threads: int, runs: int = 1) -> Iterator[ir.Index]:
    """A kernel with a thread for each index of `shape`. Neighbours differ in the last axis."""
    count = math.prod(shape)
    for block, thread in k.grid(ceil_div(count, threads) * runs, threads):
        position = block * threads + thread
        if count % threads == 0:
            yield ir.unravel(position, shape)
        else:
            with k.when(position < count):
                yield ir.unravel(k.assume(position, 0, cc.bound(count) - 1), shape)


def between(size: int, above: int, most: int | None = None) -> int:
    """1 if a size is `above` one number and at `most` another, and else 0: a factor for a launch's blocks."""
    beyond = cc.least(cc.greatest(size - above, 0), 1)
    return beyond if most is None else beyond - between(size, most)


def tiers(size: int) -> Iterator[tuple[int, int]]:
    """Ranges of a free size, each worth a kernel of its own: its greatest, and whether the size is in it."""
    if not cc.is_free(size):
        yield size, 1
        return
    most = cc.bound(size)
    while most:
        above = min(most // 4, _PLENTY) if most >= 128 else 0
        yield most, cc.greatest(between(size, above, most), 0)
        most = above


def block_sizes(machine: cc.Machine) -> list[int]:
    """The sizes worth trying for a kernel whose threads do not cooperate, the usual one first."""
    sizes = (machine.default_threads, 256, 64, 32)
    return list(dict.fromkeys(min(size, machine.max_threads) for size in sizes))


def fills(machine: cc.Machine, threads: int) -> bool:
    """Whether this many threads are enough to hide the latency of memory."""
    return threads >= 512 * machine.cores


def widest(extent: int, dtype: cc.DType) -> int:
    """The most lanes, in 16 bytes, that divide `extent`, whatever its free sizes are."""
    return next(lanes for lanes in (8, 4, 2, 1) if lanes * dtype.size <= 16 and extent % lanes == 0)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()
