"""An export with the bridge, linked against the library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import core_compiler as cc
from core_compiler import ir
from core_plugin_llvm import ExportingCodegen
from core_sdk.export import Library

from .installation import Installation


class AclCodegen(ExportingCodegen):
    companion = "core_acl"

    def export(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target, name: str) -> Library:
        found = Installation.of(target.options)
        needs = f"The device needs Arm Compute Library {found.version}, as {found.library.name}."
        return replace(
            super().export(kernels, plan, target, name),
            linker=found.compiler,
            objects={f"{name}_bridge.o": found.bridge},
            flags=found.flags,
            notes=(needs,) if found.sysroot else (),
        )
