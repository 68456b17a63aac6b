"""A library with VTA's driver.h, in a process of its own: Apache's aborts when one of its checks fails."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import core_compiler as cc

from .assembler import VtaDriver


class Library(VtaDriver):
    def __init__(self, path: str) -> None:
        self.description, self._log = f"VTA, through {path}", tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-I", str(Path(__file__).with_name("worker.py"))]
        pipe = subprocess.PIPE
        self._worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        weakref.finalize(self, _stop, self._worker, self._log, os.getpid())
        self.emulated = self._call("open", str(Path(path).resolve()) if Path(path).exists() else path)

    def allocate(self, nbytes: int) -> int:
        return int(self._call("allocate", nbytes))

    def free(self, address: int) -> None:
        self._call("free", address)

    def write(self, address: int, data: bytes) -> None:
        self._call("write", address, data)

    def read(self, address: int, nbytes: int) -> bytes:
        return bytes(self._call("read", address, nbytes))

    def run(self, address: int, count: int) -> None:
        self._call("run", address, count)

    def _call(self, *request: object) -> Any:
        worker = self._worker
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            result, problem = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = worker.wait()
            self._log.seek(0)
            said = self._log.read()[-500:].decode(errors="replace").strip()
            problem = f"the driver died with status {status}. {said}".strip()
        if problem:
            raise cc.DeviceError(f"{self.description}: {problem}")
        return result


def _stop(worker: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    """It is asked to leave, so that it frees a board's memory, and killed if it does not."""
    if os.getpid() == owner:
        with suppress(subprocess.TimeoutExpired):
            worker.communicate(pickle.dumps(()), timeout=2)
        worker.kill()
        worker.wait()
    log.close()
