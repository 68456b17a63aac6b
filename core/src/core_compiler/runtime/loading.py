"""`load`: a saved module in, with none of the compiler imported."""

import os
from pathlib import Path

from ..plugins.registry import Registry
from ..plugins.target import Target
from .dynamic import DynamicModule
from .module import Module
from .storage import read_module


def load(
    path: str | os.PathLike[str], *, registry: Registry | None = None, remote: str | None = None
) -> Module:
    """Opens a saved module, and checks that its device can run it.

    A module holds native code: open only files that you would run as programs.
    """
    described, programs, flow = read_module(Path(path))
    target = Target.parse(described, registry)
    if not flow:
        module = Module(programs[0], target, remote)
        _ = module.executable
        return module
    dynamic = DynamicModule(flow, programs, target, remote)
    for module in list(dynamic.modules.values())[:1]:
        _ = module.executable
    return dynamic
