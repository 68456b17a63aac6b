"""The hooks. NVRTC and the driver are loaded only when they are needed."""

from __future__ import annotations

import core_compiler as cc

from .target import KIND

CORE_API = (2, 2)


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    return [KIND]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from . import attention, contraction, winograd

    return [*contraction.STRATEGIES, *winograd.STRATEGIES, *attention.STRATEGIES]


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    from .intrinsics import await_inputs, shuffle_xor

    return [await_inputs, shuffle_xor]


@cc.hookimpl
def passes() -> list[cc.Pass]:
    from .passes import PASSES

    return PASSES


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != "cuda":
        return None
    from .codegen import CudaCodegen

    return CudaCodegen()


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    if key != "cuda":
        return None
    from .device import CudaDevice

    return CudaDevice(getattr(target.options, "gpu", 0))
