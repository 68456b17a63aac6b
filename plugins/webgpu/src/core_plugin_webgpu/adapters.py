"""Finds the GPU that a target means, and its limits."""

from functools import cache

import wgpu

import core_compiler as cc
from core_sdk.driver import claim, mesa

from .plugin import Options

_LIMITS = {  # For each field of a machine: WebGPU's name, and the specification's default.
    "max_arguments": ("max-storage-buffers-per-shader-stage", 8),
    "max_buffer_bytes": ("max-storage-buffer-binding-size", 128 << 20),
    "alignment": ("min-storage-buffer-offset-alignment", 256),
    "shared_bytes": ("max-compute-workgroup-storage-size", 16 << 10),
    "max_threads": ("max-compute-invocations-per-workgroup", 256),
    "max_blocks": ("max-compute-workgroups-per-dimension", 65_535),
}
_DEFAULTS, _NVIDIA, _AMD = dict(_LIMITS.values()), 0x10DE, 0x1002


@cache
def connect(options: Options) -> wgpu.GPUDevice:
    claim("WebGPU")
    mesa.stand_in("webgpu")
    usable = (x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL")
    adapters = sorted(usable, key=lambda x: {"DiscreteGPU": 0, "CPU": 2}.get(x.info["adapter_type"], 1))
    for adapter in (x for x in adapters if options.adapter.lower() in x.summary.lower()):
        if options.portable:
            return adapter.request_device_sync(required_limits=_DEFAULTS)
        return adapter.request_device_sync(required_features=[*adapter.features & {"shader-f16", "subgroup"}])
    present = "; ".join(x.summary for x in adapters) or "none, so install your GPU's driver"
    raise cc.DeviceError(f"no GPU fits webgpu -adapter={options.adapter!r}. There are: {present}.")


def describe(options: Options) -> cc.Machine:
    gpu = None if options.portable else connect(options)
    info, features, limits = (gpu.adapter.info, gpu.features, gpu.limits) if gpu else ({}, set(), _DEFAULTS)
    # wgpu does not tell a subgroup's size. These makers' have 32 threads or more, and any has 4.
    warp = 32 if info.get("vendor_id") in (_NVIDIA, _AMD) or "Apple" in info.get("device", "") else 4
    present = {"int32", "uint32", "float32", "index", *["float16"] * ("shader-f16" in features)}
    return cc.Machine(
        execution="grid",
        name=f"{gpu.adapter.summary}, {info['description']}" if gpu else "any WebGPU device",
        cores=options.num_cores or (80 if info.get("adapter_type") == "DiscreteGPU" else 16),
        features=frozenset(f"subgroups-{n}" for n in (4, warp) if "subgroup" in features),
        missing_dtypes=frozenset(cc.DType) - present,
        registers=255 if info.get("vendor_id") == _NVIDIA else 128,
        warp=warp,
        separate_buffers=True,
        **{field: limits[name] for field, (name, _) in _LIMITS.items()},  # type: ignore[arg-type]
    )
