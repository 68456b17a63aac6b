"""What HVX can run, and the emitter for it.

LLVM is slow on vectors that do not fill a register, reads past their ends, and aborts on some. So
here every vector is a whole register, of which the first lanes count. The sequences are in hvx.ll.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib.resources import files

from core_compiler import DType, ir
from core_compiler.ir import Expr
from core_plugin_llvm import Emitter

from .fixedpoint import high_factors
from .target import VECTOR_BYTES

_WORDS = "<32 x i32>"
BYTES = (DType.UINT8, DType.INT8)
_MOVES = {"bitcast", "select"}
_ARITHMETIC = {"add", "sub", "mul", "fma", "neg", "fabs", "min", "max", "shl", "shr"}
_LOGIC = {"lt", "le", "eq", "ne", "and", "or", "xor"}


def is_wide(kernel: ir.Kernel) -> bool:
    """Whether it has longer vectors than the scalar core's, which come from unrolling by four."""
    return any(x.lanes > 4 for x in kernel.exprs)


def obstacle(kernel: ir.Kernel, features: frozenset[str]) -> str | None:
    """Why HVX cannot run a kernel. A store is seldom why, since it can go lane by lane."""
    for stmt in ir.statements(kernel.body):
        stuck = any(isinstance(x, ir.Shuffle | ir.Call) for x in ir.walk(*stmt.exprs))
        if stuck or not isinstance(stmt, ir.Store):
            if reason := next(_obstacles(stmt, features), None):
                return reason
    return None


def _obstacles(stmt: ir.Stmt, features: frozenset[str]) -> Iterator[str]:
    accesses = [x for x in ir.walk(*stmt.exprs) if isinstance(x, ir.Load)]
    for x in [*accesses, stmt] if isinstance(stmt, ir.Store) else accesses:
        stride = (ir.lane_stride(x.index) or (None, None))[1]
        if stride not in (0, 1) or (x.mask is not None and x.mask.lanes > 1):
            yield "its vectors would not lie whole in memory"
    values = [stmt.value] if isinstance(stmt, ir.Store | ir.Let | ir.Assign) else list(stmt.exprs)
    if any(x.lanes > 1 and x.dtype is DType.BOOL for x in values):
        yield "HVX cannot keep bools"
    seen = set()
    while values:
        if (x := values.pop()) not in seen:
            seen.add(x)
            factors = high_factors(x)
            values += factors or ([] if isinstance(x, ir.Load) else x.args)
            if x.lanes > 1 and not factors and (lacking := _lacking(x, features)):
                yield f"HVX has no {lacking}"


def _lacking(x: Expr, features: frozenset[str]) -> str | None:
    """What one vector operation needs that is not there."""
    types = {y.dtype for y in (x, *x.args) if y.lanes > 1}
    match x:
        case _ if x.dtype not in (*BYTES, DType.INT32, DType.FLOAT32, DType.BOOL):
            return f"vectors of {x.dtype}"
        case _ if x.lanes * x.dtype.size > VECTOR_BYTES:
            return f"vectors of {x.lanes} lanes"
        case ir.Apply(op=op) if op not in _MOVES and DType.FLOAT32 in types:
            if "hvx-qfloat" not in features:
                return "floating point, unless given -mattr=+hvx-qfloat"
            return None if op in _ARITHMETIC | _LOGIC else f"{op} of floats"
        case ir.Apply(op="cast" | "bitcast", args=[arg]):
            return f"{x.dtype} from {arg.dtype}" if DType.BOOL in types or arg.lanes == 1 else None
        case ir.Apply(op=op) if op in _MOVES | _ARITHMETIC | _LOGIC:
            if len({_whole(dtype) for dtype in types}) > 1:
                return f"{op} between {' and '.join(sorted(types))}"
        case ir.Apply(op=op):
            return op
        case _ if x.dtype is DType.BOOL:
            return "bools but those that it compares"
        case ir.Shuffle(args=[arg], picks=picks):
            if arg.lanes > 1 and picks != tuple(range(picks[0], picks[0] + x.lanes)):
                return "such shuffle"
        case ir.Shuffle():
            return "such shuffle"
    return None


def _whole(dtype: DType) -> int:
    """The lanes of a register. A predicate is taken to be of words."""
    return VECTOR_BYTES if dtype in BYTES else VECTOR_BYTES // 4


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
        return super().type(dtype, _whole(dtype) if lanes > 1 else 1)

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
        elif any(_obstacles(stmt, self.toolchain.features)):
            self._write_lanes(stmt)
        elif stmt.mask is not None or stmt.value.lanes == _whole(stmt.buffer.dtype):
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
        store = ir.Store(
            stmt.buffer, ir.rewrite(stmt.index, one), ir.rewrite(stmt.value, one), mask
        )
        super().statement(ir.For(lane, *ir.as_index((0, stmt.index.lanes)), body=[store]))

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
        kind, source, lanes = self.type(x.dtype, x.lanes), self.value(arg), _whole(x.dtype)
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
