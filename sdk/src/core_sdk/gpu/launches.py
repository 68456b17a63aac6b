"""A parallel loop with a stated block size."""

import math
from collections.abc import Iterator, Sequence

import core_compiler as cc
from core_compiler import ceil_div, ir


def spread(k: ir.Builder, shape: Sequence[int], threads: int) -> Iterator[ir.Index]:
    """A kernel with a thread for each index of `shape`. Neighbours differ in the last axis."""
    count = math.prod(shape)
    for block, thread in k.grid(ceil_div(count, threads), threads):
        position = block * threads + thread
        if count % threads == 0:
            yield ir.unravel(position, shape)
        else:
            with k.when(position < count):
                yield ir.unravel(k.assume(position, 0, count - 1), shape)


def block_sizes(machine: cc.Machine) -> list[int]:
    """The sizes worth trying for a kernel whose threads do not cooperate, the usual one first."""
    sizes = (machine.default_threads, 256, 64, 32)
    return list(dict.fromkeys(min(size, machine.max_threads) for size in sizes))


def fills(machine: cc.Machine, threads: int) -> bool:
    """Whether this many threads are enough to hide the latency of memory."""
    return threads >= 512 * machine.cores


def widest(extent: int, dtype: cc.DType) -> int:
    """The most lanes, in 16 bytes, that divide `extent`."""
    return math.gcd(extent, min(16 // dtype.size, 8))


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()
