"""LLVM IR with which an exported model asks the CPU for its features, before it uses any."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from core_sdk.export import architecture, system
from core_sdk.remote import FEATURE_BITS

from .runtime import c_string, native
from .toolchain import Toolchain


class _Probe(NamedTuple):
    """Each of `words` is an LLVM instruction that gives an i32, and the features that its bits stand for."""

    definitions: str = ""
    words: Sequence[tuple[str, Mapping[str, int]]] = ()


_AUXILIARY_VECTOR = """
declare {word} @getauxval({word})
define internal i32 @capabilities({word} %key) #0 {{
  %all = call {word} @getauxval({word} %key)
  %low = {narrow} {word} %all to i32
  ret i32 %low
}}
"""
_SYSCTL = """
declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)
define internal i32 @optional(ptr %name, i32 %otherwise) #0 {
  %answer = alloca i32
  %size = alloca i64
  store i32 %otherwise, ptr %answer
  store i64 4, ptr %size
  call i32 @sysctlbyname(ptr %name, ptr %answer, ptr %size, ptr null, i64 0)
  %present = load i32, ptr %answer
  ret i32 %present
}
"""
# riscv_hwprobe's IMA_EXT_0. A kernel or an emulator from before that call leaves every bit set.
_HWPROBE = """
declare i64 @syscall(i64, ...)
define internal i32 @extensions() #0 {
  %pair = alloca [2 x i64]
  store [2 x i64] [i64 4, i64 -1], ptr %pair
  call i64 (i64, ...) @syscall(i64 258, ptr %pair, i64 1, i64 0, ptr null, i64 0)
  %at = getelementptr i64, ptr %pair, i32 1
  %bits = load i32, ptr %at
  ret i32 %bits
}
; Bit n is set if a vector has 64 << n bits or more.
define internal i32 @lengths() nounwind "target-cpu"="generic-rv64" "target-features"="+m,+a,+f,+d,+v" {
  %scale = call i32 @llvm.vscale()
  %twice = shl i32 %scale, 1
  %bits = sub i32 %twice, 1
  ret i32 %bits
}
define internal i32 @lengths_if(i32 %extensions) #0 {
  %v = and i32 %extensions, 4
  %has = icmp ne i32 %v, 0
  br i1 %has, label %ask, label %none
ask:
  %bits = call i32 @lengths()
  ret i32 %bits
none:
  ret i32 0
}
"""


def _probe(toolchain: Toolchain) -> _Probe:
    arch, kind = architecture(toolchain.triple), system(toolchain.triple)
    word, linux = f"i{toolchain.word_bits}", kind in ("linux", "android")
    if arch == "x86_64":
        return _cpuid(toolchain)
    if arch in ("aarch64", "arm") and linux:
        source = _AUXILIARY_VECTOR.format(word=word, narrow="trunc" if arch == "aarch64" else "bitcast")
        calls = [f"call i32 @capabilities({word} {key})" for key in (16, 26)]
        return _Probe(source, list(zip(calls, FEATURE_BITS[arch], strict=False)))
    if arch == "aarch64" and kind in ("macos", "ios"):
        # A system too old to know these names runs on no CPU with the last two.
        keys = {"dotprod": ("DotProd", 1), "i8mm": ("I8MM", 0), "bf16": ("BF16", 0)}
        names = [
            f"@key.{name} = private constant {c_string(f'hw.optional.arm.FEAT_{key}')}"
            for name, (key, _) in keys.items()
        ]
        words = [(f"call i32 @optional(ptr @key.{x}, i32 {old})", {x: 0}) for x, (_, old) in keys.items()]
        return _Probe("\n".join([_SYSCTL, *names]), words)
    if arch == "riscv64" and linux:
        extensions = ("call i32 @extensions()", {"v": 2, "zba": 3, "zbb": 4, "zbs": 5})
        lengths = ("call i32 @lengths_if(i32 %word.0)", {f"zvl{64 << n}b": n for n in range(2, 7)})
        return _Probe(_HWPROBE, [extensions, *[lengths] * ("v" in toolchain.features)])
    return _Probe()


def _cpuid(toolchain: Toolchain) -> _Probe:
    places = [(1, 0, 2), (7, 0, 1), (7, 0, 2), (7, 0, 3), (7, 1, 0), (0x8000_0001, 0, 2)]
    calls = ["call i32 @leaf(i32 {}, i32 {}, i32 {})".format(*place) for place in places]
    wide = 6 if system(toolchain.triple) == "macos" else 0xE6  # macOS saves AVX-512's only once they are used
    saved = [
        (f"call i32 @if_saved(i32 %word.0, i32 {1 << 28}, i32 6)", {"avx": 28}),
        (f"call i32 @if_saved(i32 %word.1, i32 {1 << 16}, i32 {wide})", {"avx512f": 16}),
    ]
    return _Probe(native("cpuid", toolchain), [*zip(calls, FEATURE_BITS["x86_64"], strict=True), *saved])


def cpu_check(toolchain: Toolchain, features: Iterable[str]) -> str:
    """Defines `ptr @api.lacking()`, which names the first of `features` that the CPU lacks, if any.

    It also defines #0, the attributes of a function that must run on every CPU.
    """
    probe, row = _probe(toolchain), toolchain.architecture
    wanted = set(features) - ({"fp-armv8", "neon"} if toolchain.arch == "aarch64" else set())
    tests = [(n, x, bit) for n, (_, bits) in enumerate(probe.words) for x, bit in bits.items() if x in wanted]
    data = [probe.definitions] if tests else []
    lines = [f"%word.{n} = {call}" for n, (call, _) in enumerate(probe.words) if tests]
    found = "null"
    for n, (word, name, bit) in enumerate(reversed(tests)):
        message = f"this CPU lacks {name}, which the model uses; export it with this device's -mcpu"
        data.append(f"@api.lacks.{n} = private constant {c_string(message)}")
        lines += [
            f"%bit.{n} = and i32 %word.{word}, {1 << bit}",
            f"%lacks.{n} = icmp eq i32 %bit.{n}, 0",
            f"%found.{n} = select i1 %lacks.{n}, ptr @api.lacks.{n}, ptr {found}",
        ]
        found = f"%found.{n}"
    plain = f'"target-cpu"="{row.baseline}" "target-features"="{",".join(row.defaults)}"' if tests else ""
    return "\n".join(
        [
            *data,
            f"attributes #0 = {{ nounwind {plain if row.baseline else ''} }}",
            *("define internal ptr @api.lacking() #0 {", *lines, f"ret ptr {found}", "}"),
        ]
    )
