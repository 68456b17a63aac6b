"""The hooks of the acl plugin. What the library does not take, it inherits from llvm."""

from __future__ import annotations

from dataclasses import replace

import core_compiler as cc

from .options import AclOptions

CORE_API = (2, 2)


def describe(options: AclOptions) -> cc.Machine:
    from core_plugin_llvm import Toolchain

    from .installation import Installation

    machine = Toolchain.of(options).machine(options.num_cores)
    return replace(
        machine,
        name=f"{machine.name}, Arm Compute Library {Installation.of(options).version}",
        features=machine.features | {"fixed-point-requantisation"},
    )


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary = "64-bit Arm CPUs, with layers offloaded to Arm Compute Library"
    return [
        cc.TargetKind(
            "acl", ("llvm", "cpu"), AclOptions, describe, ("arm_cpu",), {}, summary, runs_loops=True
        )
    ]


@cc.hookimpl
def offloads() -> list[cc.Offload]:
    from .offload import take

    return [cc.Offload("acl", take)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .strategies import STRATEGIES

    return STRATEGIES


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != "acl":
        return None
    from .export import AclCodegen

    return AclCodegen()


@cc.hookimpl
def device(key: str, target: cc.Target, remote: str | None) -> cc.Device | None:
    if key != "acl":
        return None
    from .device import AclDevice

    return AclDevice(target, remote)
