"""Prints kernels as CUDA C++, and compiles them with NVRTC, several at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, ClassVar

from cuda.bindings import nvrtc

import core_compiler as cc
from core_compiler import DType, ir
from core_sdk.cfamily import Dialect, Parameter, print_kernels

from . import grids
from .copier import GROUP, has_copier
from .driver import call
from .overlap import overlapped, shared_bytes
from .target import architecture
from .tensormaps import maps_of

FORMAT = 2
"""The version of an artifact's `info`. The first gave a kernel only its `shared` bytes."""

_PRELUDE = """\
extern __shared__ __align__(1024) unsigned char block_memory[];

struct __align__(64) TensorMap { unsigned long long words[16]; };

template <class To, class From> __device__ __forceinline__ To bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

#define CONVERSION(name, From, To, from, to, text) \\
  __device__ __forceinline__ To name(From x) { To y; asm(text : to(y) : from(x)); return y; }
CONVERSION(from_float16, unsigned short, float, "h", "=f", "cvt.f32.f16 %0, %1;")
CONVERSION(to_float16, float, unsigned short, "f", "=h", "cvt.rn.f16.f32 %0, %1;")
CONVERSION(to_bfloat16, float, unsigned short, "f", "=h", "cvt.rn.bf16.f32 %0, %1;")

__device__ __forceinline__ unsigned pair(unsigned short low, unsigned short high) {
  unsigned both;
  asm("mov.b32 %0, {%1, %2};" : "=r"(both) : "h"(low), "h"(high));
  return both;
}

__device__ __forceinline__ unsigned short half_of(unsigned both, int which) {
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(both));
  return which ? high : low;
}

// Waits for the kernel before this one to finish, and lets the one after it start. The loop runs
// once: it keeps the assembler from moving the wait ahead of work that could have filled it.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  unsigned rounds = 0;
#pragma unroll 1
  do asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
  while (++rounds < gridDim.y);
#endif
}
"""


class CudaDialect(Dialect):
    """It reads two hints: `cluster` blocks run together, and `resident` should fit a multiprocessor."""

    language = "cuda"
    prelude = _PRELUDE
    conversions: ClassVar[Mapping[tuple[DType, DType], str]] = {
        (DType.FLOAT16, DType.FLOAT32): "from_float16",
        (DType.FLOAT32, DType.FLOAT16): "to_float16",
        (DType.FLOAT32, DType.BFLOAT16): "to_bfloat16",
    }
    access_bytes = 16
    barrier = "__syncthreads();"

    def __init__(self, order: Sequence[ir.Buffer]) -> None:
        """`order` is that of the plan's arguments, which moving loads in the kernel must not change."""
        self.order = order

    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        # Only weights are `restrict`: such loads may be moved above `await_inputs`.
        declared = [
            f"{self.pointer(p)}{'__restrict__ ' * (p.buffer.scope == 'constant')}{p.name}"
            for p in sorted(parameters, key=lambda p: self.order.index(p.buffer))
        ]
        declared += [f"const __grid_constant__ TensorMap {name}" for name in maps_of(kernel)]
        attributes = f"__launch_bounds__({kernel.threads}, {kernel.hints.get('resident', 1)})"
        if (cluster := kernel.hints.get("cluster", 1)) > 1:
            attributes += f" __cluster_dims__({cluster})"
        lines = [
            f'extern "C" __global__ void {attributes} {kernel.name}({", ".join(declared)}) {{',
            f"  const {index} task = blockIdx.x, thread = threadIdx.x;",
            f"  __builtin_assume(task >= 0 && task < {kernel.tasks});",
            f"  __builtin_assume(thread >= 0 && thread < {kernel.threads});",
        ]
        return [*lines, *body, "}"]

    def declare_vector(self, dtype: DType, lanes: int) -> str:
        """Pairs of 16-bit lanes are kept as words, or the compiler would give each a register."""
        name, scalar, nbytes = self.type(dtype, lanes), self.type(dtype), lanes * dtype.size
        members = f"{scalar} lanes[{lanes}]; __device__ {scalar} at(int n) const {{ return lanes[n]; }}"
        if dtype.size == 2:
            members = f"unsigned pairs[{lanes // 2}]; "
            members += f"__device__ {scalar} at(int n) const {{ return half_of(pairs[n / 2], n % 2); }}"
        return f"struct __align__({min(nbytes, 16)}) {name} {{ {members} }};"

    def vector(self, elements: Sequence[str], dtype: DType) -> str:
        name = self.type(dtype, len(elements))
        if dtype.size == 2:
            pairs = zip(elements[::2], elements[1::2], strict=True)
            elements = [f"pair({low}, {high})" for low, high in pairs]
        return f"({name}{{{{{', '.join(elements)}}}}})"

    def element(self, vector: str, lane: int) -> str:
        return f"{vector}.at({lane})"

    def reinterpret(self, value: str, source: tuple[DType, int], result: tuple[DType, int]) -> str:
        return f"bits<{self.type(*result)}, {self.type(*source)}>({value})"

    def allocate(self, name: str, buffer: ir.Buffer, dtype: DType, offset: int) -> str:
        element = self.type(dtype)
        if buffer.scope == "shared":
            return f"{element} *const {name} = ({element} *)(block_memory + {offset});"
        return f"__align__(16) {element} {name}[{max(buffer.size, 1)}];"

    def prefetch(self, pointer: str, level: int) -> str:
        return f'asm volatile("prefetch.global.L2 [%0];" :: "l"({pointer}));'


class CudaCodegen(cc.Codegen):
    def source(self, kernel: ir.Kernel, target: cc.Target, given: Sequence[cc.Size] = ()) -> str:
        return print_kernels([overlapped(kernel, target.machine, given)], CudaDialect(kernel.params))

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        machine, arch = target.machine, architecture(target.machine)
        flags = (f"-arch={arch}{'a' * ('wgmma' in machine.features)}", "-fmad=false", "-w", "-minimal")
        with ThreadPoolExecutor(cc.usable_cores()) as pool:
            jobs = {
                f"{kernel.name}.cubin": pool.submit(
                    cubin, kernel.name, self.source(kernel, target, plan.given), flags
                )
                for kernel in kernels
            }
        info = {
            "format": FORMAT,
            "arch": arch,
            "dependent_launch": "dependent_launch" in machine.features,
            "kernels": {kernel.name: _launch(kernel, machine, plan) for kernel in kernels},
        }
        return cc.Artifact({name: job.result() for name, job in jobs.items()}, info)


def _launch(kernel: ir.Kernel, machine: cc.Machine, plan: cc.Plan) -> dict[str, Any]:
    """What the device must know of a kernel. Each of the `maps` follows its buffer's number."""
    return {
        "shared": shared_bytes(kernel, machine),
        "threads": kernel.threads + GROUP * has_copier(kernel),
        "blocks": grids.formula(kernel, plan.given),
        "maps": [
            [kernel.params.index(buffer), found._asdict()] for buffer, found in maps_of(kernel).values()
        ],
    }


@lru_cache(maxsize=256)  # The tuner builds each kernel into several plans.
def cubin(name: str, source: str, flags: tuple[str, ...]) -> bytes:
    program = call(nvrtc.nvrtcCreateProgram, source.encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])
        if status:
            log = bytes(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise cc.KernelRejectedError(name, log.decode(errors="replace").strip("\0\n"))
        code = bytes(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, code)
        return code
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)
