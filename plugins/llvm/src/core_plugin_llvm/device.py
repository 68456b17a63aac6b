"""Runs programs in this process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

import core_compiler as cc
from core_sdk import host

from .runtime import OBJECT, runtime_source
from .toolchain import LOCK, Toolchain


class _Process:
    """What all modules of a process share: the linker and the runtime."""

    def __init__(self) -> None:
        toolchain = Toolchain.host()
        # JITLink puts an object's sections in one block, and reaches what is far away through stubs.
        # The default linker maps each on its own, and aborts if two land out of each other's reach.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._names = itertools.count()
        source = runtime_source(toolchain) + host.Runtime.clock_source()
        key = source, toolchain, llvm.llvm_version_info
        if not (code := cc.recall("llvm", key)):
            cc.remember("llvm", key, code := toolchain.compile(source))
        self.runtime = host.Runtime(self.link(code, host.Runtime.SYMBOLS).__getitem__)

    def link(self, code: bytes, symbols: Iterable[str]) -> Any:
        """A mapping from symbols to addresses. The code is unloaded when that is dropped."""
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            with LOCK:
                return builder.link(self._jit, f"library{next(self._names)}")
        except RuntimeError as error:
            raise cc.DeviceError(f"the module's code cannot be linked: {error}") from None


@cache
def _process() -> _Process:
    return _Process()


class HostDevice(cc.Device):
    """This machine's CPU."""

    keeps_state = True

    def __init__(self) -> None:
        self.description = f"{Toolchain.host().cpu}, {cc.usable_cores()} cores"

    def load(self, program: cc.Program) -> cc.Executable:
        info, this = program.artifact.info, Toolchain.host()
        systems = [llvm.get_triple_parts(triple) for triple in (info["triple"], this.triple)]
        if info["arch"] != this.arch or systems[0].ObjectFormat != systems[1].ObjectFormat:
            raise cc.DeviceError(
                f"the module is for {info['triple']}, and this machine is {this.triple}; "
                "run it on such a device with --remote, or compile it for the target llvm"
            )
        if lacking := [name for name in info["features"] if f"-{name}" in this.attributes]:
            raise cc.DeviceError(
                f"the module needs CPU features that this machine lacks: {', '.join(lacking)}; "
                "compile it here, or with an -mcpu that both machines have"
            )
        with LOCK:
            return HostExecutable(program, _process())


class HostExecutable(host.NativeExecutable):
    def __init__(self, program: cc.Program, process: _Process) -> None:
        info, kernels = program.artifact.info, {step.kernel for step in program.plan.steps}
        self._code = process.link(program.artifact.files[OBJECT], kernels) if kernels else {}
        words = host.step_table(program.plan, info["serial"], [x.ctypes.data for x in program.constants])
        steps = [self._code[x] if isinstance(x, str) else x for x in words]
        super().__init__(program, process.runtime, steps, info["threads"] or cc.usable_cores())
