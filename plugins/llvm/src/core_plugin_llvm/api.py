"""The C API of one model as LLVM IR: the runtime, the table of steps, and four functions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from string import Template
from typing import Any

import core_compiler as cc
from core_sdk.host import Slot, step_table

from .probes import cpu_check
from .runtime import byte_array, c_string, native, runtime_source
from .toolchain import Toolchain

_MESSAGES = {
    "damaged": "the weights are damaged, or belong to another export",
    "misaligned": "the weights must lie at a multiple of 128 bytes",
    "askew": "an input or an output is not aligned as the header says",
    "exhausted": "there is not enough memory",
    "cramped": "the arena is smaller than the header says",
}
_COMPANION = """
declare ptr @{0}_open(ptr, i32)
declare ptr @{0}_guard(ptr, ptr)
declare void @{0}_close(ptr)
"""
_NOBODY = """
define internal ptr @api.nobody_open(ptr %frame, i32 %threads) alwaysinline { ret ptr null }
define internal void @api.nobody_close(ptr %frame) alwaysinline { ret void }
define internal ptr @api.nobody_guard(ptr %frame, ptr %steps) alwaysinline {
  call void %steps(ptr %frame)
  ret ptr null
}
"""


def api_source(name: str, plan: cc.Plan, info: Mapping[str, Any], header: bytes, toolchain: Toolchain) -> str:
    """Defines the functions of model.h. The kernels must be declared or defined too."""
    word, size = f"i{toolchain.word_bits}", toolchain.word_bits // 8
    offsets = cc.constant_offsets(plan.constants)
    table = [
        f"ptr @{x}" if isinstance(x, str) else f"ptr inttoptr ({word} {x} to ptr)"
        for x in step_table(plan, info["serial"], offsets)
    ]
    messages = [f"ptr @api.check.{n}" for n in range(len(plan.checks))]
    data = [
        f"@api.steps = private constant [{len(table)} x ptr] [{', '.join(table)}]",
        f"@api.header = private constant {byte_array(header)}",
        f"@api.checks = private constant [{len(messages)} x ptr] [{', '.join(messages)}]",
        *(f"@api.check.{n} = private constant {c_string(text)}" for n, text in enumerate(plan.checks)),
    ]
    layout, alone = _layout(plan, info, size), info["threads"] == 1
    fixed_bytes, scratch = layout["fixed_bytes"], layout["scratch_bytes"]
    huge = "-linux" in toolchain.triple and size == 8 and fixed_bytes >= 4 << 20
    room = (2**toolchain.word_bits - 1 - fixed_bytes) // max(scratch, 1)
    blanks = {
        "name": name,
        "public": "dllexport" if "-windows" in toolchain.triple else "",
        "advise": f"call void @advise(ptr %block, {word} %bytes)" if huge else "",
        "companion": info.get("companion") or "api.nobody",
        "checks": len(plan.checks),
        "steps": len(plan.steps),
        "weights_bytes": len(header) + offsets[-1],
        "alignment_mask": info.get("alignment", 1) - 1,
        "max_threads": 1 if alone else min(1024, room),
        "arguments": "\n  ".join(_arguments(plan, word)),
        **layout,
        **{key: c_string(text) for key, text in _MESSAGES.items()},
        **{slot.name: slot.value for slot in Slot},
    }
    data.append(_COMPANION.format(info["companion"]) if info.get("companion") else _NOBODY)
    parts = ("api", "arena" if toolchain.is_microcontroller else "heap")
    functions = [Template(native(part, toolchain)).substitute(blanks) for part in parts]
    runtime = internal(runtime_source(toolchain, alone=alone))
    return "\n".join([runtime, *data, *functions, cpu_check(toolchain, info["features"])])


def block_bytes(plan: cc.Plan, info: Mapping[str, Any], toolchain: Toolchain) -> int:
    """All the memory that a model needs on one thread."""
    return _layout(plan, info, toolchain.word_bits // 8)["total_bytes"]


def _layout(plan: cc.Plan, info: Mapping[str, Any], word_bytes: int) -> dict[str, int]:
    frame_words = Slot.FIRST_INPUT + len(plan.inputs) + len(plan.outputs)
    arena_at = cc.aligned((1 + frame_words) * word_bytes + len(plan.checks))
    fixed_bytes, scratch = 127 + arena_at + cc.aligned(plan.arena_bytes), cc.aligned(info["scratch"])
    return {
        "frame_words": frame_words,
        "arena_at": arena_at,
        "arena_bytes": cc.aligned(plan.arena_bytes),
        "scratch_bytes": scratch,
        "fixed_bytes": fixed_bytes,
        "total_bytes": fixed_bytes + scratch,
    }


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
