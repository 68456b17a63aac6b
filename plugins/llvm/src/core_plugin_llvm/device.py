"""Runs programs in this process."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

import core_compiler as cc

from . import host
from .codegen import OBJECT
from .runtime import Slot, runtime_source, step_table
from .toolchain import LOCK, Toolchain

_CLOCK = """
declare i32 @clock_gettime(i32, ptr)
define void @core_clock(ptr %ticks, i64 %n) nounwind {{
  %time = getelementptr [2 x i64], ptr %ticks, i64 %n
  call i32 @clock_gettime(i32 {clock}, ptr %time)
  ret void
}}
"""

_BRIEF_WORK = 10**8
"""Operations and bytes that take no time to speak of, under any schedule."""
_BRIEF_SECONDS = 1


class _Process:
    """What all modules of a process share: the linker, the runtime, and a pool for each size."""

    def __init__(self) -> None:
        toolchain = Toolchain.host()
        # JITLink puts an object's sections in one block, and reaches what is far away through stubs.
        # The default linker maps each on its own, and aborts if two land out of each other's reach.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._names = itertools.count()
        code = toolchain.compile(runtime_source(toolchain) + _CLOCK.format(clock=time.CLOCK_MONOTONIC))
        self._runtime = self.link(code, ["core_run", "core_pool_open", "core_clock"])
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._runtime["core_run"])
        self.clock: int = self._runtime["core_clock"]
        self.pools = _Pools(
            ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(self._runtime["core_pool_open"])
        )
        os.register_at_fork(after_in_child=self.pools.clear)  # their threads stay behind

    def link(self, code: bytes, symbols: Iterable[str]) -> Any:
        """A mapping from symbols to addresses. The code is unloaded when that is dropped."""
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            with LOCK:
                return builder.link(self._jit, f"library{next(self._names)}")
        except RuntimeError as error:
            raise cc.DeviceError(f"the module's code cannot be linked: {error}") from None


class _Pools(dict[int, int]):
    def __init__(self, open_pool: Any) -> None:
        self._open = open_pool

    def __missing__(self, threads: int) -> int:
        with LOCK:
            if threads not in self:
                self[threads] = self._open(threads) if threads > 1 else 0
            return self[threads]


@cache
def _process() -> _Process:
    return _Process()


class HostDevice(cc.Device):
    """This machine's CPU."""

    def __init__(self) -> None:
        self.description = f"{Toolchain.host().cpu}, {host.core_count()} cores"

    def load(self, program: cc.Program) -> cc.Executable:
        info, this = program.artifact.info, Toolchain.host()
        systems = [llvm.get_triple_parts(triple) for triple in (info["triple"], this.triple)]
        if info["arch"] != this.arch or systems[0].ObjectFormat != systems[1].ObjectFormat:
            raise cc.DeviceError(
                f"the module is for {info['triple']}, and this machine is {this.triple}; "
                "run it on such a device with --remote, or compile it for the target llvm"
            )
        if lacking := [name for name in info["features"] if f"-{name}" in this.attributes]:
            raise cc.DeviceError(
                f"the module needs CPU features that this machine lacks: {', '.join(lacking)}; "
                "compile it here, or with an -mcpu that both machines have"
            )
        with LOCK:
            return HostExecutable(program, _process())


class _Frame:
    """The working memory of one run at a time."""

    def __init__(self, plan: cc.Plan, table: cc.Array, scratch: int, threads: int) -> None:
        self.memory = cc.aligned_empty(plan.arena_bytes + scratch * threads)
        self.words = (ctypes.c_size_t * (Slot.FIRST_INPUT + len(plan.inputs) + len(plan.outputs)))()
        self.words[Slot.STEPS] = table.ctypes.data
        self.words[Slot.STEP_COUNT] = len(plan.steps)
        self.words[Slot.ARENA] = self.memory.ctypes.data
        self.words[Slot.SCRATCH] = self.memory.ctypes.data + plan.arena_bytes
        self.words[Slot.SCRATCH_STRIDE] = scratch
        self.address = ctypes.addressof(self.words)


def _no_room(plan: cc.Plan) -> cc.DeviceError:
    needed = plan.arena_bytes + sum(spec.nbytes for spec in plan.outputs)
    return cc.DeviceError(
        f"a run needs {needed:,} bytes, for which this machine lacks the memory; use smaller inputs"
    )


class HostExecutable(cc.Executable):
    """One native call for each run, without the GIL. Concurrent runs get a frame each.

    Python cannot raise KeyboardInterrupt during a native call. So until runs are known to be brief,
    that call is made by another thread, for which the caller waits.
    """

    def __init__(self, program: cc.Program, process: _Process) -> None:
        self._program, self._process = program, process
        self._threads: int = program.artifact.info["threads"] or host.core_count()
        self._outputs = [(spec.shape, spec.dtype.numpy) for spec in program.plan.outputs]
        kernels = {step.kernel for step in program.plan.steps}
        self._code = process.link(program.artifact.files[OBJECT], kernels) if kernels else {}
        # The frame's base for constants stays 0, so that they are used wherever they already lie.
        addresses = [constant.ctypes.data for constant in program.constants]
        words = step_table(program.plan, program.artifact.info["serial"], addresses)
        self._table = np.array([self._code[x] if isinstance(x, str) else x for x in words], np.uintp)
        self._frames: list[_Frame] = []
        self._brief = sum(x.flops + x.nbytes for x in program.report.groups) < _BRIEF_WORK

    def _new_frame(self) -> _Frame:
        program = self._program
        try:
            return _Frame(program.plan, self._table, program.artifact.info["scratch"], self._threads)
        except MemoryError:
            raise _no_room(program.plan) from None

    def run(self, inputs: Sequence[cc.Array]) -> list[cc.Array]:
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()
        outputs = self._run(frame, inputs)
        self._frames.append(frame)
        return outputs

    def _run(self, frame: _Frame, inputs: Sequence[cc.Array]) -> list[cc.Array]:
        try:
            outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        except MemoryError:
            raise _no_room(self._program.plan) from None
        words, slot = frame.words, _FIRST_INPUT
        words[0] = self._process.pools[self._threads]
        for array in (*inputs, *outputs):
            words[slot] = _data_pointer(id(array) + _DATA_OFFSET).value
            slot += 1
        if self._brief:
            self._process.run(frame.address)
        else:
            self._run_interruptibly(frame, [*inputs, *outputs])
        return outputs

    def _run_interruptibly(self, frame: _Frame, arrays: Sequence[cc.Array]) -> None:
        def work(_kept_alive: object) -> None:
            start = time.perf_counter()
            self._process.run(frame.address)
            if frame.words[Slot.STEP_COUNT]:
                self._brief = time.perf_counter() - start < _BRIEF_SECONDS

        thread = threading.Thread(target=work, args=[arrays], daemon=True)
        try:
            thread.start()
            thread.join()
        except BaseException:
            frame.words[Slot.STEP_COUNT] = 0
            raise

    def profile(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        frame = self._new_frame()
        ticks = np.zeros((repeats + 1, len(self._program.plan.steps) + 1, 2), np.int64)
        frame.words[Slot.CLOCK] = self._process.clock
        for row in ticks:
            frame.words[Slot.TICKS] = row.ctypes.data
            self._run(frame, inputs)
        nanoseconds = np.diff(ticks[1:] @ np.array([10**9, 1]), axis=1)
        return list(map(float, np.median(nanoseconds, axis=0) * 1e-9))


# An array's data pointer is the first field of its object in NumPy's stable ABI. Reading it there
# takes a tenth of the time of `array.ctypes.data`, which would double the cost of a small run.
_DATA_OFFSET = object.__basicsize__
_data_pointer = ctypes.c_size_t.from_address
_FIRST_INPUT = Slot.FIRST_INPUT.value
