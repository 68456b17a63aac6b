"""Large NumPy arrays, to and from the GPU at nearly the speed of the bus.

The driver stages ordinary memory on one thread, and fresh memory faults at each page. So several
threads stage an array's pieces, and a result takes the memory of one that its caller has dropped.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
from cuda.bindings import driver as api

import core_compiler as cc

from .driver import Gpu, call

LARGE = 4 << 20
"""The driver copies an array of fewer bytes as quickly."""
_PIECE = 2 << 20
_THREADS = 12


class Porters:
    """One GPU's threads, each with a stream and some pinned memory. Call it inside the GPU's context."""

    def __init__(self, gpu: Gpu) -> None:
        count = min(_THREADS, cc.usable_cores())
        self._gpu, self._pool, self._lock = gpu, ThreadPoolExecutor(count), cc.Lock()
        memory, flag = call(api.cuMemAllocHost, count * _PIECE), api.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._lanes = [(memory + n * _PIECE, call(api.cuStreamCreate, flag)) for n in range(count)]

    def upload(self, pointer: int, array: cc.Array) -> None:
        host = array.ctypes.data

        def carry(at: int, nbytes: int, pinned: int, stream: object) -> None:
            ctypes.memmove(pinned, host + at, nbytes)
            call(api.cuMemcpyHtoDAsync, pointer + at, pinned, nbytes, stream)
            call(api.cuStreamSynchronize, stream)

        self._share(array.nbytes, carry)

    def download(self, array: cc.Array, pointer: int) -> None:
        host = array.ctypes.data

        def carry(at: int, nbytes: int, pinned: int, stream: object) -> None:
            call(api.cuMemcpyDtoHAsync, pinned, pointer + at, nbytes, stream)
            call(api.cuStreamSynchronize, stream)
            ctypes.memmove(host + at, pinned, nbytes)

        self._share(array.nbytes, carry)

    def _share(self, total: int, carry: Callable[[int, int, int, object], None]) -> None:
        starts = iter(range(0, total, _PIECE))

        def work(pinned: int, stream: object) -> None:
            with self._gpu:
                for at in starts:
                    carry(at, min(_PIECE, total - at), pinned, stream)

        with self._lock:
            jobs = [self._pool.submit(work, *lane) for lane in self._lanes[: cc.ceil_div(total, _PIECE)]]
            try:
                for job in jobs:
                    job.result()
            finally:  # Even after Ctrl-C, the array must outlive its copies.
                wait(jobs)


porters = cache(Porters)


class Results:
    """Makes the arrays for one output."""

    def __init__(self, spec: cc.TensorSpec) -> None:
        self._spec = spec
        self._dropped: deque[cc.Array] = deque(maxlen=2)

    def new(self) -> cc.Array:
        spec = self._spec
        memory = self._dropped.pop() if self._dropped else np.empty(spec.nbytes, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8)  # Every view of this one keeps it alive.
        weakref.finalize(lent, self._dropped.append, memory).atexit = False
        return lent.view(spec.dtype.numpy).reshape(spec.shape)
