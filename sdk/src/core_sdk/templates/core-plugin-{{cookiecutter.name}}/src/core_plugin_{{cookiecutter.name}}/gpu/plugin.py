"""The hooks. Each imports what it needs when it is called, so that listing targets stays quick."""

from __future__ import annotations

import core_compiler as cc

CORE_API = (2, 2)
NAME = "{{ cookiecutter.name }}"


def describe(options: cc.Options) -> cc.Machine:
    """Put your hardware's figures here. The compiler keeps every kernel and plan within them."""
    return cc.Machine(
        execution="grid",
        name=NAME,
        cores=16,
        warp=32,
        registers=128,
        max_threads=256,
        max_blocks=65_535,
        shared_bytes=32 << 10,
        max_arguments=16,
        alignment=256,
        missing_dtypes=frozenset({"float64"}),  # a missing int64, int8 or float16 is made of words
    )


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    # With the key "gpu" it inherits the SDK's schedules for grids.
    return [cc.TargetKind(NAME, ("gpu",), describe=describe, summary="a GPU, simulated here")]


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    if key != NAME:
        return None
    from .backend import Codegen

    return Codegen()


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    if key != NAME:
        return None
    from .backend import Device

    return Device(target)
