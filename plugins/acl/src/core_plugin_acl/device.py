"""Runs programs beside the library: natively on Arm, on a remote device, or under the emulator."""

from __future__ import annotations

import core_compiler as cc
from core_plugin_llvm import LlvmRemoteDevice
from core_sdk.remote import Emulator

from .installation import Installation

_NEWER = {"bf16", "complxnum", "fp16fml", "fptoint", "i8mm", "sha3", "sve"}
"""What a Neoverse N1 lacks. The emulator plays one if it can: it is much slower at what is newer."""


class AclDevice(LlvmRemoteDevice):
    """Always a process of its own, so that a fault in the library is an error and no more."""

    def __init__(self, target: cc.Target, remote: str | None) -> None:
        self.installation = Installation.of(target.options)
        super().__init__(target, remote)
        self.description += f" with Arm Compute Library {self.installation.version}"

    def emulator(self) -> Emulator:
        cpu = "max,pauth-impdef=on" if _NEWER & self.toolchain.features else "neoverse-n1"
        found = self.installation
        return Emulator(self.target, self.arch, cpu, found.sysroot, (found.library.parent,))

    def build(self, files: dict[str, bytes]) -> bytes:
        return self.installation.link(files)
