"""OpenCL C."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from core_compiler import DType, ir
from core_sdk.algebra.vectormath import APPROXIMATIONS
from core_sdk.cfamily import Dialect, Parameter

_SPACES = {"shared": "__local", "local": "__private"}


class OpenCLDialect(Dialect):
    """A buffer that is not a constant is passed with an offset in bytes, as it may be in the arena."""

    language = "opencl"
    prelude = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
// An fma that the hardware lacks is emulated. A contraction is fused only where that is quick.
#if defined(FP_FAST_FMAF) || defined(cl_nv_compiler_options)
#define MULTIPLY_ADD(T) static T fma_##T(T a, T b, T c) { return fma(a, b, c); }
#else
#define MULTIPLY_ADD(T) static T fma_##T(T a, T b, T c) { _Pragma("OPENCL FP_CONTRACT ON") return a * b + c; }
#endif
MULTIPLY_ADD(float)
"""
    types: ClassVar[Mapping[DType, str]] = {
        DType.INT8: "char",
        DType.INT16: "short",
        DType.INT32: "int",
        DType.INT64: "long",
        DType.UINT8: "uchar",
        DType.UINT16: "ushort",
        DType.UINT32: "uint",
        DType.UINT64: "ulong",
        DType.FLOAT32: "float",
        DType.FLOAT64: "double",
    }
    max_lanes = 16
    # PoCL's vector sin, cos and tan get a small lane wrong when another lane is large.
    vector_functions = frozenset({*ir.MATH_FUNCTIONS, "fma", "pow", "fmod"} - {"sin", "cos", "tan"})
    approximated = frozenset(APPROXIMATIONS)
    long_suffix = "L"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"

    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        declared, placed = [], []
        for p in parameters:
            declared.append(f"__global {self.pointer(p)}restrict {p.name}")
            if p.buffer.scope != "constant":
                declared[-1] += f", ulong {p.name}_at"
                placed.append(f"  {p.name} += {p.name}_at / {p.buffer.dtype.size};")
        return [
            f"__kernel __attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))",
            f"void {kernel.name}({', '.join(declared)}) {{",
            f"  const {index} task = get_group_id(0), thread = get_local_id(0);",
            *placed,
            *body,
            "}",
        ]

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return f"{self.types[dtype]}{lanes}"

    def declare_vector(self, dtype: DType, lanes: int) -> str:
        return f"MULTIPLY_ADD({self.type(dtype, lanes)})" if dtype is DType.FLOAT32 else ""

    def vector(self, elements: Sequence[str], dtype: DType) -> str:
        listed = elements if len(set(elements)) > 1 else elements[:1]
        scalar = f"({self.type(dtype)})" * (not dtype.is_float)
        return f"(({self.type(dtype, len(elements))})({', '.join(scalar + x for x in listed)}))"

    def element(self, vector: str, lane: int) -> str:
        return f"{vector}.s{lane:x}"

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        if lanes == 1:
            return super().convert(value, dtype, lanes)
        return f"convert_{self.type(dtype, lanes)}({value})"

    def reinterpret(self, value: str, source: tuple[DType, int], result: tuple[DType, int]) -> str:
        return f"as_{self.type(*result)}({value})"

    def function(self, name: str, args: Sequence[str], dtype: DType, lanes: int) -> str:
        name = f"fma_{self.type(dtype, lanes)}" if name == "fma" and dtype is DType.FLOAT32 else name
        return f"{name}({', '.join(args)})"

    def allocate(self, name: str, buffer: ir.Buffer, dtype: DType, offset: int) -> str:
        return "__local " * (buffer.scope == "shared") + super().allocate(name, buffer, dtype, offset)

    def load(self, pointer: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool) -> str:
        # Drivers assume no alignment in vload, and some then read each lane alone.
        if not aligned:
            return f"vload{lanes}(0, {pointer})"
        return f"(*({_SPACES.get(buffer.scope, '__global')} const {self.type(dtype, lanes)} *){pointer})"

    def store(
        self, pointer: str, value: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool
    ) -> str:
        if not aligned:
            return f"vstore{lanes}({value}, 0, {pointer});"
        return f"*({_SPACES.get(buffer.scope, '__global')} {self.type(dtype, lanes)} *){pointer} = {value};"


class GpuDialect(OpenCLDialect):
    """Leaves math functions and float16 conversion to the hardware. It needs no `cl_khr_fp16`."""

    prelude = f"""{OpenCLDialect.prelude}
static float from_half(ushort bits) {{ return vload_half(0, (const __private half *)&bits); }}
static ushort to_half(float x) {{
  ushort bits;
  vstore_half_rte(x, 0, (__private half *)&bits);
  return bits;
}}
"""
    approximated = frozenset()
    conversions: ClassVar[Mapping[tuple[DType, DType], str]] = {
        (DType.FLOAT16, DType.FLOAT32): "from_half",
        (DType.FLOAT32, DType.FLOAT16): "to_half",
    }
