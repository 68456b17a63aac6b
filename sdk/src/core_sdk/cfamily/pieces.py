"""Lines and variables. A value is a tuple of pieces, each a scalar or a vector of the dialect."""

import re
from collections import ChainMap
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, count
from typing import NamedTuple, TypeAlias

from core_compiler import DType, ir
from core_compiler.ir import Expr

from .dialect import Dialect, integer

_TRIVIAL = re.compile(r"[\w.\[\]]+|\(-[\w.]+\)")


class Piece(NamedTuple):
    """Some lanes of a value. Its text can be an operand without further parentheses."""

    text: str
    dtype: DType
    lanes: int = 1


Value: TypeAlias = tuple[Piece, ...]


@cache
def cut(lanes: int, widest: int) -> tuple[tuple[int, int], ...]:
    """The (start, lanes) of each piece of a vector: powers of two, the widest first."""
    widths = [widest] * (lanes // widest)
    widths += [1 << n for n in reversed(range(widest.bit_length())) if lanes % widest >> n & 1]
    return tuple(zip(accumulate(widths, initial=0), widths, strict=False))


class Pieces:
    """Writes the lines of one kernel, and knows its names and types."""

    def __init__(self, kernel: ir.Kernel, dialect: Dialect, declarations: dict[str, None]) -> None:
        self.kernel, self.dialect = kernel, dialect
        self.declarations = declarations
        self.index = DType.INT32 if kernel.fits_int32 else DType.INT64
        self.lines: list[str] = []
        self.names: dict[ir.Buffer, str] = {}
        self.pure: ChainMap[Expr, Value] = ChainMap()
        """The values that each open scope has computed."""
        self.variables: dict[Expr, Value] = {}
        self._taken = {"task", "thread", "args", *dialect.types.values()}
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

    def held(self, dtype: DType) -> DType:
        """The type that holds a piece in a variable."""
        if dtype is DType.BOOL:
            return dtype if self.dialect.has(dtype) else DType.INT32
        return self.index if dtype is DType.INDEX else self.dialect.stored(dtype)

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
        self.line(self.dialect.variable(name, self.type(piece.dtype, piece.lanes), bare(piece.text), True))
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

    def compare(self, symbol: str, a: Piece, b: Piece) -> Piece:
        text = self.dialect.infix(symbol, a.text, b.text, self.held(a.dtype))
        if a.lanes == 1:
            return Piece(text, DType.BOOL)
        mask = self.declared(integer(self.held(a.dtype).size, signed=True), a.lanes)
        return self.convert(Piece(text, mask, a.lanes), DType.BOOL)

    def promoted(self, piece: Piece) -> DType:
        """The type of a result made from `piece`: C widens a narrow scalar to int."""
        held = self.held(piece.dtype)
        return DType.INT32 if piece.lanes == 1 and held.is_integer and held.size < 4 else piece.dtype

    def select(self, condition: Piece, a: Piece, b: Piece) -> Piece:
        if condition.lanes == 1:
            text = self.dialect.select(condition.text, a.text, b.text)
            return self.convert(Piece(text, self.promoted(a), a.lanes), a.dtype)
        held = self.held(a.dtype)
        mask = self.named(self.convert(condition, integer(held.size, signed=True)))
        return a._replace(text=self.dialect.blend(mask.text, a.text, b.text, held, a.lanes))

    def declare(self, wish: str, like: Expr, initial: Value = (), const: bool = False) -> Value:
        """Variables for each piece of a value."""
        name, pieces, value = self.identifier(wish), self.cut(like.lanes), []
        for n, (_, lanes) in enumerate(pieces):
            value.append(Piece(f"{name}p{n}" if len(pieces) > 1 else name, like.dtype, lanes))
            start = bare(initial[n].text) if initial else ""
            self.line(self.dialect.variable(value[-1].text, self.type(like.dtype, lanes), start, const))
        return tuple(value)

    def zero(self, dtype: DType, lanes: int) -> Piece:
        return self.gather([Piece(self.dialect.literal(0, dtype), dtype)] * lanes)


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
