"""The hooks of the llvm plugin. LLVM itself is loaded only when one of them needs it."""

from __future__ import annotations

import core_compiler as cc

from .options import LlvmOptions

CORE_API = (2, 2)

_TAGS = {
    "default": "llvm",
    "raspberry-pi/4b-aarch64": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -num-cores=4",
    "raspberry-pi/5-aarch64": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76 -num-cores=4",
    "aws/cpu/graviton3": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1",
}


def describe(options: LlvmOptions) -> cc.Machine:
    from .toolchain import Toolchain

    return Toolchain.of(options).machine(options.num_cores)


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary = "x86-64, Arm, RISC-V and WebAssembly, through LLVM"
    return [
        cc.TargetKind("llvm", ("cpu",), LlvmOptions, describe, ("arm_cpu",), _TAGS, summary, runs_loops=True)
    ]


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    from .intrinsics import INTRINSICS

    return INTRINSICS


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != "llvm":
        return None
    from .export import ExportingCodegen

    generator = ExportingCodegen()
    generator.may_reject = False  # though another plugin's subclass may
    return generator


@cc.hookimpl
def device(key: str, target: cc.Target, remote: str | None) -> cc.Device | None:
    if key != "llvm":
        return None
    from .toolchain import Toolchain

    if remote or Toolchain.of(target.options).arch != Toolchain.host().arch:
        from .remote import LlvmRemoteDevice

        return LlvmRemoteDevice(target, remote)
    from .device import HostDevice

    return HostDevice()
