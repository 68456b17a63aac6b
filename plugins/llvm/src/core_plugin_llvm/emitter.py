"""A kernel as an LLVM function.

    void kernel(ptr frame, ptr refs, ptr scratch, word first, word stop)

runs the tasks from `first` to before `stop`. Argument n lies at `frame[refs[2n]] + refs[2n + 1]`,
and `scratch` is the calling thread's memory for local buffers.
"""

from __future__ import annotations

from core_compiler import DType, aligned, ir

from .expressions import ExpressionEmitter, Scope, vector
from .rounding import quicken_rounding
from .toolchain import Toolchain


class Emitter(ExpressionEmitter):
    """Emits one kernel. Another plugin can subclass it, and return that from its `LlvmCodegen`."""

    def __init__(self, kernel: ir.Kernel, toolchain: Toolchain) -> None:
        super().__init__(toolchain, narrow_vectors=kernel.fits_int32)
        self.kernel = kernel
        self._scratch = 0

    def function(self) -> str:
        """The definition. What it needs declared is then in `declarations`."""
        word = self.word
        for number, buffer in enumerate(self.kernel.params):
            slot, offset = (self._word_at("%refs", str(2 * number + n)) for n in (0, 1))
            address = self.instruction(f"add {word} {self._word_at('%frame', slot)}, {offset}")
            self.pointers[buffer] = self.instruction(f"inttoptr {word} {address} to ptr")
        self._loop(self.kernel.task, "%first", "%stop", self.kernel.body, may_be_empty=False)
        params = f"ptr %frame, ptr %refs, ptr %scratch, {word} %first, {word} %stop"
        body = "\n".join(line if line.endswith(":") else f"  {line}" for line in self.scopes[0].lines)
        return f"define void @{self.kernel.name}({params}) nounwind {{\n{body}\n  ret void\n}}\n"

    def _word_at(self, table: str, position: str) -> str:
        pointer = self.instruction(f"getelementptr {self.word}, ptr {table}, {self.word} {position}")
        return self.instruction(f"load {self.word}, ptr {pointer}")

    def _block(self, block: list[ir.Stmt], scope: Scope) -> list[str]:
        self.scopes.append(scope)
        for stmt in block:
            self.fleeting.clear()
            self.statement(stmt)
        self.fleeting.clear()
        return self.scopes.pop().lines

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let(ir.Register() as register, value):
                self.pointers[register] = self.fresh("%r")
                slot = f"{self.pointers[register]} = alloca {self.type(register.dtype, register.lanes)}"
                self.scopes[0].lines.insert(0, slot)
                self.line(f"store {self.typed(value)}, ptr {self.pointers[register]}")
            case ir.Let(var, value):
                self.scopes[-1].values[var] = self.value(value)
                self.depths[var] = len(self.scopes) - 1
            case ir.Assign(register, value):
                self.line(f"store {self.typed(value)}, ptr {self.pointers[register]}")
            case ir.Allocate(buffer):
                self.pointers[buffer] = self.fresh("%local")
                place = f"getelementptr i8, ptr %scratch, {self.word} {self._scratch}"
                self.scopes[0].lines.insert(0, f"{self.pointers[buffer]} = {place}")
                self._scratch += aligned(buffer.nbytes)
            case ir.Store():
                self._store(stmt)
            case ir.Prefetch(address, level):
                self.line(
                    f"call void @llvm.prefetch(ptr {self.value(address)}, i32 0, i32 {4 - level}, i32 1)"
                )
            case ir.Effect(call):
                self.line(self.call(call))
            case ir.If():
                self._branch(stmt)
            case ir.For(var, start, stop, _, body):
                self._loop(var, self.value(start), self.value(stop), body, may_be_empty=start.hi >= stop.lo)

    def _store(self, stmt: ir.Store) -> None:
        buffer, index, mask, lanes = stmt.buffer, stmt.index, stmt.mask, stmt.index.lanes
        value = stmt.value.cast(DType.UINT8) if buffer.dtype is DType.BOOL else stmt.value
        if buffer.dtype.size == 1 and (lanes > 1 or not self.toolchain.architecture.rounds):
            value = quicken_rounding(value)
        base, stride = ir.lane_stride(index) or (None, None)
        has_masks = "avx512f" in self.toolchain.features and stride == 1
        if mask is not None and mask.lanes == 1 and not has_masks:
            self._branch(ir.If(mask, [ir.Store(buffer, index, stmt.value)]))
        elif base is not None and (stride == 1 or lanes == 1):
            pointer, align = self.pointer(buffer, base), self.alignment(buffer, index)
            if mask is None:
                self.line(f"store {self.typed(value)}, ptr {pointer}, align {align}")
            else:
                operands = f"{self.typed(value)}, ptr align {align} {pointer}, {self.typed(mask, lanes)}"
                self.line(f"call void @llvm.masked.store({operands})")
        elif base is not None and stride is not None and mask is None:
            for n in range(lanes):
                self._store(ir.Store(buffer, base + n * stride, ir.lanes_of(stmt.value, n)))
        else:
            enabled = f"{vector('i1', lanes)} splat (i1 1)" if mask is None else self.typed(mask)
            operands = f"{self.typed(value)}, {self.scattered(buffer, index)}, {enabled}"
            self.line(f"call void @llvm.masked.scatter({operands})")

    def _branch(self, stmt: ir.If) -> None:
        condition, label = self.value(stmt.condition), self.fresh("if")
        then, otherwise = (self._block(block, Scope()) for block in stmt.blocks)
        self.scopes[-1].lines += [
            f"br i1 {condition}, label %{label}.then, label %{label}.else",
            *(f"{label}.then:", *then, f"br label %{label}.end"),
            *(f"{label}.else:", *otherwise, f"br label %{label}.end"),
            f"{label}.end:",
        ]

    def _loop(self, var: ir.Var, start: str, stop: str, block: list[ir.Stmt], *, may_be_empty: bool) -> None:
        word, label = self.word, self.fresh("for")
        self.depths[var] = len(self.scopes)
        body = self._block(block, Scope(is_loop=True, values={var: f"%{label}.i"}))
        entered = self.instruction(f"icmp slt {word} {start}, {stop}") if may_be_empty else "true"
        self.scopes[-1].lines += [
            f"br i1 {entered}, label %{label}.enter, label %{label}.end",
            f"{label}.enter:",
            f"br label %{label}.body",
            f"{label}.body:",
            f"%{label}.i = phi {word} [{start}, %{label}.enter], [%{label}.next, %{label}.step]",
            *body,
            f"br label %{label}.step",
            f"{label}.step:",
            f"%{label}.next = add nsw {word} %{label}.i, 1",
            f"%{label}.more = icmp ne {word} %{label}.next, {stop}",
            f"br i1 %{label}.more, label %{label}.body, label %{label}.end",
            f"{label}.end:",
        ]
