"""A process that runs candidates, and may crash or hang without harm to the tuner."""

from __future__ import annotations

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle

import core_compiler as cc
from core_compiler import ops, records

_T = TypeVar("_T")
_START_SECONDS = 120


class WorkerError(cc.Error):
    """A call that did not return, and the record status that says how."""

    def __init__(self, status: records.Status, message: str) -> None:
        super().__init__(message)
        self.status: records.Status = status


def _primitive(name: str) -> cc.Op:
    return ops.PRIMITIVES[name]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Users' ops and plugin objects travel whole; primitives, which compare by identity, by name."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, cc.Op) and ops.PRIMITIVES.get(value.name) is value:
            return _primitive, (value.name,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class Worker:
    """Starts with its first call, and again after a failure. It ends with its parent."""

    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # A BLAS thread that spins after computing a reference would disturb the next timing.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            )
        self._child = process, Connection(ours.detach())
        self.call(_START_SECONDS, int)
        return self._child

    def call(self, timeout: float, function: Callable[..., _T], *args: object) -> _T:
        process, connection = self._child or self._start()
        try:
            connection.send_bytes(dumps((function, args)))
            if not connection.poll(timeout):
                self.close()
                raise WorkerError("timeout", f"it did not finish in {timeout:g} s")
            problem, result = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):
            self.close()
            code = process.returncode
            raise WorkerError(
                "crash", signal.strsignal(-code) or "killed" if code < 0 else f"exit {code}"
            ) from None
        if problem:
            self.close()  # a device that has faulted may be of no more use to that process
            raise WorkerError("error", problem)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            process, connection = child
            process.kill()
            process.communicate()
            connection.close()


def serve(descriptor: int) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            function, args = pickle.loads(request)
            reply = dumps((None, function(*args)))
        except Exception as error:
            reply = dumps((f"{type(error).__name__}: {error}", None))
        connection.send_bytes(reply)
