"""A device at the other end of a transport. A back end adds only how to link its runner."""

from __future__ import annotations

import math
import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np

import core_compiler as cc

from ..export import architecture, weights_file, weights_header
from .features import lacking
from .session import Kind, Session, Upload, ask_system, words
from .transport import Transport

_ALSO_RUNS = {"x86_64": "x86", "aarch64": "arm"}
_NOTHING = np.empty(0, np.uint8)


def runner_source() -> bytes:
    """runner.c, to be linked with a model that is exported under the name "model"."""
    return files(__package__).joinpath("runner.c").read_bytes()


@dataclass(frozen=True)
class Runner:
    """A Linux program, and the CPU features that it uses. With no `threads`, it takes every core."""

    executable: bytes
    features: Sequence[str] = ()
    threads: int | None = None


class RemoteDevice(cc.Device):
    """Runs programs for `arch`, each in a process of its own."""

    unit = "s"
    """What the runner's `core_clock` counts. It counts seconds in nanoseconds."""

    def __init__(self, transport: Transport, arch: str) -> None:
        self.transport, self.arch = transport, arch
        system, machine = ("Linux", transport.arch) if transport.arch else ask_system(transport)
        native = arch in (architecture(machine), _ALSO_RUNS.get(architecture(machine)))
        if system != "Linux" or not (native or transport.settings.launcher):
            raise cc.DeviceError(
                f"the target is Linux on {arch}, and {transport.name} is {system} on {machine}; "
                "compile with the -mtriple of that device, or use another"
            )
        self.emulated = transport.emulated or not native
        self.foreign = "" if native else f"It is {machine}, so its launcher must emulate {arch}"
        """Why a runner may fail to start."""
        self.description = transport.name if transport.emulated else f"{arch} on {transport.name}"

    @abstractmethod
    def link(self, program: cc.Program, header: bytes) -> Runner:
        """`runner_source()` linked with the program, whose weights will begin with `header`."""

    def load(self, program: cc.Program) -> cc.Executable:
        # The host judges the checks, so to the runner they are outputs like any other.
        return RemoteExecutable(self, replace(program, plan=replace(program.plan, checks=())))


class RemoteExecutable(cc.Executable):
    """Calls take turns. One that fails ends its runner, and the next starts another."""

    def __init__(self, device: RemoteDevice, program: cc.Program) -> None:
        self._device, self._program, self.unit = device, program, device.unit
        header = weights_header(program.plan)
        self._runner = device.link(program, header)
        self._files = (Upload([memoryview(self._runner.executable)]), Upload(weights_file(program, header)))
        self._lock = cc.Lock()
        self._session: Session | None = self._start()

    def _start(self) -> Session:
        transport, plan = self._device.transport, self._program.plan
        try:
            session = Session(transport, self._program, *self._files)
        except cc.DeviceError as error:
            raise cc.DeviceError(f"{error}\n{self._device.foreign}".strip()) from None
        try:
            if absent := lacking(self._device.arch, session.features, self._runner.features):
                raise cc.DeviceError(
                    f"the module needs CPU features that {transport.name} lacks: "
                    f"{', '.join(absent)}; compile it with that device's -mcpu"
                )
            counts = len(plan.steps), len(plan.inputs), len(plan.outputs)
            sizes = (spec.nbytes for spec in (*plan.inputs, *plan.outputs))
            threads = self._runner.threads or (cc.usable_cores() if transport.is_local else 0)
            opening = words(threads, transport.settings.timeout, *counts, *sizes)
            session.call(Kind.OPEN, [opening], [])
        except BaseException:
            session.channel.close()
            raise
        return session

    def _call(self, kind: Kind, inputs: Sequence[cc.Array], reply: Sequence[cc.Array], runs: int = 1) -> None:
        timed = kind in (Kind.TIME, Kind.PROFILE)
        outputs = [0] * len(self._program.plan.outputs) if timed else [x.nbytes for x in reply]
        request = [words(*[runs] * timed, *(x.nbytes for x in inputs), *outputs)]
        request += map(_bytes, inputs)
        with self._lock:
            session, self._session = self._session, None
            if session is None or session.channel.owner != os.getpid():
                session = self._start()
            try:
                session.call(kind, request, [_bytes(array) for array in reply], runs)
            except BaseException:
                session.channel.close()
                raise
            self._session = session

    def run(self, inputs: Sequence[cc.Array]) -> list[cc.Array]:
        plan = self._program.plan
        return self.run_live(plan, self._live(inputs), [spec.shape for spec in plan.outputs])

    def run_live(
        self, plan: cc.Plan, inputs: Sequence[cc.Array], shapes: Sequence[cc.Shape]
    ) -> list[cc.Array]:
        outputs = [np.empty(shape, x.dtype.numpy) for x, shape in zip(plan.outputs, shapes, strict=True)]
        if not plan.counted:
            self._call(Kind.RUN, inputs, outputs)
            return outputs
        first = len(outputs) - len(plan.counted) - len(plan.checks)
        with self._lock:  # the counts come first, and say how much of the rest to fetch
            self._call(Kind.RUN, inputs, [*[_NOTHING] * first, *outputs[first:]])
            values = _values(plan.given, inputs[-1] if plan.given else ()) | _values(
                plan.counted, outputs[first:]
            )
            self._call(Kind.FETCH, [_NOTHING] * len(inputs), _in_use(outputs, plan.outputs, values))
        return outputs

    def _live(self, inputs: Sequence[cc.Array]) -> Sequence[cc.Array]:
        """The elements in use, of inputs that have the shapes of their limits."""
        plan = self._program.plan
        return _in_use(inputs, plan.inputs, _values(plan.given, inputs[-1])) if plan.given else inputs

    def time(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        lengths = np.empty(repeats, "<i8")
        self._call(Kind.TIME, self._live(inputs), [lengths], repeats)
        return self._in_units(lengths)

    def profile(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        if self._program.plan.loops:
            raise cc.TargetError("the kernels of a program that has loops cannot be timed one by one")
        warming = int(self.unit == "s")
        ticks = np.empty((warming + repeats, len(self._program.plan.steps) + 1), "<i8")
        self._call(Kind.PROFILE, self._live(inputs), [ticks], len(ticks))
        return self._in_units(np.median(np.diff(ticks[warming:], axis=1), axis=0))

    def _in_units(self, ticks: cc.Array) -> list[float]:
        return [float(x) * (1e-9 if self.unit == "s" else 1) for x in ticks]


def _values(sizes: Sequence[cc.Size], numbers: Iterable[Any]) -> dict[str, int]:
    return {size.name: int(n) for size, n in zip(sizes, numbers, strict=False)}


def _in_use(
    arrays: Sequence[cc.Array], specs: Sequence[cc.TensorSpec], sizes: dict[str, int]
) -> list[cc.Array]:
    shapes = (cc.bounds(cc.sizes.resolve(x.sizes or x.shape, sizes)) for x in specs)
    return [x.reshape(-1)[: math.prod(shape)] for x, shape in zip(arrays, shapes, strict=True)]


def _bytes(array: cc.Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
