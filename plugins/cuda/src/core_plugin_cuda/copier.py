"""Warp specialisation: a kernel is written as one program, and its copies are then given a thread.

A schedule puts its copies under `ahead`, at a point where they could be done and waited for, and that
is how the interpreter runs them. The code generator moves them, with the loops around them, to the
*copier*: a thread in four more warps, which runs as far ahead as the kernel's rings let it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from core_compiler import ir
from core_compiler.ir import Expr, Stmt

from .intrinsics import intrinsic, ordered
from .tiles import Team

GROUP = 128
"""The threads of a warpgroup, which is what multiplies, and what gives up registers."""

_moved = intrinsic("moved", (), None, "")
_role = intrinsic("role", (), "int32", f"__shfl_sync(0xffffffffu, threadIdx.x / {GROUP}, 0)")
_elected = intrinsic(
    "elected",
    (),
    "int32",
    f"$out = 0; if (__shfl_sync(0xffffffffu, threadIdx.x % {GROUP}, 0) == 0) "
    'asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.s32 %0, 1, 0, one; }" : "=r"($out));',
)


def registers(threads: int) -> tuple[int, int]:
    """Those of each of a block's `threads`, and of each thread in the copier's warps."""
    groups = threads // GROUP
    launched, spared = 65536 // (threads + GROUP) // 8 * 8, 40 if groups < 3 else 32
    return min((launched * (groups + 1) - spared) // groups // 8 * 8, 256), spared


@cache
def handover(threads: int) -> ir.Intrinsic:
    """No instruction. It tells the interpreter that signals have put so many threads in order."""
    return intrinsic(f"handover_{threads}", (), None, "", collective=threads)


@contextmanager
def ahead(team: Team) -> Iterator[None]:
    """Statements for the copier. They may depend on nothing that differs between threads.

    The team's first thread stands in for it, so one team must come here wherever the block's
    loops lead. All that precedes the block's only barrier is run by the copier's warps too.
    """
    team.k.call(handover(team.size))
    with team.k.when((team.thread % team.size).eq(0)):
        team.k.call(_moved)
        yield
    team.k.call(handover(team.size))


def has_copier(kernel: ir.Kernel) -> bool:
    return any(map(_is_moved, ir.statements(kernel.body)))


def specialised(kernel: ir.Kernel) -> ir.Kernel:
    """A kernel that `has_copier`, with the copier's warps and a branch for each role."""
    fork = 1 + next(n for n, stmt in enumerate(kernel.body) if isinstance(stmt, ir.Barrier))
    rest, needed, known = kernel.body[fork:], set[Expr](), -1
    while known < len(needed):
        known, copies = len(needed), _copies(rest, needed)
    kept, spared = registers(kernel.threads)
    role, elected = ir.Var("role", ir.Call(_role, ()).dtype), ir.Var("elected", ir.Call(_elected, ()).dtype)
    copier = [_holding("dec", spared), ir.Let(elected, ir.Call(_elected, ())), ir.If(elected.ne(0), copies)]
    branch = ir.If(role.eq(kernel.threads // GROUP), copier, [_holding("inc", kept), *_others(rest)])
    body = [*kernel.body[:fork], ir.Let(role, ir.Call(_role, ())), branch]
    return replace(kernel, body=body, threads=kernel.threads + GROUP)


def _holding(change: str, count: int) -> Stmt:
    text = ordered(f"setmaxnreg.{change}.sync.aligned.u32 {count};")
    return ir.Effect(ir.Call(intrinsic("hold_registers", (), None, text), ()))


def _is_moved(stmt: Stmt) -> bool:
    first = stmt.then[0] if isinstance(stmt, ir.If) and stmt.then else None
    return isinstance(first, ir.Effect) and first.call.intrinsic is _moved


def _copies(block: Sequence[Stmt], needed: set[Expr]) -> list[Stmt]:
    """The copier's statements, and those that make what is `needed`, to which it adds."""
    kept: list[Stmt] = []
    for stmt in block:
        match stmt:
            case ir.If(then=then) if _is_moved(stmt):
                kept += then
            case ir.If(then=then) if any(map(_is_moved, ir.statements(then))):  # whose turn it is
                kept += _copies(then, needed)
            case ir.For() if body := _copies(stmt.body, needed):
                kept.append(replace(stmt, body=body))
            case ir.Let(var) | ir.Assign(var) if var in needed:
                kept.append(stmt)
    needed.update(ir.walk(*(x for stmt in ir.statements(kept) for x in stmt.exprs)))
    return kept


def _others(block: Sequence[Stmt]) -> list[Stmt]:
    kept: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.For):
            kept.append(replace(stmt, body=_others(stmt.body)))
        elif not isinstance(stmt, ir.If):
            kept.append(stmt)
        elif not _is_moved(stmt):
            kept.append(replace(stmt, then=_others(stmt.then), otherwise=_others(stmt.otherwise)))
    return kept
