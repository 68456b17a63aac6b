"""Calls a VTA driver for `Library`, as a script: requests come pickled on stdin, and answers go to stdout."""

import ctypes
import os
import pickle
import signal
import sys
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

_CACHED, _WAIT_CYCLES = 1, 1 << 31
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "VTADeviceAlloc": (c_void_p,),
    "VTADeviceFree": (None, c_void_p),
    "VTADeviceRun": (c_int, c_void_p, c_uint32, c_uint32, c_uint32),
    "VTAMemAlloc": (c_void_p, c_size_t, c_int),
    "VTAMemFree": (None, c_void_p),
    "VTAMemGetPhyAddr": (c_uint32, c_void_p),
    "VTAMemCopyFromHost": (None, c_void_p, c_char_p, c_size_t),
    "VTAMemCopyToHost": (None, c_char_p, c_void_p, c_size_t),
    "VTAFlushCache": (None, c_void_p, c_uint32, c_int),
    "VTAInvalidateCache": (None, c_void_p, c_uint32, c_int),
}


class _Driver:
    def __init__(self) -> None:
        self.pointers: dict[int, int] = {}
        self.device = None

    def open(self, path: str) -> bool:
        """Tells whether it is Apache's simulator, by a class that only that has."""
        try:
            self.library = ctypes.CDLL(path)
            for name, (result, *params) in _FUNCTIONS.items():
                function = getattr(self.library, name)
                function.restype, function.argtypes = result, params
        except (OSError, AttributeError) as error:
            raise OSError(f"{error}; -driver must name a library with the functions of driver.h") from None
        self.device = self.library.VTADeviceAlloc()
        return hasattr(self.library, "_ZN10TlppVerify5ClearEv")

    def allocate(self, nbytes: int) -> int:
        if not (pointer := self.library.VTAMemAlloc(nbytes, _CACHED)):
            raise OSError(f"it has no room for {nbytes:,} more bytes")
        address: int = self.library.VTAMemGetPhyAddr(pointer)
        self.pointers[address] = pointer
        if address % 256:
            raise OSError("its memory must be aligned to 256 bytes, by which weights are addressed")
        return address

    def free(self, address: int) -> None:
        self.library.VTAMemFree(self.pointers.pop(address))

    def write(self, address: int, data: bytes) -> None:
        self.library.VTAMemCopyFromHost(self.pointers[address], data, len(data))
        self.library.VTAFlushCache(self.pointers[address], address, len(data))

    def read(self, address: int, nbytes: int) -> bytes:
        data = ctypes.create_string_buffer(nbytes)
        self.library.VTAInvalidateCache(self.pointers[address], address, nbytes)
        self.library.VTAMemCopyToHost(data, self.pointers[address], nbytes)
        return data.raw

    def run(self, address: int, count: int) -> None:
        if self.library.VTADeviceRun(self.device, address, count, _WAIT_CYCLES):
            raise OSError("it timed out")


def _serve(driver: _Driver) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the library prints is no answer.
    with suppress(EOFError):
        while request := pickle.load(sys.stdin.buffer):
            answer: tuple[object, str | None]
            try:
                answer = getattr(driver, request[0])(*request[1:]), None
            except OSError as error:
                answer = None, str(error)
            pickle.dump(answer, answers)
            answers.flush()
    for address in list(driver.pointers):
        driver.free(address)
    if driver.device:
        driver.library.VTADeviceFree(driver.device)


if __name__ == "__main__":
    _serve(_Driver())
