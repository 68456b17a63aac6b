"""Triples as people write them, put as LLVM expects. It takes any that it misreads for a bare ELF."""

import re

import core_compiler as cc

_APPLE = ("darwin", "macos", "macosx", "ios", "tvos", "watchos", "xros")
_SYSTEMS = (
    "linux", "windows", "wasi", "wasip", *_APPLE,
    "freebsd", "netbsd", "openbsd", "fuchsia", "haiku", "solaris", "nto", "qnx", "nuttx", "rtems", "vxworks",
    "zephyr", "none",
)  # fmt: skip
_SPELLINGS = {
    r"-mingw(32|64)?$": "-windows-gnu",
    r"-win(32|64)\b": "-windows",
    r"-osx": "-macos",
    r"(-linux)?-android": "-linux-android",
    r"^amd64\b": "x86_64",
    r"^riscv64gc\b": "riscv64",
    r"^wasm32(-unknown)*$": "wasm32-wasi",
    r"^arm(v[\d.]+[se]?-?m\b)": r"thumb\1",
    r"^([^-]+)(-unknown|-pc)*(-eabi|-eabihf|-elf)?$": r"\1-none\3",
}


def normalized(triple: str, cpu: str | None = None) -> str:
    """With its architecture, vendor, system and environment each in its place."""
    if not re.fullmatch(r"[\w.]+(-[\w.]+)*", triple, re.ASCII):
        raise cc.TargetError(f"{triple!r} is not a triple such as aarch64-linux-gnu")
    spelled = triple
    for pattern, usual in _SPELLINGS.items():
        spelled = re.sub(pattern, usual, spelled)
    arch, *words = spelled.split("-")
    stems = [word.rstrip("0123456789.") for word in words]
    system = next((name for name in _SYSTEMS if name in stems), None)
    if system is None:
        hint = cc.suggest(words[min(1, len(words) - 1)], _SYSTEMS)
        raise cc.TargetError(f"the triple {triple!r} names no system that is known. {hint}")
    if arch == "arm" and cpu and cpu.startswith("cortex-m"):
        arch = "thumb"
    elif arch == "arm" and not cpu and re.search("hf$|android", spelled):
        arch = "armv7"  # as those systems require; to LLVM it is an ARMv4
    at = stems.index(system)
    vendor = words[at - 1] if at else "apple" if system in _APPLE else "unknown"
    return "-".join([arch, vendor, *words[at:]])
