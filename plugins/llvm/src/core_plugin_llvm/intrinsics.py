"""Dot-product instructions, in the form that the SDK's register tile looks for."""

from dataclasses import replace

from core_compiler.ir import Intrinsic
from core_sdk.cpu import dot_intrinsic


def _dot(instruction: str, left: str, right: str, lanes: int, *features: str) -> Intrinsic:
    """An LLVM intrinsic of (totals, left, right), given its left operand broadcast."""
    group, total, element, held = (
        (2, "float", "bfloat", "i16") if left == "bfloat16" else (4, "i32", "i8", "i8")
    )
    totals, operand = f"<{lanes} x {total}>", f"<{lanes * group} x {element}>"
    a, b = f"<{group} x {held}>", f"<{lanes * group} x {held}>"
    function = f"{totals} @dot.{left}.{right}.{lanes}"
    definition = f"""define internal {function}({totals} %totals, {a} %a, {b} %b) alwaysinline {{
  %word = bitcast {a} %a to <1 x i32>
  %words = shufflevector <1 x i32> %word, <1 x i32> poison, <{lanes} x i32> zeroinitializer
  %left = bitcast <{lanes} x i32> %words to {operand}
  %right = bitcast {b} %b to {operand}
  %sums = call {totals} @llvm.{instruction}({totals} %totals, {operand} %left, {operand} %right)
  ret {totals} %sums
}}"""
    return dot_intrinsic(
        "llvm",
        left,
        right,
        lanes,
        emit={"llvm": f"call {function}({totals} $0, {a} $1, {b} $2)"},
        declare={"llvm": definition},
        features=features,
    )


def _codes_dot(bits: int, lanes: int, feature: str) -> Intrinsic:
    """x86's product of signed bytes and unsigned codes. Without VNNI, sums of two must fit in 16 bits."""
    totals, octets, pairs = f"<{lanes} x i32>", f"<{lanes * 4} x i8>", f"<{lanes * 2} x i16>"
    function, operands = f"{totals} @codes.{bits}.{lanes}", f"{octets} %b, {octets} %left"
    sums = f"%sums = call {totals} @llvm.x86.avx512.vpdpbusd.{lanes * 32}({totals} %totals, {operands})"
    if feature == "avx2":
        sums = f"""%pairs = call {pairs} @llvm.x86.avx2.pmadd.ub.sw({operands})
  %fours = call {totals} @llvm.x86.avx2.pmadd.wd({pairs} %pairs, {pairs} splat (i16 1))
  %sums = add {totals} %totals, %fours"""
    definition = f"""define internal {function}({totals} %totals, <4 x i8> %a, {octets} %b) alwaysinline {{
  %word = bitcast <4 x i8> %a to <1 x i32>
  %words = shufflevector <1 x i32> %word, <1 x i32> poison, {totals} zeroinitializer
  %left = bitcast {totals} %words to {octets}
  {sums}
  ret {totals} %sums
}}"""
    emit = {"llvm": f"call {function}({totals} $0, <4 x i8> $1, {octets} $2)"}
    dot = dot_intrinsic(
        "llvm", "int8", "uint8", lanes, emit=emit, declare={"llvm": definition}, features=[feature]
    )
    return replace(dot, name=f"codes.{bits}")


def _wasm_dot(left: str) -> Intrinsic:
    """WebAssembly multiplies pairs of 16-bit numbers, so the even bytes and the odd ones take a turn each."""
    shift, halves = "ashr" if left == "int8" else "lshr", "<8 x i16>"
    function = f"<4 x i32> @dot.{left}.int8"
    definition = f"""define internal {function}(<4 x i32> %totals, <4 x i8> %a, <16 x i8> %b) alwaysinline {{
  %word = bitcast <4 x i8> %a to <1 x i32>
  %words = shufflevector <1 x i32> %word, <1 x i32> poison, <4 x i32> zeroinitializer
  %left = bitcast <4 x i32> %words to {halves}
  %right = bitcast <16 x i8> %b to {halves}
  %left.high = shl {halves} %left, splat (i16 8)
  %right.high = shl {halves} %right, splat (i16 8)
  %left.even = {shift} {halves} %left.high, splat (i16 8)
  %right.even = ashr {halves} %right.high, splat (i16 8)
  %left.odd = {shift} {halves} %left, splat (i16 8)
  %right.odd = ashr {halves} %right, splat (i16 8)
  %evens = call <4 x i32> @llvm.wasm.dot({halves} %left.even, {halves} %right.even)
  %odds = call <4 x i32> @llvm.wasm.dot({halves} %left.odd, {halves} %right.odd)
  %both = add <4 x i32> %evens, %odds
  %sums = add <4 x i32> %totals, %both
  ret <4 x i32> %sums
}}"""
    emit = {"llvm": f"call {function}(<4 x i32> $0, <4 x i8> $1, <16 x i8> $2)"}
    return dot_intrinsic(
        "llvm", left, "int8", 4, emit=emit, declare={"llvm": definition}, features=["simd128"]
    )


INTRINSICS = [  # of those with one name, the first that the CPU has is used
    _dot("x86.avx512.vpdpbusd.512", "uint8", "int8", 16, "avx512vnni"),
    _dot("x86.avx512.vpdpbusd.256", "uint8", "int8", 8, "avxvnni"),
    _dot("x86.avx512bf16.dpbf16ps.512", "bfloat16", "bfloat16", 16, "avx512bf16"),
    *(_codes_dot(bits, 16, "avx512vnni") for bits in (4, 8)),
    *(_codes_dot(bits, 8, "avxvnni") for bits in (4, 8)),
    _codes_dot(4, 8, "avx2"),
    _dot("aarch64.neon.sdot", "int8", "int8", 4, "dotprod"),
    _dot("aarch64.neon.udot", "uint8", "uint8", 4, "dotprod"),
    _dot("aarch64.neon.usdot", "uint8", "int8", 4, "i8mm"),
    _wasm_dot("uint8"),
    _wasm_dot("int8"),
]
