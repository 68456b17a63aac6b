"""The hooks. Each imports what it needs when it is called, so that listing targets stays quick."""

from __future__ import annotations

import core_compiler as cc
from core_sdk import host

CORE_API = (1, 1)
NAME = "{{ cookiecutter.name }}"


@cc.hookimpl
def targets() -> list[cc.TargetKind]:
    # The kind's name is its first key. With the key "cpu" it inherits the SDK's CPU schedules.
    summary = "this machine, through its C compiler"
    return [cc.TargetKind(NAME, ("cpu",), host.HostOptions, host.describe_host, summary=summary)]


@cc.hookimpl
def strategies() -> list[cc.Strategy]:
    from .matmul import check, matmul

    return [cc.Strategy("matmul", NAME, matmul, check=check)]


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
