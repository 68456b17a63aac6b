"""Runs programs on another machine, or under an emulator."""

from __future__ import annotations

import core_compiler as cc
from core_sdk.export import Compiler, architecture, system
from core_sdk.remote import Emulator, RemoteDevice, Runner, runner_source, transport_for

from .api import api_source
from .codegen import LlvmCodegen
from .runtime import OBJECT


class LlvmRemoteDevice(RemoteDevice):
    """Links each program into a static runner, which needs nothing of the device but its kernel.

    Another plugin can subclass it, and replace `emulator` or `build`.
    """

    def __init__(self, target: cc.Target, remote: str | None = None) -> None:
        codegen = target.registry.codegen(target)
        assert isinstance(codegen, LlvmCodegen)
        self.target, self.toolchain = target, codegen.toolchain(target)
        self.arch = architecture(self.toolchain.triple)
        if system(self.toolchain.triple) not in ("linux", "android", "wasi"):
            raise cc.DeviceError(
                f"the runner needs Linux, Android or WASI, and the target is {self.toolchain.triple}; "
                "use `sdk export` for it"
            )
        super().__init__(transport_for(remote, self.emulator()), self.arch)

    def emulator(self) -> Emulator:
        bits = 8 * max(self.target.machine.vector_bytes, 16)
        return Emulator(self.target, self.arch, self.toolchain.architecture.emulated_cpu.format(bits=bits))

    def build(self, files: dict[str, bytes]) -> bytes:
        """The executable, from the runner's source and the program's objects."""
        compiler = Compiler.bundled(self.toolchain.triple, static=True)
        assert compiler
        return compiler.build(files)

    def link(self, program: cc.Program, header: bytes) -> Runner:
        plan, info = program.plan, program.artifact.info
        if architecture(info["triple"]) != self.arch:
            raise cc.DeviceError(f"the module is for {info['triple']}, not for {self.description}")
        params = "ptr, ptr, ptr" + f", i{self.toolchain.word_bits}" * 2
        kernels = dict.fromkeys(f"declare void @{step.kernel}({params})\n" for step in plan.steps)
        api = "".join(kernels) + api_source("model", plan, info, header, self.toolchain)
        files = {
            "runner.c": runner_source(),
            "api.o": self.toolchain.compile(api),
            OBJECT: program.artifact.files[OBJECT],
        }
        return Runner(self.build(files), info["features"], info["threads"])
