"""The hooks of the vta plugin, and the machine that it describes."""

from __future__ import annotations

import core_compiler as cc

CORE_API = (2, 2)

MACHINE = cc.Machine(
    name="VTA 1x16x16",
    scratchpads={"accumulators": 128 << 10, "inputs": 32 << 10, "weights": 256 << 10},
    dma=cc.Dma(axes=2, granule=16, max_stride=65535 * 16, pads=False),  # It pads, but only with zeros.
    matrix_unit=cc.MatrixUnit(1, 16, 16, ("accumulators", "inputs", "weights")),
    max_buffer_bytes=32 << 20,  # VTA_MAX_XFER
)


class VtaOptions(cc.AcceleratorOptions):
    driver: str | None = None
    """A shared library with the functions of VTA's driver.h. Without one, a simulator of our own."""


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary = "Apache's VTA for 8-bit products, beside a host"
    return [cc.TargetKind("vta", (), VtaOptions, lambda _: MACHINE, summary=summary)]


@cc.hookimpl
def offloads() -> list[cc.Offload]:
    from .products import take

    return [cc.Offload("vta", take)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .products import PARTS, SCHEDULE

    return [cc.Strategy(PARTS.name, "vta", SCHEDULE)]


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != "vta":
        return None
    from core_sdk import npu

    from .assembler import assemble

    return npu.CommandCodegen(assemble)


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    if key != "vta":
        return None
    from core_sdk import npu

    from .library import Library
    from .simulator import Simulator

    assert isinstance(target.options, VtaOptions)
    path = target.options.driver
    return npu.DriverDevice(Simulator if path is None else lambda: Library(path))
