"""Prints kernels and their statements."""

import re
from collections.abc import Iterable, Sequence

from core_compiler import DType, ceil_div, ir

from .dialect import Dialect, Parameter, stored
from .expressions import Expressions, Value, bare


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
        offset = 0
        for buffer in kernel.allocations:
            if buffer.scope == "shared":
                self.allocate(buffer, offset)
                offset += ceil_div(buffer.nbytes, 128) * 128
        for stmt in kernel.body:
            self.statement(stmt)
        parameters = [Parameter(self.names[buffer], buffer) for buffer in kernel.params]
        return self.dialect.kernel(kernel, parameters, self.type(DType.INDEX), self.lines)

    def allocate(self, buffer: ir.Buffer, offset: int = 0) -> None:
        self.line(self.dialect.allocate(self.names[buffer], buffer, stored(buffer.dtype), offset))

    def block(self, opening: str, body: Sequence[ir.Stmt]) -> None:
        self.line(f"{opening} {{")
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
                self.store(stmt)
            case ir.Prefetch(address, level) if address.buffer.scope not in ("local", "shared"):
                self.line(self.dialect.prefetch(self.scalar(address), level))
            case ir.Effect(call):
                self.call(call)
            case ir.Barrier():
                self.line(self.dialect.barrier)
            case ir.If(condition, then, otherwise):
                self.block(f"if ({bare(self.scalar(condition))})", then)
                if otherwise:
                    self.block("} else", otherwise)
                self.line("}")
            case ir.For(var, start, stop, unroll, body):
                first, last = self.scalar(start), self.settled(stop, always=True)[0].text
                i = self.bind(var, self.identifier(var.name))
                self.line(self.dialect.unroll * unroll)
                self.block(f"for ({self.type(var.dtype)} {i} = {first}; {i} < {last}; {i}++)", body)
                self.line("}")

    def settled(self, x: ir.Expr, always: bool = False) -> Value:
        """The value of `x`, which writing one piece of a register or buffer cannot change."""
        value = self.value(x)
        if x.pure or (len(value) == 1 and not always) or _are_temporaries(value):
            return value
        return tuple(map(self.copy, value))

    def store(self, stmt: ir.Store) -> None:
        buffer, dtype, lanes = stmt.buffer, stored(stmt.buffer.dtype), stmt.index.lanes
        for x in stmt.exprs:
            if lanes > 1 and not x.pure:
                self.impure[x] = self.settled(x, always=True)
        value = self.value(stmt.value if buffer.dtype.is_half else stmt.value.cast(dtype))
        accesses = self.accesses(buffer, stmt.index, stmt.mask, lanes)
        if len(accesses) != len(value):
            scalars = iter(self.scatter(value))
            value = tuple(self.gather([next(scalars) for _ in range(a.lanes)]) for a in accesses)
        name = self.names[buffer]
        for (offset, width, mask, aligned), piece in zip(accesses, value, strict=True):
            text = f"{name}[{offset}] = {bare(piece.text)};"
            if width > 1:
                pointer = f"({name} + {offset})"
                text = self.dialect.store(pointer, piece.text, buffer, dtype, width, aligned)
            self.line(f"if ({bare(mask)}) {text}" if mask else text)


def _are_temporaries(value: Value) -> bool:
    return all(re.fullmatch(r"t\d+", piece.text) for piece in value)
