"""Loop-IR expressions as LLVM instructions.

Half types are held as i16, and bools as i1 in registers and i8 in memory. A scalar index is as wide
as a pointer; a vector of indices has 32-bit lanes if the kernel allows.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

import numpy as np

from core_compiler import DType, ir
from core_compiler.ir import Expr
from core_sdk.algebra import elementary, vectormath

from .rounding import rint
from .toolchain import Toolchain

_INSTRUCTIONS = {  # for floats, signed integers, and unsigned ones or bools
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_BUILT_IN = {
    **{name: (name, "", "") for name in ("sqrt", "floor", "ceil", "rint", "fabs")},
    "fma": ("fmuladd", "", ""),
    "min": ("", "smin", "umin"),
    "max": ("", "smax", "umax"),
}
_ZEROS = 1 << 14
"""Bytes for masked loads to read in place of their buffers."""


class _OrZeros(Expr):
    """Of a mask and an address: that address, or where the mask fails, the address of some zeros."""


@dataclass
class Scope:
    """A block of statements: its instructions so far, and the values that they have computed."""

    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    values: dict[object, str] = field(default_factory=dict)


class ExpressionEmitter:
    """Computes each pure expression once, and scalar ones outside the loops that they ignore."""

    def __init__(self, toolchain: Toolchain, *, narrow_vectors: bool) -> None:
        self.toolchain = toolchain
        self.word = f"i{toolchain.word_bits}"
        self.vector_index = "i32" if narrow_vectors else self.word
        self.declarations: dict[str, None] = {}
        self.scopes = [Scope()]
        self.pointers: dict[ir.Buffer | Expr, str] = {}
        """Where each buffer and each register lies."""
        self.depths: dict[object, int] = {}
        """The scope from which on an expression can be computed."""
        self.fleeting: dict[object, str] = {}
        """The impure values of the present statement."""
        self._floor = -1
        """The scope being written to, counted from the end."""
        self._count = 0

    # Types and instructions

    def element(self, dtype: DType, lanes: int = 1) -> str:
        if dtype is DType.INDEX:
            return self.word if lanes == 1 else self.vector_index
        named = {DType.BOOL: "i1", DType.FLOAT32: "float", DType.FLOAT64: "double"}
        return named.get(dtype) or f"i{dtype.size * 8}"

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return vector(self.element(dtype, lanes), lanes)

    def stored(self, dtype: DType) -> str:
        """The type of an element in memory."""
        return "i8" if dtype is DType.BOOL else self.element(dtype)

    def fresh(self, stem: str = "%t") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def line(self, text: str) -> None:
        self.scopes[self._floor].lines.append(text)

    def instruction(self, text: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    def alignment(self, buffer: ir.Buffer, index: Expr) -> int:
        """The alignment to declare for an access. Callers' arrays promise only their element's."""
        return buffer.dtype.size

    # Values

    def typed(self, x: Expr, lanes: int | None = None) -> str:
        """The type and the value of `x`, broadcast to `lanes`."""
        lanes = lanes or x.lanes
        return f"{self.type(x.dtype, lanes)} {self.value(ir.splat(x, lanes))}"

    def value(self, x: Expr) -> str:
        if isinstance(x, ir.Const):
            return _literal(x)
        if isinstance(x, ir.Shuffle) and len(x.args) == 1 and isinstance(x.args[0], ir.Const):
            return f"splat ({self.element(x.dtype, x.lanes)} {_literal(x.args[0])})"
        if isinstance(x, ir.Lane):
            return f"<{', '.join(f'{self.vector_index} {n}' for n in range(x.lanes))}>"
        visible = (scope.values for scope in self.scopes[: len(self.scopes) + 1 + self._floor])
        if known := next(filter(None, (values.get(x) for values in visible)), self.fleeting.get(x)):
            return known
        outer, self._floor = self._floor, self._home(x)
        name = self.compute(x)
        (self.scopes[self._floor].values if x.pure else self.fleeting)[x] = name
        self._floor = outer
        return name

    def _home(self, x: Expr) -> int:
        """The scope in which to compute `x`, counted from the end."""
        if x.lanes == 1 and x.pure:
            for number in range(self._depth(x) + 1, len(self.scopes) + 1 + self._floor):
                if self.scopes[number].is_loop:
                    return number - 1 - len(self.scopes)
        return self._floor

    def _depth(self, x: Expr) -> int:
        if x not in self.depths:
            pinned = isinstance(x, ir.Load) or (isinstance(x, ir.Apply) and _may_trap(x))
            self.depths[x] = 1 << 20 if pinned else max(map(self._depth, x.args), default=0)
        return self.depths[x]

    def compute(self, x: Expr) -> str:
        """Emits the instructions for `x`. A subclass picks its own here."""
        match x:
            case ir.Register():
                return self.instruction(f"load {self.type(x.dtype, x.lanes)}, ptr {self.pointers[x]}")
            case ir.Affine():
                return self._affine(x)
            case ir.Shuffle():
                return self._shuffle(x)
            case ir.Load():
                return self._load(x)
            case ir.Address():
                return self._address(x)
            case _OrZeros(args=[mask, address]):
                zeros = f"@zeros = internal constant [{_ZEROS} x i8] zeroinitializer, align 64"
                self.declarations[zeros] = None
                return self.instruction(f"select {self.typed(mask)}, ptr {self.value(address)}, ptr @zeros")
            case ir.Call():
                return self.instruction(self.call(x))
            case ir.Apply(op="cast"):
                return self._cast(x.args[0], x.dtype)
        assert isinstance(x, ir.Apply), x
        return self._apply(x)

    def _split(self, index: Expr) -> tuple[Expr, Expr]:
        """`index` as an outer and an inner part: the constant, or else the term that varies most."""
        terms, offset = ir.terms_of(index)
        if offset or not terms:
            return index - offset, ir.as_expr(offset)
        atom = max(terms, key=lambda atom: (atom.lanes, self._depth(atom)))
        return index - atom * terms[atom], atom * terms[atom]

    def _affine(self, x: ir.Affine) -> str:
        outer, inner = self._split(x)
        op, a, b = ("add", outer, inner) if inner is not x else ("mul", x.args[0], ir.as_expr(x.factors[0]))
        return self.instruction(f"{op} {self.typed(a, x.lanes)}, {self.value(ir.splat(b, x.lanes))}")

    def _apply(self, x: ir.Apply) -> str:
        first, result = x.args[0], self.type(x.dtype, x.lanes)
        sort = 0 if first.dtype.is_float else 2 if min(arg.lo for arg in x.args) >= 0 else 1
        if x.op in _INSTRUCTIONS:
            operands = f"{self.typed(first, x.lanes)}, {self.value(ir.splat(x.args[1], x.lanes))}"
            return self.instruction(f"{_INSTRUCTIONS[x.op][sort]} {operands}")
        if x.op == "bitcast":
            return self.instruction(f"bitcast {self.typed(first)} to {result}")
        if x.op in vectormath.APPROXIMATIONS and x.dtype is DType.FLOAT32:
            return self.value(vectormath.APPROXIMATIONS[x.op](first))
        if x.op == "rint" and x.dtype is DType.FLOAT32 and not self.toolchain.architecture.rounds:
            return self.value(rint(first))
        if x.op in _BUILT_IN or x.op in ("neg", "select"):
            listed = ", ".join(self.typed(arg, x.lanes) for arg in x.args)
            if x.op in _BUILT_IN:
                return self.instruction(f"call {result} @llvm.{_BUILT_IN[x.op][sort]}({listed})")
            return self.instruction(f"{'fneg' if x.op == 'neg' else 'select'} {listed}")
        if x.lanes > 1 and x.dtype is DType.FLOAT32 and x.op in elementary.VECTOR_FORMS:
            if not self.toolchain.is_microcontroller:  # which may do float64 in software
                return self.value(elementary.VECTOR_FORMS[x.op](*x.args))
        if x.lanes > 1:
            build = ir.unary if len(x.args) == 1 else ir.binary
            each = [build(x.op, *(ir.lanes_of(arg, n) for arg in x.args)) for n in range(x.lanes)]
            return self.value(ir.join(each))
        function = f"{result} @{x.op}{'f' * (x.dtype is DType.FLOAT32)}"
        self.declarations[f"declare {function}({', '.join([result] * len(x.args))}) nounwind"] = None
        return self.instruction(f"call {function}({', '.join(map(self.typed, x.args))})")

    def _cast(self, x: Expr, dtype: DType) -> str:
        source, target = self.type(x.dtype, x.lanes), self.type(dtype, x.lanes)
        if x.dtype.is_half or dtype.is_half:
            return self._cast_half(x, dtype)
        if source == target:
            return self.value(x)
        if x.dtype.is_float and dtype.is_float:
            op = "fpext" if dtype is DType.FLOAT64 else "fptrunc"
        elif dtype.is_float:
            if x.dtype.size < 4:
                return self.value(x.cast(DType.INT32).cast(dtype))
            op = "sitofp" if x.dtype.is_signed else "uitofp"
        elif x.dtype.is_float:
            if dtype.size < 4:
                return self.value(x.cast(DType.INT32).cast(dtype))
            raw = self.instruction(f"{'fptosi' if dtype.is_signed else 'fptoui'} {self.typed(x)} to {target}")
            return self.instruction(f"freeze {target} {raw}")
        else:
            widths = [int(self.element(kind, x.lanes)[1:]) for kind in (x.dtype, dtype)]
            op = "trunc" if widths[1] < widths[0] else "sext" if x.dtype.is_signed else "zext"
        return self.instruction(f"{op} {self.typed(x)} to {target}")

    def _cast_half(self, x: Expr, dtype: DType) -> str:
        features, target = self.toolchain.features, self.type(dtype, x.lanes)
        if DType.FLOAT16 in (x.dtype, dtype):
            native = "half" if self.toolchain.architecture.halves in features else None
        else:
            native = "bfloat" if dtype.is_half and "avx512bf16" in features else None
        if native is None:
            return self.value(vectormath.to_half(x, dtype) if dtype.is_half else vectormath.from_half(x))
        half = vector(native, x.lanes)
        if dtype.is_half:
            narrow = self.instruction(f"fptrunc {self.typed(x)} to {half}")
            return self.instruction(f"bitcast {half} {narrow} to {target}")
        narrow = self.instruction(f"bitcast {self.typed(x)} to {half}")
        return self.instruction(f"fpext {half} {narrow} to {target}")

    def _shuffle(self, x: ir.Shuffle) -> str:
        element = self.element(x.dtype, max(x.lanes, 2))
        sources = [(arg, lane) for arg in x.args for lane in range(arg.lanes)]
        if x.lanes == 1:
            arg, lane = sources[x.picks[0]]
            if arg.lanes == 1:
                return self.value(arg)
            picked = self.instruction(f"extractelement {self.typed(arg)}, i32 {lane}")
            return self._resized(picked, element, self.element(x.dtype))

        def as_vector(arg: Expr) -> str:
            if arg.lanes > 1:
                return self.typed(arg)
            scalar = self._resized(self.value(arg), self.element(x.dtype), element)
            inserted = self.instruction(f"insertelement <1 x {element}> poison, {element} {scalar}, i32 0")
            return f"<1 x {element}> {inserted}"

        def shuffled(a: str, b: str | None, picks: list[int | None]) -> str:
            mask = ", ".join(f"i32 {'poison' if pick is None else pick}" for pick in picks)
            other = b or f"{a[: a.index('>') + 1]} poison"
            name = self.instruction(f"shufflevector {a}, {other}, <{len(picks)} x i32> <{mask}>")
            return f"<{len(picks)} x {element}> {name}"

        if len(x.args) <= 2 and x.args[0].lanes == x.args[-1].lanes:
            first, *second = map(as_vector, x.args)
            return shuffled(first, second[0] if second else None, list(x.picks)).rpartition(" ")[2]
        result = f"<{x.lanes} x {element}> poison"
        for arg in dict.fromkeys(x.args):
            own = [sources[pick][1] if sources[pick][0] is arg else None for pick in x.picks]
            blend: list[int | None] = [n if lane is None else x.lanes + n for n, lane in enumerate(own)]
            result = shuffled(result, shuffled(as_vector(arg), None, own), blend)
        return result.rpartition(" ")[2]

    def _resized(self, name: str, source: str, target: str) -> str:
        """An index, moved between its width as a scalar and its width in a vector."""
        if source == target:
            return name
        return self.instruction(f"{'trunc' if target == 'i32' else 'sext'} {source} {name} to {target}")

    def call(self, x: ir.Call) -> str:
        self.declarations[x.intrinsic.declare.get("llvm", "")] = None
        return x.intrinsic.render("llvm", [self.value(arg) for arg in x.args])

    # Memory

    def pointer(self, buffer: ir.Buffer, index: Expr) -> str:
        return self.value(buffer.flat_address(index))

    def _address(self, x: ir.Address) -> str:
        if ir.is_const(x.index, 0):
            return self.pointers[x.buffer]
        outer, inner = self._split(x.index)
        base = self.pointer(x.buffer, outer)
        return self.instruction(f"getelementptr {self.stored(x.dtype)}, ptr {base}, {self.typed(inner)}")

    def _or_zeros(self, buffer: ir.Buffer, index: Expr, mask: Expr) -> str:
        """A pointer to an element, or to zeros where the mask fails.

        If an inner loop only steps along a run of elements, the choice is made once for the run.
        """
        terms = ir.terms_of(index)[0].items()
        step = sum((x * n for x, n in terms if self._depth(x) > self._depth(mask)), ir.as_expr(0))
        if step.lo < 0 or step.hi * buffer.dtype.size + 8 > _ZEROS:
            step = ir.as_expr(0)
        run = self.value(_OrZeros(buffer.dtype, 1, (mask, buffer.flat_address(index - step))))
        return self.instruction(f"getelementptr {self.stored(buffer.dtype)}, ptr {run}, {self.typed(step)}")

    def scattered(self, buffer: ir.Buffer, index: Expr) -> str:
        """A vector of pointers, one for each lane of `index`."""
        base = f"{self.stored(buffer.dtype)}, ptr {self.pointers[buffer]}"
        step = f"getelementptr {base}, {self.typed(index)}"
        return f"<{index.lanes} x ptr> align {buffer.dtype.size} {self.instruction(step)}"

    def _load(self, x: ir.Load) -> str:
        buffer, index, mask = x.buffer, x.index, x.mask
        if index.lanes < x.lanes:
            assert mask is not None
            anywhere = ir.fold_lanes(lambda a, b: a | b, mask)
            return self.value(ir.where(mask, ir.masked(anywhere, buffer.flat(index)), 0))
        loaded = vector(self.stored(x.dtype), x.lanes)
        base, stride = ir.lane_stride(index) or (None, None)
        if base is not None and (stride == 1 or x.lanes == 1):
            if mask is not None and mask.lanes == 1 and x.lanes * x.dtype.size <= 8:
                pointer, align, mask = self._or_zeros(buffer, base, mask), x.dtype.size, None
            else:
                pointer, align = self.pointer(buffer, base), self.alignment(buffer, index)
            if mask is None:
                name = self.instruction(f"load {loaded}, ptr {pointer}, align {align}")
            else:
                enabled = self.typed(mask, x.lanes)
                operands = f"ptr align {align} {pointer}, {enabled}, {loaded} zeroinitializer"
                name = self.instruction(f"call {loaded} @llvm.masked.load({operands})")
        elif base is not None and stride is not None and mask is None:
            return self.value(ir.join([buffer.flat(base + n * stride) for n in range(x.lanes)]))
        else:
            enabled = self.typed(ir.as_expr(True) if mask is None else mask, x.lanes)
            operands = f"{self.scattered(buffer, index)}, {enabled}, {loaded} zeroinitializer"
            name = self.instruction(f"call {loaded} @llvm.masked.gather({operands})")
        return (
            self.instruction(f"icmp ne {loaded} {name}, zeroinitializer") if x.dtype is DType.BOOL else name
        )


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _may_trap(x: ir.Apply) -> bool:
    divides = x.op in ("div", "rem") and not x.dtype.is_float
    return divides and not isinstance(x.args[1], ir.Const) and x.args[1].lo < 1


def _literal(x: ir.Const) -> str:
    if x.dtype.is_half:
        return str(np.array(x.value, x.dtype.numpy).view(np.int16))
    return "0x" + struct.pack(">d", x.value).hex() if x.dtype.is_float else str(x.value)
