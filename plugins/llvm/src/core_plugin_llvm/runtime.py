"""The native runtime, and the tables of pointer-sized words that drive it.

`core_run(frame)` runs a whole model. The frame holds the words named by `Slot`, and then the
address of each input and output. `core_pool_open(threads)` and `core_pool_close(pool)` manage the
threads. The same code serves this process, an exported library and a remote runner.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from importlib.resources import files

import core_compiler as cc

from .toolchain import Toolchain

_PAUSES = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.hint(i32 1)"}


class Slot(IntEnum):
    """The words of a frame."""

    POOL = 0
    """Or null, to run on the calling thread alone."""
    STEPS = 1
    STEP_COUNT = 2
    """Another thread may set it to 0, which ends the run once the chunks under way are done."""
    SCRATCH = 3
    """`SCRATCH_STRIDE` bytes for each thread of the pool, aligned like the arena."""
    SCRATCH_STRIDE = 4
    CLOCK = 5
    """Null, or a function `void clock(void *ticks, word n)` to call around the steps."""
    TICKS = 6
    ARENA = 7
    CONSTANTS = 8
    FIRST_INPUT = 9


def runtime_source(toolchain: Toolchain) -> str:
    """The LLVM IR of the runtime. It needs pthreads, `sched_yield`, `calloc` and `free`."""
    narrow = toolchain.word_bits == 32
    blanks = {
        "WORD": f"i{toolchain.word_bits}",
        "BYTES": str(toolchain.word_bits // 8),
        "PAUSE": _PAUSES.get(toolchain.arch, ""),
        "WIDEN": "zext" if narrow else "bitcast",
        "NARROW": "trunc" if narrow else "bitcast",
    }
    return re.sub(
        "|".join(blanks), lambda word: blanks[word[0]], files(__package__).joinpath("runtime.ll").read_text()
    )


def step_table(plan: cc.Plan, serial: Sequence[str], constant_offsets: Sequence[int]) -> list[int | str]:
    """The words of the steps. A string stands for the address of the kernel of that name."""
    unshared = set(serial)

    def place(ref: cc.Ref) -> tuple[int, int]:
        match ref.space:
            case "arena":
                return Slot.ARENA.value, ref.at
            case "constant":
                return Slot.CONSTANTS.value, constant_offsets[ref.at]
        return Slot.FIRST_INPUT + ref.at + len(plan.inputs) * (ref.space == "output"), 0

    words: list[int | str] = []
    for step in plan.steps:
        refs = [word for ref in step.args for word in place(ref)]
        words += [
            step.kernel,
            step.tasks,
            int(step.tasks > 1 and step.kernel not in unshared),
            len(refs),
            *refs,
        ]
    return words
