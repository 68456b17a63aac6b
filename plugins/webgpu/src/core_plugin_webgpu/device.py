"""The driver's five calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu

import core_compiler as cc
from core_sdk.driver import Argument, Call, Device

from .adapters import connect


class WebGpuDevice(Device):
    api, errors = "WebGPU", (wgpu.GPUError,)
    _ready: tuple[object, Any] = None, None
    _has_waited = False

    def __init__(self, target: cc.Target) -> None:
        super().__init__(target)
        self.gpu = connect(target.options)
        self.description = name = self.gpu.adapter.summary
        self.emulated, self.cuts_loops = "(CPU)" in name, "llvmpipe" in name

    def allocate(self, nbytes: int) -> wgpu.GPUBuffer:
        return self.gpu.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")

    def copy_in(self, memory: wgpu.GPUBuffer, data: cc.Array) -> None:
        self.gpu.queue.write_buffer(memory, 0, np.pad(data, (0, -data.size % 4)) if data.size % 4 else data)

    def copy_out(self, data: cc.Array, memory: wgpu.GPUBuffer) -> None:
        data[:] = np.asarray(self.gpu.queue.read_buffer(memory, 0, cc.aligned(data.size, 4)))[: data.size]
        self._has_waited = True

    def build(self, artifact: cc.Artifact, calls: Sequence[Call]) -> list[Any]:
        pipelines = {name: self._pipeline(name, code.decode()) for name, code in artifact.files.items()}
        return [(pipelines[x.kernel], self._bind(pipelines[x.kernel], x.args), x.blocks) for x in calls]

    def _pipeline(self, name: str, code: str) -> wgpu.GPUComputePipeline:
        module = self.gpu.create_shader_module(label=name, code=code)
        return self.gpu.create_compute_pipeline(label=name, layout="auto", compute={"module": module})

    def _bind(self, pipeline: wgpu.GPUComputePipeline, args: Sequence[Argument]) -> wgpu.GPUBindGroup:
        ranges = ({"buffer": x.memory, "offset": x.offset, "size": x.nbytes} for x in args)
        entries = [{"binding": number, "resource": x} for number, x in enumerate(ranges)]
        return self.gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def launch(self, launches: Sequence[Any]) -> None:
        """Commands can be submitted only once, so the next run's are encoded while the GPU works."""
        (encoded, commands), self._ready = self._ready, (None, None)
        self.gpu.queue.submit([commands if encoded is launches else self._encode(launches)])
        self._ready = launches, self._encode(launches)

    def _encode(self, launches: Sequence[Any]) -> wgpu.GPUCommandBuffer:
        encoder = self.gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, group, blocks in launches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(blocks)
        compute.end()
        return encoder.finish()

    def wait(self) -> None:
        if not self._has_waited:
            self.gpu.queue.submit([])  # Copies wait for a submission.
            self.gpu.queue.on_submitted_work_done_sync()
        self._has_waited = False
