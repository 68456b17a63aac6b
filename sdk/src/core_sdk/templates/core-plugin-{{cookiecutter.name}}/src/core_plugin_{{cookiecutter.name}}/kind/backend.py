"""How kernels become code, and where that code runs."""

import core_compiler as cc
from core_sdk import host
from core_sdk.cfamily import CDialect


class Dialect(CDialect):
    """Your compiler's C. Override `types`, `function`, `load`, `store` or `max_lanes` to suit it."""

    prelude = "/* Generated for {{ cookiecutter.name }}. Include your own headers here. */\n" + CDialect.prelude


class Codegen(host.CCodegen):
    """Prints the kernels and calls the system's C compiler. Override `build` to call another."""

    def __init__(self) -> None:
        super().__init__(Dialect())


class Device(host.HostDevice):
    """Runs the code in this process. Override `load` to send it to your hardware."""

    def __init__(self, target: cc.Target) -> None:
        super().__init__(target)  # raise cc.DeviceError here if the hardware is absent
        self.description = f"a stand-in for the hardware, {self.description}"
