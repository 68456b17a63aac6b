"""A shell on the device, read and written with deadlines."""

from __future__ import annotations

import os
import select
import shlex
import subprocess
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

import core_compiler as cc

from .transport import Transport

_MARK = b"@core "
_GRACE = 3
"""Seconds in which a device that is still there reports its own time-out."""


class ChannelError(Exception):
    """The other end has gone, or else has been `silent` for that many seconds."""

    def __init__(self, silent: float = 0) -> None:
        self.silent = silent


class Channel:
    """Runs `script` on the device. That ends when this is closed or dropped."""

    def __init__(self, transport: Transport, script: str) -> None:
        self.patience = min(transport.settings.timeout, 60) + _GRACE
        self.owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [*transport.shell, f"exec sh -c {shlex.quote(script)}"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
        except OSError as error:
            raise cc.DeviceError(f"cannot run {transport.shell[0]}: {error.strerror}") from None
        self.close = weakref.finalize(self, _end, self._process, self._log, self.owner)
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._input, False)
        self._writable, self._readable = select.poll(), select.poll()
        self._writable.register(self._input, select.POLLOUT)
        self._readable.register(self._output, select.POLLIN)

    def write(self, pieces: Iterable[memoryview]) -> None:
        """In one system call if it can be, so that a transport makes one packet of a small message."""
        left = [piece for piece in pieces if piece.nbytes]
        while left:
            try:
                written = os.writev(self._input, left[:1024])
            except BlockingIOError:
                if not self._writable.poll(self.patience * 1000):
                    raise ChannelError(self.patience) from None
                continue
            except BrokenPipeError:
                raise ChannelError from None
            while left and written >= left[0].nbytes:
                written -= left.pop(0).nbytes
            if written:
                left[0] = left[0][written:]

    def read_into(self, space: memoryview, wait: float = 0) -> None:
        """Fills `space`, allowing `wait` seconds for work that comes first."""
        seconds = wait + _GRACE if wait else self.patience
        while space.nbytes:
            if not self._readable.poll(min(seconds * 1000, 2**31 - 1)):
                raise ChannelError(seconds)
            if not (count := os.readv(self._output, [space])):
                raise ChannelError
            space = space[count:]

    def read(self, size: int, wait: float = 0) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), wait)
        return data

    def line(self) -> list[str]:
        """The words of the script's next `echo @core ...`, whatever a login has printed before it."""
        text = bytearray()
        while not (text.endswith(b"\n") and _MARK in text):
            text = text[-4096:] + self.read(1)
        return text.rpartition(_MARK)[2].decode(errors="replace").split()

    def last_words(self) -> tuple[int | None, str]:
        """Closes it. Gives the exit status, if it ended by itself, and the end of its stderr."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - 2000, 0))
        text = self._log.read().decode(errors="replace").strip()
        self.close()
        return status, text


def _end(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    for file in (process.stdin, process.stdout, log):
        assert file
        file.close()
    if os.getpid() == owner:
        try:
            process.wait(0.5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
