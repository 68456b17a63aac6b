"""What schedules and the verifier know about the hardware behind a target."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Machine:
    """An execution model, its limits, and the figures from which tile sizes are chosen.

    A "tasks" machine runs the iterations of a parallel loop on `cores` threads. A "grid" machine
    runs blocks of threads, on `cores` multiprocessors.
    """

    execution: Literal["tasks", "grid"] = "tasks"
    name: str = "generic"
    """Tells this device, with its driver or toolchain, from any that needs other code or tuning."""
    cores: int = 1
    features: frozenset[str] = frozenset()
    missing_dtypes: frozenset[str] = frozenset()

    vector_bytes: int = 16
    registers: int = 16
    """Vector registers for each task, or scalar registers for each thread of a grid."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    max_threads: int = 1
    """Threads in a block."""
    default_threads: int = 128
    """The block size for a `parallel` loop on a grid."""
    warp: int = 1
    """Threads that run in step."""
    shared_bytes: int = 0
    local_bytes: int = 256 << 10
    max_buffer_bytes: int = 1 << 40
    max_total_bytes: int = 1 << 40
