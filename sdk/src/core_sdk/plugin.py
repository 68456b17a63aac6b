"""The SDK's own hooks. It registers itself as any other plugin does."""

from __future__ import annotations

import core_compiler as cc

CORE_API = (2, 2)


@cc.hookimpl
def targets() -> list[cc.KnownTarget]:
    names = ("llvm", "opencl", "cuda", "hexagon", "acl", "vta", "webgpu")
    known = [cc.KnownTarget(name, f"core-plugin-{name}") for name in names]
    return [*known, cc.KnownTarget("default", "core-plugin-llvm")]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from . import cpu, gpu

    return [*cpu.STRATEGIES, *gpu.STRATEGIES]


@cc.hookimpl
def passes() -> list[cc.Pass]:
    from . import cpu
    from .algebra import exactness, suppression
    from .passes import PASSES

    return [*PASSES, *cpu.PASSES, *exactness.PASSES, *suppression.PASSES]


@cc.hookimpl
def frontends() -> list[cc.Frontend]:
    from . import frameworks, onnx, tflite

    return [*onnx.FRONTENDS, *tflite.FRONTENDS, *frameworks.FRONTENDS]
