"""What a run of the suite found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    """`kernels` gives the op, shapes, schedule and configuration; `command` repeats the failure."""

    case: str
    problem: str
    kernels: tuple[str, ...]
    command: str

    def __str__(self) -> str:
        lines = [*self.kernels, *self.problem.splitlines(), f"repeat: {self.command}"]
        return "\n  ".join([f"FAILED {self.case}", *lines])


@dataclass
class Outcome:
    target: str
    device: str = "the interpreter alone; the code was compiled and not run"
    emulated: bool = False
    passed: Counter[str] = field(default_factory=Counter)
    """Checks and cases that passed, by family: the part of the name before the first dot."""
    failures: list[Failure] = field(default_factory=list)
    schedules: Counter[str] = field(default_factory=Counter)
    """How many workloads each schedule was tried on."""
    unreached: list[str] = field(default_factory=list)
    """Schedules of the target's keys that no case ran."""
    inapplicable: list[str] = field(default_factory=list)
    """Cases in a type that the machine declares missing."""

    @property
    def ok(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        lines = [*(f"{failure}\n" for failure in self.failures), f"target: {self.target}"]
        lines.append(f"device: {self.device}{' (emulated)' * self.emulated}")
        if self.schedules:
            tried = ", ".join(f"{name} ({n})" for name, n in sorted(self.schedules.items()))
            lines.append(f"schedules: {tried}")
        if self.unreached:
            lines.append(f"not reached by any case of this run: {', '.join(self.unreached)}")
        if self.inapplicable:
            lines.append(f"{len(self.inapplicable)} cases need a type that the machine lacks")
        return "\n".join([*lines, f"{self.passed.total()} passed, {len(self.failures)} failed"])
