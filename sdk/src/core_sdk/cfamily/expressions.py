"""Prints expressions."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from string import Template

import numpy as np

from core_compiler import DType, ScheduleError, ir
from core_compiler.ir import Expr

from ..algebra import vectormath
from .dialect import Dialect, integer
from .functions import FORMULAS
from .lowering import lowered
from .memory import Memory
from .pieces import Piece, Value, bare

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LONGEST = 72
"""An expression that is used once is written in place, up to this many characters."""


class Expressions(Memory):
    """Writes the lines that compute values: a pure one once in a scope, any other once in a statement."""

    def __init__(self, kernel: ir.Kernel, dialect: Dialect, declarations: dict[str, None]) -> None:
        super().__init__(kernel, dialect, declarations)
        self.impure: dict[Expr, Value] = {}
        self._uses = Counter(arg for x in kernel.exprs for arg in x.args)
        self._uses.update(x for stmt in ir.statements(kernel.body) for x in stmt.exprs)
        # One impure expression may be computed in many statements, each of which uses its operands.
        operands = (arg for x in kernel.exprs if not x.pure for arg in x.args)
        self._uses.update(arg for arg in operands if arg.pure and arg.dtype is not DType.INDEX)

    def spread(self, x: Expr, lanes: int) -> Value:
        """The value of `x`, broadcast if it has fewer lanes."""
        return self.value(x if x.lanes == lanes else ir.splat(x, lanes))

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
        if x.dtype.is_half and not self.dialect.has(x.dtype):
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
                return self.load(x)
            case ir.Address():
                return (Piece(self.dialect.address(self.names[x.buffer], self.scalar(x.index)), x.dtype),)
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
        if x.dtype is DType.FLOAT32 and x.op in self.dialect.missing_functions:
            return self.value(FORMULAS[x.op](*x.args))
        if (simpler := lowered(x, self.dialect)) is not None:
            return self.value(simpler)
        if x.op == "select" and x.args[0].lanes == 1:
            columns = [self.lanes(x.args[0], len(self.cut(x.lanes)))]
            columns += [list(self.spread(arg, x.lanes)) for arg in x.args[1:]]
        else:
            columns = [list(self.spread(arg, x.lanes)) for arg in x.args]
        value = tuple(self._apply(x, args) for args in zip(*columns, strict=True))
        if x.op in _COMPARISONS and x.args[0].dtype is DType.FLOAT32 and not self.dialect.compares_nan:
            a, b = x.args
            ordered = zip(value, self.spread(a.eq(a) & b.eq(b), x.lanes), strict=True)
            return tuple(
                p._replace(text=self.dialect.infix("&", p.text, q.text, x.dtype)) for p, q in ordered
            )
        return value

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
        if not self.dialect.pointers:
            raise ScheduleError(f"{self.dialect.language} cannot see {x.args[0].dtype} as {x.dtype}")
        scalars, name = self.scatter(source), self.identifier("bits")
        members = f"{self.type(source[0].dtype)} a[{len(scalars)}]; {self.type(x.dtype)} b[{x.lanes}];"
        self.line(f"union {{ {members} }} {name} = {{{{{', '.join(s.text for s in scalars)}}}}};")
        return self.regroup([Piece(f"{name}.b[{n}]", x.dtype) for n in range(x.lanes)])

    def _apply(self, x: ir.Apply, args: Sequence[Piece]) -> Piece:
        a, b = args[0], args[-1]
        if x.op == "cast":
            return self.convert(a, x.dtype)
        if x.op == "select":
            return self.select(*args)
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
        text = self.dialect.infix(_INFIX[x.op], a.text, b.text, self.held(a.dtype))
        return self.convert(Piece(text, self.promoted(a), a.lanes), x.dtype)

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


class _Template(Template):
    idpattern = r"\d+|out"
    braceidpattern = r"(?:\d+|out)(?:_\d+)?"


def _signed(sign: int, term: str) -> str:
    return f" - {term}" if sign < 0 else f" + {term}"
