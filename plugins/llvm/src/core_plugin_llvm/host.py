"""What the operating system says about this machine's CPU."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def arm_features(implied: Callable[[Iterable[str]], frozenset[str]]) -> dict[str, bool]:
    """Of a 64-bit Arm. LLVM lists none on macOS, and on Linux leaves out those that matter most.

    Linux is asked. Elsewhere they are those that the CPU's name has `implied`.
    """
    from core_sdk.remote import FEATURE_BITS, lacking

    names = [name for bits in FEATURE_BITS["aarch64"] for name in bits]
    if "fp-armv8" not in (absent := lacking("aarch64", _capabilities(), names)):
        return {name: name not in absent for name in names}
    present = implied(names)
    return {name: name in present for name in names}


def _capabilities() -> list[int]:
    """AT_HWCAP and AT_HWCAP2, or zeros."""
    if sys.platform not in ("linux", "android"):
        return [0, 0]
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return [getauxval(16), getauxval(26)]


@cache
def cache_sizes() -> dict[int, int]:
    """The bytes of each level of data cache, where they are known."""
    sizes = {}
    for folder in _CPUS.glob("cpu0/cache/index*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes
