"""A stand-in for a GPU's compiler and driver, which needs only the system's C compiler.

A kernel is `void NAME(void *const *args)`. It may use `block_id`, `thread_id`, `SHARED` and `sync_threads()`.
"""

import _ctypes
import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path

import core_compiler as cc

from ..cfamily import CDialect
from ..host.device import open_library
from ..host.toolchain import shared_library


def compile(name: str, source: str) -> bytes:
    """The binary of one kernel."""
    header = Path(__file__).with_suffix(".h").read_text()
    defined = [f"-DKERNEL={name}", f"-DHAS_BARRIERS={int('sync_threads' in source)}"]
    return shared_library({"kernel.c": header + source}, [*CDialect.flags, "-O1", *defined], ["-lm"])


class Kernel:
    """A binary, loaded."""

    def __init__(self, binary: bytes) -> None:
        self._library = open_library(binary)
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False

    def launch(self, addresses: Sequence[int], blocks: int, threads: int) -> None:
        if self._library.launch((ctypes.c_void_p * len(addresses))(*addresses), blocks, threads):
            raise cc.DeviceError(f"the simulator lacks the memory for {threads} threads")
