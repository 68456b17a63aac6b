"""Runs a program as one CUDA graph."""

from __future__ import annotations

import math
import statistics
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from cuda.bindings import driver as api

import core_compiler as cc

from . import dlpack
from .dlpack import DeviceArray, Resident
from .driver import Gpu, call
from .graphs import Loaded
from .grids import ALL
from .intrinsics import CHUNK
from .transfers import LARGE, Results, porters

_BINDINGS = 16
"""How many graphs are made for addresses that callers keep using. Free sizes get 16 times as many."""
_PINNED = 1 << 20
"""Results of up to this many bytes come through pinned memory of their own."""
_TIMED_STEPS = 32
"""A shorter plan is timed several times over, since an event takes longer than a small kernel."""


class Held:
    """A session's state, which kernels write in place."""

    def __init__(self, spec: cc.TensorSpec, pointer: int) -> None:
        self.spec, self.pointer = spec, pointer


_Input: TypeAlias = cc.Array | Resident | Held


class CudaExecutable(cc.Executable):
    """A run is queued on the caller's stream, and returns when it is done.

    One graph reads and writes fixed places, with copies in and out. When the same device arrays
    come again, as they do from a caching allocator, they get a graph that uses them where they are.
    Free sizes choose among graphs that differ only in their `grids`.
    """

    def __init__(self, gpu: Gpu, program: cc.Program) -> None:
        self._gpu, self._plan, self._lock = gpu, program.plan, cc.Lock()
        self._loaded = loaded = Loaded(gpu)
        weakref.finalize(self, loaded.free).atexit = False
        plan = program.plan
        self._results = plan.outputs[: len(plan.outputs) - len(plan.checks)]
        self._shapes = [spec.shape for spec in plan.outputs]
        self._spare: list[list[tuple[int, set[int]]]] = [[] for _ in self._results]
        """For each result: memory that callers have dropped, and the streams that used it."""
        self._arrays = [Results(spec.dtype) for spec in self._results]
        self._room = _BINDINGS * (16 if plan.given or plan.kept else 1)
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        """By its bytes, the memory of sessions that have ended."""
        self._fixed: dict[tuple[object, ...], Any] = {}
        self._bound: dict[tuple[object, ...], Any] = {}
        self._seen: deque[tuple[object, ...]] = deque(maxlen=self._room)
        self._sizes, self._grids = b"", ALL
        """The sizes that the GPU holds, and what they call for."""
        with gpu:
            loaded.load(program)
            kept = {x.input for x in plan.kept}  # whose places each run's session gives
            self._inputs = [loaded.allocate(spec.nbytes * (spec.name not in kept)) for spec in plan.inputs]
            self._outputs = [loaded.allocate(spec.nbytes) for spec in self._results]
            loaded.pin([min(spec.nbytes, _PINNED) for spec in plan.outputs])
            # The kernels write the checks straight to the host.
            self._checks = [view.ctypes.data for view in loaded.views[len(self._results) :]]
            if not plan.given and not plan.kept:
                self._graph()

    def adopt(self, spec: cc.TensorSpec, value: object) -> Resident | None:
        return dlpack.adopt(spec, value, self._gpu.number)

    def hold(self, spec: cc.TensorSpec, start: cc.Array) -> Held:
        with self._gpu, self._lock:
            idle = self._idle[spec.nbytes]
            held = Held(spec, idle.pop() if idle else self._loaded.allocate(spec.nbytes))
            weakref.finalize(held, idle.append, held.pointer).atexit = False
            if start.size:
                whole = spec.around(start)
                call(api.cuMemcpyHtoDAsync, held.pointer, whole.ctypes.data, spec.nbytes, self._loaded.stream)
            else:
                call(api.cuMemsetD8Async, held.pointer, 0, spec.nbytes, self._loaded.stream)
            call(api.cuStreamSynchronize, self._loaded.stream)
        return held

    def fetch(self, held: Held, shape: cc.Shape) -> cc.Array:
        whole = np.empty(held.spec.shape, held.spec.dtype.numpy)
        with self._gpu:
            call(api.cuMemcpyDtoH, whole.ctypes.data, held.pointer, whole.nbytes)
        return super().fetch(whole, shape)

    def run(self, inputs: Sequence[_Input]) -> list[Any]:
        return self.run_live(self._plan, inputs, self._shapes)

    def run_live(self, plan: cc.Plan, inputs: Sequence[_Input], shapes: Sequence[cc.Shape]) -> list[Any]:
        streams = [x.stream for x in inputs if isinstance(x, Resident)]
        with self._gpu, self._lock:
            results = (
                self._run_resident(inputs, shapes, streams) if streams else self._run_host(inputs, shapes)
            )
            if self._checks:
                results += (np.array(view[0], bool) for view in self._loaded.views[len(results) :])
            return results

    def _run_host(self, inputs: Sequence[_Input], shapes: Sequence[cc.Shape]) -> list[Any]:
        stream, pinned = self._loaded.stream, {}
        self._sources(inputs, stream)
        call(api.cuGraphLaunch, self._graph(), stream)
        for n, (spec, shape, view) in enumerate(zip(self._results, shapes, self._loaded.views, strict=False)):
            if (nbytes := math.prod(shape) * spec.dtype.size) <= view.size:
                call(api.cuMemcpyDtoHAsync, view.ctypes.data, self._outputs[n], nbytes, stream)
                pinned[n] = np.ndarray(shape, spec.dtype.numpy, view)
        call(api.cuStreamSynchronize, stream)
        return [
            pinned[n].copy() if n in pinned else self._fetched(n, shapes[n], pointer)
            for n, pointer in enumerate(self._outputs)
        ]

    def _run_resident(
        self, inputs: Sequence[_Input], shapes: Sequence[cc.Shape], streams: list[int]
    ) -> list[Any]:
        stream = streams[0]
        for other in set(streams) - {stream}:
            call(api.cuStreamSynchronize, other)
        sources = self._sources(inputs, stream)
        results: list[Any] = [self._device_array(n, shapes[n], stream) for n in range(len(self._results))]
        targets = [result.pointer for result in results]
        if (graph := self._binding(sources, targets)) is not None:
            call(api.cuGraphLaunch, graph, stream)
        else:
            _copy(inputs, sources, self._inputs, stream)
            call(api.cuGraphLaunch, self._graph(), stream)
            _copy(results, self._outputs, targets, stream)
        call(api.cuStreamSynchronize, stream)
        if self._plan.counted:
            self._cut(results)
        return results

    def _cut(self, results: list[Any]) -> None:
        """Brings the counted sizes to the host, and gives the other results the shapes that follow."""
        plan, first = self._plan, len(results) - len(self._plan.counted)
        results[first:] = map(np.asarray, results[first:])
        numbers = [*np.frombuffer(self._sizes, np.int32), *results[first:]]
        values = {size.name: int(n) for size, n in zip(plan.given + plan.counted, numbers, strict=True)}
        for spec, result in zip(self._results[:first], results, strict=False):
            result.shape = cc.sizes.resolve(spec.sizes or spec.shape, values)

    def _sources(self, inputs: Sequence[_Input], stream: int) -> list[int]:
        """Where the inputs are on the GPU, once `stream` has done what is queued."""
        pointers, given = self._inputs.copy(), inputs[-1] if self._plan.given else None
        sizes = given.tobytes() if isinstance(given, np.ndarray) else b""
        for n, x in enumerate(inputs):
            if isinstance(x, Resident):
                pointers[n] = x.pointer
            elif isinstance(x, Held):
                pointers[n] = self._inputs[n] = x.pointer
            elif x.nbytes >= LARGE:
                porters(self._gpu).upload(pointers[n], x)
            elif x is not given:
                call(api.cuMemcpyHtoDAsync, pointers[n], x.ctypes.data, x.nbytes, stream)
            elif sizes != self._sizes:
                self._sizes, self._grids = b"", self._loaded.grids(tuple(x.tolist()))
                call(api.cuMemcpyHtoDAsync, pointers[n], x.ctypes.data, x.nbytes, stream)
                self._sizes = sizes
        return pointers

    def _graph(self) -> Any:
        """The graph for the fixed places and the present sizes."""
        key, steps = (self._grids, *self._inputs), self._plan.steps
        if key not in self._fixed:
            if len(self._fixed) >= self._room:
                self._loaded.discard(self._fixed.pop(next(iter(self._fixed))))
            self._fixed[key] = self._loaded.capture(
                steps, self._inputs, self._outputs + self._checks, self._grids
            )
        return self._fixed[key]

    def _binding(self, sources: list[int], targets: list[int]) -> Any:
        """The graph for these addresses, if they have come before and suit the kernels' loads."""
        key, steps = (self._grids, *sources, *targets), self._plan.steps
        if key not in self._bound and len(self._bound) < self._room:
            if key in self._seen and all(pointer and pointer % CHUNK == 0 for pointer in sources):
                self._bound[key] = self._loaded.capture(steps, sources, targets + self._checks, self._grids)
            self._seen.append(key)
        return self._bound.get(key)

    def _device_array(self, number: int, shape: cc.Shape, stream: int) -> DeviceArray:
        spec, spare = self._results[number], self._spare[number]
        pointer, users = spare.pop() if spare else (self._loaded.allocate(spec.nbytes), set())
        if users - {stream}:
            call(api.cuCtxSynchronize)
        fetch, release = partial(self._fetched, number), partial(self._release, number, pointer)
        return DeviceArray(shape, spec.dtype, pointer, self._gpu.number, fetch, release)

    def _release(self, number: int, pointer: int, users: set[int]) -> None:
        self._spare[number].append((pointer, users))

    def _fetched(self, number: int, shape: cc.Shape, pointer: int) -> cc.Array:
        """A copy on the host of a finished result."""
        with self._gpu, self._lock:
            array = self._arrays[number].new(shape)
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
            _copy(inputs, self._sources(inputs, stream.handle), self._inputs, stream.handle)
            events = [(cuda.Event(), cuda.Event()) for _ in range(repeats + 1)]
            for steps in plans:
                graph = loaded.capture(steps, self._inputs, self._outputs + self._checks, self._grids)
                for start, stop in events:
                    call(api.cuGraphLaunch, self._graph(), stream.handle)
                    start.record(stream)
                    call(api.cuGraphLaunch, graph, stream.handle)
                    stop.record(stream)
                stream.synchronize()
                loaded.discard(graph)
                seconds.append([stop.time_since(start) / 1e3 for start, stop in events[1:]])
            del stream, events, start, stop  # pycuda can free them only inside the context
        return seconds


def _copy(arrays: Sequence[Any], sources: Sequence[int], targets: Sequence[int], stream: int) -> None:
    for array, source, target in zip(arrays, sources, targets, strict=True):
        if source != target and array.nbytes:
            call(api.cuMemcpyAsync, target, source, array.nbytes, stream)
