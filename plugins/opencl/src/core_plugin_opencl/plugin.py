"""The hooks. Importing this does not import pyopencl."""

from __future__ import annotations

from dataclasses import replace

import core_compiler as cc

from .options import FAMILIES, Options

CORE_API = (1, 1)

_SHUFFLE = 'asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"($out) : "f"($0), "r"($1))'
"""NVIDIA's driver takes inline PTX."""


def _describe(options: Options) -> cc.Machine:
    from .platforms import describe

    return describe(options)


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary = "GPUs and CPUs that have an OpenCL driver"
    return [cc.TargetKind("opencl", ("gpu",), Options, _describe, tuple(FAMILIES), summary=summary)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    """The `cpu` schedules. Keys are fixed before a device is known, so a check stands in for one.

    Their priorities are lowered, so that whatever else is offered for `opencl` comes first.
    """
    from core_sdk import cpu

    def on_cpu_devices(strategy: cc.Strategy) -> cc.Strategy:
        def check(w: cc.Workload) -> str | None:
            return strategy.check(w) if "cpu" in w.target.machine.features else "it suits only a CPU"

        return replace(strategy, key="opencl", priority=strategy.priority - 100, check=check)

    return [on_cpu_devices(strategy) for strategy in cpu.STRATEGIES]


def _fuse(graph: cc.Graph, target: cc.Target, precision: cc.Precision | None) -> cc.Graph:
    """Joins convolutions as suits the device, unless another plugin has to see each of them."""
    from core_sdk import cpu, gpu

    nearer = target.keys[: target.keys.index("opencl") + 1]
    offers = (x for plugin, x in target.registry.collect("strategies") if plugin.module != __name__)
    if any(x.key in nearer and x.op in ("conv", cc.ANY_OP) for x in offers):
        return graph
    if "cpu" not in target.machine.features:
        return gpu.fuse_separable(graph, target, precision)
    kind = cc.TargetKind("cpu", describe=lambda _: target.machine)
    for rewrite in cpu.PASSES:
        graph = rewrite.run(graph, cc.Target(kind, cc.Options(), target.registry), precision)
    return graph


@cc.hookimpl
def passes() -> list[cc.Pass]:
    return [cc.Pass("convolutions.opencl", "lower", _fuse, key="opencl", priority=-10)]


@cc.hookimpl
def intrinsics() -> list[cc.ir.Intrinsic]:
    shuffle = cc.ir.Intrinsic(
        "shuffle_xor",
        "opencl",
        ("float32", "int32"),
        "float32",
        emit={"opencl": _SHUFFLE},
        meaning=lambda values, masks: [values[n ^ mask] for n, mask in enumerate(masks)],
        features=frozenset({"ptx"}),
        collective=32,
    )
    return [shuffle]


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
