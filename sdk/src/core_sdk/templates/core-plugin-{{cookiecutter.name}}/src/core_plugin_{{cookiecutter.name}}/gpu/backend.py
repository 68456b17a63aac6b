"""Your GPU's language, compiler and driver. The SDK's simulator stands in for the last two."""

from collections.abc import Sequence

import core_compiler as cc
from core_compiler import ir
from core_sdk import driver
from core_sdk.cfamily import CDialect, Parameter
from core_sdk.driver import simulator

Launch = tuple[simulator.Kernel, list[int], int, int]


class Dialect(CDialect):
    """For a language that is not C, subclass `core_sdk.cfamily.Dialect`."""

    max_lanes, access_bytes = 1, 16  # arithmetic on scalars, and loads and stores of up to 16 bytes
    barrier = "sync_threads();"

    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        return [
            f"void {kernel.name}(void *const *args) {% raw %}{{{% endraw %}",
            *(f"  {self.pointer(p)}{p.name} = args[{n}];" for n, p in enumerate(parameters)),
            f"  const {index} task = block_id, thread = thread_id;",
            *body,
            "}",
        ]

    def allocate(self, name: str, buffer: ir.Buffer, dtype: cc.DType, offset: int) -> str:
        return "SHARED " * (buffer.scope == "shared") + super().allocate(name, buffer, dtype, offset)


class Codegen(driver.Codegen):
    def dialect(self, target: cc.Target) -> Dialect:
        return Dialect()

    def compile(self, name: str, source: str, target: cc.Target) -> bytes:
        return simulator.compile(name, source)


class Device(driver.Device):
    """Replace each body with your driver's call. Raise `cc.DeviceError` in `__init__` if there is no GPU."""

    api, description, emulated = "{{ cookiecutter.name }}", "a simulated GPU", True

    def allocate(self, nbytes: int) -> cc.Array:
        return cc.aligned_empty(nbytes)

    def copy_in(self, memory: cc.Array, data: cc.Array) -> None:
        memory[: data.size] = data

    def copy_out(self, data: cc.Array, memory: cc.Array) -> None:
        data[:] = memory[: data.size]

    def build(self, artifact: cc.Artifact, calls: Sequence[driver.Call]) -> list[Launch]:
        kernels = {name: simulator.Kernel(binary) for name, binary in artifact.files.items()}
        return [
            (kernels[name], [x.memory.ctypes.data + x.offset for x in args], blocks, threads)
            for name, args, blocks, threads in calls
        ]

    def launch(self, launches: Sequence[Launch]) -> None:
        for kernel, addresses, blocks, threads in launches:
            kernel.launch(addresses, blocks, threads)

    def wait(self) -> None:
        """The simulator has finished by the time that each call returns."""
