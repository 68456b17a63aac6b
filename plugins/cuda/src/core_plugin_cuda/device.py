"""Runs a program as one CUDA graph."""

from __future__ import annotations

import ctypes
import statistics
import threading
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

import core_compiler as cc

from . import dlpack
from .codegen import FORMAT
from .dlpack import DEFAULT_STREAM, DeviceArray, Resident
from .driver import Gpu, api, call, gpu
from .target import capability

_TIMED_STEPS = 32
"""A shorter plan is timed several times over, since an event takes longer than a small kernel."""


class CudaDevice(cc.Device):
    def __init__(self, number: int) -> None:
        self.gpu = gpu(number)
        self.description = f"{self.gpu.name} (sm_{self.gpu.capability})"

    def load(self, program: cc.Program) -> CudaExecutable:
        info = program.artifact.info
        if info.get("format") != FORMAT:
            raise cc.DeviceError(
                "another version of the cuda plugin made this module; compile it again"
            )
        built, have = capability(info["arch"]), self.gpu.capability
        if built // 10 != have // 10 or built > have:
            raise cc.DeviceError(
                f"the module was built for {info['arch']}, which {self.description} cannot run; "
                f"compile it for `cuda -arch=sm_{have}`"
            )
        return CudaExecutable(self.gpu, program)


class _Holdings:
    """What an executable has of the driver, which must be given back inside the GPU's context."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.objects: list[Any] = []
        self.graphs: list[Any] = []
        self.modules: list[Any] = []
        self.pinned: list[cc.Array] = []

    def keep(self, held: Any) -> Any:
        self.objects.append(held)
        return held

    def allocate(self, nbytes: int) -> int:
        with self.gpu as cuda:
            return int(self.keep(cuda.mem_alloc(max(nbytes, 1))))

    def free(self) -> None:
        with self.gpu:
            for graph in self.graphs:
                call(api.cuGraphExecDestroy, graph)
            for module in self.modules:
                call(api.cuModuleUnload, module)
            self.objects.clear()
            self.pinned.clear()


class CudaExecutable(cc.Executable):
    """Inputs are copied to fixed places, the graph is replayed, and outputs are copied out.

    All of that is queued on the caller's stream, and `run` returns when it is done.
    """

    def __init__(self, gpu: Gpu, program: cc.Program) -> None:
        self._gpu, self._plan, self._info = gpu, program.plan, program.artifact.info
        self._lock = threading.Lock()
        self._held = held = _Holdings(gpu)
        weakref.finalize(self, held.free).atexit = False
        plan = program.plan
        self._results = len(plan.outputs) - len(plan.checks)
        self._spare: list[list[tuple[int, set[int]]]] = [[] for _ in plan.outputs]
        """For each output: memory that callers have dropped, and the streams that used it."""

        # Inputs, then outputs, lie in one block, which has a twin in pinned memory.
        sizes = [spec.nbytes for spec in plan.inputs + plan.outputs]
        self._offsets = cc.constant_offsets(sizes)
        self._block = held.allocate(self._offsets[-1])
        *offsets, total = cc.constant_offsets(plan.constants)
        weights = held.allocate(total)
        self._arena = held.allocate(plan.arena_bytes)
        self._places = {
            "input": [self._block + at for at in self._offsets[: len(plan.inputs)]],
            "output": [self._block + at for at in self._offsets[len(plan.inputs) : -1]],
            "constant": [weights + at for at in offsets],
        }
        with gpu as cuda:
            for place, data in zip(self._places["constant"], program.constants, strict=True):
                if data.size:
                    cuda.memcpy_htod(place, data)
            self._stream = held.keep(cuda.Stream(1)).handle
            self._functions = {
                name: self._function(name, program.artifact.files[f"{name}.cubin"])
                for name in self._info["kernels"]
            }
            self._graph = self._capture(plan.steps)
            call(api.cuStreamSynchronize, DEFAULT_STREAM)

    def _function(self, name: str, cubin: bytes) -> Any:
        """A kernel's handle. pycuda keeps those of its own modules to itself."""
        module = call(api.cuModuleLoadData, cubin)
        self._held.modules.append(module)
        function = call(api.cuModuleGetFunction, module, name.encode())
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(api.cuFuncSetAttribute, function, limit, self._info["kernels"][name]["shared"])
        return function

    def _launch(self, step: cc.Step) -> None:
        kernel = self._info["kernels"][step.kernel]
        attributes = []
        if self._info["dependent_launch"]:
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            attributes.append(early)
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = step.tasks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = step.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel["shared"], self._stream
        config.attrs, config.numAttrs = attributes, len(attributes)
        pointers = tuple(
            self._arena + ref.at if ref.space == "arena" else self._places[ref.space][ref.at]
            for ref in step.args
        )
        arguments = (pointers, (ctypes.c_void_p,) * len(pointers))
        call(api.cuLaunchKernelEx, config, self._functions[step.kernel], arguments, 0)

    def _capture(self, steps: Sequence[cc.Step]) -> Any:
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(api.cuStreamBeginCapture, self._stream, mode)
        try:
            for step in steps:
                self._launch(step)
        except cc.DeviceError:
            api.cuStreamEndCapture(self._stream)
            raise
        graph = call(api.cuStreamEndCapture, self._stream)
        try:
            self._held.graphs.append(call(api.cuGraphInstantiate, graph, 0))
        finally:
            call(api.cuGraphDestroy, graph)
        return self._held.graphs[-1]

    @cached_property
    def _pinned(self) -> tuple[int, list[cc.Array]]:
        """The address of the block's twin, and a view of each input and output in it."""
        with self._gpu as cuda:
            memory = cuda.pagelocked_empty(self._offsets[-1] + 1, np.uint8)
        specs = self._plan.inputs + self._plan.outputs
        self._held.pinned += [
            memory[at : at + spec.nbytes].view(spec.dtype.numpy).reshape(spec.shape)
            for at, spec in zip(self._offsets, specs, strict=False)
        ]
        return memory.ctypes.data, self._held.pinned

    def adopt(self, spec: cc.TensorSpec, value: object) -> Resident | None:
        return dlpack.adopt(spec, value, self._gpu.number)

    def run(self, inputs: Sequence[cc.Array | Resident]) -> list[Any]:
        streams = [x.stream for x in inputs if isinstance(x, Resident)]
        stream = streams[0] if streams else self._stream
        stay = self._results if streams else 0
        with self._lock, self._gpu:
            self._upload(inputs, stream)
            call(api.cuGraphLaunch, self._graph, stream)
            resident = [self._device_output(n, stream) for n in range(stay)]
            first = len(inputs) + stay
            if stay == len(self._plan.outputs):
                call(api.cuStreamSynchronize, stream)
                return resident
            (host, views), start = self._pinned, self._offsets[first]
            size = self._offsets[-1] - start
            call(api.cuMemcpyDtoHAsync, host + start, self._block + start, size, stream)
            call(api.cuStreamSynchronize, stream)
            return [*resident, *(view.copy() for view in views[first:])]

    def _upload(self, inputs: Sequence[cc.Array | Resident], stream: int) -> None:
        for number, (x, spec) in enumerate(zip(inputs, self._plan.inputs, strict=True)):
            at = self._offsets[number]
            if isinstance(x, Resident):
                if x.stream != stream:
                    call(api.cuStreamSynchronize, x.stream)
                call(api.cuMemcpyDtoDAsync, self._block + at, x.pointer, spec.nbytes, stream)
            else:
                host, views = self._pinned
                np.copyto(views[number], x)
                call(api.cuMemcpyHtoDAsync, self._block + at, host + at, spec.nbytes, stream)

    def _device_output(self, number: int, stream: int) -> DeviceArray:
        spec, spare = self._plan.outputs[number], self._spare[number]
        pointer, users = spare.pop() if spare else (self._held.allocate(spec.nbytes), set())
        if users - {stream}:
            call(api.cuCtxSynchronize)
        call(api.cuMemcpyDtoDAsync, pointer, self._places["output"][number], spec.nbytes, stream)
        release = partial(self._release, number, pointer)
        return DeviceArray(spec, pointer, self._gpu.number, self._fetch, release)

    def _release(self, number: int, pointer: int, users: set[int]) -> None:
        self._spare[number].append((pointer, users))

    def _fetch(self, array: cc.Array, pointer: int) -> None:
        with self._gpu:
            call(api.cuMemcpyDtoH, array.ctypes.data, pointer, array.nbytes)

    def time(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        self.run(inputs)
        copies = max(_TIMED_STEPS // max(len(self._plan.steps), 1), 1)
        with self._lock, self._gpu:
            return [t / copies for t in self._replay(self._plan.steps * copies, repeats)]

    def profile(self, inputs: Sequence[cc.Array], repeats: int) -> list[float]:
        """Kernels overlap, so a step's time is how much later the plan ends with it than without."""
        self.run(inputs)
        steps = self._plan.steps
        with self._lock, self._gpu:
            ends = [
                statistics.median(self._replay(steps[:n], repeats)) for n in range(len(steps) + 1)
            ]
        return [max(stop - start, 0.0) for start, stop in pairwise(ends)]

    def _replay(self, steps: Sequence[cc.Step], repeats: int) -> list[float]:
        """The seconds that `steps` take, each time queued behind a whole run."""
        graph = self._capture(steps)
        with self._gpu as cuda:
            stream = cuda.Stream(1)
            events = [(cuda.Event(), cuda.Event()) for _ in range(repeats + 1)]
            for start, stop in events:
                call(api.cuGraphLaunch, self._graph, stream.handle)
                start.record(stream)
                call(api.cuGraphLaunch, graph, stream.handle)
                stop.record(stream)
            stream.synchronize()
            call(api.cuGraphExecDestroy, self._held.graphs.pop())
            return [stop.time_since(start) / 1e3 for start, stop in events[1:]]
