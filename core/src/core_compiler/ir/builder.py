"""The builder that schedules write loop IR with."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..dtypes import DType, ceil_div
from ..errors import ScheduleError, suggest
from ..sizes import bound, bounds, greatest, is_free
from .affine import as_index, lane, literal, ravel, unravel
from .arith import as_expr, is_const, splat
from .instructions import Instruction, Issue, View
from .kernel import Kernel
from .nodes import (
    Address,
    Call,
    Const,
    Expr,
    Free,
    Index,
    IndexLike,
    Intrinsic,
    Operand,
    Register,
    Var,
    intern,
    parse_type,
)
from .statements import Allocate, Assign, Barrier, Effect, For, If, Let, Prefetch, Stmt, Store
from .tensors import Buffer

_PACKAGE = str(Path(__file__).parents[1])


class Builder:
    """Collects kernels. Loops are Python loops whose body is traced once:

        for i, j in k.parallel(rows, columns):
            total = k.register(0.0)
            for r in k.range(depth):
                k.set(total, total + a[i, r] * b[r, j])
            k.store(out, (i, j), total)

    A plain Python loop unrolls. Each outermost `parallel` or `grid` loop is one kernel, which
    finishes before the next begins; code outside them becomes a kernel of one task.

    An extent may be a free `Size`. `parallel`, `grid`, `range` and `nest` then stop exactly there.
    The last of the `tiles` or `vectors` may reach past it, though never past its bound.
    """

    def __init__(self, intrinsics: Mapping[str, Intrinsic] | None = None) -> None:
        self.intrinsics = intrinsics or {}
        self._kernels: list[Kernel] = []
        self._blocks: list[list[Stmt]] = [[]]
        self._names = 0

    def finish(self) -> list[Kernel]:
        """The kernels written so far."""
        if len(self._blocks) > 1:
            raise ScheduleError("a schedule left a loop with `break` or `return`; use k.when()")
        if serial := self._blocks[0]:
            self._kernels.append(Kernel(Var.counter("task", 1), 1, serial))
            self._blocks = [[]]
        return [kernel for kernel in self._kernels if kernel.body]

    # Loops

    def parallel(self, *extents: int) -> Iterator[Index]:
        """Independent iterations, mapped to whatever the target runs in parallel."""
        count = math.prod(greatest(extent, 0) for extent in extents)
        if len(self._blocks) > 1:
            yield from (unravel(position, extents) for position in self.range(count))
        elif tasks := math.prod(bounds(extents)):
            kernel = Kernel(Var.counter("task", tasks), tasks, [], live=_live(count))
            with self._launch(kernel):
                yield unravel(kernel.task if tasks > 1 else 0, extents)

    def grid(self, blocks: int, threads: int, **hints: int) -> Iterator[tuple[Expr, Expr]]:
        """The (block, thread) pairs of a launch on a grid machine."""
        if len(self._blocks) > 1:
            raise ScheduleError("k.grid() starts a kernel, so it cannot stand inside a loop")
        block, thread = Var.counter("block", most := bound(blocks)), Var.counter("thread", threads)
        if most:
            with self._launch(Kernel(block, most, [], thread, threads, hints=hints, live=_live(blocks))):
                yield block, thread

    def range(
        self, start: Expr | int, stop: Expr | int | None = None, *, unroll: bool = False
    ) -> Iterator[Expr]:
        """A sequential loop, like Python's `range`."""
        first, last = as_index((0, start) if stop is None else (start, stop))
        if is_const(last - first, 1) and first.pure:
            yield first
        elif first.lo < last.hi:
            loop = For(Var(self._name("i"), DType.INDEX), first, last, unroll)
            loop.var.lo, loop.var.hi = first.lo, last.hi - 1
            self._add(loop)
            with self._enter(loop.body):
                yield loop.var

    def nest(self, *extents: int) -> Iterator[Index]:
        """Nested sequential loops."""
        if not extents:
            yield ()
            return
        for outer in self.range(extents[0]):
            for inner in self.nest(*extents[1:]):
                yield (outer, *inner)

    def tiles(self, extent: int, size: int) -> Iterator[tuple[Expr, int]]:
        """(start, length) of each tile of `range(extent)`: a loop, then the shorter tail."""
        if is_free(extent):
            for number in self.range(ceil_div(extent, size)):
                yield from self.tile(number, extent, size)
            return
        for tile in self.range(extent // size):
            yield tile * size, size
        if extent % size:
            yield literal(extent - extent % size), extent % size

    def vectors(self, extent: int, lanes: int) -> Iterator[Expr]:
        """Vector indices that cover `range(extent)`; the last may have fewer lanes."""
        for start, length in self.tiles(extent, lanes):
            yield start + lane(length)

    def tile(self, number: Expr, extent: int, size: int) -> Iterator[tuple[Expr, int]]:
        """(start, length) of one tile of `range(extent)`: a branch for a whole one and the tail."""
        whole, tail = divmod(bound(extent), size)
        if not tail or number.hi < whole:
            yield number * size, size
        elif number.lo >= whole:
            yield literal(whole * size), tail
        else:
            with self.when(number < whole):
                yield self.assume(number, number.lo, whole - 1) * size, size
            with self.otherwise():
                yield literal(whole * size), tail

    # Branches

    @contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        """Runs the `with` block if a scalar condition holds."""
        branch = If(as_expr(condition))
        if branch.condition.dtype is not DType.BOOL or branch.condition.lanes > 1:
            raise ScheduleError(f"k.when() takes one bool, not `{condition}`; mask vectors instead")
        self._add(branch)
        with self._enter(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before."""
        branch = self._blocks[-1][-1] if self._blocks[-1] else None
        if not isinstance(branch, If):
            raise ScheduleError("k.otherwise() must directly follow a k.when() block")
        with self._enter(branch.otherwise):
            yield

    # Values and memory

    def let(self, value: Expr) -> Expr:
        """The value that an expression has here and now, computed once."""
        if isinstance(value, Const | Free) or type(value) is Var:
            return value
        var = Var(self._name("v"), value.dtype, value.lanes)
        var.lo, var.hi = value.lo, value.hi
        self._add(Let(var, value))
        return var

    def assume(self, index: Expr, lo: int, hi: int) -> Expr:
        """`index`, which the caller knows to lie between `lo` and `hi` inclusive."""
        if lo == hi:
            return literal(lo)
        var = Var(self._name("v"), DType.INDEX, index.lanes)
        var.lo, var.hi = lo, hi
        self._add(Let(var, index.cast(DType.INDEX)))
        return var

    def register(self, initial: Operand, lanes: int | None = None) -> Register:
        """A variable with the type of its initial value."""
        value = as_expr(initial)
        register = Register(self._name("r"), value.dtype, lanes or value.lanes)
        self._add(Let(register, splat(value, register.lanes)))
        return register

    def set(self, register: Register, value: Operand) -> None:
        self._add(Assign(register, _fit(value, register.dtype, register.lanes, register.name)))

    def local(self, shape: Iterable[int], dtype: DType | str) -> Buffer:
        """Memory private to this task or thread."""
        return self.allocate(Buffer("local", shape, dtype, "local"))

    def shared(self, shape: Iterable[int], dtype: DType | str) -> Buffer:
        """Memory common to the threads of this block."""
        return self.allocate(Buffer("shared", shape, dtype, "shared"))

    def allocate(self, buffer: Buffer) -> Buffer:
        """Gives a local, shared or scratchpad buffer its memory, for the rest of this block."""
        buffer.name = self._name(buffer.scope)
        self._add(Allocate(buffer))
        return buffer

    def workspace(self, shape: Iterable[int], dtype: DType | str) -> Buffer:
        """Memory that passes values from one of this schedule's kernels to the next."""
        return Buffer(self._name("workspace"), shape, dtype, "global")

    def store(self, buffer: Buffer, index: IndexLike, value: Operand, mask: Expr | None = None) -> None:
        self.store_flat(buffer, ravel(buffer.checked(index), buffer.shape), value, mask)

    def store_flat(self, buffer: Buffer, offset: Expr, value: Operand, mask: Expr | None = None) -> None:
        if mask is None or not is_const(mask, 0):
            stored = _fit(value, buffer.dtype, offset.lanes, buffer.name)
            self._add(Store(buffer, offset, stored, None if isinstance(mask, Const) else mask))

    def prefetch(self, buffer: Buffer, offset: Expr, level: int = 2) -> None:
        self._add(Prefetch(intern(Address, buffer, offset), level))

    def barrier(self) -> None:
        self._add(Barrier())

    def issue(self, instruction: Instruction, *views: View, **settings: float) -> None:
        """Runs an instruction on whole tiles, such as `COPY` or `MULTIPLY`."""
        self._add(Issue(instruction, views, settings))

    def call(self, intrinsic: str | Intrinsic, *operands: Operand) -> Expr:
        """Calls an intrinsic, here and once, and gives its result."""
        if isinstance(intrinsic, str):
            if intrinsic not in self.intrinsics:
                hint = suggest(intrinsic, self.intrinsics)
                raise ScheduleError(f"this target has no intrinsic {intrinsic!r}. {hint}")
            intrinsic = self.intrinsics[intrinsic]
        if len(operands) != len(intrinsic.params):
            raise ScheduleError(f"{intrinsic.name} takes {intrinsic.params}, not {len(operands)} values")
        args = []
        for operand, spelling in zip(operands, intrinsic.params, strict=True):
            if isinstance(operand, Address) != spelling.endswith("*"):
                raise ScheduleError(f"{intrinsic.name} takes {spelling}, not `{operand}`")
            args.append(_fit(operand, *parse_type(spelling), intrinsic.name))
        call = Call(intrinsic, tuple(args))
        if intrinsic.result:
            return self.let(call)
        self._add(Effect(call))
        return as_expr(True)

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def _add(self, stmt: Stmt) -> None:
        frame = sys._getframe(1)
        while frame.f_back and (
            frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_globals["__name__"] == "contextlib"
        ):
            frame = frame.f_back
        stmt.source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._blocks[-1].append(stmt)

    @contextmanager
    def _enter(self, block: list[Stmt]) -> Iterator[None]:
        self._blocks.append(block)
        yield
        self._blocks.pop()

    @contextmanager
    def _launch(self, kernel: Kernel) -> Iterator[None]:
        self.finish()
        self._kernels.append(kernel)
        with self._enter(kernel.body):
            yield


def _live(count: int) -> Expr | None:
    return literal(count) if is_free(count) else None


def _fit(value: Operand, dtype: DType, lanes: int, receiver: str) -> Expr:
    expr = as_expr(value, dtype)
    if expr.dtype is not dtype:
        raise ScheduleError(f"{receiver} takes {dtype}, not {expr.dtype}; use .cast()")
    return splat(expr, lanes)
