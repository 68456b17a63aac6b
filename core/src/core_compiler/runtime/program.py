"""A compiled model as plain data: its code, its weights, and the plan that ties them together."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..dtypes import Array, DType, Shape
from ..history import History


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output, which is dense and row-major."""

    name: str
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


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


@dataclass(frozen=True)
class Plan:
    """Steps to run in order. The arena and each constant must be aligned to 128 bytes.

    The last outputs, one for each of the messages in `checks`, are single bools: a false one means
    that the run failed for that reason.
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

    @property
    def dtypes(self) -> list[str]:
        """Those that `workload` names: each operand's, and last the result's."""
        return re.findall(r"(\w+)\[", self.workload)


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
