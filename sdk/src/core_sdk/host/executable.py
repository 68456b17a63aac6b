"""Runs a program in this process, on the native runtime, whoever compiled its kernels."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import core_compiler as cc

from .runtime import Slot

_CLOCK = """
declare i32 @clock_gettime(i32, ptr)
define void @core_clock(ptr %ticks, i64 %n) nounwind {{
  %time = getelementptr [2 x i64], ptr %ticks, i64 %n
  call i32 @clock_gettime(i32 {clock}, ptr %time)
  ret void
}}
"""

_BRIEF_SECONDS = 1

_Outputs: TypeAlias = "Sequence[tuple[cc.Shape, np.dtype[Any]]]"


class Runtime:
    """The runtime's code in this process, and a pool of threads for each size that has been used."""

    SYMBOLS = ("core_run", "core_pool_open", "core_clock")

    def __init__(self, address_of: Callable[[str], int]) -> None:
        self.address_of = address_of
        """Held, because the code lives as long as it does."""
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of("core_run"))
        self.clock = address_of("core_clock")
        self.pools = _Pools(ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(address_of("core_pool_open")))
        cc.after_fork(self.pools.clear)  # their threads stay behind

    @staticmethod
    def clock_source() -> str:
        """The LLVM IR of `core_clock`, to compile with the rest."""
        return _CLOCK.format(clock=time.CLOCK_MONOTONIC)


class _Pools(dict[int, int]):
    def __init__(self, open_pool: Callable[[int], int]) -> None:
        self._open, self._lock = open_pool, cc.Lock()

    def __missing__(self, threads: int) -> int:
        with self._lock:
            if threads not in self:
                self[threads] = self._open(threads) if threads > 1 else 0
            return self[threads]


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


class NativeExecutable(cc.Executable):
    """One native call for each run, without the GIL. Concurrent runs get a frame each.

    Python cannot raise KeyboardInterrupt during a native call. So until runs are known to be brief,
    that call is made by another thread, for which the caller waits.
    """

    def __init__(self, program: cc.Program, runtime: Runtime, steps: Sequence[int], threads: int) -> None:
        """`steps` is a `step_table` with addresses for its kernels and for its constants' offsets."""
        self.program, self.threads, self._runtime = program, threads, runtime
        self._outputs = [(spec.shape, spec.dtype.numpy) for spec in program.plan.outputs]
        self._table = np.array(steps, np.uintp)
        self._frames: list[_Frame] = []
        self._input_bytes = sum(spec.nbytes for spec in program.plan.inputs) or 1
        self._brief_load = 1.0 if program.artifact.info.get("brief") else -1.0

    def _new_frame(self) -> _Frame:
        program = self.program
        try:
            return _Frame(program.plan, self._table, program.artifact.info.get("scratch", 0), self.threads)
        except MemoryError:
            raise _no_room(program.plan) from None

    def run(self, inputs: Sequence[cc.Array]) -> list[cc.Array]:
        return self._run_on_a_frame(inputs, self._outputs, 1)

    def run_live(
        self, plan: cc.Plan, inputs: Sequence[cc.Array], shapes: Sequence[cc.Shape]
    ) -> list[cc.Array]:
        outputs = [(shape, dtype) for shape, (_, dtype) in zip(shapes, self._outputs, strict=True)]
        return self._run_on_a_frame(inputs, outputs, sum(x.nbytes for x in inputs) / self._input_bytes)

    def _run_on_a_frame(self, inputs: Sequence[cc.Array], wanted: _Outputs, load: float) -> list[cc.Array]:
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()
        outputs = self._run(frame, inputs, wanted, load)
        self._frames.append(frame)
        return outputs

    def _run(
        self, frame: _Frame, inputs: Sequence[cc.Array], wanted: _Outputs, load: float
    ) -> list[cc.Array]:
        """`load` is the inputs' size, as a share of the most that they can be."""
        try:
            outputs = [np.empty(shape, dtype) for shape, dtype in wanted]
        except MemoryError:
            raise _no_room(self.program.plan) from None
        words, slot = frame.words, _FIRST_INPUT
        words[0] = self._runtime.pools[self.threads]
        for array in (*inputs, *outputs):
            words[slot] = _data_pointer(id(array) + _DATA_OFFSET).value
            slot += 1
        if load <= self._brief_load:
            self._runtime.run(frame.address)
        else:
            self._run_interruptibly(frame, [*inputs, *outputs], load)
        return outputs

    def _run_interruptibly(self, frame: _Frame, arrays: Sequence[cc.Array], load: float) -> None:
        def work(_kept_alive: object) -> None:
            start = time.perf_counter()
            self._runtime.run(frame.address)
            if frame.words[Slot.STEP_COUNT] and not any(loop.endless for loop in self.program.plan.loops):
                # Time may grow as the square of the load, as attention's does.
                self._brief_load = load * (_BRIEF_SECONDS / (time.perf_counter() - start + 1e-9)) ** 0.5

        thread = threading.Thread(target=work, args=[arrays], daemon=True)
        try:
            thread.start()
            thread.join()
        except BaseException:
            frame.words[Slot.STEP_COUNT] = 0
            raise

    def profile(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        if self.program.plan.loops:
            raise cc.TargetError("the kernels of a program that has loops cannot be timed one by one")
        frame = self._new_frame()
        ticks = np.zeros((repeats + 1, len(self.program.plan.steps) + 1, 2), np.int64)
        frame.words[Slot.CLOCK] = self._runtime.clock
        for row in ticks:
            frame.words[Slot.TICKS] = row.ctypes.data
            self._run(frame, inputs, self._outputs, 1)
        nanoseconds = np.diff(ticks[1:] @ np.array([10**9, 1]), axis=1)
        return list(map(float, np.median(nanoseconds, axis=0) * 1e-9))


# An array's data pointer is the first field of its object in NumPy's stable ABI. Reading it there
# takes a tenth of the time of `array.ctypes.data`, which would double the cost of a small run.
_DATA_OFFSET = object.__basicsize__
_data_pointer = ctypes.c_size_t.from_address
_FIRST_INPUT = Slot.FIRST_INPUT.value
