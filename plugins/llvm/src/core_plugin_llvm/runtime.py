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


def runtime_source(toolchain: Toolchain, *, alone: bool = False) -> str:
    """The LLVM IR of the runtime. Unless it works `alone`, it needs threads, atomics and a heap."""
    threads = "windows" if "-windows" in toolchain.triple else "posix"
    cores = "big_cores" if "-android" in toolchain.triple else "any_cores"
    parts = ["alone"] if alone else ["pool", threads, cores]
    return "\n".join(native(part, toolchain) for part in ("runtime", *parts))


def native(name: str, toolchain: Toolchain) -> str:
    """One of the files of LLVM IR, with the words in capitals filled in."""
    narrow = toolchain.word_bits == 32
    blanks = {
        "WORD": f"i{toolchain.word_bits}",
        "BYTES": str(toolchain.word_bits // 8),
        "PAUSE": toolchain.architecture.pause,
        "WIDEN": "zext" if narrow else "bitcast",
        "NARROW": "trunc" if narrow else "bitcast",
    }
    text = files(__package__).joinpath(f"native/{name}.ll").read_text()
    return re.sub("|".join(blanks), lambda word: blanks[word[0]], text)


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


def c_string(text: str) -> str:
    """The type and the value of a constant that holds a text."""
    return byte_array(text.encode(errors="replace").replace(b"\0", b"?") + b"\0")


def byte_array(data: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'[{len(data)} x i8] c"{escaped}"'
