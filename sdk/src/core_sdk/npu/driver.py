"""A device with memory of its own, given only a driver for it."""

from __future__ import annotations

import os
import statistics
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import Array

_LOCK = cc.Lock()
"""Two devices may be one piece of hardware, so that only one driver is called at a time."""


class Driver(ABC):
    """An accelerator's memory and its queue. Addresses are integers."""

    description = ""
    emulated = False

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Memory that is aligned to 128 bytes or more."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def read(self, address: int, nbytes: int) -> bytes: ...

    @abstractmethod
    def launch(self, kernel: Any) -> None:
        """Runs what `link` gave, and waits for it."""

    def link(self, code: bytes, arguments: Sequence[int], upload: Callable[[bytes], int]) -> Any:
        """Readies a kernel for the addresses of its arguments, once. `upload` keeps bytes on the device."""
        return code, arguments


class DriverDevice(cc.Device):
    """Runs what `CommandCodegen` built. A program's weights and code are copied to it once.

    After a failure, or a fork, it opens a new driver and copies them again.
    """

    def __init__(self, open_driver: Callable[[], Driver]) -> None:
        self._open, first = open_driver, open_driver()
        self.description, self.emulated = first.description, first.emulated
        self._driver: Driver | None = first
        self._process = os.getpid()
        self.garbage: list[tuple[weakref.ref[Driver], list[int]]] = []
        """Memory to free. A finaliser cannot call the driver, which it may have interrupted."""

    def load(self, program: cc.Program) -> cc.Executable:
        return _Resident(self, program)

    @contextmanager
    def driver(self) -> Iterator[Driver]:
        with _LOCK:
            if self._driver is None or self._process != os.getpid():
                self._driver, self._process = self._open(), os.getpid()
            try:
                while self.garbage:
                    owner, addresses = self.garbage.pop()
                    for address in addresses if owner() is self._driver else ():
                        self._driver.free(address)
                yield self._driver
            except BaseException:
                self._driver = None
                raise


class _Resident(cc.Executable):
    def __init__(self, device: DriverDevice, program: cc.Program) -> None:
        self.device, self.program = device, program
        with device.driver() as driver:
            self._upload(driver)

    def _upload(self, driver: Driver) -> None:
        plan, owned = self.program.plan, list[int]()
        self._owner = weakref.ref(driver)
        weakref.finalize(self, self.device.garbage.append, (self._owner, owned))

        def allocate(nbytes: int) -> int:
            owned.append(driver.allocate(max(nbytes, 1)))
            return owned[-1]

        def upload(data: bytes) -> int:
            driver.write(address := allocate(len(data)), data)
            return address

        arena = allocate(plan.arena_bytes)
        self._spaces = spaces = {
            "input": [allocate(x.nbytes) for x in plan.inputs],
            "output": [allocate(x.nbytes) for x in plan.outputs],
            "constant": [upload(x.tobytes()) for x in self.program.constants],
        }
        self._kernels = []
        for step in plan.steps:
            addresses = [arena + x.at if x.space == "arena" else spaces[x.space][x.at] for x in step.args]
            self._kernels.append(driver.link(self.program.artifact.files[step.kernel], addresses, upload))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(inputs)[0]

    def profile(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        runs = [self._run(inputs)[1] for _ in range(repeats)]
        return [statistics.median(seconds) for seconds in zip(*runs, strict=True)]

    def _run(self, inputs: Sequence[Array]) -> tuple[list[Array], list[float]]:
        with self.device.driver() as driver:
            if self._owner() is not driver:
                self._upload(driver)
            for address, array in zip(self._spaces["input"], inputs, strict=True):
                driver.write(address, array.tobytes())
            clock = [time.perf_counter()]
            for kernel in self._kernels:
                driver.launch(kernel)
                clock.append(time.perf_counter())
            outputs = [
                np.frombuffer(driver.read(address, x.nbytes), x.dtype.numpy).reshape(x.shape).copy()
                for address, x in zip(self._spaces["output"], self.program.plan.outputs, strict=True)
            ]
        return outputs, np.diff(clock).tolist()
