"""The hardware, and the hooks. Each imports what it needs when called, so that listing targets stays quick."""

from __future__ import annotations

import core_compiler as cc

CORE_API = (2, 2)
NAME = "{{ cookiecutter.name }}"

# The SDK's schedule tiles to whatever this says, and the verifier holds every kernel to it.
MACHINE = cc.Machine(
    name=NAME,
    scratchpads={"sums": 32 << 10, "pixels": 64 << 10, "weights": 64 << 10},
    dma=cc.Dma(axes=3),
    matrix_unit=cc.MatrixUnit(
        rows=4, columns=16, depth=16, scratchpads=("sums", "pixels", "weights"), left=("int8", "uint8")
    ),
)


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    # These options bring `-host`, which runs every op that the accelerator does not take.
    summary = "an accelerator for quantised layers, beside a host"
    return [cc.TargetKind(NAME, (), cc.AcceleratorOptions, lambda _: MACHINE, summary=summary)]


@cc.hookimpl
def offloads() -> list[cc.Offload]:
    from .layers import take

    return [cc.Offload(NAME, take)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .layers import STRATEGY

    return [STRATEGY]


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != NAME:
        return None
    from core_sdk import npu

    from .backend import encode

    return npu.CommandCodegen(encode)


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    if key != NAME:
        return None
    from core_sdk import npu

    from .backend import Driver

    return npu.DriverDevice(Driver)
