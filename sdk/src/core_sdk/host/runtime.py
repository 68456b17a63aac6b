"""The native runtime of every CPU target, and the tables of pointer-sized words that drive it.

`core_run(frame)` runs a whole model. The frame holds the words named by `Slot`, and then the
address of each input and output. `core_pool_open(threads)` and `core_pool_close(pool)` manage the
threads. The same code serves this process, an exported library and a remote runner.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from enum import IntEnum
from importlib.resources import files
from itertools import accumulate

import core_compiler as cc

_WORTH_SHARING = 4000
"""Statements that a kernel must run before other threads save more than their handshake costs."""
_BRIEF = 10**8
"""Statements that take well under a second."""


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


def native_source(name: str, word_bits: int, pause: str, *packages: str) -> str:
    """`native/NAME.ll`, from one of `packages` or else from here, with the words in capitals filled in."""
    narrow = word_bits == 32
    blanks = {
        "WORD": f"i{word_bits}",
        "BYTES": str(word_bits // 8),
        "PAUSE": pause,
        "WIDEN": "zext" if narrow else "bitcast",
        "NARROW": "trunc" if narrow else "bitcast",
    }
    paths = (files(package) / "native" / f"{name}.ll" for package in (*packages, __package__))
    text = next(path for path in paths if path.is_file()).read_text()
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

    jumps = {x.first - 1: (x.flag, False, x.stop) for x in plan.loops}
    jumps |= {x.stop - 1: (x.flag, True, x.first) for x in plan.loops}
    starts = [0, *accumulate(4 + 2 * len(x.args) + 5 * (n in jumps) for n, x in enumerate(plan.steps))]
    words: list[int | str] = []
    for number, step in enumerate(plan.steps):
        refs = [word for ref in step.args for word in place(ref)]
        if number in jumps:
            flag, taken, target = jumps[number]
            refs += [*place(flag), int(taken), target, starts[target]]
        marks = (step.tasks > 1 and step.kernel not in unshared) + 2 * (number in jumps)
        words += [step.kernel, step.tasks, marks, len(refs), *refs]
    return words


def serial_kernels(kernels: Sequence[cc.ir.Kernel]) -> list[str]:
    """The names of those with too little work to share between threads."""
    return [x.name for x in kernels if x.tasks * _work(x.body, _WORTH_SHARING) < _WORTH_SHARING]


def is_brief(kernels: Sequence[cc.ir.Kernel], plan: cc.Plan) -> bool:
    """Whether a run is sure to end too soon for Ctrl-C to matter: "brief", in an artifact's `info`."""
    bodies = {kernel.name: kernel.body for kernel in kernels}
    work = (x.tasks * _work(bodies[x.kernel], _BRIEF / max(x.tasks, 1)) for x in plan.steps)
    return not plan.loops and all(total < _BRIEF for total in accumulate(work))


def _work(block: list[cc.ir.Stmt], enough: float) -> float:
    """Roughly how many statements a block runs, counting a long one as several, up to `enough`."""
    ir, total = cc.ir, 0.0
    for stmt in block:
        if isinstance(stmt, ir.For):
            turns = max((stmt.stop - stmt.start).hi, 1)
            total += _work(stmt.body, enough / turns) * turns
        elif isinstance(stmt, ir.If):
            total += max(_work(branch, enough) for branch in stmt.blocks)
        elif isinstance(stmt, ir.Store):
            total += 1 + sum(x.dtype.is_float for x in ir.walk(stmt.value))
        else:
            total += math.inf if isinstance(stmt, ir.Effect) else 1
        if total >= enough:
            break
    return total
