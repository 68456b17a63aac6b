"""Programmatic dependent launch: each kernel does what it can while the one before it runs.

A kernel starts early, and waits at `await_inputs`. Ahead of that it can work out addresses and load
weights, which for a small kernel is much of its time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Expr, Stmt

from .copier import has_copier, specialised
from .intrinsics import await_inputs, intrinsic

_LINE = 128
_RESERVED = 1024
"""The shared memory that the driver takes for each block."""
_REGISTERS = 80
"""For what is worked out early, together with the kernel's own sums."""
_PINNED = {DType.INDEX: "r", DType.BOOL: "r", DType.FLOAT32: "f"}


def guarded(kernel: ir.Kernel) -> tuple[list[ir.Let], Expr, list[Stmt]]:
    """A kernel's loads of free sizes, the condition on which a block has work, and that work."""
    sizes = [s for s in kernel.body if isinstance(s, ir.Let) and isinstance(s.var, ir.Free)]
    match rest := kernel.body[len(sizes) :]:
        case [ir.If(condition, then, [])] if sizes and kernel.thread not in set(ir.walk(condition)):
            return sizes, condition, then
    return sizes, ir.as_expr(True), rest


def overlapped(kernel: ir.Kernel, machine: cc.Machine, given: Sequence[cc.Size] = ()) -> ir.Kernel:
    """`kernel` with a wait for its inputs, and as much as possible ahead of that.

    The `given` sizes are known before the first kernel starts. A block with no work leaves at once.
    """
    if "dependent_launch" not in machine.features:
        return kernel
    (sizes, has_work, body), wait = guarded(kernel), ir.Effect(ir.Call(await_inputs, ()))
    inner = replace(kernel, body=body)
    inner = specialised(inner) if has_copier(inner) else _ahead(inner, machine, {x.var for x in sizes})
    body = inner.body
    if not ir.is_const(has_work, 1):
        body = [ir.If(has_work, body, [ir.If(kernel.task.eq(0), [wait])])]
    counted = any(isinstance(x.var, ir.Free) and x.var.size not in given for x in sizes)
    return replace(inner, body=[*[wait] * counted, *sizes, *body])


def _ahead(kernel: ir.Kernel, machine: cc.Machine, sizes: set[Expr]) -> ir.Kernel:
    assert kernel.thread is not None
    body = kernel.body
    if not any(map(_is_wait, ir.statements(body))):
        body = [*_prefetches(kernel, kernel.task * kernel.threads + kernel.thread), *_waiting(body)]
    if kernel.fits_int32 and kernel.tasks * kernel.threads <= machine.cores * 1024:
        lets = (s for s in ir.statements(body) if isinstance(s, ir.Let))
        most = min(_REGISTERS, 65536 // (kernel.threads * kernel.hints.get("resident", 1)) - 64)
        room = most - sum(s.var.lanes for s in lets if isinstance(s.var, ir.Register))
        body = _pinning(body, {kernel.task, kernel.thread, *sizes}, room)
    return replace(kernel, body=body)


def shared_bytes(kernel: ir.Kernel, machine: cc.Machine) -> int:
    """What to launch with: enough that no multiprocessor takes more than the hinted `share` of blocks.

    Blocks that start early would bunch on whichever multiprocessors the kernel before left free.
    """
    needed, share = kernel.allocated_bytes("shared"), kernel.hints.get("share")
    if share is None or "dependent_launch" not in machine.features:
        return needed
    return max(needed, (machine.shared_bytes + _RESERVED) // (share + 1) - _RESERVED + _LINE)


def _is_wait(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Effect) and stmt.call.intrinsic is await_inputs


def _prefetches(kernel: ir.Kernel, worker: Expr) -> Iterator[Stmt]:
    """Brings weights into L2, if that takes no more than a line for each thread."""
    for buffer in kernel.params:
        lines = ceil_div(buffer.nbytes, _LINE)
        if buffer.scope == "constant" and lines <= kernel.tasks * kernel.threads:
            address = ir.Address(buffer, worker * (_LINE // buffer.dtype.size))
            yield ir.If(worker < lines, [ir.Prefetch(address, 2)])


def _is_independent(x: Expr) -> bool:
    """Whether a node by itself needs nothing of other kernels."""
    return x.buffer.scope == "constant" if isinstance(x, ir.Load) else not isinstance(x, ir.Call)


def _waiting(block: Sequence[Stmt]) -> list[Stmt]:
    """The wait goes after leading declarations, and inside a guard around all the rest.

    Every thread must reach it: the next kernel counts on this one to have waited for the last.
    """
    for number, stmt in enumerate(block):
        if not all(map(_is_independent, ir.walk(*stmt.exprs))):
            break
        if isinstance(stmt, ir.If) and stmt is block[-1]:
            return [*block[:number], ir.If(stmt.condition, *map(_waiting, stmt.blocks))]
        if not isinstance(stmt, ir.Let | ir.Allocate):
            break
    else:
        number = len(block)
    return [*block[:number], ir.Effect(ir.Call(await_inputs, ())), *block[number:]]


def _pinning(block: Sequence[Stmt], visible: set[Expr], room: int) -> list[Stmt]:
    """Makes the compiler finish, before the wait, the values that are needed soonest after it."""
    for number, stmt in enumerate(block):
        if _is_wait(stmt):
            pins = []
            for x in _ready(block[number + 1 :], visible):
                if (room := room - x.lanes) < 0:
                    break
                pins.append(ir.Effect(ir.Call(_pin(x.dtype, x.lanes), (x,))))
            return [*block[:number], *pins, *block[number:]]
        if isinstance(stmt, ir.Let) and not isinstance(stmt.var, ir.Register):
            visible = visible | {stmt.var}
        elif isinstance(stmt, ir.If) and stmt is block[-1]:
            branches = (_pinning(branch, visible, room) for branch in stmt.blocks)
            return [*block[:number], ir.If(stmt.condition, *branches)]
    return list(block)


def _ready(block: Sequence[Stmt], visible: set[Expr]) -> Iterator[Expr]:
    """The largest expressions of a block that could be evaluated ahead of it, in order."""
    seen: set[Expr] = set(visible)

    @cache
    def early(x: Expr, certain: bool) -> bool:
        if isinstance(x, ir.Var):
            return x in visible
        if isinstance(x, ir.Load) and not (certain or 0 <= x.index.lo <= x.index.hi < x.buffer.size):
            return False
        return _is_independent(x) and all(early(arg, certain) for arg in x.args)

    def visit(x: Expr, certain: bool) -> Iterator[Expr]:
        if x in seen or isinstance(x, ir.Const | ir.Lane):
            return
        seen.add(x)
        if x.lanes > 1 and x.dtype is DType.INDEX and (split := ir.lane_stride(x)):
            yield from visit(split[0], certain)
        elif isinstance(x, ir.Affine) and x.offset:
            yield from visit(x - x.offset, certain)
        elif x.dtype in _PINNED and not isinstance(x, ir.Address | ir.Shuffle) and early(x, certain):
            yield x
        else:
            for arg in x.args:
                yield from visit(arg, certain)

    for outer in block:
        for stmt in ir.statements([outer]):
            for x in stmt.exprs:
                yield from visit(x, stmt is outer)


@cache
def _pin(dtype: DType, lanes: int) -> ir.Intrinsic:
    operands = ", ".join(f'"{_PINNED[dtype]}"(+${{0_{n}}})' for n in range(lanes))
    return intrinsic("pin", (f"{dtype}x{lanes}",), None, f'asm volatile("" :: {operands});')
