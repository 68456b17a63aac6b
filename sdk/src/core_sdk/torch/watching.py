"""Digests of tensors' contents, cheap enough to ask for at every call.

PyTorch does not know of a write through an address that was taken earlier, so its records are not
consulted. Linux 6.7 and later can say which pages have been written to, whoever wrote, and the rest
need not be read again. Any other memory is read every time.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from xxhash import xxh3_128_digest

import core_compiler as cc

_FEW_PAGES = 8
"""Fewer are read sooner than asked about."""

# From <linux/userfaultfd.h>, <linux/fs.h> and <asm-generic/mman-common.h>.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282, "riscv64": 282}
_UFFD_USER_MODE_ONLY, _UFFD_API, _UFFD_FEATURE_WP_UNPOPULATED, _UFFD_FEATURE_WP_ASYNC = (
    1,
    0xAA,
    1 << 13,
    1 << 15,
)
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_UFFDIO_REGISTER_MODE_WP, _UFFDIO_WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _PM_SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2
_MADV_POPULATE_WRITE = 23


class _Kernel:
    """Asynchronous write protection: the kernel marks a page at its first write, and tells nobody."""

    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p
        libc.madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        self._faults = libc.syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)
        if not self._ask(_UFFDIO_API, _UFFD_API, _UFFD_FEATURE_WP_UNPOPULATED | _UFFD_FEATURE_WP_ASYNC, 0):
            raise OSError("the kernel is too old, or a sandbox forbids userfaultfd")
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        self._found = ctypes.create_string_buffer(24)

    def _ask(self, request: int, *words: int) -> bool:
        block = ctypes.create_string_buffer(struct.pack(f"{len(words)}Q", *words))
        return not self._libc.ioctl(self._faults, request, block)

    def clear(self, pages: range) -> bool:
        """Starts to watch private pages. Those mapped from a file are first made the process's own."""
        span = pages.start, len(pages)
        return (
            not self._libc.madvise(*span, _MADV_POPULATE_WRITE)
            and self._ask(_UFFDIO_REGISTER, *span, _UFFDIO_REGISTER_MODE_WP, 0)
            and self._ask(_UFFDIO_WRITEPROTECT, *span, _UFFDIO_WRITEPROTECT_MODE_WP)
        )

    def test(self, pages: range) -> Callable[[], int]:
        """A function that gives 0 only if the pages are watched, and none has been written to."""
        where = _PM_SCAN_CHECK_WPASYNC, pages.start, pages.stop, 0, ctypes.addressof(self._found), 1, 1
        scan = struct.pack("12Q", 96, *where, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
        return functools.partial(
            self._libc.ioctl, self._pagemap, _PAGEMAP_SCAN, ctypes.create_string_buffer(scan)
        )


@functools.cache
def _kernel() -> _Kernel | None:
    try:
        return _Kernel() if sys.platform == "linux" and sys.maxsize > 2**32 else None
    except (OSError, KeyError):
        return None


def _shared_memory() -> list[range]:
    """Where another process, or another address, may write."""
    lines = (line.split()[:2] for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [range(*(int(end, 16) for end in span.split(b"-"))) for span, mode in lines if mode[3:] != b"p"]


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _bytes_at(start: int, stop: int) -> memoryview:
    return memoryview((ctypes.c_char * (stop - start)).from_address(start))


class _Span:
    """Addresses. They are read only while a tensor that lies there is at hand."""

    def __init__(self, start: int, stop: int, pinned: bool) -> None:
        pages = range(start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE)
        self.pages = pages if len(pages) >= _FEW_PAGES * mmap.PAGESIZE else range(stop, stop)
        self._pinned = pinned  # a device writes to such memory past the page tables
        self._head, self._tail = _bytes_at(start, self.pages.start), _bytes_at(self.pages.stop, stop)
        self._inner = b""
        self.written: Callable[[], int] | None = None

    def digest(self, shared: list[range]) -> bytes:
        if not self.pages:
            return xxh3_128_digest(self._head)
        if not self.written or self.written():
            self.written = None
            written = self._watch(shared)
            self._inner, self.written = xxh3_128_digest(_bytes_at(self.pages.start, self.pages.stop)), written
        return self._inner + xxh3_128_digest(self._head) + xxh3_128_digest(self._tail)

    def _watch(self, shared: list[range]) -> Callable[[], int] | None:
        """`shared` is filled by the first span that needs it."""
        if self._pinned or not (kernel := _kernel()):
            return None
        shared[:] = shared or [range(0), *_shared_memory()]
        if any(_overlap(self.pages, x) for x in shared):
            return None
        written = kernel.test(self.pages)
        if written():
            for other in (x for x in _spans.values() if _overlap(self.pages, x.pages)):
                other.written = None  # clearing the marks would hide a write from it
            return written if kernel.clear(self.pages) else None
        return written


_spans: weakref.WeakValueDictionary[tuple[int, int, bool], _Span] = weakref.WeakValueDictionary()
_lock = cc.Lock()


def _forget_the_parent() -> None:
    _kernel.cache_clear()
    for span in _spans.values():
        span.written = None


cc.after_fork(_forget_the_parent)


class Watch:
    """Follows the memory of some tensors of one device, without keeping it alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        places = [(x.data_ptr(), x.data_ptr() + _extent(x), x.is_pinned()) for x in tensors if x.is_cpu]
        with _lock:
            self._spans = [_spans.setdefault(place, _Span(*place)) for place in places]

    def digests(self, tensors: Sequence[torch.Tensor]) -> list[bytes] | list[int]:
        """One for each of `tensors`, which must lie where those that it was made with did."""
        if not self._spans:
            return _on_device(tensors)
        shared: list[range] = []
        with _lock:
            return [span.digest(shared) for span in self._spans]


def content(x: torch.Tensor) -> bytes:
    """A digest that does not depend on where the tensor lies."""
    x = x.cpu()
    return xxh3_128_digest(_bytes_at(x.data_ptr(), x.data_ptr() + _extent(x)))


def _on_device(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Sums of the elements' bits, each times a random odd number."""
    sums = []
    for x in tensors:
        seeded = torch.Generator(x.device).manual_seed(0)
        factors = torch.randint(2**62, x.shape, generator=seeded, device=x.device) | 1
        sums.append((x.detach().view(getattr(torch, f"int{8 * x.element_size()}")) * factors).sum())
    return list(torch.stack(sums).tolist()) if sums else []


def _extent(x: torch.Tensor) -> int:
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.element_size() if x.numel() else 0)
