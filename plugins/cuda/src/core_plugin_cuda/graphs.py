"""A program's code and memory on the GPU, and the CUDA graphs that launch it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver as api

import core_compiler as cc

from .driver import Gpu, call, is_inherited
from .grids import Grids, enough

_NON_BLOCKING = 1
_REMEMBERED = 4096
_SHARED_LIMIT = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_abandoned: list[Loaded] = []
"""What a forked child may not free, since it is the parent's."""


class Loaded:
    """All that an executable holds of the driver. Call its methods inside the GPU's context."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.views: list[cc.Array] = []
        """Of the pinned memory, which pycuda frees with the last of them."""
        self._owned: list[Any] = []
        self._modules: list[Any] = []
        self._graphs: list[Any] = []

    def load(self, program: cc.Program) -> None:
        plan, self._info = program.plan, program.artifact.info
        formulas = {name: x["blocks"] for name, x in self._info["kernels"].items() if x.get("blocks")}
        self.grids = lru_cache(_REMEMBERED)(partial(enough, formulas))
        *offsets, total = cc.constant_offsets(plan.constants)
        weights, self._arena = self.allocate(total), self.allocate(plan.arena_bytes)
        self._constants = [weights + at for at in offsets]
        with self.gpu as cuda:
            for place, data in zip(self._constants, program.constants, strict=True):
                if data.size:
                    cuda.memcpy_htod(place, data)
            cuda.Context.synchronize()
            self._owned.append(cuda.Stream(_NON_BLOCKING))
            self.stream: int = self._owned[-1].handle
        # The modules are not pycuda's, because it does not give out the handles of its functions.
        self._functions = {}
        for name, kernel in self._info["kernels"].items():
            self._modules.append(call(api.cuModuleLoadData, program.artifact.files[f"{name}.cubin"]))
            self._functions[name] = call(api.cuModuleGetFunction, self._modules[-1], name.encode())
            call(api.cuFuncSetAttribute, self._functions[name], _SHARED_LIMIT, kernel["shared"])

    def allocate(self, nbytes: int) -> int:
        with self.gpu as cuda:
            self._owned.append(cuda.mem_alloc(max(nbytes, 1)))
        return int(self._owned[-1])

    def pin(self, sizes: Sequence[int]) -> None:
        """Makes views of so many bytes each, in one block of pinned memory."""
        *offsets, total = cc.constant_offsets(sizes)
        with self.gpu as cuda:
            memory = cuda.pagelocked_empty(total + 1, np.uint8)
        self.views += (memory[at : at + nbytes] for at, nbytes in zip(offsets, sizes, strict=True))

    def capture(
        self, steps: Sequence[cc.Step], inputs: Sequence[int], outputs: Sequence[int], grids: Grids
    ) -> Any:
        """A graph of `steps`, with the plan's inputs and outputs at these addresses."""
        most = dict(grids)
        places = {"input": inputs, "output": outputs, "constant": self._constants}
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(api.cuStreamBeginCapture, self.stream, mode)
        try:
            for step in steps:
                pointers = tuple(
                    self._arena + ref.at if ref.space == "arena" else places[ref.space][ref.at]
                    for ref in step.args
                )
                if blocks := min(step.tasks, most.get(step.kernel, step.tasks)):
                    self._launch(step, blocks, pointers)
        except BaseException:
            api.cuStreamEndCapture(self.stream)
            raise
        graph = call(api.cuStreamEndCapture, self.stream)
        try:
            self._graphs.append(call(api.cuGraphInstantiate, graph, 0))
        finally:
            call(api.cuGraphDestroy, graph)
        return self._graphs[-1]

    def _launch(self, step: cc.Step, blocks: int, pointers: tuple[int, ...]) -> None:
        config, kernel = api.CUlaunchConfig(), self._info["kernels"][step.kernel]
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.get("threads", step.threads), 1, 1
        config.sharedMemBytes = kernel["shared"]
        config.hStream = self.stream
        if self._info["dependent_launch"]:
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        maps = [_encoded(pointers[number], **fields) for number, fields in kernel.get("maps", ())]
        arguments = ((*pointers, *maps), (ctypes.c_void_p,) * len(pointers) + (None,) * len(maps))
        call(api.cuLaunchKernelEx, config, self._functions[step.kernel], arguments, 0)

    def discard(self, graph: Any) -> None:
        self._graphs[:] = [x for x in self._graphs if x is not graph]
        call(api.cuGraphExecDestroy, graph)

    def free(self) -> None:
        if is_inherited():
            _abandoned.append(self)
            return
        with self.gpu:
            while self._graphs:
                call(api.cuGraphExecDestroy, self._graphs.pop())
            while self._modules:
                call(api.cuModuleUnload, self._modules.pop())
            self._owned.clear()
            self.views.clear()


def _encoded(
    pointer: int, size: int, shape: cc.Shape, strides: cc.Shape, start: int, width: int, rows: int,
    lower: cc.Shape, upper: cc.Shape, steps: cc.Shape,
) -> Any:  # fmt: skip
    """A `TensorMap` of the buffer at `pointer`, as the copy engine reads it."""
    tensor = (
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
        len(shape),
        pointer + start * size,
        [api.cuuint64_t(n) for n in shape],
        [api.cuuint64_t(stride * size) for stride in strides[1:]],
    )
    manner = (
        [api.cuuint32_t(n) for n in (1, *(steps or [1]), 1)],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{width * size}B"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if steps:
        return call(api.cuTensorMapEncodeIm2col, *tensor, list(lower), list(upper), width, rows, *manner)
    return call(api.cuTensorMapEncodeTiled, *tensor, [api.cuuint32_t(n) for n in (width, rows, 1)], *manner)
