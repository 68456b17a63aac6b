"""The kit for a device behind a driver: a vendor supplies allocate, copy, build, launch and wait."""

from .codegen import Codegen, shuffle_xor
from .device import Argument, Call, Device, claim

__all__ = ["Argument", "Call", "Codegen", "Device", "claim", "shuffle_xor"]
