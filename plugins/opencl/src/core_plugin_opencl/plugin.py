"""The hooks. Importing this does not import pyopencl."""

from __future__ import annotations

import core_compiler as cc

from .options import FAMILIES, Options

CORE_API = (2, 2)

_SHUFFLE = 'asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"($out) : "f"($0), "r"($1))'
"""NVIDIA's driver takes inline PTX."""


def _describe(options: Options) -> cc.Machine:
    from .platforms import describe

    return describe(options)


def _device_keys(options: Options) -> list[str]:
    return ["cpu"] if "cpu" in _describe(options).features else []


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary, devices = "GPUs and CPUs that have an OpenCL driver", tuple(FAMILIES)
    return [cc.TargetKind("opencl", ("gpu",), Options, _describe, devices, {}, summary, _device_keys)]


def _fuse(graph: cc.Graph, target: cc.Target, precision: cc.Precision | None) -> cc.Graph:
    """Saves a GPU launches by joining convolutions, unless another plugin has to see each of them."""
    from core_sdk import gpu

    nearer = target.keys[: target.keys.index("opencl") + 1]
    offers = (x for _, x in target.registry.collect("strategies") if x.key in nearer)
    if "cpu" in target.keys or any(x.op in ("conv", cc.ANY_OP) for x in offers):
        return graph
    return gpu.fuse_separable(graph, target, precision)


@cc.hookimpl
def passes() -> list[cc.Pass]:
    return [cc.Pass("convolutions.opencl", "lower", _fuse, key="opencl", priority=-10)]


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    from core_sdk.driver import shuffle_xor

    return [shuffle_xor("opencl", {"opencl": _SHUFFLE}, 32, "ptx")]


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != "opencl":
        return None
    from .codegen import OpenCLCodegen

    return OpenCLCodegen()


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    if key != "opencl":
        return None
    from .device import OpenCLDevice

    return OpenCLDevice(target)
