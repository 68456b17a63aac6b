"""The hooks of the hexagon plugin."""

from __future__ import annotations

import core_compiler as cc

from .target import HexagonOptions, describe

CORE_API = (2, 2)

_TAGS = {f"qcom/hexagon-v{n}": f"hexagon -mcpu=hexagonv{n}" for n in (66, 68, 69, 73, 75, 79, 81)}


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary = "Qualcomm Hexagon DSPs with HVX, emulated here"
    return [cc.TargetKind("hexagon", ("cpu",), HexagonOptions, describe, (), _TAGS, summary, runs_loops=True)]


@cc.hookimpl
def passes() -> list[cc.Pass]:
    from .fixedpoint import use_fixed_point
    from .pixels import pad_pixels

    return [
        cc.Pass("fixedpoint.hexagon", "lower", use_fixed_point, key="hexagon", priority=1),
        cc.Pass("pixels.hexagon", "lower", pad_pixels, key="hexagon", priority=1),
    ]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .schedules import STRATEGIES

    return STRATEGIES


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    from .schedules import INTRINSICS

    return INTRINSICS


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != "hexagon":
        return None
    from .codegen import HexagonCodegen

    return HexagonCodegen()


@cc.hookimpl
def device(key: str, target: cc.Target, remote: str | None) -> cc.Device | None:
    if key != "hexagon":
        return None
    from .device import HexagonDevice

    return HexagonDevice(target, remote)
