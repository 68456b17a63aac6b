"""Kernels as C, built into one shared library."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from pathlib import Path

import core_compiler as cc
from core_compiler import ceil_div, ir

from ..cfamily import CDialect, print_kernels
from .runtime import is_brief, serial_kernels
from .toolchain import HostOptions, features_of, shared_library

LIBRARY = "model.so"


class CCodegen(cc.Codegen):
    """For a kind whose options extend `HostOptions`.

    `files` are C sources and headers to build with the kernels. `flags` go to the compiler, and
    `link` to the linker, as "-lblas" would.
    """

    def __init__(
        self,
        dialect: CDialect | None = None,
        *,
        files: Sequence[Path] = (),
        flags: Sequence[str] = (),
        link: Sequence[str] = (),
    ) -> None:
        self.dialect = dialect or CDialect()
        self.files = tuple(files)
        self.flags = flags
        self.link = link

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return print_kernels([kernel], self.dialect)

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        if not isinstance(target.options, HostOptions):
            raise cc.PluginError(f"the options of {target.kind.name} must extend HostOptions")
        parts = min(2 * cc.usable_cores(), ceil_div(len(kernels), 4)) or 1
        sources = {f"kernels{n}.c": print_kernels(kernels[n::parts], self.dialect) for n in range(parts)}
        sources |= {path.name: path.read_text() for path in self.files}
        features = target.machine.features
        flags = [*self.dialect.flags, f"-march={target.options.march}", *self.flags]
        flags += ["-mprefer-vector-width=512"] * ("avx512f" in features)
        library = shared_library(sources, flags, [*self.link, "-lm"])
        needs = sorted(features_of(target.options.march))
        info: dict[str, object] = {"system": platform.machine(), "features": needs}
        info |= {"serial": serial_kernels(kernels), "brief": is_brief(kernels, plan)}
        return cc.Artifact({LIBRARY: library}, info)
