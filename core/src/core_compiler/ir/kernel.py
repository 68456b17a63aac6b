"""A kernel: the statements of one launch."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..dtypes import DType, aligned
from ..memo import cached_property
from .nodes import Address, Affine, Apply, Expr, Load, Var, walk
from .printer import format_block
from .statements import Allocate, Stmt, Store, statements
from .tensors import Buffer


@dataclass(eq=False)
class Kernel:
    """One launch: `body` runs once for each `task`, in any order or at once.

    On a grid machine a task is a block, and the body runs for each `thread` of it. `hints` are a
    schedule's words to its own code generator. Only the first `live` tasks run, if that is given;
    a code generator never sees such a kernel.
    """

    task: Var
    """Counts from 0 to before `tasks`."""
    tasks: int
    body: list[Stmt]
    thread: Var | None = None
    """On a grid machine, counts from 0 to before `threads`."""
    threads: int = 1
    name: str = "kernel"
    """A C identifier, unique in its program, by which a `Step` names it."""
    hints: dict[str, int] = field(default_factory=dict)
    live: Expr | None = None

    @cached_property
    def exprs(self) -> tuple[Expr, ...]:
        """Every distinct expression and subexpression."""
        return tuple(walk(*(expr for stmt in statements(self.body) for expr in stmt.exprs)))

    @cached_property
    def allocations(self) -> tuple[Buffer, ...]:
        """The buffers that it declares for itself."""
        return tuple(stmt.buffer for stmt in statements(self.body) if isinstance(stmt, Allocate))

    @cached_property
    def params(self) -> tuple[Buffer, ...]:
        """The buffers that the caller passes, in order."""
        used = [x.buffer for x in self.exprs if isinstance(x, Load | Address)]
        used += [stmt.buffer for stmt in statements(self.body) if isinstance(stmt, Store)]
        return tuple(b for b in dict.fromkeys(used) if b.readonly or b.scope == "global")

    @cached_property
    def fits_int32(self) -> bool:
        """Whether 32 bits can hold every index."""
        known = [x for x in self.exprs if x.dtype is DType.INDEX and isinstance(x, Affine | Apply)]
        # An index of unknown range comes from data or a register, and addresses some buffer.
        wide = {x for x in known if max(-x.lo - 1, x.hi) >= 2**31 and max(-x.lo, x.hi) < 2**62}
        # So does one that adds to a word of data, unless something needs more than its low bits.
        if wide and all(any(arg.hi - arg.lo >= 2**31 - 1 for arg in x.args) for x in wide):
            exact = {arg for x in self.exprs if not _takes_low_bits(x) for arg in x.args}
            exact.update(x for s in statements(self.body) if not isinstance(s, Store) for x in s.exprs)
            wide &= exact
        return not wide and max([self.tasks * self.threads, *(b.size for b in self.params)]) < 2**31

    def allocated_bytes(self, scope: str) -> int:
        """The size of all "local" or all "shared" buffers, each aligned."""
        return sum(aligned(b.nbytes) for b in self.allocations if b.scope == scope)

    def __str__(self) -> str:
        loop = f"{self.task} in parallel({self.tasks})"
        if self.thread is not None:
            loop = f"{self.task}, {self.thread} in grid({self.tasks}, {self.threads})"
        header = [f"kernel {self.name}({', '.join(map(repr, self.params))}):", f"  for {loop}:"]
        return "\n".join([*header, *format_block(self.body, "    ")])


def _takes_low_bits(x: Expr) -> bool:
    is_cut = isinstance(x, Apply) and x.op == "cast" and x.dtype.is_integer and x.dtype.size <= 4
    return is_cut or isinstance(x, Load)
