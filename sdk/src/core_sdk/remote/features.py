"""CPU features, by LLVM's names, from the words in the runner's greeting."""

from collections.abc import Iterable, Sequence

_X86 = (
    {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23,
     "avx": 28, "f16c": 29},
    {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21,
     "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
     "avx512vpopcntdq": 14},
    {"avx512fp16": 23},
    {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16},
)  # fmt: skip

FEATURE_BITS: dict[str, Sequence[dict[str, int]]] = {
    "x86_64": _X86,
    "x86": _X86,
    "aarch64": (
        {"fp-armv8": 0, "neon": 1, "lse": 8, "fullfp16": 9, "rdm": 12, "complxnum": 14, "rcpc": 15,
         "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23},
        {"sve2": 1, "fptoint": 8, "i8mm": 13, "bf16": 14},
    ),
    "arm": ({"neon": 12, "vfp3": 13, "vfp4": 16, "hwdiv-arm": 17, "vfp3d32": 19},),
}  # fmt: skip
"""For each word, the bits of `cpuid`, or of Linux's AT_HWCAP and AT_HWCAP2."""


def lacking(arch: str, words: Sequence[int], wanted: Iterable[str]) -> list[str]:
    """Those of `wanted` that the device is known not to have."""
    absent = {
        name
        for word, bits in zip(words, FEATURE_BITS.get(arch, ()), strict=False)
        for name, bit in bits.items()
        if not word >> bit & 1
    }
    return sorted(absent.intersection(wanted))
