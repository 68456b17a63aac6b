"""Loads and runs a plan through a driver's few calls."""

from __future__ import annotations

import bisect
import os
import statistics
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import Array

from .loops import WATCHED

_PADDING = 16
"""Memory comes in multiples of this, so that a kernel may see it as words or as vectors of them."""

_ZEROS = np.zeros(4, np.uint8)

_owners: dict[str, int] = {}


def claim(driver: str) -> None:
    """Call this before using a driver. It raises in a process that was forked from one that has."""
    if _owners.setdefault(driver, os.getpid()) != os.getpid():
        raise cc.DeviceError(
            f"{driver} was in use when this process was forked, and a driver does not survive that; "
            'start workers with multiprocessing.get_context("spawn"), or fork before the first use'
        )


class Argument(NamedTuple):
    """`nbytes` of what `allocate` gave, from `offset`."""

    memory: Any
    offset: int
    nbytes: int
    is_constant: bool


class Call(NamedTuple):
    """A step of the plan, with its memory. `args` match the kernel's `params`."""

    kernel: str
    args: tuple[Argument, ...]
    blocks: int
    threads: int


class Device(cc.Device):
    """A device with memory of its own, and one queue that works in order.

    Only one thread at a time calls these methods. Copies and launches may return before they are done.
    """

    api = "the device's driver"
    """The driver's name, for messages and for `claim`."""
    errors: tuple[type[Exception], ...] = ()
    """The driver's exceptions, which become `DeviceError`."""
    cuts_loops = False
    """Whether it stops loops at the code generator's `most_turns`. A run that gets there then fails."""

    def __init__(self, target: cc.Target) -> None:
        claim(self.api)
        self.target = target
        self._lock = cc.Lock()

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Memory that is freed when it is dropped."""

    @abstractmethod
    def copy_in(self, memory: Any, data: Array) -> None:
        """Copies bytes to the start of `memory`. `data` stays as it is until the next `wait`."""

    @abstractmethod
    def copy_out(self, data: Array, memory: Any) -> None:
        """Fills `data` with bytes from the start of `memory`, by the end of the next `wait`."""

    @abstractmethod
    def build(self, artifact: cc.Artifact, calls: Sequence[Call]) -> Sequence[Any]:
        """Loads the code, and gives for each call whatever `launch` needs to make it quickly."""

    @abstractmethod
    def launch(self, launches: Sequence[Any]) -> None:
        """Starts some of what `build` gave, in order."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when every copy and launch is done."""

    def stamp(self, launches: Sequence[Any]) -> list[float]:
        """Optional: runs the launches, and gives the seconds of each by the device's own clock."""
        return [self._seconds([launch]) for launch in launches]

    @contextmanager
    def checked(self, doing: str) -> Iterator[None]:
        """Optional: words the driver's failures."""
        try:
            yield
        except self.errors as error:
            raise cc.DeviceError(f"{self.api} failed while {doing}: {error}") from None

    def load(self, program: cc.Program) -> cc.Executable:
        if lacking := {*program.artifact.info.get("features", ())} - self.target.machine.features:
            raise cc.DeviceError(
                f"the module needs {', '.join(sorted(lacking))}, which {self.description} lacks; "
                "compile it here"
            )
        return _Executable(self, program)

    @contextmanager
    def _turn(self, doing: str) -> Iterator[None]:
        claim(self.api)
        with self._lock, self.checked(doing):
            try:
                yield
            finally:  # Even after Ctrl-C, no copy may outlive its array.
                self.wait()

    def _seconds(self, launches: Sequence[Any]) -> float:
        start = time.perf_counter()
        self.launch(launches)
        self.wait()
        return time.perf_counter() - start


class _Executable(cc.Executable):
    """Weights and intermediates stay on the device, and every launch is prepared once."""

    def __init__(self, device: Device, program: cc.Program) -> None:
        self._device, self._plan = device, program.plan
        plan, machine = program.plan, device.target.machine
        self._parts = plan.allocations if machine.separate_buffers else [range(plan.arena_bytes)]
        sizes = {
            "input": [spec.nbytes for spec in plan.inputs],
            "output": [spec.nbytes for spec in plan.outputs],
            "constant": plan.constants,
            "arena": [len(part) for part in self._parts],
        }
        with device._turn("loading the model"):
            self._memory = {space: [device.allocate(_padded(n)) for n in sizes[space]] for space in sizes}
            self._copy_in("constant", program.constants)
            calls = [
                Call(x.kernel, tuple(map(self._argument, x.args)), x.tasks, x.threads) for x in plan.steps
            ]
            long = program.artifact.info.get("long", ()) if device.cuts_loops else ()
            self._cut = device.allocate(_PADDING) if long else None
            calls = [self._watched(x, program.artifact) if x.kernel in long else x for x in calls]
            used = {x.kernel for x in calls}
            files = {k: v for k, v in program.artifact.files.items() if k in used or not k.endswith(WATCHED)}
            self._launches = device.build(replace(program.artifact, files=files), calls) if calls else ()

    def _watched(self, call: Call, artifact: cc.Artifact) -> Call:
        if call.kernel + WATCHED not in artifact.files:
            raise self._too_long()
        word = Argument(self._cut, 0, _PADDING, False)
        return call._replace(kernel=call.kernel + WATCHED, args=(*call.args, word))

    def _too_long(self) -> cc.DeviceError:
        return cc.DeviceError(
            f"the model has loops that {self._device.description} cuts short; "
            "use a newer driver, another device, or smaller inputs"
        )

    def _argument(self, ref: cc.Ref) -> Argument:
        number, offset = ref.at, 0
        if ref.space == "arena":
            number = bisect.bisect(self._parts, ref.at, key=lambda part: part.start) - 1
            offset = ref.at - self._parts[number].start
        return Argument(self._memory[ref.space][number], offset, _padded(ref.nbytes), ref.space == "constant")

    def _copy_in(self, space: str, arrays: Sequence[Array]) -> None:
        for memory, array in zip(self._memory[space], arrays, strict=True):
            if array.size:
                self._device.copy_in(memory, _bytes(array))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_live(self._plan, inputs, [spec.shape for spec in self._plan.outputs])

    def run_live(self, plan: cc.Plan, inputs: Sequence[Array], shapes: Sequence[cc.Shape]) -> list[Array]:
        device = self._device
        outputs = [np.empty(shape, x.dtype.numpy) for x, shape in zip(plan.outputs, shapes, strict=True)]
        cut = np.zeros(4, np.uint8)
        with device._turn("running the model"):
            if self._cut is not None:
                device.copy_in(self._cut, _ZEROS)
            self._copy_in("input", inputs)
            device.launch(self._launches)
            for array, memory in zip(outputs, self._memory["output"], strict=True):
                if array.size:
                    device.copy_out(_bytes(array), memory)
            if self._cut is not None:
                device.copy_out(cut, self._cut)
        if self._cut is not None and cut.any():
            raise self._too_long()
        return outputs

    def time(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        """From the first launch until the last has finished, with the inputs on the device."""
        with self._device._turn("timing the model"):
            self._copy_in("input", inputs)
            self._device.wait()
            return [self._device._seconds(self._launches) for _ in range(repeats)]

    def profile(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        with self._device._turn("profiling the model"):
            self._copy_in("input", inputs)
            self._device.wait()
            runs = [self._device.stamp(self._launches) for _ in range(repeats if self._launches else 0)]
        return [statistics.median(step) for step in zip(*runs, strict=True)]


def _padded(nbytes: int) -> int:
    return cc.aligned(max(nbytes, 1), _PADDING)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
