"""The statements of the loop IR, and the kernels made of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ..dtypes import DType, aligned
from .nodes import Address, Affine, Apply, Buffer, Call, Expr, Load, Register, Var, walk


@dataclass(eq=False)
class Stmt:
    """`source` is the "file:line" of the schedule that wrote the statement."""

    source: str = field(default="", kw_only=True)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        """The expressions that the statement itself evaluates."""
        return ()

    @property
    def blocks(self) -> tuple[list[Stmt], ...]:
        return ()


@dataclass(eq=False)
class Let(Stmt):
    """Declares a variable, or a register, for the rest of the block."""

    var: Var
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(eq=False)
class Assign(Stmt):
    register: Register
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.register, self.value)


@dataclass(eq=False)
class Allocate(Stmt):
    """Declares an uninitialised local or shared buffer for the rest of the block."""

    buffer: Buffer


@dataclass(eq=False)
class Store(Stmt):
    """Writes `value` at a flat `index` of as many lanes, except where `mask` is false."""

    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr | None = None

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.index, self.value) + (() if self.mask is None else (self.mask,))


@dataclass(eq=False)
class Prefetch(Stmt):
    """A hint that memory will be read, from cache `level`. The address may be out of bounds."""

    address: Address
    level: int

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.address,)


@dataclass(eq=False)
class Effect(Stmt):
    """Calls an intrinsic that has no result."""

    call: Call

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.call,)


@dataclass(eq=False)
class Barrier(Stmt):
    """Waits for every thread of the block, and makes their writes visible to each other."""


@dataclass(eq=False)
class If(Stmt):
    condition: Expr
    then: list[Stmt] = field(default_factory=list)
    otherwise: list[Stmt] = field(default_factory=list)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.condition,)

    @property
    def blocks(self) -> tuple[list[Stmt], ...]:
        return (self.then, self.otherwise)


@dataclass(eq=False)
class For(Stmt):
    """Counts from `start` to before `stop`, both evaluated once. `unroll` asks for unrolling."""

    var: Var
    start: Expr
    stop: Expr
    unroll: bool = False
    body: list[Stmt] = field(default_factory=list)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.start, self.stop)

    @property
    def blocks(self) -> tuple[list[Stmt], ...]:
        return (self.body,)


def statements(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, nested ones included, in order."""
    for stmt in block:
        yield stmt
        for inner in stmt.blocks:
            yield from statements(inner)


@dataclass(eq=False)
class Kernel:
    """One launch: `body` runs once for each `task`, in any order or at once.

    On a grid machine a task is a block, and the body runs for each `thread` of it. `hints` are a
    schedule's words to its own code generator.
    """

    task: Var
    tasks: int
    body: list[Stmt]
    thread: Var | None = None
    threads: int = 1
    name: str = "kernel"
    hints: dict[str, int] = field(default_factory=dict)

    @cached_property
    def exprs(self) -> tuple[Expr, ...]:
        """Every distinct expression and subexpression."""
        return tuple(walk(*(expr for stmt in statements(self.body) for expr in stmt.exprs)))

    @cached_property
    def allocations(self) -> tuple[Buffer, ...]:
        return tuple(stmt.buffer for stmt in statements(self.body) if isinstance(stmt, Allocate))

    @cached_property
    def params(self) -> tuple[Buffer, ...]:
        """The buffers that the caller passes, in order."""
        used = [x.buffer for x in self.exprs if isinstance(x, Load | Address)]
        used += [stmt.buffer for stmt in statements(self.body) if isinstance(stmt, Store)]
        return tuple(b for b in dict.fromkeys(used) if b.scope not in ("local", "shared"))

    @cached_property
    def fits_int32(self) -> bool:
        """Whether 32 bits can hold every index."""
        known = [x for x in self.exprs if x.dtype is DType.INDEX and isinstance(x, Affine | Apply)]
        # An index of unknown range comes from data or a register, and addresses some buffer.
        extents = [max(-x.lo, x.hi) for x in known if max(-x.lo, x.hi) < 2**62]
        extents += [self.tasks * self.threads, *(buffer.size for buffer in self.params)]
        return bool(max(extents) < 2**31)

    def allocated_bytes(self, scope: str) -> int:
        """The size of all "local" or all "shared" buffers, each aligned."""
        return sum(aligned(b.nbytes) for b in self.allocations if b.scope == scope)

    def __str__(self) -> str:
        from .printer import format_kernel

        return format_kernel(self)
