"""Every hook that a plugin can implement. Mark an implementation with `@hookimpl`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from ..ir import Intrinsic
    from ..lowering.strategy import Schedule, Strategy
    from .backend import Codegen, Device, Frontend, Pass
    from .kinds import KnownTarget, TargetKind
    from .offload import Offload
    from .target import Target

API = 2
"""The newest version of the plugin API. It rises with each release that adds to what plugins can use."""
OLDEST_API = 1
"""A plugin declares `CORE_API = (oldest, newest)`, and loads if any of those is from this to `API`."""

hookimpl = pluggy.HookimplMarker("core_compiler")
hookspec = pluggy.HookspecMarker("core_compiler")


@hookspec
def targets() -> Iterable[TargetKind | KnownTarget]:
    """Kinds of target. Import no toolchain and probe no device here."""


@hookspec
def strategies() -> Iterable[Strategy]:
    """Candidate implementations of ops, each for one key."""


@hookspec
def schedules() -> Iterable[tuple[str, Schedule]]:
    """(key, schedule) pairs, which for that key replace the inherited schedule of the same name."""


@hookspec
def intrinsics() -> Iterable[Intrinsic]:
    """Instructions and library functions that schedules can call by name."""


@hookspec
def codegen(key: str) -> Codegen | None:
    """The code generator for `key`, if this plugin has one. A target's keys are tried in order."""


@hookspec
def device(key: str, target: Target, remote: str | None) -> Device | None:
    """The device that runs `target`, if this plugin has one for `key`.

    `remote` is the URL of another machine. Leave the parameter out to be asked only for this one.
    """


@hookspec
def passes() -> Iterable[Pass]:
    """Graph rewrites."""


@hookspec
def offloads() -> Iterable[Offload]:
    """Which ops an accelerator or a library takes."""


@hookspec
def frontends() -> Iterable[Frontend]:
    """Readers of model files and objects."""
