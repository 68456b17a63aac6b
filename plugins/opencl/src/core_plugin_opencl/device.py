"""Runs programs on an OpenCL device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import pyopencl as cl

import core_compiler as cc
from core_sdk import driver

from . import programs
from .codegen import refusal
from .platforms import DRIVER, checked, choose, context, identity

_Launch: TypeAlias = tuple[cl.Kernel, tuple[int], tuple[int]]


class OpenCLDevice(driver.Device):
    api = DRIVER

    def __init__(self, target: cc.Target) -> None:
        super().__init__(target)
        self.device = choose(target.options)
        self.description = identity(self.device)
        with checked(f"opening {self.device.name}"):
            self._queue = cl.CommandQueue(context(self.device), self.device)
        self._copies: list[cl.Event] = []
        """A copy's event waits for the copy when it is dropped, so each is kept until `wait`."""

    @contextmanager
    def checked(self, doing: str) -> Iterator[None]:
        with checked(doing):
            yield

    def allocate(self, nbytes: int) -> cl.Buffer:
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, nbytes)
        cl.enqueue_copy(self._queue, buffer, b"\0")  # A driver may take memory only at its first use.
        return buffer

    def copy_in(self, memory: cl.Buffer, data: cc.Array) -> None:
        self._copies.append(cl.enqueue_copy(self._queue, memory, data, is_blocking=False))

    def copy_out(self, data: cc.Array, memory: cl.Buffer) -> None:
        self._copies.append(cl.enqueue_copy(self._queue, data, memory, is_blocking=False))

    def build(self, artifact: cc.Artifact, calls: Sequence[driver.Call]) -> list[_Launch]:
        program = programs.build(self.device, artifact.files["kernels.cl"].decode())
        return [self._bind(cl.Kernel(program, call.kernel), call) for call in calls]

    def _bind(self, kernel: cl.Kernel, call: driver.Call) -> _Launch:
        if reason := refusal(kernel, call.threads, self.device):
            raise cc.DeviceError(
                f"{self.device.name} cannot run kernel {call.kernel}: {reason}. Compile the model for it."
            )
        values = [x for arg in call.args for x in (arg.memory, np.uint64(arg.offset))[: 2 - arg.is_constant]]
        for number, value in enumerate(values):
            kernel.set_arg(number, value)
        return kernel, (call.blocks * call.threads,), (call.threads,)

    def launch(self, launches: Sequence[_Launch]) -> None:
        queue, enqueue = self._queue, cl.enqueue_nd_range_kernel
        for kernel, size, group in launches:
            enqueue(queue, kernel, size, group)

    def wait(self) -> None:
        self._queue.finish()
        self._copies.clear()

    def stamp(self, launches: Sequence[_Launch]) -> list[float]:
        queue = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in launches]
        queue.finish()
        return [(event.profile.end - event.profile.start) / 1e9 for event in events]
