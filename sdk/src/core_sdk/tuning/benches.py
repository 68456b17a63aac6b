"""Where trials run: on this machine's device, or on a pool of devices behind a Dask scheduler."""

from __future__ import annotations

import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, TypeVar

import core_compiler as cc

from .trial import Excerpt, Outcome, measure, prepare
from .worker import Worker, WorkerError, dumps

_T = TypeVar("_T")
Job = tuple[Excerpt, cc.Choice]


class Bench(ABC):
    """`width` is how many trials at once keep it busy."""

    width: int

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        """Each job's position and outcome, as soon as it is known."""

    @abstractmethod
    def call(self, function: Callable[..., _T], *args: object) -> _T:
        """`function(*args, remote)`, alone on a device."""

    @abstractmethod
    def close(self) -> None: ...


def _prepared(worker: Worker, job: Job, remote: str | None, timeout: float) -> Outcome:
    try:
        return worker.call(timeout, prepare, *job, remote)
    except WorkerError as error:
        return Outcome(error.status, str(error))


def _measured(worker: Worker, job: Job, outcome: Outcome, remote: str | None, timeout: float) -> Outcome:
    if not outcome.program:
        return outcome
    try:
        time, unit = worker.call(timeout, measure, outcome.program, job[0].registry, remote)
    except WorkerError as error:
        return replace(outcome, status=error.status, message=str(error), program=None)
    return replace(outcome, time=time / outcome.copies, unit=unit, program=None)


class LocalBench(Bench):
    """Builds and checks a batch in parallel, and then times its candidates one by one."""

    def __init__(self, remote: str | None, timeout: float) -> None:
        self.remote, self.timeout = remote, timeout
        self._workers = [Worker() for _ in range(min(cc.usable_cores(), 16))]
        self.width = max(4, 3 * len(self._workers) - 2)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def build(job: Job) -> Outcome:
            worker = idle.get()
            try:
                return _prepared(worker, job, self.remote, self.timeout)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(len(self._workers))
        try:
            built = list(threads.map(build, jobs))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        for number, (job, outcome) in enumerate(zip(jobs, built, strict=True)):
            yield number, _measured(self._workers[0], job, outcome, self.remote, self.timeout)

    def call(self, function: Callable[..., _T], *args: object) -> _T:
        return self._workers[0].call(10 * self.timeout, function, *args, self.remote)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class ClusterBench(Bench):
    """A Dask worker offers a device as the resource `core.KIND=1`: its own, or the one at $CORE_REMOTE.

    A trial takes all of one such resource, so each device measures one at a time. Dask gives the
    trials of a lost worker to another.
    """

    def __init__(self, address: str, kind: str, timeout: float) -> None:
        try:
            import distributed
        except ImportError:
            raise cc.Error("tuning on a cluster needs Dask; pip install './sdk[cluster]'") from None
        self._dask: Any = distributed
        try:
            self._client = self._dask.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise cc.DeviceError(f"no Dask scheduler answers at {address}: {error}") from None
        self.resource, self.timeout = f"core.{kind}", timeout
        try:
            self.width = 2 * self._devices()
        except cc.Error:
            self.close()
            raise

    def _devices(self) -> int:
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        if count := sum(self.resource in worker["resources"] for worker in workers):
            return count
        raise cc.DeviceError(f"no worker offers a device; start one with --resources {self.resource}=1")

    def _submit(self, function: Callable[..., object], *args: object) -> Any:
        request = dumps((function, args))
        return self._client.submit(_on_device, request, resources={self.resource: 1}, pure=False)

    def _finished(self, futures: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        waiting = dict(enumerate(futures))
        while waiting:
            try:
                with self._client.as_current():
                    self._dask.wait(list(waiting.values()), 5, return_when="FIRST_COMPLETED")
            except TimeoutError:
                self._devices()
            for number in [n for n, future in waiting.items() if future.done()]:
                try:
                    result = waiting[number].result(timeout=5)
                except TimeoutError:  # its worker was lost with the result, so Dask runs it again
                    continue
                del waiting[number]
                yield number, result

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Outcome]]:
        return self._finished([self._submit(_whole_trial, job, self.timeout) for job in jobs])

    def call(self, function: Callable[..., _T], *args: object) -> _T:
        ((_, result),) = self._finished([self._submit(_isolated, self.timeout, function, *args)])
        if isinstance(result, str):
            raise WorkerError("error", result)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self._client.close()


_RESIDENT = Worker()
"""In a Dask worker, the process that touches the device."""


def _on_device(request: bytes) -> object:
    function, args = pickle.loads(request)
    return function(os.environ.get("CORE_REMOTE"), *args)


def _whole_trial(remote: str | None, job: Job, timeout: float) -> Outcome:
    return _measured(_RESIDENT, job, _prepared(_RESIDENT, job, remote, timeout), remote, timeout)


def _isolated(remote: str | None, timeout: float, function: Callable[..., object], *args: object) -> object:
    try:
        return _RESIDENT.call(10 * timeout, function, *args, remote)
    except WorkerError as error:
        return str(error)
