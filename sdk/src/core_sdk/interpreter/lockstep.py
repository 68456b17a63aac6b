"""Runs many workers of one kernel at once. A value is an array [workers or 1, lanes]."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import add, mul

import numpy as np

from core_compiler import Array, DType, ir

from .memory import Fault, Launch, Memory

_Values = dict[Hashable, Array]


class Lockstep:
    """The workers of some `tasks`. Branches and uneven loops narrow the `active` ones."""

    def __init__(self, launch: Launch, tasks: range, memory: dict[ir.Buffer, Memory], poison: int) -> None:
        kernel = launch.kernel
        self.launch = launch
        self.memory = dict(memory)
        self.poison = poison
        self.suspects: dict[ir.Stmt, str] = {}
        """The statements that read unwritten memory, which is harmless if the value is dropped."""
        self.workers = np.arange(tasks.start * kernel.threads, tasks.stop * kernel.threads)
        self.active = np.ones((self.workers.size, 1), bool)
        self.everyone = self.active
        self.bases: dict[ir.Buffer, Array] = {}
        """Where each worker's copy of a local or shared buffer starts."""
        self.known: _Values = {kernel.task: self.workers[:, None] // kernel.threads}
        """Variables and pure expressions, in the order of the blocks that first needed them."""
        if kernel.thread is not None:
            self.known[kernel.thread] = self.workers[:, None] % kernel.threads
        self.passing: _Values = {}
        """The present statement's other expressions."""
        self.stmt = kernel.body[0]

    # Statements

    def block(self, body: Sequence[ir.Stmt], active: Array, bound: _Values | None = None) -> None:
        if not active.any():
            return
        outer, depth = self.active, len(self.known)
        self.active = self.everyone if active.all() else active
        self.known.update(bound or {})
        for stmt in body:
            self.stmt, self.passing = stmt, {}
            self.execute(stmt)
        while len(self.known) > depth:
            self.known.popitem()
        self.active = outer

    def execute(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Assign(register, value):
                new = self.value(value)
                if self.active is not self.everyone:
                    new = np.where(self.active, new, self.known[register])
                self.known[register] = new
            case ir.Let(var, value):
                self.known[var] = self.value(value)
                if var.dtype is DType.INDEX and (var.lo > value.lo or var.hi < value.hi):
                    self.check_range(self.known[var], self.active, var.lo, var.hi, "it assumes")
            case ir.Store():
                self.store(stmt)
            case ir.Issue():
                self.issue(stmt)
            case ir.For(var, start, stop, _, body):
                first, last = self.value(start), self.value(stop)
                for step in range(int(np.where(self.active, last - first, 0).max())):
                    self.block(body, self.active & (first + step < last), {var: first + step})
            case ir.If(condition, then, otherwise):
                taken = self.value(condition)
                self.block(then, self.active & taken)
                self.block(otherwise, self.active & ~taken)
            case ir.Allocate(buffer):
                self.allocate(buffer)
            case ir.Barrier():
                self.synchronise(self.launch.kernel.threads)
            case ir.Effect(call) if not call.args and call.intrinsic.collective > 1:
                self.synchronise(call.intrinsic.collective)
            case ir.Effect(call):
                self.call(call)

    def allocate(self, buffer: ir.Buffer) -> None:
        sharers = self.launch.kernel.threads if buffer.scope == "shared" else 1
        self.memory[buffer] = Memory(buffer, self.poison, self.workers.size // sharers)
        self.memory[buffer].watch(sharers > 1)
        self.bases[buffer] = np.arange(self.workers.size)[:, None] // sharers * buffer.size

    def synchronise(self, size: int) -> None:
        self.launch.barrier(self.workers[self.groups(size)[:, 0]], size)

    def groups(self, size: int) -> Array:
        """The active workers' rows, `size` neighbours to a line."""
        threads = self.launch.kernel.threads
        if threads % size and (size % threads or self.workers.size % size):
            problem = f"groups of {size} threads must divide a block, or be whole blocks"
            raise Fault("divergence", self.stmt, problem)
        present = self.active.reshape(-1, size)
        if (absent := present.any(axis=1, keepdims=True) & ~present).any():
            who = self.launch.name(self.workers[np.argmax(absent)])
            raise Fault("divergence", self.stmt, f"{size} threads must meet, but {who} never comes")
        return np.flatnonzero(present).reshape(-1, size)

    # Expressions

    def value(self, x: ir.Expr) -> Array:
        if (found := self.known.get(x)) is None and (found := self.passing.get(x)) is None:
            found = (self.known if x.pure else self.passing)[x] = self.compute(x)
        return found

    def compute(self, x: ir.Expr) -> Array:
        match x:
            case ir.Apply():
                args = map(self.value, x.args)
                if operation := ir.OPERATIONS.get(x.op):
                    return np.asarray(operation(*args), x.dtype.numpy)
                return ir.perform(x.op, list(args), x.dtype.numpy)
            case ir.Affine():
                # The addresses in an unrolled tile differ only in their offsets.
                table, terms = self.known if x.pure else self.passing, (x.args, x.factors)
                if (total := table.get(terms)) is None:
                    total = table[terms] = reduce(add, map(mul, map(self.value, x.args), x.factors))
                return total + x.offset
            case ir.Load():
                return self.load(x)
            case ir.Const():
                return np.full((1, 1), x.value, x.dtype.numpy)
            case ir.Lane():
                return np.arange(x.lanes)[None]
            case ir.Shuffle():
                parts = [self.value(arg) for arg in x.args]
                rows = max(len(part) for part in parts)
                spread = [part if len(part) == rows else part.repeat(rows, 0) for part in parts]
                return np.concatenate(spread, axis=1).take(x.picks, axis=1)
        assert isinstance(x, ir.Call), f"{x} has no value here"
        return self.call(x)

    # Memory

    def check_range(self, values: Array, live: Array, lo: int, hi: int, claim: str) -> None:
        if values.min() < lo or values.max() > hi:
            if (stray := live & ((values < lo) | (values > hi))).any():
                at = np.unravel_index(np.argmax(stray), stray.shape)
                who, found = self.workers[at[0]], np.broadcast_to(values, stray.shape)[at]
                problem = f"{self.launch.name(who)} is out of bounds at {found}: {claim} {lo} to {hi}"
                raise Fault("bounds", self.stmt, problem)

    def places(self, buffer: ir.Buffer, index: ir.Expr, mask: ir.Expr | None) -> tuple[Array, Array]:
        """The elements of `memory[buffer]` that an access names, and which of them it touches."""
        offsets, memory = self.value(index), self.memory[buffer]
        live = self.active if mask is None else self.active & self.value(mask)
        if index.lo < 0 or index.hi >= memory.size:
            self.check_range(offsets, live, 0, memory.size - 1, f"{buffer.name} has elements")
        return (offsets + self.bases[buffer] if buffer in self.bases else offsets), live

    def touched(self, live: Array, *arrays: Array) -> list[Array]:
        """The workers, and each array's values, for the lanes that are `live`."""
        live, *spread = np.broadcast_arrays(live, self.workers[:, None], *arrays)
        return [array[live] for array in spread]

    def load(self, x: ir.Load) -> Array:
        places, live = self.places(x.buffer, x.index, x.mask)
        memory = self.memory[x.buffer]
        data = memory.data
        if not memory.is_safe_to_read(places):
            workers, read = self.touched(live, places)
            self.note_reads(x.buffer, read, workers)
        values = data.take(places, mode="clip") if data.size else np.zeros(places.shape, data.dtype)
        if x.mask is None:
            return values
        return np.where(self.value(x.mask), values, np.zeros((), data.dtype))

    def note_reads(self, buffer: ir.Buffer, places: Array, workers: Array) -> None:
        memory = self.memory[buffer]
        memory.note_reads(self.launch, self.stmt, places, workers)
        if self.stmt not in self.suspects and not (written := memory.written[places]).all():
            at = np.argmin(written)
            self.suspects[self.stmt] = f"{self.launch.name(workers[at])} reads {memory.element(places[at])}"

    def store(self, stmt: ir.Store) -> None:
        values = self.value(stmt.value)
        places, live = self.places(stmt.buffer, stmt.index, stmt.mask)
        workers, places, values = self.touched(live, places, values)
        self.memory[stmt.buffer].write(self.launch, stmt, places, workers, values)

    def issue(self, stmt: ir.Issue) -> None:
        instruction, views = stmt.instruction, stmt.views
        starts = [self.view_starts(view) for view in views]
        offsets = [np.tensordot(view.strides, np.indices(view.shape), 1).astype(np.int64) for view in views]
        for row in np.flatnonzero(self.active):
            places = [start[row] + offset for start, offset in zip(starts, offsets, strict=True)]
            arrays = [self.memory[view.buffer].data[at] for view, at in zip(views, places, strict=True)]
            for view, at in list(zip(views, places, strict=True))[not instruction.updates :]:
                self.note_reads(view.buffer, at.ravel(), np.full(at.size, self.workers[row]))
            try:
                result = np.asarray(instruction.meaning(*arrays, **stmt.settings), arrays[0].dtype)
                values = np.broadcast_to(result, views[0].shape).ravel()
            except (IndexError, ValueError, TypeError, OverflowError) as error:
                raise Fault(
                    "intrinsic", stmt, f"the meaning of {instruction.name} failed: {error}"
                ) from error
            workers = np.full(values.size, self.workers[row])
            self.memory[views[0].buffer].write(self.launch, stmt, places[0].ravel(), workers, values)

    def view_starts(self, view: ir.View) -> Array:
        """Each worker's first element of a view, once the whole view is known to be in bounds."""
        buffer, first = view.buffer, self.value(view.start.index)
        for end in (first, first + view.reach):
            self.check_range(end, self.active, 0, buffer.size - 1, f"{buffer.name} has elements")
        return np.broadcast_to(first + self.bases.get(buffer, 0), self.active.shape)[:, 0]

    # Intrinsics

    def call(self, x: ir.Call) -> Array:
        """A pointer counts as a write of what the call changes, or else a read of its element."""
        intrinsic, count = x.intrinsic, self.workers.size
        operands: list[Array | _Pointers] = []
        for arg in x.args:
            if isinstance(arg, ir.Address):
                # An address may be formed and not used, as by a copy of no bytes.
                offsets = np.broadcast_to(self.value(arg.index), (count, 1))[:, 0]
                operands.append(_Pointers(self, arg.buffer, offsets))
            else:
                values = np.broadcast_to(self.value(arg), (count, arg.lanes))
                operands.append(values if arg.lanes > 1 else values[:, 0])
        pointers = [operand for operand in operands if isinstance(operand, _Pointers)]
        result = np.zeros((count, x.lanes), x.dtype.numpy)
        for rows in self.groups(intrinsic.collective):
            args = [operand[rows] for operand in operands]
            try:
                returned = intrinsic.meaning(*(args if len(rows) > 1 else (a[0] for a in args)))
                if intrinsic.result:
                    result[rows] = np.reshape(returned, (len(rows), x.lanes))
            except (IndexError, ValueError, TypeError) as error:
                who = self.launch.name(self.workers[rows[0]])
                problem = f"the meaning of {intrinsic.name} failed for {who}: {error}"
                raise Fault("intrinsic", self.stmt, problem) from error
            for pointer in pointers:
                pointer.settle(rows)
        for pointer in pointers:
            pointer.report()
        return result


class _Pointers:
    """One pointer argument of a call, for every worker."""

    def __init__(self, lockstep: Lockstep, buffer: ir.Buffer, offsets: Array) -> None:
        self.lockstep = lockstep
        self.memory = lockstep.memory[buffer]
        self.valid = (offsets >= 0) & (offsets < buffer.size)
        self.bases = np.broadcast_to(lockstep.bases.get(buffer, 0), (len(offsets), 1))[:, 0]
        self.ends = self.bases + buffer.size
        self.starts = np.where(self.valid, self.bases + offsets, self.ends)
        self.before = None if buffer.readonly else self.memory.bits.copy()
        self.reads: list[Array] = []
        self.writes: list[tuple[Array, Array]] = []

    def __getitem__(self, rows: Array) -> list[Array]:
        """Views to the end of the buffer. One that starts outside it is empty."""
        spans = zip(self.starts[rows].tolist(), self.ends[rows].tolist(), strict=True)
        return [self.memory.data[start:end] for start, end in spans]

    def settle(self, rows: Array) -> None:
        """Finds what one call changed, and lays each change to the nearest pointer before it."""
        if self.before is None:
            return
        span = slice(self.starts[rows].min(), self.ends[rows].max())
        places = np.flatnonzero(self.memory.bits[span] != self.before[span]) + span.start
        if places.size:
            self.before[places] = self.memory.bits[places]
            ranked = rows[np.argsort(self.starts[rows])]
            self.writes.append((places, ranked[np.searchsorted(self.starts[ranked], places, "right") - 1]))
        else:
            self.reads.append(rows[self.valid[rows]])

    def report(self) -> None:
        lockstep = self.lockstep
        if self.reads:
            rows = np.concatenate(self.reads)
            lockstep.note_reads(self.memory.buffer, self.starts[rows], lockstep.workers[rows])
        if self.writes:
            places, rows = map(np.concatenate, zip(*self.writes, strict=True))
            workers, everything = lockstep.workers[rows], np.ones(places.size, bool)
            self.memory.note_writes(lockstep.launch, lockstep.stmt, places, workers, everything)
