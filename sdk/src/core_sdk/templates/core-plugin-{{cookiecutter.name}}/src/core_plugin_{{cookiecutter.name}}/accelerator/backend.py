"""How commands become bytes, and the driver that takes them to the hardware."""

import json
from collections.abc import Sequence

from core_sdk import npu

from .simulator import Simulator


def encode(commands: list[npu.Command]) -> bytes:
    """Put your instruction format here. `sdk explain --source` prints the commands."""
    return json.dumps(commands).encode()


class Driver(npu.Driver):
    """Put your driver's calls here. Weights are written once, and each run's inputs and outputs after."""

    description, emulated = "a simulated {{ cookiecutter.name }}", True

    def __init__(self) -> None:
        self.chip = Simulator()  # raise cc.DeviceError here if the hardware is absent

    def allocate(self, nbytes: int) -> int:
        return self.chip.allocate(nbytes)

    def free(self, address: int) -> None:
        self.chip.free(address)

    def write(self, address: int, data: bytes) -> None:
        self.chip.memory(address)[: len(data)] = data

    def read(self, address: int, nbytes: int) -> bytes:
        return bytes(self.chip.memory(address)[:nbytes])

    def launch(self, kernel: tuple[bytes, Sequence[int]]) -> None:
        code, arguments = kernel
        self.chip.run(code, arguments)
