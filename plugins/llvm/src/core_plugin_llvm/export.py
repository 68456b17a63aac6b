"""A whole model as one object file, with its C API."""

from __future__ import annotations

from collections.abc import Sequence

import core_compiler as cc
from core_compiler import ir
from core_sdk.export import Exportable, Library, weights_header

from .api import api_source, block_bytes, internal
from .codegen import LlvmCodegen


class ExportingCodegen(LlvmCodegen, Exportable):
    """The code generator of the llvm target."""

    companion: str | None = None
    """If the kernels call code that keeps state for each model, what begins the names of its functions:

        const char *NAME_open(void *model, int threads);                  gives a problem, or NULL
        const char *NAME_guard(void *model, void (*steps)(void *model));  calls steps; gives the same
        void NAME_close(void *model);
    """

    def export(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target, name: str) -> Library:
        toolchain, info = self.toolchain(target), self.info(kernels, target)
        info["companion"] = self.companion
        source = internal(self.module(kernels, target))
        header = weights_header(plan, source)
        code = toolchain.compile(source + api_source(name, plan, info, header, toolchain))
        arena = block_bytes(plan, info, toolchain) if toolchain.is_microcontroller else None
        threads, alignment = info["threads"], info.get("alignment")
        return Library(toolchain.triple, code, header, threads, alignment, arena_bytes=arena)
