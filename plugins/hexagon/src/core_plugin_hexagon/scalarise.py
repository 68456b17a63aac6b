"""Takes a kernel's vectors apart into their lanes.

LLVM packs short vectors into the scalar core's registers, and miscompiles some of what it then does
with them. So code for the scalar core reaches it with no vector at all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

import core_compiler as cc
from core_compiler import DType, ir
from core_compiler.ir import Expr


def scalarise(kernel: ir.Kernel) -> ir.Kernel:
    """An equal kernel without vectors."""
    for x in kernel.exprs:
        if isinstance(x, ir.Call) and any(y.lanes > 1 for y in (x, *x.args)):
            reason = f"the scalar core cannot pass vectors to or from {x.intrinsic.name}"
            raise cc.KernelRejectedError(kernel.name, f"{reason}; bitcast them to words")
    if all(x.lanes == 1 for x in kernel.exprs):
        return kernel
    scalar = replace(kernel, body=_Splitter().block(kernel.body))
    scalar.params = kernel.params  # the plan passes these, in this order, whichever are still read
    return scalar


class _Splitter:
    def __init__(self) -> None:
        self._lanes: dict[Expr, list[Expr]] = {}

    def block(self, block: list[ir.Stmt]) -> list[ir.Stmt]:
        return [scalar for stmt in block for scalar in self._statement(stmt)]

    def _statement(self, stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        match stmt:
            case ir.Let(var, value):
                parts = [_like(var, type(var)) for _ in range(var.lanes)]
                self._lanes[var] = list(parts)
                yield from map(ir.Let, parts, self._split(value))
            case ir.Assign() | ir.Store():
                yield from self._write(stmt)
            case ir.If(condition, then, otherwise):
                yield ir.If(self._scalar(condition), self.block(then), self.block(otherwise))
            case ir.For(var, start, stop, unroll, body):
                yield ir.For(var, self._scalar(start), self._scalar(stop), unroll, self.block(body))
            case ir.Effect(call):
                yield ir.Effect(ir.Call(call.intrinsic, tuple(map(self._scalar, call.args))))
            case ir.Prefetch(address, level):
                yield ir.Prefetch(address.buffer.flat_address(self._scalar(address.index)), level)
            case _:
                yield stmt

    def _write(self, stmt: ir.Assign | ir.Store) -> list[ir.Stmt]:
        """Every lane is read before any is written, since one may read what another overwrites."""
        reads: list[ir.Stmt] = []

        def read(x: Expr) -> Expr:
            if x.pure:
                return x
            held = _like(x, ir.Var)
            reads.append(ir.Let(held, x))
            return held

        writes: list[ir.Stmt] = []
        for place, *operands in self._lane_by_lane(stmt.exprs):
            if isinstance(stmt, ir.Store):
                writes.append(ir.Store(stmt.buffer, read(place), *map(read, operands)))
            else:
                assert isinstance(place, ir.Register)
                writes.append(ir.Assign(place, *map(read, operands)))
        return reads + writes

    def _scalar(self, x: Expr) -> Expr:
        return self._split(x)[0]

    def _split(self, x: Expr) -> list[Expr]:
        if x not in self._lanes:
            self._lanes[x] = self._compute(x)
        return self._lanes[x]

    def _compute(self, x: Expr) -> list[Expr]:
        match x:
            case ir.Lane():
                return [ir.as_expr(n) for n in range(x.lanes)]
            case ir.Const() | ir.Var():
                return [x]
            case ir.Shuffle():
                joined = [lane for arg in x.args for lane in self._split(arg)]
                return [joined[pick] for pick in x.picks]
            case ir.Apply() if regroups(x):
                return _regrouped(self._split(x.args[0]), x.dtype)
        return [_applied(x, args) for args in self._lane_by_lane(x.args)]

    def _lane_by_lane(self, operands: tuple[Expr, ...]) -> list[tuple[Expr, ...]]:
        """For each lane, that lane of every operand. Scalars are broadcast."""
        lanes = max((x.lanes for x in operands), default=1)
        return [tuple(self._split(x)[n % x.lanes] for x in operands) for n in range(lanes)]


def _like(x: Expr, kind: type[ir.Var]) -> ir.Var:
    """A new scalar variable with the type and range of `x`."""
    var = kind("lane", x.dtype)
    var.lo, var.hi = x.lo, x.hi
    return var


def _applied(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """The operation of `x`, on other operands."""
    match x:
        case ir.Affine():
            return sum((arg * n for arg, n in zip(args, x.factors, strict=True)), ir.as_expr(x.offset))
        case ir.Load():
            load = x.buffer.flat(args[0])
            return load if x.mask is None else ir.masked(args[1], load)
        case ir.Address():
            return x.buffer.flat_address(*args)
        case ir.Call():
            return ir.Call(x.intrinsic, args)
        case ir.Apply(op="cast"):
            return args[0].cast(x.dtype)
        case ir.Apply(op="bitcast"):
            return ir.bitcast(args[0], x.dtype)
        case ir.Apply(op="select"):
            return ir.where(*args)
        case ir.Apply(op="fma"):
            return ir.fma(*args)
    assert isinstance(x, ir.Apply), x
    return ir.unary(x.op, *args) if len(args) == 1 else ir.binary(x.op, *args)


def regroups(x: Expr) -> bool:
    """Whether `x` is a bitcast that changes the number of lanes."""
    return isinstance(x, ir.Apply) and x.op == "bitcast" and x.lanes != x.args[0].lanes


def _regrouped(lanes: list[Expr], dtype: DType) -> list[Expr]:
    """The same little-endian bits, as lanes of a narrower or a wider type."""
    old, new = lanes[0].dtype.size * 8, dtype.size * 8
    bits = [ir.bitcast(lane, f"uint{old}") for lane in lanes]
    if new < old:
        parts = [(word >> shift).cast(f"uint{new}") for word in bits for shift in range(0, old, new)]
    else:
        placed = [part.cast(f"uint{new}") << (n * old % new) for n, part in enumerate(bits)]
        parts = [reduce(or_, placed[n : n + new // old]) for n in range(0, len(placed), new // old)]
    return [ir.bitcast(part, dtype) for part in parts]
