"""Runs programs on an OpenCL device."""

import statistics
import threading
import time
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

import core_compiler as cc

from . import programs
from .codegen import refusal
from .platforms import checked, choose, context, identity


class OpenCLDevice(cc.Device):
    def __init__(self, target: cc.Target) -> None:
        self.device = choose(target.options)
        self.description = identity(self.device)

    def load(self, program: cc.Program) -> cc.Executable:
        with checked("loading the model"):
            return OpenCLExecutable(self.device, program)


class OpenCLExecutable(cc.Executable):
    """Every buffer is on the device, and every step has a kernel object with its arguments set."""

    def __init__(self, device: cl.Device, program: cc.Program) -> None:
        self._plan = plan = program.plan
        self._context = context(device)
        self._queue = cl.CommandQueue(self._context, device)
        self._lock = threading.Lock()
        self._buffers = {
            "input": [self._allocate(spec.nbytes) for spec in plan.inputs],
            "output": [self._allocate(spec.nbytes) for spec in plan.outputs],
            "constant": [self._allocate(nbytes) for nbytes in plan.constants],
            "arena": [self._allocate(plan.arena_bytes)],
        }
        for buffer, data in zip(self._buffers["constant"], program.constants, strict=True):
            if data.size:
                cl.enqueue_copy(self._queue, buffer, data)
        self._launches = []
        if plan.steps:
            built = programs.build(device, program.artifact.files["kernels.cl"].decode())
            self._launches = [self._bind(built, step, device) for step in plan.steps]

    def _allocate(self, nbytes: int) -> cl.Buffer:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        cl.enqueue_copy(self._queue, buffer, b"\0")  # A driver may take memory only at its first use.
        return buffer

    def _bind(
        self, program: cl.Program, step: cc.Step, device: cl.Device
    ) -> tuple[cl.Kernel, tuple[int], tuple[int]]:
        kernel = cl.Kernel(program, step.kernel)
        if reason := refusal(kernel, step.threads, device):
            raise cc.DeviceError(
                f"{device.name} cannot run kernel {step.kernel}: {reason}. Compile the model for it."
            )
        arguments: list[cl.Buffer | np.uint64] = []
        for space, at, _ in step.args:
            arguments.append(self._buffers[space][0 if space == "arena" else at])
            if space != "constant":
                arguments.append(np.uint64(at if space == "arena" else 0))
        for number, argument in enumerate(arguments):
            kernel.set_arg(number, argument)
        return kernel, (step.tasks * step.threads,), (step.threads,)

    def run(self, inputs: Sequence[cc.Array]) -> list[cc.Array]:
        queue, launch = self._queue, cl.enqueue_nd_range_kernel
        outputs = [np.empty(spec.shape, spec.dtype.numpy) for spec in self._plan.outputs]
        with self._lock, checked("running the model"):
            # A copy's event waits for the copy when it is dropped, so each is kept to the end.
            copies = self._upload(queue, inputs)
            for kernel, size, group in self._launches:
                launch(queue, kernel, size, group)
            for array, buffer in zip(outputs, self._buffers["output"], strict=True):
                if array.size:
                    copies.append(cl.enqueue_copy(queue, _bytes(array), buffer, is_blocking=False))
            queue.finish()
        return outputs

    def time(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        """From the first launch until the last has finished, with the inputs on the device."""
        queue, seconds = self._queue, []
        with self._lock, checked("timing the model"):
            self._upload(queue, inputs)
            queue.finish()
            for _ in range(repeats):
                start = time.perf_counter()
                for kernel, size, group in self._launches:
                    cl.enqueue_nd_range_kernel(queue, kernel, size, group)
                queue.finish()
                seconds.append(time.perf_counter() - start)
        return seconds

    def profile(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        with self._lock, checked("profiling the model"):
            timed = cl.command_queue_properties.PROFILING_ENABLE
            queue = cl.CommandQueue(self._context, properties=timed)
            self._upload(queue, inputs)
            runs = [
                [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self._launches]
                for _ in range(repeats)
            ]
            queue.finish()
            return [
                statistics.median(event.profile.end - event.profile.start for event in step) / 1e9
                for step in zip(*runs, strict=True)
            ]

    def _upload(self, queue: cl.CommandQueue, inputs: Sequence[cc.Array]) -> list[cl.Event]:
        pairs = zip(self._buffers["input"], inputs, strict=True)
        return [cl.enqueue_copy(queue, b, _bytes(x), is_blocking=False) for b, x in pairs if x.size]


def _bytes(array: cc.Array) -> cc.Array:
    return array.reshape(-1).view(np.uint8)
