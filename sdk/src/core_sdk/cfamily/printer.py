"""Prints kernels and their statements."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from core_compiler import DType, aligned, ceil_div, ir

from .dialect import Dialect, Parameter
from .expressions import Expressions
from .pieces import Value, bare


def print_kernels(kernels: Iterable[ir.Kernel], dialect: Dialect) -> str:
    """One source file, with a function for each kernel."""
    declarations: dict[str, None] = {}
    functions = ["\n".join(_Printer(k, dialect, declarations).function()) for k in kernels]
    sections = [dialect.prelude.strip(), "\n".join(filter(None, declarations)), *functions]
    return "\n\n".join(filter(None, sections)) + "\n"


class _Printer(Expressions):
    def function(self) -> list[str]:
        kernel = self.kernel
        for buffer in (*kernel.params, *kernel.allocations):
            self.names[buffer] = self.identifier(buffer.name)
        self.bind(kernel.task, "task")
        if kernel.thread is not None:
            self.bind(kernel.thread, "thread")
        shared = [buffer for buffer in kernel.allocations if buffer.scope == "shared"]
        arrays, offset = [], 0
        if self.dialect.pointers:
            for buffer in shared:
                self.allocate(buffer, offset)
                offset += aligned(buffer.nbytes)
        else:
            arrays = [self.array(number, buffer) for number, buffer in enumerate([*kernel.params, *shared])]
        for stmt in kernel.body:
            self.statement(stmt)
        parameters = [Parameter(self.names[buffer], buffer) for buffer in kernel.params]
        return [*arrays, *self.dialect.kernel(kernel, parameters, self.type(DType.INDEX), self.lines)]

    def array(self, number: int, buffer: ir.Buffer) -> str:
        lanes, written = self.widths.get(buffer, 1), any(x.buffer is buffer for x in self.stores)
        element, count = self.type(self.dialect.stored(buffer.dtype), lanes), ceil_div(buffer.size, lanes)
        return self.dialect.array(Parameter(self.names[buffer], buffer), number, element, count or 1, written)

    def allocate(self, buffer: ir.Buffer, offset: int = 0) -> None:
        self.line(
            self.dialect.allocate(self.names[buffer], buffer, self.dialect.stored(buffer.dtype), offset)
        )

    def block(self, opening: str, body: Sequence[ir.Stmt]) -> None:
        self.line(f"{opening} {{".lstrip())
        self.pure = self.pure.new_child()
        for stmt in body:
            self.statement(stmt)
        self.pure = self.pure.parents

    def statement(self, stmt: ir.Stmt) -> None:
        self.impure = {}
        match stmt:
            case ir.Let(var, value):
                initial, mutable = self.value(value), isinstance(var, ir.Register)
                if mutable or not _are_temporaries(initial):
                    initial = self.declare(var.name, var, initial, const=not mutable)
                self.variables[var] = initial
            case ir.Assign(register, value):
                for target, piece in zip(self.value(register), self.settled(value), strict=True):
                    self.line(f"{target.text} = {bare(piece.text)};")
            case ir.Allocate(buffer) if buffer.scope == "local":
                self.allocate(buffer)
            case ir.Store():
                for x in stmt.exprs:
                    if stmt.index.lanes > 1 and not (x.pure or isinstance(x, ir.Register)):
                        self.impure[x] = self.settled(x, always=True)
                self.store(stmt)
            case ir.Prefetch(address, level) if (
                self.dialect.pointers and address.buffer in self.kernel.params
            ):
                self.line(self.dialect.prefetch(self.scalar(address), level))
            case ir.Effect(call):
                self.call(call)
            case ir.Barrier():
                self.line(self.barrier)
            case ir.If(condition, then, otherwise):
                self.block(self.dialect.branch(bare(self.scalar(condition))), then)
                if otherwise:
                    self.block("} else", otherwise)
                self.line("}")
            case ir.For(var, ir.Const(value=int(first)), ir.Const(value=int(last)), True, body) if (
                not self.dialect.unroll
            ):
                for turn in range(first, last):
                    self.block("", [ir.Let(var, ir.as_expr(turn)), *body])
                    self.line("}")
            case ir.For(var, start, stop, unroll, body):
                bounds = self.scalar(start), self.settled(stop, always=True)[0].text
                i = self.bind(var, self.identifier(var.name))
                self.line(self.dialect.unroll * unroll)
                self.block(self.dialect.loop(i, self.type(var.dtype), *bounds), body)
                self.line("}")

    def settled(self, x: ir.Expr, always: bool = False) -> Value:
        """The value of `x`, which writing one piece of a register or buffer cannot change."""
        value = self.value(x)
        if x.pure or (len(value) == 1 and not always) or _are_temporaries(value):
            return value
        return tuple(map(self.copy, value))

    @cached_property
    def barrier(self) -> str:
        """The cheaper kind will do if no barrier can follow a write to global memory."""
        stores = {x for x in self.stores if x.buffer in self.kernel.params}
        written = False
        for stmt in ir.statements(self.kernel.body):
            written |= not stores.isdisjoint(ir.statements([stmt]) if isinstance(stmt, ir.For) else [stmt])
            if written and isinstance(stmt, ir.Barrier):
                return self.dialect.barrier
        return self.dialect.shared_barrier or self.dialect.barrier


def _are_temporaries(value: Value) -> bool:
    return all(re.fullmatch(r"t\d+", piece.text) for piece in value)
