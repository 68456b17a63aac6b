"""The target kind `cuda`, and the machines that it stands for."""

from __future__ import annotations

from typing import NamedTuple

import pydantic

import core_compiler as cc


class Architecture(NamedTuple):
    shared_kib: int
    """The most that one block can have."""
    multiprocessors: int
    """Of its best-known GPU: what tiles are sized for when no device is asked."""


ARCHITECTURES = {
    "sm_80": Architecture(163, 108),
    "sm_86": Architecture(99, 82),
    "sm_87": Architecture(163, 16),
    "sm_89": Architecture(99, 128),
    "sm_90": Architecture(227, 132),
    "sm_100": Architecture(227, 148),
    "sm_103": Architecture(227, 148),
    "sm_110": Architecture(227, 20),
    "sm_120": Architecture(99, 170),
    "sm_121": Architecture(99, 48),
}


class CudaOptions(cc.Options):
    arch: str | None = None
    """Such as sm_90. Without it, the GPU is asked."""
    gpu: pydantic.NonNegativeInt = 0
    """Which GPU to ask and to run on."""
    multiprocessors: pydantic.PositiveInt | None = None
    """How many to size grids for."""

    @pydantic.field_validator("arch")
    @classmethod
    def _known(cls, arch: str | None) -> str | None:
        if arch is not None and arch not in ARCHITECTURES:
            raise ValueError(f"{arch!r} is not supported. {cc.suggest(arch, ARCHITECTURES)}")
        return arch


def describe(options: CudaOptions) -> cc.Machine:
    arch, cores = options.arch, options.multiprocessors
    if arch is None:
        from .driver import gpu

        found = gpu(options.gpu)
        arch, cores = f"sm_{found.capability}", cores or found.multiprocessors
        if arch not in ARCHITECTURES:
            raise cc.TargetError(f"{found.name} is {arch}; cuda supports {', '.join(ARCHITECTURES)}")
    cores = cores or ARCHITECTURES[arch].multiprocessors
    features = {arch}
    if capability(arch) >= 90:
        features |= {"bulk_copy", "clusters", "dependent_launch"}
    if arch == "sm_90":
        features.add("wgmma")
    return cc.Machine(
        execution="grid",
        name=f"{arch} with {cores} multiprocessors",
        cores=cores,
        features=frozenset(features),
        registers=255,
        l1_bytes=128 << 10,
        l2_bytes=32 << 20,
        max_threads=1024,
        max_arguments=4000,  # Parameters may take 32,764 bytes.
        warp=32,
        shared_bytes=ARCHITECTURES[arch].shared_kib << 10,
    )


def architecture(machine: cc.Machine) -> str:
    (arch,) = machine.features & ARCHITECTURES.keys()
    return arch


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


KIND = cc.TargetKind(
    "cuda",
    keys=("gpu",),
    options=CudaOptions,
    describe=describe,
    tags={"nvidia/a100": "cuda -arch=sm_80", "nvidia/h100": "cuda -arch=sm_90"},
    summary="NVIDIA GPUs from Ampere on, through NVRTC",
)
