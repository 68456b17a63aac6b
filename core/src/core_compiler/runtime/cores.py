"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's CPU quota.

    A second thread on a core adds no arithmetic, and threads beyond the quota get all of them paused.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len({_core_of(cpu) for cpu in os.sched_getaffinity(0)}), *_quotas()])


@cache
def _core_of(cpu: int) -> str:
    with suppress(OSError):
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    return f"only {cpu}"


def _quotas() -> Iterator[int]:
    """In cores, rounded up. Version 2 of cgroups spells no limit as "max", and version 1 as -1."""
    for folder in _control_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups() -> Iterator[Path]:
    """The folders of this process's CPU cgroup and of those above it, as far up as is mounted."""
    try:
        groups, mounts = (os.fsdecode((_PROCESS / x).read_bytes()) for x in ("cgroup", "mountinfo"))
    except OSError:
        return
    lines = (line.split(":", 2) for line in groups.splitlines())
    paths = {name: Path(path) for _, controllers, path in lines for name in controllers.split(",")}
    for fields in (line.split(" ") for line in mounts.splitlines() if " - cgroup" in line):
        root, top, system, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if path := paths.get("") if system == "cgroup2" else "cpu" in options and paths.get("cpu"):
            below = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (top / part for part in (below, *below.parents))
