"""What an `opencl` target can say."""

from typing import Literal, NamedTuple

from pydantic import PositiveInt

import core_compiler as cc


class Family(NamedTuple):
    """What the driver does not tell about a family of GPUs."""

    vendor: str
    """Part of the vendor's name, by which its devices are preferred and recognised."""
    warp: int
    registers: int
    default_threads: int


FAMILIES = {
    "intel_graphics": Family("intel", warp=16, registers=64, default_threads=128),
    "mali": Family("arm", warp=16, registers=64, default_threads=64),
    "adreno": Family("qualcomm", warp=64, registers=64, default_threads=128),
}


class Options(cc.Options):
    platform: str | None = None
    """The platform's number, or part of its name."""
    cl_device: str | None = None
    """The device's number on its platform, or part of its name. By default, a GPU."""
    schedules: Literal["cpu", "gpu"] | None = None
    """Which schedules to use. By default, those that suit the device."""
    num_cores: PositiveInt | None = None
    """The compute units to plan for."""
    max_num_threads: PositiveInt | None = None
    """Lowers the limit on the size of a work-group."""
    max_shared_memory_per_block: PositiveInt | None = None
    """Lowers the limit on a work-group's local memory, in bytes."""
