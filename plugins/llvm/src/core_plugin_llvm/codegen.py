"""Kernels to one object file."""

from collections.abc import Sequence
from typing import Any

import core_compiler as cc
from core_compiler import ir
from core_sdk import host

from .emitter import Emitter
from .options import LlvmOptions
from .runtime import OBJECT as OBJECT
from .toolchain import Toolchain

_NEVER_GENERATED = (
    "aes", "clflushopt", "clwb", "clzero", "cldemote", "enqcmd", "fsgsbase", "hreset", "invpcid", "kl",
    "lwp", "movdir", "mwaitx", "pconfig", "pku", "ptwrite", "rdpid", "rdpru", "rdrnd", "rdseed", "rtm",
    "serialize", "sgx", "sha", "shstk", "tsxldtrk", "uintr", "vaes", "waitpkg", "wbnoinvd", "widekl",
    "xsave", "amx", "avx512vp2intersect", "crypto", "pclmul", "vpclmulqdq",
)  # fmt: skip
"""Features for which no kernel has a use, so that a CPU without them can still load a module."""


class LlvmCodegen(cc.Codegen):
    """The artifact's `info` has the "triple" and "arch", the "features" that the code may use, the
    "threads" asked for (or None), the "scratch" bytes for each thread, and the "serial" kernels.
    """

    def emitter(self, kernel: ir.Kernel, toolchain: Toolchain) -> Emitter:
        return Emitter(kernel, toolchain)

    def toolchain(self, target: cc.Target) -> Toolchain:
        return Toolchain.of(target.options)

    def module(self, kernels: Sequence[ir.Kernel], target: cc.Target) -> str:
        """The LLVM IR of the kernels."""
        emitters = [self.emitter(kernel, self.toolchain(target)) for kernel in kernels]
        functions = [emitter.function() for emitter in emitters]
        declarations = dict.fromkeys(text for emitter in emitters for text in emitter.declarations)
        return "\n".join([*declarations, *functions])

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return self.module([kernel], target)

    def info(self, kernels: Sequence[ir.Kernel], target: cc.Target) -> dict[str, Any]:
        toolchain, options = self.toolchain(target), target.options
        threads = options.num_cores if isinstance(options, LlvmOptions) else None
        return {
            "triple": toolchain.triple,
            "arch": toolchain.arch,
            "features": sorted(name for name in toolchain.features if not name.startswith(_NEVER_GENERATED)),
            "threads": threads if toolchain.has_threads else 1,
            "scratch": max((kernel.allocated_bytes("local") for kernel in kernels), default=0),
            "serial": host.serial_kernels(kernels),
        }

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        code = self.toolchain(target).compile(self.module(kernels, target))
        return cc.Artifact(
            {OBJECT: code}, self.info(kernels, target) | {"brief": host.is_brief(kernels, plan)}
        )
