"""The statements of the loop IR."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .nodes import Address, Call, Expr, Register, Var
from .tensors import Buffer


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
        """The lists of statements that lie directly within it."""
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
    """Changes a register that a `Let` has declared."""

    register: Register
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.register, self.value)


@dataclass(eq=False)
class Allocate(Stmt):
    """Declares an uninitialised local, shared or scratchpad buffer for the rest of the block."""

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
    """Runs one of two blocks, by a scalar condition."""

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
