"""Prints kernels as WGSL."""

from collections.abc import Sequence

import core_compiler as cc
from core_compiler import DType, ir
from core_sdk.cfamily import FORMULAS, Dialect, Parameter
from core_sdk.driver import Codegen, mesa

_TYPES = {DType.BOOL: "bool"} | {DType(x): x[0] + x[-2:] for x in ("int32", "uint32", "float16", "float32")}


class Wgsl(Dialect):
    language = "wgsl"
    prelude = """\
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }  // Unlike a constant, it may be infinite.
fn divide(a: f32, b: f32) -> f32 {  // A GPU's own may miss even an exact quotient.
  let q = a / b; let better = q + fma(-q, b, a) / b;
  return select(q, better, (better * b == a) & !(q * b == a));
}"""
    types, missing_functions = _TYPES, frozenset(FORMULAS)
    pointers, compares_nan, signed_remainder, access_bytes, unroll = False, False, False, 16, ""
    barrier, shared_barrier = "workgroupBarrier(); storageBarrier();", "workgroupBarrier();"

    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        return [
            f"@compute @workgroup_size({kernel.threads})",
            "fn main(@builtin(workgroup_id) block: vec3u, @builtin(local_invocation_index) place: u32) {",
            f"  let task = i32(block.x); let thread = i32(place % {kernel.threads});",  # states its range
            *(f"  _ = &{p.name};" for p in parameters),  # A binding must be used.
            *body,
            "}",
        ]

    def array(self, p: Parameter, n: int, element: str, count: int, written: bool) -> str:
        if p.buffer.scope == "shared":
            return f"var<workgroup> {p.name}: array<{element}, {count}>;"
        return f"@group(0) @binding({n}) var<storage, read{'_write' * written}> {p.name}: array<{element}>;"

    def allocate(self, name: str, buffer: ir.Buffer, dtype: DType, offset: int) -> str:
        return f"var {name}: array<{self.type(dtype)}, {max(buffer.size, 1)}>;"

    def variable(self, name: str, spelling: str, value: str, const: bool) -> str:
        return f"{'let' if const else 'var'} {name}: {spelling}{f' = {value}' * bool(value)};"

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return f"vec{lanes}<{self.types[dtype]}>"

    def vector(self, elements: Sequence[str], dtype: DType) -> str:
        return self.convert(", ".join(elements), dtype, len(elements))

    def literal(self, value: float, dtype: DType) -> str:
        return f"i32({value})" if dtype is DType.INT32 else super().literal(value, dtype)

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        return f"{self.type(dtype, lanes)}({value})"

    def reinterpret(self, value: str, source: tuple[DType, int], result: tuple[DType, int]) -> str:
        return f"from_bits(u32({value}))" if result[0].is_float else f"bitcast<{self.type(*result)}>({value})"

    def function(self, name: str, args: Sequence[str], dtype: DType, lanes: int) -> str:
        return f"{dict(fabs='abs', rint='round').get(name, name)}({', '.join(args)})"

    def select(self, condition: str, then: str, otherwise: str) -> str:
        return f"select({otherwise}, {then}, {condition})"

    def infix(self, symbol: str, a: str, b: str, dtype: DType) -> str:
        if dtype.is_float and symbol == "/":
            return f"divide({a}, {b})"
        symbol = "!=" if dtype is DType.BOOL and symbol == "^" else symbol
        return f"({a} {symbol} {f'u32({b})' if symbol in ('<<', '>>') else b})"


class WgslCodegen(Codegen):
    most_turns = mesa.MOST_TURNS

    def dialect(self, target: cc.Target) -> Dialect:
        dialect = Wgsl()
        dialect.prelude = "enable f16;\n" * ("float16" not in target.machine.missing_dtypes) + Wgsl.prelude
        return dialect
