"""Prints expressions. A value is a tuple of pieces, each a scalar or a vector of the dialect."""

import re
from collections import ChainMap, Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, count
from string import Template
from typing import NamedTuple, TypeAlias

import numpy as np

from core_compiler import DType, ScheduleError, ir
from core_compiler.ir import Expr

from ..algebra import vectormath
from .dialect import Dialect, integer, stored
from .lowering import lowered

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TRIVIAL = re.compile(r"[\w.\[\]]+|\(-[\w.]+\)")
_LONGEST = 72
"""An expression that is used once is written in place, up to this many characters."""


class Piece(NamedTuple):
    """Some lanes of a value. Its text can be an operand without further parentheses."""

    text: str
    dtype: DType
    lanes: int = 1


class Access(NamedTuple):
    """One read or write. `mask` is the text of its condition, if it has one."""

    offset: str
    lanes: int
    mask: str
    aligned: bool


Value: TypeAlias = tuple[Piece, ...]


@cache
def cut(lanes: int, widest: int) -> tuple[tuple[int, int], ...]:
    """The (start, lanes) of each piece of a vector: powers of two, the widest first."""
    widths = [widest] * (lanes // widest)
    widths += [1 << n for n in reversed(range(widest.bit_length())) if lanes % widest >> n & 1]
    return tuple(zip(accumulate(widths, initial=0), widths, strict=False))


class Expressions:
    """Writes the lines that compute values: a pure one once in a scope, any other once in a statement."""

    def __init__(self, kernel: ir.Kernel, dialect: Dialect, declarations: dict[str, None]) -> None:
        self.kernel, self.dialect = kernel, dialect
        self.declarations = declarations
        self.index = DType.INT32 if kernel.fits_int32 else DType.INT64
        self.lines: list[str] = []
        self.names: dict[ir.Buffer, str] = {}
        self.pure: ChainMap[Expr, Value] = ChainMap()
        self.impure: dict[Expr, Value] = {}
        self.variables: dict[Expr, Value] = {}
        self._uses = Counter(arg for x in kernel.exprs for arg in x.args)
        self._uses.update(x for stmt in ir.statements(kernel.body) for x in stmt.exprs)
        # One impure expression may be computed in many statements, each of which uses its operands.
        operands = (arg for x in kernel.exprs if not x.pure for arg in x.args)
        self._uses.update(arg for arg in operands if arg.pure and arg.dtype is not DType.INDEX)
        self._taken = {"task", "thread", "args"}
        self._vectors: set[tuple[DType, int]] = set()
        self._temporaries = 0

    def line(self, text: str) -> None:
        if text:
            self.lines.append("  " * len(self.pure.maps) + text)

    def identifier(self, wish: str) -> str:
        """A new name. It ends in a digit, so that it is no keyword, and is never a type's name."""
        if wish in self._taken or not re.fullmatch(r"(in|i|v|r|local|shared|workspace)[\d_]+", wish):
            stem = re.sub("[^a-z]", "", wish) or "x"
            numbered = (f"{stem}_{n}" for n in count(len(self._taken)))
            wish = next(name for name in numbered if name not in self._taken)
        self._taken.add(wish)
        return wish

    def bind(self, counter: ir.Var, name: str) -> str:
        self.variables[counter] = (Piece(name, counter.dtype),)
        return name

    # Pieces

    def held(self, dtype: DType) -> DType:
        """The type that holds a piece in a variable."""
        if dtype is DType.BOOL:
            return DType.INT32
        return self.index if dtype is DType.INDEX else stored(dtype)

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.dialect.type(self.declared(self.held(dtype), lanes), lanes)

    def declared(self, dtype: DType, lanes: int) -> DType:
        if lanes > 1 and (dtype, lanes) not in self._vectors:
            self._vectors.add((dtype, lanes))
            self.declarations[self.dialect.declare_vector(dtype, lanes)] = None
        return dtype

    def copy(self, piece: Piece) -> Piece:
        self._temporaries += 1
        name = f"t{self._temporaries}"
        self.line(f"const {self.type(piece.dtype, piece.lanes)} {name} = {bare(piece.text)};")
        return piece._replace(text=name)

    def named(self, piece: Piece) -> Piece:
        """A piece whose text costs nothing to repeat."""
        return piece if _TRIVIAL.fullmatch(piece.text) and piece.text[-1] != "]" else self.copy(piece)

    def gather(self, scalars: Sequence[Piece]) -> Piece:
        if len(scalars) == 1:
            return scalars[0]
        dtype = scalars[0].dtype
        held = self.declared(self.held(dtype), len(scalars))
        texts = [f"-{x.text}" if dtype is DType.BOOL else x.text for x in scalars]
        return Piece(self.dialect.vector(texts, held), dtype, len(scalars))

    def scatter(self, value: Sequence[Piece]) -> list[Piece]:
        """Each lane, as a scalar."""
        scalars = []
        for piece in value:
            if piece.lanes == 1:
                scalars.append(piece)
                continue
            name = self.named(piece).text
            form = "({} & 1)" if piece.dtype is DType.BOOL else "{}"
            texts = (form.format(self.dialect.element(name, n)) for n in range(piece.lanes))
            scalars += [Piece(text, piece.dtype) for text in texts]
        return scalars

    def regroup(self, scalars: Sequence[Piece]) -> Value:
        return tuple(self.gather(scalars[at : at + n]) for at, n in self.cut(len(scalars)))

    def cut(self, lanes: int) -> tuple[tuple[int, int], ...]:
        return cut(lanes, self.dialect.max_lanes)

    def convert(self, piece: Piece, dtype: DType) -> Piece:
        held = self.declared(self.held(dtype), piece.lanes)
        if held is self.held(piece.dtype):
            return piece._replace(dtype=dtype)
        return Piece(self.dialect.convert(piece.text, held, piece.lanes), dtype, piece.lanes)

    def reinterpret(self, piece: Piece, dtype: DType, lanes: int) -> Piece:
        source = (self.held(piece.dtype), piece.lanes)
        result = (self.declared(self.held(dtype), lanes), lanes)
        text = piece.text if source == result else self.dialect.reinterpret(piece.text, source, result)
        return Piece(text, dtype, lanes)

    # Values

    def scalar(self, x: Expr) -> str:
        return self.value(x)[0].text

    def spread(self, x: Expr, lanes: int) -> Value:
        """The value of `x`, broadcast if it has fewer lanes."""
        return self.value(x if x.lanes == lanes else ir.splat(x, lanes))

    def lanes(self, x: Expr, lanes: int) -> list[Piece]:
        if x.lanes == lanes:
            return self.scatter(self.value(x))
        return [self.named(self.value(x)[0])] * lanes

    def value(self, x: Expr) -> Value:
        if isinstance(x, ir.Var):
            return self.variables[x]
        if isinstance(x, ir.Const):
            return (Piece(self._literal(x), x.dtype),)
        known = self.pure if x.pure else self.impure
        if (value := known.get(x)) is None:
            value = self._compute(x)
            if self._uses[x] != 1 or len(value) > 1 or len(value[0].text) > _LONGEST:
                value = value if isinstance(x, ir.Address) else tuple(map(self.named, value))
            known[x] = value
        return value

    def _literal(self, x: ir.Const) -> str:
        if x.dtype.is_half:
            bits = np.array(x.value, x.dtype.numpy).view(np.uint16)
            return self.dialect.literal(int(bits), DType.UINT16)
        dtype = self.held(x.dtype)
        fits = dtype.is_float or dtype.limits[0] <= x.value <= dtype.limits[1]
        # Where every index fits in 32 bits, a greater one can only be a bound.
        return self.dialect.literal(x.value if fits else dtype.limits[x.value > 0], dtype)

    def _compute(self, x: Expr) -> Value:
        match x:
            case ir.Lane():
                return self.regroup([Piece(str(n), x.dtype) for n in range(x.lanes)])
            case ir.Affine():
                return self._affine(x)
            case ir.Shuffle():
                return self._shuffle(x)
            case ir.Load():
                return self._load(x)
            case ir.Address():
                return (Piece(f"({self.names[x.buffer]} + {self.scalar(x.index)})", x.dtype),)
            case ir.Call():
                return self.call(x)
            case ir.Apply(op="bitcast"):
                return self._bitcast(x)
        assert isinstance(x, ir.Apply)
        if native := x.op == "cast" and self.dialect.conversions.get((x.args[0].dtype, x.dtype)):
            scalars = self.lanes(x.args[0], x.lanes)
            return self.regroup([Piece(f"{native}({bare(a.text)})", x.dtype) for a in scalars])
        if x.lanes > 1 and x.dtype is DType.FLOAT32 and x.op in self.dialect.approximated:
            return self.value(vectormath.APPROXIMATIONS[x.op](x.args[0]))
        if (simpler := lowered(x)) is not None:
            return self.value(simpler)
        if x.op == "select" and x.args[0].lanes == 1:
            columns = [self.lanes(x.args[0], len(self.cut(x.lanes)))]
            columns += [list(self.spread(arg, x.lanes)) for arg in x.args[1:]]
        else:
            columns = [list(self.spread(arg, x.lanes)) for arg in x.args]
        return tuple(self._apply(x, args) for args in zip(*columns, strict=True))

    def _affine(self, x: ir.Affine) -> Value:
        terms = list(zip(x.args, x.factors, strict=True))
        offset = x.offset
        if x.lanes > 1:
            base = sum((arg * f for arg, f in terms if arg.lanes == 1), ir.as_expr(offset))
            terms, offset = [(arg, f) for arg, f in terms if arg.lanes > 1], 0
            terms = terms if ir.is_const(base, 0) else [(base, 1), *terms]
        pieces = []
        for args in zip(*(self.spread(arg, x.lanes) for arg, _ in terms), strict=True):
            text = ""
            for arg, (_, factor) in zip(args, terms, strict=True):
                text += _signed(factor, arg.text if abs(factor) == 1 else f"{arg.text} * {abs(factor)}")
            text += _signed(offset, str(abs(offset))) if offset else ""
            pieces.append(Piece(f"({text.removeprefix(' +').strip()})", x.dtype, args[0].lanes))
        return tuple(pieces)

    def _shuffle(self, x: ir.Shuffle) -> Value:
        pieces = [self.named(piece) for arg in x.args for piece in self.value(arg)]
        starts = accumulate((piece.lanes for piece in pieces), initial=0)
        whole = {tuple(range(at, at + p.lanes)): p for at, p in zip(starts, pieces, strict=False)}
        scalars = self.scatter(pieces)
        picks = (x.picks[at : at + lanes] for at, lanes in self.cut(x.lanes))
        return tuple(whole.get(p) or self.gather([scalars[n] for n in p]) for p in picks)

    def _bitcast(self, x: ir.Apply) -> Value:
        source, pieces = self.value(x.args[0]), self.cut(x.lanes)
        if [p.lanes * p.dtype.size for p in source] == [n * x.dtype.size for _, n in pieces]:
            return tuple(self.reinterpret(p, x.dtype, n) for p, (_, n) in zip(source, pieces, strict=True))
        scalars, name = self.scatter(source), self.identifier("bits")
        members = f"{self.type(source[0].dtype)} a[{len(scalars)}]; {self.type(x.dtype)} b[{x.lanes}];"
        self.line(f"union {{ {members} }} {name} = {{{{{', '.join(s.text for s in scalars)}}}}};")
        return self.regroup([Piece(f"{name}.b[{n}]", x.dtype) for n in range(x.lanes)])

    def _apply(self, x: ir.Apply, args: Sequence[Piece]) -> Piece:
        a, b = args[0], args[-1]
        if x.op == "cast":
            return self.convert(a, x.dtype)
        if x.op == "select":
            return self._select(*args)
        if x.op in _COMPARISONS:
            return self.compare(_COMPARISONS[x.op], a, b)
        if x.op == "neg":
            return a._replace(text=f"(-{a.text})")
        if x.op not in _INFIX or (x.op == "rem" and x.dtype.is_float):
            return self._function("fmod" if x.op == "rem" else x.op, args)
        size = self.held(x.dtype).size
        wraps = x.op in ("add", "sub", "mul", "shl") and x.dtype is not DType.INDEX
        positive = x.op in ("div", "rem") and min(arg.lo for arg in x.args) >= 0
        if x.dtype.is_integer and (wraps or positive):
            # Unsigned arithmetic wraps, and divides faster. C would promote a narrow scalar to int.
            unsigned = integer(max(size, 4) if a.lanes == 1 else size, signed=False)
            a, b = self.convert(a, unsigned), self.convert(b, unsigned)
        elif size < 4 and a.lanes == 1:
            a = a._replace(dtype=DType.INT32)
        return self.convert(a._replace(text=f"({a.text} {_INFIX[x.op]} {b.text})"), x.dtype)

    def compare(self, symbol: str, a: Piece, b: Piece) -> Piece:
        size = self.held(a.dtype).size if a.lanes > 1 else 4
        mask = self.declared(integer(size, signed=True), a.lanes)
        return self.convert(Piece(f"({a.text} {symbol} {b.text})", mask, a.lanes), DType.BOOL)

    def _select(self, condition: Piece, a: Piece, b: Piece) -> Piece:
        if condition.lanes == 1:
            text = f"({condition.text} ? {a.text} : {b.text})"
            promoted = a.lanes == 1 and self.held(a.dtype).size < 4
            return self.convert(Piece(text, DType.INT32 if promoted else a.dtype, a.lanes), a.dtype)
        held = self.held(a.dtype)
        mask = self.named(self.convert(condition, integer(held.size, signed=True)))
        return a._replace(text=self.dialect.blend(mask.text, a.text, b.text, held, a.lanes))

    def _function(self, name: str, args: Sequence[Piece]) -> Piece:
        a = args[0]
        if a.lanes > 1 and name not in self.dialect.vector_functions:
            columns = [self.scatter([arg]) for arg in args]
            return self.gather([self._function(name, row) for row in zip(*columns, strict=True)])
        if a.lanes > 1:
            args = [self.named(arg) for arg in args]
        texts = [bare(arg.text) for arg in args]
        return a._replace(text=self.dialect.function(name, texts, a.dtype, a.lanes))

    def call(self, x: ir.Call) -> Value:
        """Expands an intrinsic's template, in which a vector of several pieces is a list of them.

        `${1_2}` is piece 2 of argument 1. A template that names `$out` is a statement which sets it.
        """
        intrinsic, language = x.intrinsic, self.dialect.language
        if language not in intrinsic.emit:
            raise ScheduleError(f"the intrinsic {intrinsic.name} has no template for {language!r}")
        for spelling in filter(None, (*intrinsic.params, intrinsic.result)):
            dtype, lanes = ir.parse_type(spelling)
            for _, width in self.cut(lanes):
                self.type(dtype, width)
        self.declarations[intrinsic.declare.get(language, "")] = None
        template = _Template(intrinsic.emit[language])
        values = {str(n): self.value(arg) for n, arg in enumerate(x.args)}
        is_statement = any(name.startswith("out") for name in template.get_identifiers())
        if is_statement:
            values["out"] = self.declare("out", x)
        fields = {name: ", ".join(p.text for p in value) for name, value in values.items()}
        fields |= {f"{name}_{n}": p.text for name, v in values.items() for n, p in enumerate(v)}
        text = template.substitute(fields)
        if is_statement or not intrinsic.result:
            self.line(text if text.endswith((";", "}")) else f"{text};")
            return values.get("out", ())
        if len(self.cut(x.lanes)) > 1:
            raise ScheduleError(f"the template of {intrinsic.name} must set $out, as it is a vector")
        return (Piece(f"({text})", x.dtype, x.lanes),)

    def declare(self, wish: str, like: Expr, initial: Value = (), const: bool = False) -> Value:
        """Variables for each piece of a value."""
        name, pieces, value = self.identifier(wish), self.cut(like.lanes), []
        for n, (_, lanes) in enumerate(pieces):
            value.append(Piece(f"{name}p{n}" if len(pieces) > 1 else name, like.dtype, lanes))
            start = f" = {bare(initial[n].text)}" if initial else ""
            self.line(f"{'const ' * const}{self.type(like.dtype, lanes)} {value[-1].text}{start};")
        return tuple(value)

    # Memory

    def accesses(self, buffer: ir.Buffer, index: Expr, mask: Expr | None, lanes: int) -> list[Access]:
        """The fewest reads or writes that cover the lanes of `index`."""
        split = ir.lane_stride(index) if lanes > 1 else None
        if split is None:
            offsets = [piece.text for piece in self.lanes(index, lanes)]
        else:
            base = self.named(self.value(split[0])[0]).text
            offsets = [f"{base} + {n * split[1]}" if n else base for n in range(lanes)]
        masks = [piece.text for piece in self.lanes(mask, lanes)] if mask is not None else []
        size, proved, widest = buffer.dtype.size, ir.alignment(buffer, index), 1
        if split and split[1] == 1 and (mask is None or mask.lanes == 1):
            widest = max(self.dialect.max_lanes, min(self.dialect.access_bytes, proved) // size)
        return [
            Access(bare(offsets[at]), n, masks[at] if masks else "", proved >= n * size)
            for at, n in cut(lanes, widest)
        ]

    def _load(self, x: ir.Load) -> Value:
        name, dtype, pieces = self.names[x.buffer], stored(x.dtype), []
        for offset, lanes, mask, aligned in self.accesses(x.buffer, x.index, x.mask, x.lanes):
            text = f"{name}[{offset}]"
            if lanes > 1:
                self.declared(dtype, lanes)
                text = self.dialect.load(f"({name} + {offset})", x.buffer, dtype, lanes, aligned)
            piece = Piece(text, dtype, lanes)
            if mask:
                piece = self._select(Piece(mask, DType.BOOL), piece, self._zero(dtype, lanes))
            pieces.append(piece)
        if len(pieces) != len(self.cut(x.lanes)):
            pieces = list(self.regroup(self.scatter(pieces)))
        if x.dtype is DType.BOOL:
            return tuple(self.compare("!=", p, self._zero(dtype, p.lanes)) for p in pieces)
        return tuple(self.convert(piece, x.dtype) for piece in pieces)

    def _zero(self, dtype: DType, lanes: int) -> Piece:
        return self.gather([Piece(self.dialect.literal(0, dtype), dtype)] * lanes)


class _Template(Template):
    idpattern = r"\d+|out"
    braceidpattern = r"(?:\d+|out)(?:_\d+)?"


def _signed(sign: int, term: str) -> str:
    return f" - {term}" if sign < 0 else f" + {term}"


def bare(text: str) -> str:
    """`text` without parentheses around the whole of it."""
    if not text.startswith("(") or not text.endswith(")"):
        return text
    depth = 0
    for bracket in re.findall(r"[(){]", text)[:-1]:
        depth += 1 if bracket == "(" else -1
        if depth == 0 or bracket == "{":  # Braces keep theirs, which hide their commas from macros.
            return text
    return text[1:-1]
