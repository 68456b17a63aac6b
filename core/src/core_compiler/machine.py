"""What schedules and the verifier know about the hardware behind a target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_MADE_OF_WORDS = {"bool", "int8", "uint8", "int16", "uint16", "int64", "uint64", "float16", "bfloat16"}


@dataclass(frozen=True)
class Dma:
    """What one copy between main memory and a scratchpad can do."""

    axes: int = 2
    """A run of neighbouring elements, repeated along the others."""
    granule: int = 1
    """Bytes, which divide every address, stride and run in main memory."""
    max_stride: int = 1 << 40
    """Bytes."""
    pads: bool = True
    """Whether it fills a scratchpad with any value and copies into the midst. If not, the host pads."""


@dataclass(frozen=True)
class MatrixUnit:
    """An instruction that adds the product of tiles [rows, depth] and [columns, depth] to its sums."""

    rows: int
    columns: int
    depth: int
    scratchpads: tuple[str, str, str]
    """Those of the sums, the left operand and the right. They need not differ."""
    left: tuple[str, ...] = ("int8",)
    right: tuple[str, ...] = ("int8",)
    """The types that each operand may have. The sums have their `DType.accumulator`."""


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
    """Words that intrinsics may require and schedules may test, such as a CPU's extensions."""
    missing_dtypes: frozenset[str] = frozenset()
    """The compiler makes these out of 32-bit words, all but the `refused_dtypes`.

    Where uint8 or uint16 is missing, the device must pad each input and output to a whole word.
    """

    vector_bytes: int = 16
    """The width of a vector register."""
    registers: int = 16
    """Vector registers for each task, or scalar registers for each thread of a grid."""
    l1_bytes: int = 32 << 10
    """A core's own data caches, which tiles are sized to fit."""
    l2_bytes: int = 512 << 10

    max_threads: int = 1
    """Threads in a block."""
    max_blocks: int = (1 << 31) - 1
    """Blocks in a launch. Those of a larger grid each take several turns."""
    default_threads: int = 128
    """The block size for a `parallel` loop on a grid."""
    warp: int = 1
    """Threads that run in step."""
    shared_bytes: int = 0
    """The most that one block's `shared` buffers may take."""
    local_bytes: int = 256 << 10
    """The most that one task's or thread's `local` buffers may take."""
    max_buffer_bytes: int = 1 << 40
    max_total_bytes: int = 1 << 40
    """For a program's inputs, outputs, constants and arena together."""
    max_arguments: int = 1 << 16
    """The buffers that one kernel may read and write."""
    alignment: int = 128
    """A power of two that divides every offset into the arena."""
    separate_buffers: bool = False
    """Whether the device allocates each of `Plan.allocations` apart, rather than one arena.

    Tensors that are live together then share none. So no launch binds an allocation both to read
    and to write, and `max_buffer_bytes` limits a tensor and not their sum.
    """

    scratchpads: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The bytes of each further memory that a task has to itself, by the name of its scope."""
    dma: Dma | None = None
    matrix_unit: MatrixUnit | None = None

    @property
    def refused_dtypes(self) -> frozenset[str]:
        """The missing types that a model cannot use."""
        return self.missing_dtypes - _MADE_OF_WORDS
