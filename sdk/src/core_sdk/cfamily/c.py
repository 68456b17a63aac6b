"""Plain C, with the vector extensions of GCC and Clang."""

from collections.abc import Sequence

from core_compiler import DType, ir

from ..algebra.vectormath import APPROXIMATIONS
from .dialect import Dialect, Parameter, integer


class CDialect(Dialect):
    """Each kernel is `void NAME(void *const *args, int64_t begin, int64_t end)`.

    It runs the tasks from `begin` to before `end`. `args` match the kernel's `params`.
    """

    language = "c"
    flags = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi")
    """What the compiler must be given, besides `-lm` when linking.

    For 64-byte vectors on x86, GCC also wants `-mprefer-vector-width=512`.
    """
    prelude = """\
#include <math.h>
#include <stdint.h>

#define BITS(from, to, x) (((union { from a; to b; }){x}).b)
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FMA(function, a, b, c) function(a, b, c)
#else
#define FMA(function, a, b, c) ((a) * (b) + (c))
#endif
"""
    max_lanes = 64
    approximated = frozenset(APPROXIMATIONS)
    unroll = "#pragma GCC unroll 64"

    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        declared = [f"{self.pointer(p)}restrict {p.name}" for p in parameters]
        passed = [f"args[{n}]" for n in range(len(parameters))]
        return [
            f"static inline void {kernel.name}_task({', '.join([*declared, f'{index} task'])}) {{",
            *body,
            "}",
            "",
            f"void {kernel.name}(void *const *args, int64_t begin, int64_t end) {{",
            "  for (int64_t task = begin; task < end; task++)",
            f"    {kernel.name}_task({', '.join([*passed, 'task'])});",
            "}",
        ]

    def declare_vector(self, dtype: DType, lanes: int) -> str:
        name, scalar = self.type(dtype, lanes), self.type(dtype)
        size = f"vector_size({lanes * dtype.size})"
        lines = [
            f"typedef {scalar} {name} __attribute__(({size}));",
            f"typedef {scalar} {name}_in_memory __attribute__(({size}, aligned(1)));",
        ]
        if dtype.is_float:
            fused = f"FMA(__builtin_fma{'f' * (dtype.size == 4)}, a[i], b[i], c[i])"
            lines += [
                f"static inline {name} fma_{name}({name} a, {name} b, {name} c) {{",
                f"  {name} sum;",
                f"  for (int i = 0; i < {lanes}; i++) sum[i] = {fused};",
                "  return sum;",
                "}",
            ]
        return "\n".join(lines)

    def vector(self, elements: Sequence[str], dtype: DType) -> str:
        if len(set(elements)) > 1:
            return super().vector(elements, dtype)
        return f"({elements[0]} - ({self.type(dtype, len(elements))}){{0}})"

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        if lanes == 1:
            return super().convert(value, dtype, lanes)
        return f"__builtin_convertvector({value}, {self.type(dtype, lanes)})"

    def reinterpret(self, value: str, source: tuple[DType, int], result: tuple[DType, int]) -> str:
        if min(source[1], result[1]) > 1:
            return f"(({self.type(*result)}){value})"
        return f"BITS({self.type(*source)}, {self.type(*result)}, {value})"

    def function(self, name: str, args: Sequence[str], dtype: DType, lanes: int) -> str:
        if name != "fma":
            return super().function(name, args, dtype, lanes)
        if lanes > 1:
            return f"fma_{self.type(dtype, lanes)}({', '.join(args)})"
        return f"FMA(fma{'f' * (dtype.size == 4)}, {', '.join(args)})"

    def blend(self, mask: str, then: str, otherwise: str, dtype: DType, lanes: int) -> str:
        bits = self.type(integer(dtype.size, signed=True), lanes)
        chosen = f"(({bits}){then} & {mask}) | (({bits}){otherwise} & ~{mask})"
        return f"(({self.type(dtype, lanes)})({chosen}))"

    def load(self, pointer: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool) -> str:
        name = self.type(dtype, lanes)
        return f"(({name})*(const {name}_in_memory *){pointer})"

    def store(
        self, pointer: str, value: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool
    ) -> str:
        return f"*({self.type(dtype, lanes)}_in_memory *){pointer} = {value};"

    def prefetch(self, pointer: str, level: int) -> str:
        return f"__builtin_prefetch({pointer}, 0, {min(max(4 - level, 0), 3)});"
