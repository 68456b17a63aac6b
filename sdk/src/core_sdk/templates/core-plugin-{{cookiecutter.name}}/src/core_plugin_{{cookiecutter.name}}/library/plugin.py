"""The hooks. Each imports what it needs when it is called, so that listing targets stays quick."""

from __future__ import annotations

from pathlib import Path

import core_compiler as cc
from core_sdk import host

CORE_API = (2, 2)
NAME = "{{ cookiecutter.name }}"


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    summary = "a vendor's library for products, and generated C for the rest"
    return [cc.TargetKind(NAME, ("cpu",), host.HostOptions, host.describe_host, summary=summary)]


@cc.hookimpl
def offloads() -> list[cc.Offload]:
    from .offload import take

    return [cc.Offload(NAME, take)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .offload import GEMM, matmul

    return [cc.Strategy(GEMM.name, NAME, matmul)]


@cc.hookimpl
def codegen(key: str) -> cc.Codegen | None:
    library = [Path(__file__).with_name(name) for name in ("vendor.h", "vendor.c")]
    return host.CCodegen(files=library) if key == NAME else None


@cc.hookimpl
def device(key: str, target: cc.Target) -> cc.Device | None:
    return host.HostDevice(target) if key == NAME else None
