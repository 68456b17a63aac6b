"""A compiled model as plain data: its code, its weights, and the plan that ties them together."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ..dtypes import Array, DType, Shape
from ..history import History
from ..sizes import Size


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output, which is dense and row-major.

    If it has free `sizes`, then `shape` is their bounds, and its elements fill only the start of that.
    """

    name: str
    shape: Shape
    dtype: DType
    sizes: tuple[int | Size, ...] | None = field(default=None, repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def padded(self, array: Array) -> Array:
        """An array of the whole `shape`, which starts with the elements of a smaller one."""
        if array.shape == self.shape:
            return array
        whole = np.zeros(self.shape, self.dtype.numpy)
        whole.reshape(-1)[: array.size] = array.reshape(-1)
        return whole

    def around(self, corner: Array) -> Array:
        """An array of the whole `shape`, which has a smaller one for its first corner.

        NumPy would ask for huge pages, so that a cache's first row cost megabytes for each head.
        """
        zeros = mmap.mmap(-1, self.nbytes or 1, access=mmap.ACCESS_COPY)
        whole: Array = np.ndarray(self.shape, self.dtype.numpy, zeros)
        whole[tuple(map(slice, corner.shape))] = corner
        return whole

    def trimmed(self, array: Array, shape: Shape) -> Array:
        """The array of a smaller `shape` with which `array` starts."""
        if array.shape == shape:
            return array
        return np.asarray(array).reshape(-1)[: math.prod(shape)].reshape(shape).copy()


class Ref(NamedTuple):
    """A kernel's argument: the plan's input, output or constant number `at`, or byte `at` of the arena."""

    space: Literal["input", "output", "constant", "arena"]
    at: int
    nbytes: int


@dataclass(frozen=True)
class Step:
    """One launch of a kernel. `args` match its `params`."""

    kernel: str
    """The `name` of one of the kernels that the code generator was given."""
    args: tuple[Ref, ...]
    tasks: int
    """The kernel's tasks, which on a grid machine are blocks."""
    threads: int
    """In each block; 1 on a tasks machine."""


class Condition(NamedTuple):
    """A run is valid only if `margin` is not negative."""

    margin: Size
    problem: str


class Loop(NamedTuple):
    """The steps from `first` up to `stop` run again and again, for as long as the bool at `flag` is true.

    That is tested after the step before them, and after their last. No step has two such tests.
    """

    first: int
    stop: int
    flag: Ref
    endless: bool
    """Whether nothing bounds its turns."""


class Kept(NamedTuple):
    """An input, with the strides of its bounds, that a run updates in place so that it holds an output.

    It had the shape `before`. If the run only `appends`, what it held is still there.
    """

    input: str
    output: str
    before: tuple[int | Size, ...]
    appends: bool


@dataclass(frozen=True)
class Plan:
    """Steps to run in order. The arena and each constant must be aligned to 128 bytes.

    The last outputs, one for each of the messages in `checks`, are single bools: a false one means
    that the run failed for that reason.

    If any free sizes are `given`, the last input holds them, as int32. Before the checks comes an int32
    output for each size that is `counted`; if that is out of its range, the run's results mean nothing.
    To a device these are inputs and outputs like any other.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: tuple[int, ...]
    """The size of each, in bytes."""
    arena_bytes: int
    steps: tuple[Step, ...]
    checks: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    """Stand in place of the steps. The core runs such a plan, and no device is given one."""
    given: tuple[Size, ...] = ()
    counted: tuple[Size, ...] = ()
    conditions: tuple[Condition, ...] = ()
    loops: tuple[Loop, ...] = ()
    """Only for a kind of target that `runs_loops`. They nest."""
    kept: tuple[Kept, ...] = ()
    """Only for a device that `keeps_state`. They are the last inputs, but for the sizes."""

    @property
    def allocations(self) -> list[range]:
        """The parts of the arena that no argument crosses, in order. A device may allocate each apart."""
        parts: list[range] = []
        for _, at, nbytes in sorted(
            {ref for step in self.steps for ref in step.args if ref.space == "arena"}
        ):
            last = parts.pop() if parts and at < parts[-1].stop else range(at, at)
            parts.append(range(last.start, max(last.stop, at + max(nbytes, 1))))
        return parts


@dataclass(frozen=True)
class Region:
    """A step that is a program of its own, on any target.

    It `reads` and `writes` tensors by number: the outer plan's inputs, its outputs, then temporaries.
    """

    name: str
    target: dict[str, Any]
    plan: Plan
    report: Report
    reads: tuple[int, ...]
    writes: tuple[int, ...]


@dataclass(frozen=True)
class Artifact:
    """What a code generator made: named files, and JSON data for its device."""

    files: dict[str, bytes]
    info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fate:
    """What became of one candidate in dispatch."""

    name: str
    plugin: str
    key: str
    priority: int
    outcome: str


@dataclass(frozen=True)
class GroupReport:
    """How one fused group was compiled. `steps` are its positions in the plan."""

    workload: str
    key: str
    ops: tuple[str, ...]
    nodes: tuple[str, ...]
    implementation: str
    plugin: str
    config: dict[str, Any]
    fates: tuple[Fate, ...]
    notes: tuple[str, ...]
    steps: tuple[int, ...]
    flops: int
    nbytes: int
    dtypes: tuple[DType, ...] = ()
    """Each operand's, and last the result's."""


@dataclass(frozen=True)
class Report:
    """Why a program is as it is."""

    target: str
    keys: tuple[str, ...]
    machine: str
    groups: tuple[GroupReport, ...]
    history: History = field(default_factory=History)

    def __str__(self) -> str:
        lines = [f"target {self.target}", f"keys {', '.join(self.keys)}", f"machine {self.machine}"]
        lines += self.history.lines()
        for number, group in enumerate(self.groups):
            config = ", ".join(f"{name}={value}" for name, value in group.config.items())
            lines += ["", f"[{number}] {group.workload}", f"    fuses {', '.join(group.ops)}"]
            if group.nodes:
                lines.append(f"    from {', '.join(map(repr, group.nodes))}")
            lines.append(f"    runs {group.implementation}({config}) of plugin {group.plugin}")
            lines += [
                f"      {f.name} ({f.plugin}) {f.outcome}" for f in group.fates if f.outcome != "chosen"
            ]
            lines += [f"    note: {note}" for note in group.notes]
        fallen = [str(n) for n, group in enumerate(self.groups) if group.implementation == "default"]
        return "\n".join([*lines, "", f"on the default schedule: {', '.join(fallen) or 'none'}"])


@dataclass(frozen=True)
class Program:
    """Everything needed to run a model at one set of shapes. `constants` are flat bytes."""

    target: dict[str, Any]
    plan: Plan
    artifact: Artifact
    constants: tuple[Array, ...]
    report: Report
