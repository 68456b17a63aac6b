"""The llvm plugin's emitter, for the scalar core and for HVX.

LLVM is slow on vectors that do not fill a register, and reads past their ends. So here every vector
is a whole register, of which the first lanes count. The sequences are in hvx.ll.
"""

from __future__ import annotations

from importlib.resources import files

from core_compiler import DType, ir
from core_compiler.ir import Expr
from core_plugin_llvm import Emitter

from .fixedpoint import high_factors
from .limits import obstacles_in, whole_lanes
from .target import VECTOR_BYTES

_WORDS = "<32 x i32>"


def _fits(x: Expr, dtype: DType) -> bool:
    return bool(dtype.limits[0] <= x.lo and x.hi <= dtype.limits[1])


class ScalarEmitter(Emitter):
    """Every buffer is aligned to 128 bytes, and an access declares only what follows from that."""

    def alignment(self, buffer: ir.Buffer, index: Expr) -> int:
        return ir.alignment(buffer, index)

    def compute(self, x: Expr) -> str:
        if isinstance(x, ir.Apply) and x.op == "select" and x.dtype is DType.FLOAT32:
            # Among floats, LLVM would make `a < b ? b : a` the instruction sfmax, which drops NaN.
            choices = (ir.bitcast(choice, DType.INT32) for choice in x.args[1:])
            return self.value(ir.bitcast(ir.where(x.args[0], *choices), x.dtype))
        return super().compute(x)


class HvxEmitter(ScalarEmitter):
    """For a wide kernel without an `obstacle`."""

    def function(self) -> str:
        self.declarations[files(__package__).joinpath("hvx.ll").read_text()] = None
        return super().function()

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return super().type(dtype, whole_lanes(dtype) if lanes > 1 else 1)

    def compute(self, x: Expr) -> str:
        match x:
            case _ if x.lanes == 1:
                pass
            case _ if factors := high_factors(x):
                return self._sequence("multiply_high", x, *factors)
            case ir.Load():
                return self._read(x)
            case ir.Shuffle(args=[arg]):
                return self._shuffled(x, arg)
            case ir.Apply(op="select", args=[condition, a, b]) if condition.lanes == 1:
                choices = ", ".join(self.typed(choice, x.lanes) for choice in (a, b))
                return self.instruction(f"select {self.typed(condition)}, {choices}")
            case ir.Apply(op="cast", args=[arg]) if arg.dtype.size > x.dtype.size:
                return self._sequence("narrow", x, arg)
            case ir.Apply(op="cast", args=[arg]) if arg.dtype.size < x.dtype.size:
                if isinstance(arg, ir.Apply) and arg.op == "cast" and _fits(arg.args[0], arg.dtype):
                    return self.value(arg.args[0].cast(x.dtype))
                return self._sequence(f"widen.{arg.dtype}", x, arg)
            case ir.Apply(op="shr", args=[a, ir.Const() as b]):
                # Unless frozen, a shifted product becomes a fixed-point one, which does not wrap.
                frozen, op = self.instruction(f"freeze {self.typed(a)}"), "ashr" if a.lo < 0 else "lshr"
                amount = self.value(ir.splat(b, x.lanes))
                return self.instruction(f"{op} {self.type(x.dtype, x.lanes)} {frozen}, {amount}")
            case ir.Apply(op="add", dtype=DType.INT32):
                for total, term in (x.args, x.args[::-1]):
                    if isinstance(term, ir.Apply) and term.op == "mul":
                        for a, b in (term.args, term.args[::-1]):
                            if _fits(b, DType.INT16):
                                return self._sequence("multiply_add", x, total, a, b)
        return super().compute(x)

    def statement(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Prefetch):
            return  # it would fill the first-level cache, which HVX bypasses
        if not isinstance(stmt, ir.Store) or stmt.index.lanes == 1:
            super().statement(stmt)
        elif any(obstacles_in(stmt, self.toolchain.features)):
            self._write_lanes(stmt)
        elif stmt.mask is not None or stmt.value.lanes == whole_lanes(stmt.buffer.dtype):
            super().statement(stmt)
        else:
            self.line(f"call void @hvx.store({self._words(stmt.value)}, {self._place(stmt)})")

    def _write_lanes(self, stmt: ir.Store) -> None:
        """Leaves a store, with what is fused into it, to the scalar core."""
        lane = ir.Var.counter("lane", stmt.index.lanes)

        def one(x: Expr) -> Expr:
            if x.lanes == 1 or not isinstance(x, ir.Var):
                return lane if isinstance(x, ir.Lane) else x
            spill = ir.Buffer("spill", (x.lanes,), x.dtype, "local")
            self.pointers[spill] = self.fresh("%spill")
            self.scopes[0].lines.insert(0, f"{self.pointers[spill]} = alloca {_WORDS}, align 128")
            self.line(f"store {self.typed(x)}, ptr {self.pointers[spill]}, align 128")
            return spill[lane]

        mask = None if stmt.mask is None else ir.rewrite(stmt.mask, one)
        index, value = ir.rewrite(stmt.index, one), ir.rewrite(stmt.value, one)
        store = ir.Store(stmt.buffer, index, value, mask)
        super().statement(ir.For(lane, ir.as_expr(0), ir.as_expr(stmt.index.lanes), body=[store]))

    def _read(self, x: ir.Load) -> str:
        size = x.lanes * x.dtype.size
        exact = size in (4, VECTOR_BYTES) and self.alignment(x.buffer, x.index) >= size
        wanted = self.typed(ir.as_expr(True) if x.mask is None else x.mask)
        return self._called(f"load.{size}" if exact else "load", x, self._place(x), wanted)

    def _place(self, access: ir.Load | ir.Store) -> str:
        """The address, the size, and whether the bytes may reach into a second line."""
        buffer, index = access.buffer, access.index
        pointer = self.pointer(buffer, index - ir.lane(index.lanes))
        size = index.lanes * buffer.dtype.size
        return f"ptr {pointer}, i32 {size}, i1 {int(size > self.alignment(buffer, index))}"

    def _shuffled(self, x: ir.Shuffle, arg: Expr) -> str:
        """A broadcast or a rotation."""
        kind, source, lanes = self.type(x.dtype, x.lanes), self.value(arg), whole_lanes(x.dtype)
        picks = [(x.picks[0] + n) % lanes if arg.lanes > 1 else 0 for n in range(lanes)]
        if arg.lanes == 1:
            source = self.instruction(f"insertelement {kind} poison, {self.typed(arg)}, i32 0")
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.instruction(f"shufflevector {kind} {source}, {kind} poison, {mask}")

    def _words(self, x: Expr) -> str:
        return f"{_WORDS} " + self.instruction(f"bitcast {self.typed(x)} to {_WORDS}")

    def _sequence(self, name: str, x: Expr, *args: Expr) -> str:
        return self._called(name, x, *(self._words(ir.splat(arg, x.lanes)) for arg in args))

    def _called(self, name: str, x: Expr, *operands: str) -> str:
        words = self.instruction(f"call {_WORDS} @hvx.{name}({', '.join(operands)})")
        return self.instruction(f"bitcast {_WORDS} {words} to {self.type(x.dtype, x.lanes)}")
