"""Prints kernels as OpenCL C, and has the driver accept or refuse them."""

from collections.abc import Sequence

import pyopencl as cl

import core_compiler as cc
from core_compiler.ir import Kernel
from core_sdk.cfamily import print_kernels

from . import programs
from .dialect import GpuDialect, OpenCLDialect
from .platforms import checked, choose


def _dialect(target: cc.Target) -> OpenCLDialect:
    return OpenCLDialect() if "cpu" in target.machine.features else GpuDialect()


class OpenCLCodegen(cc.Codegen):
    """The artifact is source, so a saved module runs on any device that has room for its kernels."""

    def source(self, kernel: Kernel, target: cc.Target) -> str:
        return print_kernels([kernel], _dialect(target))

    def build(self, kernels: Sequence[Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        if not kernels:
            return cc.Artifact({})
        device, source = choose(target.options), print_kernels(kernels, _dialect(target))
        with checked("building the kernels"):
            try:
                program = programs.build(device, source)
            except cl.Error:
                for kernel in kernels:
                    self._blame(kernel, target, device)
                raise
            for kernel in kernels:
                if reason := refusal(cl.Kernel(program, kernel.name), kernel.threads, device):
                    raise cc.KernelRejectedError(kernel.name, reason)
        return cc.Artifact({"kernels.cl": source.encode()})

    def _blame(self, kernel: Kernel, target: cc.Target, device: cl.Device) -> None:
        """Raises an error that names `kernel`, if it does not build alone."""
        try:
            programs.build(device, self.source(kernel, target))
        except cl.Error as error:
            if error.code == cl.status_code.OUT_OF_RESOURCES or "too much" in str(error):
                raise cc.KernelRejectedError(kernel.name, str(error)) from None
            raise cc.DeviceError(f"the driver cannot build kernel {kernel.name}: {error}") from None


def refusal(kernel: cl.Kernel, threads: int, device: cl.Device) -> str | None:
    """Why the driver will not launch a kernel in work-groups of `threads`, or None."""
    most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    if threads > most:
        return f"it has {threads} threads in a work-group, and the driver allows it {most}"
    used = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)
    if used > device.local_mem_size:
        return f"it uses {used} bytes of local memory, and the device has {device.local_mem_size}"
    return None
