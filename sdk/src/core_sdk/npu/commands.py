"""Unrolls a kernel of tile instructions into the flat stream of commands that an accelerator reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import DType, ir


class Operand(NamedTuple):
    """A view, from byte `at` of a scratchpad or of the kernel's argument number `memory`."""

    memory: str | int
    at: int
    dtype: DType
    shape: cc.Shape
    strides: cc.Shape
    """In elements."""

    def __str__(self) -> str:
        memory = self.memory if isinstance(self.memory, str) else f"arg{self.memory}"
        return f"{memory}+{self.at}: {self.dtype}{list(self.shape)} by {list(self.strides)}"


class Command(NamedTuple):
    """An instruction, by name. It writes its first operand."""

    name: str
    operands: tuple[Operand, ...]
    settings: Mapping[str, float]

    def __str__(self) -> str:
        words = [*map(str, self.operands), *(f"{name}={x}" for name, x in self.settings.items())]
        return f"{self.name} {', '.join(words)}"


def commands(kernel: ir.Kernel, machine: cc.Machine) -> Iterator[Command]:
    """Every instruction in turn.

    Where a scratchpad has room for the kernel twice, each buffer alternates between its halves, so
    that hardware can overlap the copy of one tile with work on another.
    """
    halves = {name: size // 2 // cc.ALIGNMENT * cc.ALIGNMENT for name, size in machine.scratchpads.items()}
    halves = {name: half * (ir.peak_bytes(kernel.body, name) <= half) for name, half in halves.items()}
    places: dict[ir.Buffer, tuple[str | int, int]] = {x: (n, 0) for n, x in enumerate(kernel.params)}
    known: dict[ir.Expr, int] = {}
    turns: Counter[tuple[str, int]] = Counter()

    def value(x: ir.Expr) -> int:
        if isinstance(x, ir.Affine):
            return sum(value(arg) * factor for arg, factor in zip(x.args, x.factors, strict=True)) + x.offset
        if isinstance(x, ir.Apply) and x.op in ir.OPERATIONS and x.dtype in (DType.INDEX, DType.BOOL):
            return int(ir.perform(x.op, [np.asarray(value(arg)) for arg in x.args], x.dtype.numpy))
        if not isinstance(x, ir.Const) and x not in known:
            raise cc.KernelRejectedError(kernel.name, f"`{x}` is not known while compiling")
        return int(x.value) if isinstance(x, ir.Const) else known[x]

    def operand(view: ir.View) -> Operand:
        (memory, base), dtype = places[view.buffer], view.buffer.dtype
        return Operand(memory, base + value(view.start.index) * dtype.size, dtype, view.shape, view.strides)

    def run(block: Sequence[ir.Stmt], used: Counter[str]) -> Iterator[Command]:
        for stmt in block:
            match stmt:
                case ir.Issue(instruction, views, settings):
                    yield Command(instruction.name, tuple(map(operand, views)), settings)
                case ir.Allocate(buffer) if (scope := buffer.scope) in halves:
                    places[buffer] = scope, used[scope] + turns[scope, used[scope]] % 2 * halves[scope]
                    turns[scope, used[scope]] += 1
                    used = used + Counter({scope: cc.aligned(buffer.nbytes)})
                case ir.For(var, start, stop, _, body):
                    for known[var] in range(value(start), value(stop)):
                        yield from run(body, used)
                case ir.If(condition, then, otherwise):
                    yield from run(then if value(condition) else otherwise, used)
                case ir.Let(var, expr):
                    known[var] = value(expr)
                case _:
                    raise cc.KernelRejectedError(
                        kernel.name, f"`{ir.format_statement(stmt)[:80]}` is no command"
                    )

    for task in range(kernel.tasks):
        known[kernel.task] = task
        yield from run(kernel.body, Counter())


class CommandCodegen(cc.Codegen):
    """Makes a file for each kernel, of the bytes that `encode` makes of its commands."""

    knows_scratchpads = True

    def __init__(self, encode: Callable[[list[Command]], bytes]) -> None:
        self.encode = encode

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return "\n".join(map(str, commands(kernel, target.machine)))

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        return cc.Artifact({x.name: self.encode(list(commands(x, target.machine))) for x in kernels})
