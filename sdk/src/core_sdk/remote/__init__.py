"""Runs programs on another machine or under an emulator, through a small runner on a pipe."""

from .device import RemoteDevice, RemoteExecutable, Runner, runner_source
from .transport import QEMU, Emulator, Transport, transport_for

__all__ = [
    "QEMU",
    "Emulator",
    "RemoteDevice",
    "RemoteExecutable",
    "Runner",
    "Transport",
    "runner_source",
    "transport_for",
]
