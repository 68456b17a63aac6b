"""The hooks. Each imports what it needs when it is called, so that listing targets stays quick."""

from __future__ import annotations

import core_compiler as cc
from core_plugin_llvm.options import LlvmOptions
from core_plugin_llvm.plugin import describe

CORE_API = (1, 1)
NAME = "{{ cookiecutter.name }}"


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    # The keys "llvm" and "cpu" bring the code generator, the device and every other schedule.
    # `llvm -device={{ cookiecutter.name }}` has the same keys, and so means the same.
    summary = "a CPU with a multiply-accumulate unit of its own"
    return [cc.TargetKind(NAME, ("llvm", "cpu"), LlvmOptions, describe, summary=summary)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .matmul import check, matmul

    return [cc.Strategy("matmul", NAME, matmul, check=check)]


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    from .matmul import MAC

    return [MAC]
