"""Large NumPy arrays, to and from the GPU at nearly the speed of the bus.

The driver stages ordinary memory on one thread, and fresh memory faults at each page. So several
threads stage an array's pieces, and a result takes the memory of one that its caller has dropped.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
from cuda.bindings import driver as api

import core_compiler as cc

from .driver import Gpu, call

LARGE = 2 << 20
"""The driver copies an array of fewer bytes as quickly."""
_PIECE = 6 << 20
"""The most that a thread stages at once. Small pieces would keep the threads waiting for Python's lock."""
_THREADS = 12


class Porters:
    """One GPU's threads, each with some pinned memory. Make it inside the GPU's context."""

    def __init__(self, gpu: Gpu) -> None:
        count = min(_THREADS, cc.usable_cores())
        self._gpu, self._pool, self._lock = gpu, ThreadPoolExecutor(count), cc.Lock()
        memory = call(api.cuMemAllocHost, count * _PIECE)
        self._stages = range(memory, memory + count * _PIECE, _PIECE)

    def upload(self, pointer: int, array: cc.Array) -> None:
        def carry(host: int, at: int, nbytes: int, pinned: int) -> None:
            ctypes.memmove(pinned, host + at, nbytes)
            call(api.cuMemcpyHtoD, pointer + at, pinned, nbytes)

        self._share(array, carry)

    def download(self, array: cc.Array, pointer: int) -> None:
        def carry(host: int, at: int, nbytes: int, pinned: int) -> None:
            call(api.cuMemcpyDtoH, pinned, pointer + at, nbytes)
            ctypes.memmove(host + at, pinned, nbytes)

        self._share(array, carry)

    def _share(self, array: cc.Array, carry: Callable[[int, int, int, int], None]) -> None:
        host, total = array.ctypes.data, array.nbytes
        piece = min(max(cc.ceil_div(total, len(self._stages) << 12) << 12, LARGE // 2), _PIECE)
        starts = iter(range(0, total, piece))

        def work(pinned: int) -> None:
            with self._gpu:
                for at in starts:
                    carry(host, at, min(piece, total - at), pinned)

        with self._lock:
            jobs = [self._pool.submit(work, pinned) for pinned in self._stages[: cc.ceil_div(total, piece)]]
            try:
                for job in jobs:
                    job.result()
            finally:  # Even after Ctrl-C, the array must outlive its copies.
                wait(jobs)


porters = cache(Porters)


class Results:
    """Makes the arrays for one output."""

    def __init__(self, dtype: cc.DType) -> None:
        self._dtype = dtype
        self._dropped: deque[cc.Array] = deque(maxlen=2)

    def new(self, shape: cc.Shape) -> cc.Array:
        nbytes = math.prod(shape) * self._dtype.size
        memory = self._dropped.pop() if self._dropped else None
        if memory is None or not nbytes <= memory.size <= 2 * nbytes:
            memory = np.empty(nbytes, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, nbytes)  # Every view of this one keeps it alive.
        weakref.finalize(lent, self._dropped.append, memory).atexit = False
        return lent.view(self._dtype.numpy).reshape(shape)
