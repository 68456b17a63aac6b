"""What the operating system says about this machine's CPU."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def core_count() -> int:
    """The physical cores that this process may use: a second thread on a core adds no arithmetic."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})


@cache
def _core_of(cpu: int) -> str:
    with suppress(OSError):
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    return f"only {cpu}"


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
