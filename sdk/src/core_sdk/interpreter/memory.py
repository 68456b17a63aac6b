"""Memory that remembers who touched each element, and so can tell a race."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

import core_compiler as cc
from core_compiler import Array, ir

FaultKind: TypeAlias = Literal["bounds", "race", "unwritten", "divergence", "intrinsic"]

_NOBODY = -1


class Fault(cc.ScheduleError):
    """What a kernel did wrong. `source` is the "file:line" of the schedule that wrote it."""

    def __init__(self, kind: FaultKind, stmt: ir.Stmt, problem: str) -> None:
        super().__init__(f"{stmt.source}: in `{ir.format_statement(stmt)[:120]}`, {problem}")
        self.kind = kind
        self.source = stmt.source


@dataclass
class Launch:
    """One kernel's workers, numbered `task * threads + thread`, and the barriers between them."""

    kernel: ir.Kernel
    statements: list[ir.Stmt]
    clock: int = 0
    synced: dict[int, Array] = field(default_factory=dict)
    """For groups of so many neighbouring workers: the clock at each group's last barrier."""

    def __post_init__(self) -> None:
        self.numbers = {stmt: number for number, stmt in enumerate(self.statements)}

    def barrier(self, workers: Array, size: int) -> None:
        groups = cc.ceil_div(self.kernel.tasks * self.kernel.threads, size)
        self.clock += 1
        self.synced.setdefault(size, np.zeros(groups, np.int64))[workers // size] = self.clock

    def ordered(self, earlier: Array, when: Array, later: Array) -> Array:
        """Whether what `earlier` workers did at clock `when` is sure to precede `later` ones."""
        safe: Array = (earlier == later) | (earlier == _NOBODY)
        for size, clocks in self.synced.items():
            safe |= (earlier // size == later // size) & (when < clocks[later // size])
        return safe

    def name(self, worker: int) -> str:
        if self.kernel.thread is None:
            return f"task {worker}"
        block, thread = divmod(int(worker), self.kernel.threads)
        return f"thread {thread} of block {block}"


class _Touches:
    """For each element, the latest reads or writes: by which range of workers, when and where."""

    def __init__(self, size: int, verb: str) -> None:
        self.verb = verb
        self.first, self.last = np.full((2, size), _NOBODY, np.int64)
        self.when, self.where = np.zeros((2, size), np.int32)

    def rival(self, launch: Launch, places: Array, workers: Array) -> Array:
        """For each access, a worker whose touch it is not ordered after, or nobody."""
        first, last, when = self.first[places], self.last[places], self.when[places]
        later = np.where(launch.ordered(last, when, workers), _NOBODY, last)
        return np.where(launch.ordered(first, when, workers), later, first)

    def note(self, launch: Launch, stmt: ir.Stmt, places: Array, workers: Array) -> None:
        open_ = self.rival(launch, places, workers) != _NOBODY
        first = np.where(open_, np.minimum(self.first[places], workers), workers)
        last = np.where(open_, np.maximum(self.last[places], workers), workers)
        self.first[places], self.last[places] = first, last
        np.minimum.at(self.first, places, first)
        np.maximum.at(self.last, places, last)
        self.when[places], self.where[places] = launch.clock, launch.numbers[stmt]


class Memory:
    """`copies` of a buffer, end to end. Without `contents`, every byte starts as `poison`."""

    def __init__(
        self, buffer: ir.Buffer, poison: int, copies: int = 1, contents: Array | None = None
    ) -> None:
        self.buffer, self.size = buffer, buffer.size
        if contents is None:
            self.data = np.full(copies * buffer.nbytes, poison, np.uint8).view(buffer.dtype.numpy)
        else:
            flat = np.ascontiguousarray(contents, buffer.dtype.numpy).reshape(buffer.size)
            self.data = flat.view() if buffer.readonly else flat.copy()
            self.data.flags.writeable = not buffer.readonly
        self.bits = self.data.view(f"u{buffer.dtype.size}")
        self.written = np.full(self.data.size, contents is not None)
        self._touches: tuple[_Touches, _Touches] | None = None

    def watch(self, contended: bool) -> None:
        """Starts a launch. Only memory that it writes, and its workers share, can be raced for."""
        size = self.data.size
        self._touches = (_Touches(size, "read"), _Touches(size, "wrote")) if contended else None

    def is_safe_to_read(self, places: Array) -> bool:
        """A quick test that passes most reads: they are written, and nobody else is writing."""
        if self.buffer.readonly or not self.size:
            return True
        return not self._touches and bool(self.written.take(places, mode="clip").all())

    def note_reads(self, launch: Launch, stmt: ir.Stmt, places: Array, workers: Array) -> None:
        if self._touches:
            reads, writes = self._touches
            self._check(launch, stmt, places, workers, "reads", writes)
            reads.note(launch, stmt, places, workers)

    def write(self, launch: Launch, stmt: ir.Stmt, places: Array, workers: Array, values: Array) -> None:
        """Workers may write one element if they agree on its value, as overlapping tiles do."""
        bits = values.view(self.bits.dtype)
        changes = self.bits[places] != bits
        self.bits[places] = bits
        self.note_writes(launch, stmt, places, workers, changes)
        if self._touches and (lost := self.bits[places] != bits).any():
            self._check(launch, stmt, places[lost], workers[lost], "writes", self._touches[1])

    def note_writes(
        self, launch: Launch, stmt: ir.Stmt, places: Array, workers: Array, changes: Array
    ) -> None:
        self.written[places] = True
        if self._touches:
            reads, writes = self._touches
            self._check(launch, stmt, places, workers, "writes", reads)
            self._check(launch, stmt, places[changes], workers[changes], "writes", writes)
            writes.note(launch, stmt, places, workers)

    def _check(
        self, launch: Launch, stmt: ir.Stmt, places: Array, workers: Array, does: str, earlier: _Touches
    ) -> None:
        rivals = earlier.rival(launch, places, workers)
        if (rivals != _NOBODY).any():
            at = np.argmax(rivals != _NOBODY)
            worker, rival, threads = workers[at], rivals[at], launch.kernel.threads
            now = f"{launch.name(worker)} {does} {self.element(places[at])}"
            before = f"{launch.name(rival)} {earlier.verb}"
            source = launch.statements[earlier.where[places[at]]].source
            between = " with no barrier between" if worker // threads == rival // threads else ""
            raise Fault("race", stmt, f"there is a race: {now}, which {before} at {source}{between}")

    def element(self, place: int) -> str:
        index = np.unravel_index(place % self.buffer.size, self.buffer.shape)
        return f"{self.buffer.name}{[int(i) for i in index]}"
