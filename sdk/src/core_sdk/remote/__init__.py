"""Runs programs on another machine or under an emulator, through a small runner on a pipe."""

from .device import RemoteDevice, RemoteExecutable, Runner, runner_source
from .features import FEATURE_BITS, lacking
from .transport import QEMU, Emulator, Transport, transport_for

__all__ = [
    "FEATURE_BITS",
    "QEMU",
    "Emulator",
    "RemoteDevice",
    "RemoteExecutable",
    "Runner",
    "Transport",
    "lacking",
    "runner_source",
    "transport_for",
]
