"""Runs what `CCodegen` built, in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import platform
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import core_compiler as cc
from core_compiler import Array

from .codegen import LIBRARY
from .toolchain import features_of, usable_cores

_STEP = [(name, np.int64) for name in ("kernel", "first_arg", "tasks", "claimed", "done", "finished_ns")]
"""`Step` in runner.c."""


class HostDevice(cc.Device):
    """This machine's processor."""

    def __init__(self, target: cc.Target) -> None:
        self.threads = min(target.machine.cores, usable_cores())
        self.description = f"this {platform.machine()} processor, {self.threads} thread(s)"

    def load(self, program: cc.Program) -> cc.Executable:
        info = program.artifact.info
        lacking = {info["system"], *info["features"]} - {platform.machine(), *features_of("native")}
        if lacking:
            raise cc.DeviceError(
                f"the module needs {', '.join(sorted(lacking))}, which this processor lacks; "
                "compile it here, or with an -march that suits both machines"
            )
        return HostExecutable(program, self.threads)


class HostExecutable(cc.Executable):
    """One native call runs the whole plan, with the GIL released."""

    def __init__(self, program: cc.Program, threads: int) -> None:
        self.program = program
        self.threads = threads
        plan = program.plan
        self._library = library = _open(program.artifact.files[LIBRARY])
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        library.core_run.argtypes = [ctypes.c_void_p, ctypes.c_int64] * 2
        library.core_run.restype = None
        self._arena = cc.aligned_empty(plan.arena_bytes)
        self._lock = threading.Lock()

        self._steps = np.zeros(len(plan.steps), _STEP)
        refs: list[cc.Ref] = []
        for row, step in zip(self._steps, plan.steps, strict=True):
            row["kernel"] = ctypes.cast(library[step.kernel], ctypes.c_void_p).value or 0
            row["first_arg"], row["tasks"] = len(refs), step.tasks
            refs += step.args
        self._args = np.zeros(len(refs), np.uintp)
        self._varying = []
        """The arguments that change from run to run, each with its input or output."""
        for number, ref in enumerate(refs):
            if ref.space == "arena":
                self._args[number] = self._arena.ctypes.data + ref.at
            elif ref.space == "constant":
                self._args[number] = program.constants[ref.at].ctypes.data
            else:
                self._varying.append((number, ref.at + len(plan.inputs) * (ref.space == "output")))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(inputs)[0]

    def profile(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        spans = [self._run(inputs)[1:] for _ in range(repeats)]
        times = [np.diff(steps["finished_ns"], prepend=start) for start, steps in spans]
        return [max(float(ns), 0.0) / 1e9 for ns in np.median(times, axis=0)]

    def _run(self, inputs: Sequence[Array]) -> tuple[list[Array], int, Array]:
        outputs = [np.empty(x.shape, x.dtype.numpy) for x in self.program.plan.outputs]
        addresses = [array.ctypes.data for array in (*inputs, *outputs)]
        steps = self._steps.copy()
        with self._lock:
            for number, which in self._varying:
                self._args[number] = addresses[which]
            start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            self._library.core_run(steps.ctypes.data, len(steps), self._args.ctypes.data, self.threads)
        return outputs, start, steps


def _open(image: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, LIBRARY)
        path.write_bytes(image)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise cc.DeviceError(f"cannot load the compiled code: {error}") from None
