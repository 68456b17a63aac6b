"""Runs a program as one CUDA graph."""

from __future__ import annotations

import statistics
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from cuda.bindings import driver as api

import core_compiler as cc

from . import dlpack
from .codegen import FORMAT
from .dlpack import DeviceArray, Resident
from .driver import Gpu, call, gpu
from .graphs import Loaded
from .intrinsics import CHUNK
from .target import capability
from .transfers import LARGE, Results, porters

_BINDINGS = 16
"""How many graphs are made for addresses that callers keep using."""
_TIMED_STEPS = 32
"""A shorter plan is timed several times over, since an event takes longer than a small kernel."""


class CudaDevice(cc.Device):
    def __init__(self, number: int) -> None:
        self.gpu = gpu(number)
        self.description = f"{self.gpu.name} (sm_{self.gpu.capability})"

    def load(self, program: cc.Program) -> CudaExecutable:
        info = program.artifact.info
        if info.get("format") not in range(1, FORMAT + 1):
            raise cc.DeviceError("another version of the cuda plugin made this module; compile it again")
        built, have = capability(info["arch"]), self.gpu.capability
        remedy = f"compile it for `cuda -arch=sm_{have}`"
        if built // 10 != have // 10 or built > have:
            raise cc.DeviceError(
                f"the module was built for {info['arch']}, which {self.description} cannot run; {remedy}"
            )
        shared = max((kernel["shared"] for kernel in info["kernels"].values()), default=0)
        if shared > self.gpu.shared_bytes:
            raise cc.DeviceError(
                f"the module was built for {info['arch']} and needs {shared:,} bytes of shared memory, "
                f"of which {self.description} has {self.gpu.shared_bytes:,}; {remedy}"
            )
        return CudaExecutable(self.gpu, program)


class CudaExecutable(cc.Executable):
    """A run is queued on the caller's stream, and returns when it is done.

    One graph reads and writes fixed places, with copies in and out. When the same device arrays
    come again, as they do from a caching allocator, they get a graph that uses them where they are.
    """

    def __init__(self, gpu: Gpu, program: cc.Program) -> None:
        self._gpu, self._plan = gpu, program.plan
        self._lock = cc.Lock()
        self._loaded = loaded = Loaded(gpu)
        weakref.finalize(self, loaded.free).atexit = False
        plan = program.plan
        self._results = plan.outputs[: len(plan.outputs) - len(plan.checks)]
        self._spare: list[list[tuple[int, set[int]]]] = [[] for _ in self._results]
        """For each result: memory that callers have dropped, and the streams that used it."""
        self._arrays = [Results(spec) for spec in self._results]
        self._bound: dict[tuple[int, ...], Any] = {}
        self._seen: deque[tuple[int, ...]] = deque(maxlen=_BINDINGS)
        with gpu:
            loaded.load(program)
            self._inputs = [loaded.allocate(spec.nbytes) for spec in plan.inputs]
            self._outputs = [loaded.allocate(spec.nbytes) for spec in self._results]
            count = len(self._results)
            loaded.pin({n: x for n, x in enumerate(plan.outputs) if x.nbytes < LARGE or n >= count})
            # The kernels write the checks straight to the host.
            self._checks = [loaded.views[n].ctypes.data for n in range(count, len(plan.outputs))]
            self._graph = loaded.capture(plan.steps, self._inputs, self._outputs + self._checks)

    def adopt(self, spec: cc.TensorSpec, value: object) -> Resident | None:
        return dlpack.adopt(spec, value, self._gpu.number)

    def run(self, inputs: Sequence[cc.Array | Resident]) -> list[Any]:
        streams = [x.stream for x in inputs if isinstance(x, Resident)]
        with self._gpu, self._lock:
            results = self._run_resident(inputs, streams) if streams else self._run_from_host(inputs)
            checks = range(len(results), len(self._plan.outputs))
            return [*results, *(self._loaded.views[n].copy() for n in checks)]

    def _run_from_host(self, inputs: Sequence[cc.Array | Resident]) -> list[Any]:
        stream, pinned = self._loaded.stream, self._loaded.views
        self._sources(inputs, stream)
        call(api.cuGraphLaunch, self._graph, stream)
        for n, pointer in enumerate(self._outputs):
            if n in pinned:
                call(api.cuMemcpyDtoHAsync, pinned[n].ctypes.data, pointer, pinned[n].nbytes, stream)
        call(api.cuStreamSynchronize, stream)
        return [pinned[n].copy() if n in pinned else self._fetched(n, x) for n, x in enumerate(self._outputs)]

    def _run_resident(self, inputs: Sequence[cc.Array | Resident], streams: list[int]) -> list[Any]:
        stream = streams[0]
        for other in set(streams) - {stream}:
            call(api.cuStreamSynchronize, other)
        sources = self._sources(inputs, stream)
        results = [self._device_array(n, stream) for n in range(len(self._results))]
        targets = [result.pointer for result in results]
        if (graph := self._binding(sources, targets)) is not None:
            call(api.cuGraphLaunch, graph, stream)
        else:
            _copy(self._plan.inputs, sources, self._inputs, stream)
            call(api.cuGraphLaunch, self._graph, stream)
            _copy(self._results, self._outputs, targets, stream)
        call(api.cuStreamSynchronize, stream)
        return results

    def _sources(self, inputs: Sequence[cc.Array | Resident], stream: int) -> list[int]:
        """Where the inputs are on the GPU, once `stream` has done what is queued."""
        pointers = []
        for x, place in zip(inputs, self._inputs, strict=True):
            if not isinstance(x, Resident) and x.nbytes >= LARGE:
                porters(self._gpu).upload(place, x)
            elif not isinstance(x, Resident):
                call(api.cuMemcpyHtoDAsync, place, x.ctypes.data, x.nbytes, stream)
            pointers.append(x.pointer if isinstance(x, Resident) else place)
        return pointers

    def _binding(self, sources: list[int], targets: list[int]) -> Any:
        """The graph for these addresses, if they have come before and suit the kernels' loads."""
        key = (*sources, *targets)
        if key not in self._bound and len(self._bound) < _BINDINGS:
            if key in self._seen and not any(pointer % CHUNK for pointer in sources):
                self._bound[key] = self._loaded.capture(self._plan.steps, sources, targets + self._checks)
            self._seen.append(key)
        return self._bound.get(key)

    def _device_array(self, number: int, stream: int) -> DeviceArray:
        spec, spare = self._results[number], self._spare[number]
        pointer, users = spare.pop() if spare else (self._loaded.allocate(spec.nbytes), set())
        if users - {stream}:
            call(api.cuCtxSynchronize)
        release = partial(self._release, number, pointer)
        return DeviceArray(spec, pointer, self._gpu.number, partial(self._fetched, number), release)

    def _release(self, number: int, pointer: int, users: set[int]) -> None:
        self._spare[number].append((pointer, users))

    def _fetched(self, number: int, pointer: int) -> cc.Array:
        """A copy on the host of a finished result."""
        with self._gpu, self._lock:
            array = self._arrays[number].new()
            if array.nbytes >= LARGE:
                porters(self._gpu).download(array, pointer)
            else:
                call(api.cuMemcpyDtoH, array.ctypes.data, pointer, array.nbytes)
        return array

    def time(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        copies = max(_TIMED_STEPS // max(len(self._plan.steps), 1), 1)
        (seconds,) = self._replays(inputs, [self._plan.steps * copies], repeats)
        return [time / copies for time in seconds]

    def profile(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        """Kernels overlap, so a step's time is how much later the plan ends with it than without."""
        beginnings = [self._plan.steps[:n] for n in range(len(self._plan.steps) + 1)]
        ends = map(statistics.median, self._replays(inputs, beginnings, repeats))
        return [max(stop - start, 0.0) for start, stop in pairwise(ends)]

    def kernel_time(self, inputs: Sequence[cc.Array], repeats: int) -> float:
        return statistics.median(self.time(inputs, repeats))

    def _replays(
        self, inputs: Sequence[cc.Array], plans: Sequence[Sequence[cc.Step]], repeats: int
    ) -> list[list[float]]:
        """The seconds that each list of steps takes, queued behind a whole run every time."""
        loaded, seconds = self._loaded, []
        with self._gpu as cuda, self._lock:
            stream = cuda.Stream()
            _copy(self._plan.inputs, self._sources(inputs, stream.handle), self._inputs, stream.handle)
            events = [(cuda.Event(), cuda.Event()) for _ in range(repeats + 1)]
            for steps in plans:
                graph = loaded.capture(steps, self._inputs, self._outputs + self._checks)
                for start, stop in events:
                    call(api.cuGraphLaunch, self._graph, stream.handle)
                    start.record(stream)
                    call(api.cuGraphLaunch, graph, stream.handle)
                    stop.record(stream)
                stream.synchronize()
                loaded.discard_last_graph()
                seconds.append([stop.time_since(start) / 1e3 for start, stop in events[1:]])
            del stream, events, start, stop  # pycuda can free them only inside the context
        return seconds


def _copy(
    specs: Sequence[cc.TensorSpec], sources: Sequence[int], targets: Sequence[int], stream: int
) -> None:
    for spec, source, target in zip(specs, sources, targets, strict=True):
        if source != target:
            call(api.cuMemcpyAsync, target, source, spec.nbytes, stream)
