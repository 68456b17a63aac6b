"""The llvm plugin's code generator, with Hexagon's toolchain and emitters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from typing import Any

import core_compiler as cc
from core_compiler import ir
from core_plugin_llvm import Emitter, ExportingCodegen, Toolchain
from core_sdk.export import Library

from .emitter import HvxEmitter, ScalarEmitter
from .limits import is_wide, obstacle
from .scalarise import scalarise
from .target import VECTOR_BYTES, HexagonOptions


class _Toolchain(Toolchain):
    @cached_property
    def features(self) -> frozenset[str]:
        """LLVM aborts if asked to list Hexagon's, but the attributes spell them all out."""
        return frozenset(name[1:] for name in self.attributes if name.startswith("+"))


class HexagonCodegen(ExportingCodegen):
    def toolchain(self, target: cc.Target) -> Toolchain:
        options = target.options
        if not isinstance(options, HexagonOptions):
            raise cc.TargetError("a target with the key hexagon must have HexagonOptions")
        return _Toolchain("hexagon-unknown-linux-musl", options.mcpu, options.attributes)

    def emitter(self, kernel: ir.Kernel, toolchain: Toolchain) -> Emitter:
        if "hvx" not in toolchain.features or not is_wide(kernel):
            return ScalarEmitter(scalarise(kernel), toolchain)
        if reason := obstacle(kernel, toolchain.features):
            raise cc.KernelRejectedError(kernel.name, reason)
        return HvxEmitter(kernel, toolchain)

    def info(self, kernels: Sequence[ir.Kernel], target: cc.Target) -> dict[str, Any]:
        return super().info(kernels, target) | {"threads": 1, "alignment": VECTOR_BYTES}

    def export(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target, name: str) -> Library:
        """Nothing is linked: the libraries that belong with the object are Qualcomm's."""
        options, folder = target.options, files(__package__) / "fastrpc"
        assert isinstance(options, HexagonOptions)
        templates = {
            f"{name}_fastrpc/{x.name.removesuffix('.j2').replace('model', name)}": x.read_text()
            for x in folder.iterdir()
        }
        return replace(
            super().export(kernels, plan, target, name),
            link=False,
            templates=templates,
            blanks={"version": options.version, "hvx": bool(options.features)},
            notes=(f"For a phone, run make in {name}_fastrpc, with Qualcomm's Hexagon SDK and the NDK.",),
        )
