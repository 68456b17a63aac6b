"""The C API of one model as LLVM IR: the runtime, the table of steps, and four functions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

import core_compiler as cc
from core_compiler import ceil_div

from .runtime import Slot, runtime_source, step_table
from .toolchain import Toolchain

_MESSAGES = {
    "damaged": "the weights are damaged, or belong to another export",
    "misaligned": "the weights must lie at a multiple of 128 bytes",
    "askew": "an input or an output is not aligned as the header says",
    "exhausted": "there is not enough memory",
}


def api_source(name: str, plan: cc.Plan, info: Mapping[str, Any], header: bytes, toolchain: Toolchain) -> str:
    """Defines `name`_open, _run, _trace and _close. The kernels must be declared or defined too."""
    word, size = f"i{toolchain.word_bits}", toolchain.word_bits // 8
    offsets = cc.constant_offsets(plan.constants)
    table = [
        f"ptr @{x}" if isinstance(x, str) else f"ptr inttoptr ({word} {x} to ptr)"
        for x in step_table(plan, info["serial"], offsets)
    ]
    messages = [f"ptr @api.check.{n}" for n in range(len(plan.checks))]
    data = [
        f"@api.steps = private constant [{len(table)} x ptr] [{', '.join(table)}]",
        f"@api.header = private constant {_string(header)}",
        f"@api.checks = private constant [{len(messages)} x ptr] [{', '.join(messages)}]",
        *(f"@api.check.{n} = private constant {_text(text)}" for n, text in enumerate(plan.checks)),
    ]
    frame_words = Slot.FIRST_INPUT + len(plan.inputs) + len(plan.outputs)
    arena_at = _aligned((1 + frame_words) * size + len(plan.checks))
    fixed_bytes, scratch = 127 + arena_at + _aligned(plan.arena_bytes), _aligned(info["scratch"])
    runtime, alone = internal(runtime_source(toolchain)), info["threads"] == 1
    if alone:  # it then has no use for the system's threads, and a bare device may have none
        threading = r"^declare (i32 @(?:pthread|sched)_.*)"
        runtime = re.sub(threading, r"define internal \1 { ret i32 0 }", runtime, flags=re.MULTILINE)
    huge = "-linux" in toolchain.triple and size == 8 and fixed_bytes >= 4 << 20
    blanks = {
        "advise": f"call void @advise(ptr %block, {word} %bytes)" if huge else "",
        "name": name,
        "word": word,
        "widen": "zext" if size == 8 else "bitcast",
        "frame_words": frame_words,
        "checks": len(plan.checks),
        "steps": len(plan.steps),
        "weights_bytes": len(header) + offsets[-1],
        "arena_at": arena_at,
        "arena_bytes": _aligned(plan.arena_bytes),
        "scratch_bytes": scratch,
        "fixed_bytes": fixed_bytes,
        "alignment_mask": info.get("alignment", 1) - 1,
        "max_threads": 1
        if alone
        else min(1024, (2**toolchain.word_bits - 1 - fixed_bytes) // max(scratch, 1)),
        "arguments": "\n  ".join(_arguments(plan, word)),
        **{key: _text(text) for key, text in _MESSAGES.items()},
        **{slot.name: slot.value for slot in Slot},
    }
    functions = Template(files(__package__).joinpath("api.ll").read_text()).substitute(blanks)
    return "\n".join([runtime, *data, functions])


def internal(source: str) -> str:
    """The same functions, hidden from the linker, so that several models can share a program."""
    return re.sub(r"^define (?!internal|private)", "define internal ", source, flags=re.MULTILINE)


def _arguments(plan: cc.Plan, word: str) -> list[str]:
    """Instructions that put the address of each input, output and check in the frame.

    They leave the union of the caller's addresses in %bits.
    """
    given = [("inputs", n) for n in range(len(plan.inputs))]
    given += [("outputs", n) for n in range(len(plan.outputs) - len(plan.checks))]
    lines, bits = [], "0"
    for slot, (array, n) in enumerate(given, Slot.FIRST_INPUT.value):
        operands = f"ptr %model, i32 {slot}, ptr %{array}, i32 {n}, {word} {bits}"
        bits = f"%bits.{slot}"
        lines.append(f"{bits} = call {word} @pass({operands})")
    lines.append(f"%bits = or {word} {bits}, 0")
    for n in range(len(plan.checks)):
        lines += [
            f"%flag.{n} = getelementptr i8, ptr %flags, i32 {n}",
            f"call void @set(ptr %model, i32 {Slot.FIRST_INPUT + len(given) + n}, ptr %flag.{n})",
        ]
    return lines


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, 128) * 128


def _text(text: str) -> str:
    return _string(text.encode(errors="replace").replace(b"\0", b"?") + b"\0")


def _string(data: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'[{len(data)} x i8] c"{escaped}"'
