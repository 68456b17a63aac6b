"""Runs what `CCodegen` built, in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import platform
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import core_compiler as cc

from .codegen import LIBRARY
from .executable import NativeExecutable, Runtime
from .runtime import native_source, step_table
from .toolchain import features_of, shared_library
from .transcription import transcribe

_LAUNCHER = """
#include <stdint.h>

static inline void core_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* Calls a kernel of `CDialect`. `refs` are its address, a count, and each argument's slot and offset. */
void core_launch(char **frame, uintptr_t *refs, void *scratch, uintptr_t first, uintptr_t stop) {
  void *args[refs[1] + 1];
  for (uintptr_t n = 0; n < refs[1]; n++) args[n] = frame[refs[2 * n + 2]] + refs[2 * n + 3];
  ((void (*)(void *const *, int64_t, int64_t))refs[0])(args, first, stop);
}
"""
_LOCK = cc.Lock()


class HostDevice(cc.Device):
    """This machine's processor."""

    keeps_state = True

    def __init__(self, target: cc.Target) -> None:
        self.threads = min(target.machine.cores, cc.usable_cores())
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


class HostExecutable(NativeExecutable):
    """Runs take turns, so a library that the kernels call need not be re-entrant."""

    def __init__(self, program: cc.Program, threads: int) -> None:
        library = open_library(program.artifact.files[LIBRARY])
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        with _LOCK:
            runtime = _runtime()
        serial = program.artifact.info.get("serial", ())
        constants = [x.ctypes.data for x in program.constants]
        launcher, words = runtime.address_of("core_launch"), []
        for step in program.plan.steps:
            _, tasks, shared, _, *refs = step_table(replace(program.plan, steps=(step,)), serial, constants)
            refs = [_address(library, step.kernel), len(step.args), *refs]
            words += [launcher, tasks, shared, len(refs), *refs]
        super().__init__(program, runtime, list(map(int, words)), threads)
        self._lock = cc.Lock()

    def run(self, inputs: Sequence[cc.Array]) -> list[cc.Array]:
        with self._lock:
            return super().run(inputs)

    def run_live(
        self, plan: cc.Plan, inputs: Sequence[cc.Array], shapes: Sequence[cc.Shape]
    ) -> list[cc.Array]:
        if type(self).run is not HostExecutable.run:  # A subclass's own `run` must see every run.
            return cc.Executable.run_live(self, plan, inputs, shapes)
        with self._lock:
            return super().run_live(plan, inputs, shapes)


@cache
def _runtime() -> Runtime:
    """In a library of its own, since its threads outlive any model's."""
    bits, parts = 8 * ctypes.sizeof(ctypes.c_void_p), ("runtime", "pool", "posix", "any_cores")
    module = "".join(native_source(part, bits, "call void @core_pause()") for part in parts)
    source = _LAUNCHER + transcribe(module + Runtime.clock_source())
    library = open_library(shared_library({"runtime.c": source}, ["-O2", "-fno-strict-aliasing", "-w"], []))
    return Runtime(lambda name: _address(library, name))


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def open_library(image: bytes) -> ctypes.CDLL:
    """Loads a shared library from its bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, LIBRARY)
        path.write_bytes(image)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise cc.DeviceError(f"cannot load the compiled code: {error}") from None
