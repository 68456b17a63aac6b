"""Runs programs under qemu, which counts their packets."""

from __future__ import annotations

import core_compiler as cc
from core_plugin_llvm import LlvmRemoteDevice
from core_sdk.remote import Emulator, Runner

# The word reads c20, where qemu counts packets, into r0. The assembler has no name for it.
_CLOCK = b"""
unsigned long long core_clock(void) {
  static unsigned long long total;
  register unsigned count __asm__("r0");
  __asm__ volatile(".word 0x6a14c000" : "=r"(count));
  return total += count - (unsigned)total;
}
"""


class HexagonDevice(LlvmRemoteDevice):
    """qemu-hexagon, or with a `remote`, a Hexagon that runs Linux."""

    def __init__(self, target: cc.Target, remote: str | None) -> None:
        super().__init__(target, remote)
        if self.emulated:
            self.unit = "packets"

    def emulator(self) -> Emulator:
        return Emulator(self.target, self.arch, cpu="v67")

    def build(self, files: dict[str, bytes]) -> bytes:
        return super().build(files | {"clock.c": _CLOCK} if self.emulated else files)

    def link(self, program: cc.Program, header: bytes) -> Runner:
        if self.emulated and "hvx-qfloat" in program.artifact.info["features"]:
            raise cc.DeviceError(
                "qemu cannot run HVX floating point; leave out -mattr=+hvx-qfloat, "
                "or use `sdk export` to run the model on a DSP"
            )
        return super().link(program, header)
