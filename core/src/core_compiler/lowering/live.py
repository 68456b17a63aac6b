"""Makes a kernel that uses free sizes into an ordinary one, which loads them and skips what is past them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce

from .. import ir
from ..dtypes import DType, Shape
from ..graph.compute import Stage
from ..ir import Expr, Kernel, Stmt
from ..machine import Machine
from ..sizes import is_free
from .workload import Workload

_SHARES = 8
"""The tasks for each core, among which the live ones are dealt evenly."""
_THREADS = 2048
"""For each multiprocessor of a grid: enough to fill it."""


def fit_to_sizes(kernel: Kernel, workload: Workload) -> Kernel:
    if not workload.group.sizes:
        return kernel
    if (live := kernel.live) is None:
        kernel = _only_if(kernel, _is_needed(kernel, workload))
    elif kernel.thread is None:
        kernel = _dealt(kernel, live, workload.target.machine)
    else:
        kernel = _only_if(kernel, kernel.task < live)
    loads = [ir.Let(x, workload.size(x.size)) for x in kernel.exprs if isinstance(x, ir.Free)]
    return replace(kernel, body=[*loads, *kernel.body])


def _only_if(kernel: Kernel, condition: Expr) -> Kernel:
    body: list[Stmt] = kernel.body if ir.is_const(condition, 1) else [ir.If(condition, kernel.body)]
    return replace(kernel, body=body, live=None)


def _dealt(kernel: Kernel, live: Expr, machine: Machine) -> Kernel:
    """A launch of a fixed size, whose tasks share the live ones: in runs, or on a grid in strides."""
    on_grid = machine.execution == "grid"
    tasks = min(kernel.tasks, machine.cores * (_THREADS if on_grid else _SHARES))
    task, turn = ir.Var.counter("share", tasks), ir.Var.counter("turn", kernel.tasks)
    if on_grid:
        turn.hi = (kernel.tasks - 1) // tasks
        first, stop, position = ir.as_expr(0), (live - task + tasks - 1) // tasks, turn * tasks + task
    else:
        first, stop, position = live * task // tasks, live * (task + 1) // tasks, turn
    body: list[Stmt] = [ir.For(turn, first, stop, body=[ir.Let(kernel.task, position), *kernel.body])]
    return replace(kernel, task=task, tasks=tasks, body=body, live=None)


def _is_needed(kernel: Kernel, workload: Workload) -> Expr:
    """For a schedule that knows only bounds: false for a task whose every store is seen to be past a size."""
    yes = ir.as_expr(True)
    lent = (x.buffer for x in kernel.exprs if isinstance(x, ir.Address) and x.buffer.scope == "global")
    if any(lent) or kernel.hints.get("cluster", 1) > 1:
        return yes
    firsts: dict[Shape, list[list[Expr]]] = {}
    for store, index in _stores(kernel.body, {}):
        buffer = store.buffer
        shape = buffer.definition.live.shape if isinstance(buffer, Stage) else buffer.shape
        shape = workload.group.root.shape if buffer is workload.output else shape
        if not is_free(*shape):
            return yes
        firsts.setdefault(shape, []).append([_least(i, kernel.task) for i in ir.unravel(index, buffer.shape)])
    tests = [
        ir.inside(
            *zip(
                *[(_first(axis), n) for *axis, n in zip(*places, shape, strict=True) if is_free(n)],
                strict=True,
            )
        )
        for shape, places in firsts.items()
    ]
    return reduce(lambda a, b: a | b, tests) if tests else yes


def _stores(block: list[Stmt], known: dict[Expr, Expr]) -> Iterator[tuple[ir.Store, Expr]]:
    """Each store that outlives the kernel, with its index spelt without names."""

    def spelt(x: Expr) -> Expr:
        return ir.rewrite(x, lambda part: known.get(part, part))

    for stmt in block:
        if isinstance(stmt, ir.Let) and stmt.var.dtype is DType.INDEX and stmt.var.pure and stmt.value.pure:
            known[stmt.var] = spelt(stmt.value)
        elif isinstance(stmt, ir.For) and stmt.start.pure and not isinstance(stmt.start, ir.Const):
            known[stmt.var] = spelt(stmt.start) + ir.Var.counter("past", stmt.var.hi - stmt.var.lo + 1)
        elif isinstance(stmt, ir.Store) and stmt.buffer.scope == "global":
            yield stmt, spelt(stmt.index)
        for inner in stmt.blocks:
            yield from _stores(inner, known)


def _least(x: Expr, task: Expr) -> Expr:
    """A formula of the task alone that `x` never falls below."""
    if all(part is task or isinstance(part, ir.Const | ir.Affine | ir.Apply) for part in ir.walk(x)):
        return x
    if isinstance(x, ir.Affine):
        terms = zip(x.args, x.factors, strict=True)
        parts = [_least(a, task) * f if f > 0 else ir.as_expr(a.hi * f) for a, f in terms]
        return sum(parts, ir.as_expr(x.offset))
    if isinstance(x, ir.Apply) and x.op == "div" and isinstance(x.args[1], ir.Const) and x.args[0].lo >= 0:
        return ir.maximum(_least(x.args[0], task), 0) // int(x.args[1].lo)
    if isinstance(x, ir.Apply) and x.op in ("min", "max"):
        return ir.binary(x.op, _least(x.args[0], task), _least(x.args[1], task))
    return ir.as_expr(max(x.lo, -(2**31)))


def _first(positions: list[Expr]) -> Expr:
    """The least of some positions, most of which differ only by a constant; and no less than 0."""
    offsets: Mapping[Expr, int] = {}
    for x in sorted(set(positions), key=lambda x: (-ir.terms_of(x)[1], x.serial)):
        offset = ir.terms_of(x)[1]
        offsets = {**offsets, x - offset: offset}
    return ir.maximum(reduce(ir.minimum, [base + offset for base, offset in offsets.items()]), 0)
