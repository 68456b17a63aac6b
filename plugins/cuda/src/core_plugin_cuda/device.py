"""A GPU, and the checks that a program suits it."""

from __future__ import annotations

import core_compiler as cc

from .codegen import FORMAT
from .driver import gpu
from .executable import CudaExecutable
from .target import capability


class CudaDevice(cc.Device):
    keeps_state = True

    def __init__(self, number: int) -> None:
        self.gpu = gpu(number)
        self.description = f"{self.gpu.name} (sm_{self.gpu.capability})"

    def load(self, program: cc.Program) -> CudaExecutable:
        info = program.artifact.info
        if info.get("format") not in range(1, FORMAT + 1):
            raise cc.DeviceError("another version of the cuda plugin made this module; compile it again")
        built, have = capability(info["arch"]), self.gpu.capability
        remedy = f"compile it for `cuda -arch=sm_{have}`"
        if built // 10 != have // 10 or built > have:
            raise cc.DeviceError(
                f"the module was built for {info['arch']}, which {self.description} cannot run; {remedy}"
            )
        shared = max((kernel["shared"] for kernel in info["kernels"].values()), default=0)
        if shared > self.gpu.shared_bytes:
            raise cc.DeviceError(
                f"the module was built for {info['arch']} and needs {shared:,} bytes of shared memory, "
                f"of which {self.description} has {self.gpu.shared_bytes:,}; {remedy}"
            )
        return CudaExecutable(self.gpu, program)
