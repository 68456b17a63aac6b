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

    def export(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target, name: str) -> Library:
        toolchain, info = self.toolchain(target), self.info(kernels, target)
        source = internal(self.module(kernels, target))
        header = weights_header(plan, source)
        code = toolchain.compile(source + api_source(name, plan, info, header, toolchain))
        arena = block_bytes(plan, info, toolchain) if toolchain.is_microcontroller else None
        threads, alignment = info["threads"], info.get("alignment")
        return Library(toolchain.triple, code, header, threads, alignment, arena_bytes=arena)
