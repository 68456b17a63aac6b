"""The hooks. Importing this does not import wgpu."""

from __future__ import annotations

from importlib import import_module

from pydantic import PositiveInt

import core_compiler as cc

CORE_API = (2, 2)


class Options(cc.Options):
    adapter: str = ""
    """Part of the name of the GPU or of its back end. By default, a discrete GPU comes first."""
    portable: bool = False
    """Keeps to the specification's default limits and features, so that compiling needs no GPU."""
    num_cores: PositiveInt | None = None
    """The multiprocessors to plan for, which WebGPU does not tell."""


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    describe = lambda options: import_module(".adapters", __package__).describe(options)  # noqa: E731
    return [cc.TargetKind("webgpu", ("gpu",), Options, describe, summary="Vulkan, Metal and Direct3D GPUs")]


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    from core_sdk.driver import shuffle_xor

    emit = {"wgsl": "subgroupShuffleXor($0, u32($1))"}
    return [shuffle_xor("webgpu", emit, threads, f"subgroups-{threads}") for threads in (32, 4)]


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    return import_module(".wgsl", __package__).WgslCodegen() if key == "webgpu" else None


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    return import_module(".device", __package__).WebGpuDevice(target) if key == "webgpu" else None
