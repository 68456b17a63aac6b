"""Files in memory that processes share, and that stay as they were if the file is overwritten.

A mapped file that is written in place, as `cp` does, changes under its reader or kills it with
SIGBUS. So a file is mapped only under a lease, with which Linux makes any writer wait. A thread
watches for such a writer, swaps the pages for a private copy, and lets it go on.
"""

import ctypes
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import cache
from typing import IO

import numpy as np

from ..dtypes import Array
from ..forking import Lock, after_fork

if sys.platform == "linux":
    import fcntl

_PATIENCE = 0.1
"""The seconds that a writer may wait before it is noticed. Linux would hold it back for 45."""
_MOVE_TO = 3
"""MREMAP_MAYMOVE | MREMAP_FIXED."""
_FAILED = ctypes.c_void_p(-1).value


def mapped(file: IO[bytes]) -> Array | None:
    """The file's bytes, or None where no lease is to be had: off Linux, or for another user's file."""
    if sys.platform == "linux":
        with suppress(OSError, RuntimeError):  # the second if no thread can be started
            return np.asarray(_Mapping(file.fileno()))
    return None


class _Mapping:
    """Unmapped with the last array that views it."""

    lease: int | None = None
    address = 0

    def __init__(self, descriptor: int) -> None:
        self.lease = _leased(descriptor)
        self.size = os.fstat(self.lease).st_size
        self.address = _map(self.size, self.lease)
        self.__array_interface__ = {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}
        with _LOCK:
            _SHARED.add(self)
            _watcher()

    def detach(self) -> None:
        """Puts a copy at the same address, in one step, so that runs under way notice nothing."""
        copy = _map(self.size)
        ctypes.memmove(copy, self.address, self.size)
        if _libc().mremap(copy, self.size, self.size, _MOVE_TO, self.address) == _FAILED:
            _libc().munmap(copy, self.size)
            raise OSError(ctypes.get_errno(), "mremap failed")
        _SHARED.discard(self)
        self._release()

    def _release(self) -> None:
        lease, self.lease = self.lease, None
        if lease is not None:
            os.close(lease)

    def __del__(self) -> None:
        if self.address:
            _libc().munmap(self.address, self.size)
        self._release()


_SHARED: weakref.WeakSet[_Mapping] = weakref.WeakSet()
_LOCK = Lock()


def _leased(descriptor: int) -> int:
    """The same file, opened anew. Its lease lasts until it is closed and unmapped."""
    lease = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    try:
        fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, where SIGIO would kill
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        os.close(lease)
        raise
    return lease


def _map(size: int, descriptor: int = -1) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS * (descriptor < 0)
    address: int = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), "mmap failed")
    _libc().madvise(address, size, mmap.MADV_HUGEPAGE)
    return address


@cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` would keep the file open, and its lease with it."""
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_long]
    libc.mremap.argtypes = [pointer, size, size, number, pointer]
    libc.madvise.argtypes = [pointer, size, number]
    libc.munmap.argtypes = [pointer, size]
    libc.mmap.restype = libc.mremap.restype = pointer
    return libc


@cache
def _watcher() -> None:
    def watch() -> None:
        while True:
            time.sleep(_PATIENCE)
            _yield_to_writers()

    threading.Thread(target=watch, name="core-compiler leases", daemon=True).start()


def _yield_to_writers() -> None:
    with _LOCK:
        for x in list(_SHARED):
            with suppress(OSError):
                if x.lease is None or fcntl.fcntl(x.lease, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                    x.detach()


def _watch_in_child() -> None:
    """The child has its parent's leases, which last while either holds them, but not its thread."""
    _watcher.cache_clear()
    if _SHARED:
        _watcher()


after_fork(_watch_in_child)
