"""The expressions of the loop IR.

Expressions are immutable and interned, so equal ones are the same object. Integer expressions
know their range. An expression is a vector when an index in it contains a `Lane`; a scalar operand
of a vector operation is broadcast. Build them with operators and the functions in `arith`.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from ..dtypes import DType
from ..errors import ScheduleError
from ..sizes import Size

if TYPE_CHECKING:
    from .tensors import Buffer

Operand: TypeAlias = "Expr | int | float"
Index: TypeAlias = "tuple[Expr, ...]"
IndexLike: TypeAlias = "Expr | int | Sequence[Expr | int]"

_E = TypeVar("_E", bound="Expr")
_serials = itertools.count()
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def intern(kind: type[_E], *fields: Any) -> _E:
    """The one `kind(*fields)`."""
    key = (kind, *map(_name, fields))
    found: _E | None = _interned.get(key)
    if found is None:
        found = _interned[key] = kind(*fields)
    return found


def _name(field: Any) -> Any:
    """Nodes go by their ids: a key that held a buffer would keep all that it refers to for ever."""
    if type(field) is tuple:
        return tuple(map(id, field)) if field and isinstance(field[0], Expr) else field
    return field if isinstance(field, (int, str)) else id(field)


class Expr:
    """A value of `lanes` elements of `dtype`, each between `lo` and `hi`.

    It is `pure` when it has the same value wherever it can be written, so that a back end may
    compute it once. `==` is identity: compare values with `eq` and `ne`.
    """

    __slots__ = ("__weakref__", "args", "dtype", "hi", "lanes", "lo", "pure", "serial")
    __array_ufunc__ = None

    def __init__(self, dtype: DType, lanes: int, args: tuple[Expr, ...] = ()) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.args = args
        self.lo, self.hi = dtype.limits
        self.pure: bool = all(arg.pure for arg in args)
        self.serial = next(_serials)

    if TYPE_CHECKING:  # They simplify as they build, so `operators` defines them.

        def _binary(self, other: Operand) -> Expr: ...
        def _unary(self) -> Expr: ...
        def cast(self, dtype: DType | str) -> Expr: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _binary
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rshift__ = _binary
        __floordiv__ = __mod__ = __lt__ = __gt__ = __le__ = __ge__ = eq = ne = _binary
        __neg__ = __invert__ = _unary

    def __bool__(self) -> bool:
        raise ScheduleError(
            f"Python asked whether `{self}` is true, which is known only at run time. "
            "Use `with k.when(condition):` or `where(condition, a, b)`, and & or | to combine."
        )


class Const(Expr):
    """A scalar literal. `spelling` keeps 0.0 and -0.0 apart."""

    __slots__ = ("value",)

    def __init__(self, spelling: int | str, dtype: DType) -> None:
        super().__init__(dtype, 1)
        self.value: int | float = float(spelling) if isinstance(spelling, str) else spelling
        if not dtype.is_float:
            self.lo = self.hi = self.value


class Var(Expr):
    """A loop counter, or a value named by `Builder.let`."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: DType, lanes: int = 1) -> None:
        super().__init__(dtype, lanes)
        self.name = name

    @classmethod
    def counter(cls, name: str, extent: int) -> Var:
        """An index in `range(extent)`."""
        var = cls(name, DType.INDEX)
        var.lo, var.hi = 0, max(extent - 1, 0)
        return var


class Register(Var):
    """A variable that `Builder.set` changes. Each use reads its value at that statement."""

    __slots__ = ()

    def __init__(self, name: str, dtype: DType, lanes: int = 1) -> None:
        super().__init__(name, dtype, lanes)
        self.pure = False


class Free(Var):
    """A free size. Each kernel that uses one starts by loading it."""

    __slots__ = ("size",)

    def __init__(self, name: str, least: int, limit: int) -> None:
        super().__init__(f"n{zlib.crc32(name.encode())}", DType.INDEX)
        self.size, self.lo, self.hi = Size.free(name, limit, least=least), least, limit


class Lane(Expr):
    """The index vector 0, 1, ..., lanes - 1."""

    __slots__ = ()

    def __init__(self, lanes: int) -> None:
        super().__init__(DType.INDEX, lanes)
        self.lo, self.hi = 0, lanes - 1


class Affine(Expr):
    """The index `sum(factor * arg) + offset`: the normal form of sums of indices."""

    __slots__ = ("factors", "offset")

    def __init__(self, args: tuple[Expr, ...], factors: tuple[int, ...], offset: int) -> None:
        super().__init__(DType.INDEX, common_lanes(args), args)
        self.factors = factors
        self.offset = self.lo = self.hi = offset
        for arg, factor in zip(args, factors, strict=True):
            self.lo += factor * (arg.lo if factor > 0 else arg.hi)
            self.hi += factor * (arg.hi if factor > 0 else arg.lo)


class Apply(Expr):
    """A lane-wise operation. `meaning.OPERATIONS` lists them all, with "cast" and "bitcast"."""

    __slots__ = ("op",)

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: DType) -> None:
        lanes = common_lanes(args)
        if op == "bitcast":
            lanes = lanes * args[0].dtype.size // dtype.size
        super().__init__(dtype, lanes, args)
        self.op = op
        if dtype.is_integer and (bounds := _bounds(op, args, dtype)):
            self.lo, self.hi = bounds


def _bounds(op: str, args: tuple[Expr, ...], dtype: DType) -> tuple[int, int] | None:
    """A range narrower than the type's, where one is known."""
    a, b = args[0], args[-1]
    match op:
        case "min" | "max":
            pick = min if op == "min" else max
            lo, hi = pick(a.lo, b.lo), pick(a.hi, b.hi)
        case "select":
            lo, hi = min(args[1].lo, b.lo), max(args[1].hi, b.hi)
        case "cast" if not a.dtype.is_float:
            lo, hi = a.lo, a.hi
        case "add":
            lo, hi = a.lo + b.lo, a.hi + b.hi
        case "sub":
            lo, hi = a.lo - b.hi, a.hi - b.lo
        case "mul":
            corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            lo, hi = min(corners), max(corners)
        case "div" if a.lo >= 0 and b.lo > 0:
            lo, hi = a.lo // b.hi, a.hi // b.lo
        case "rem" if a.lo >= 0 and b.lo > 0:
            lo, hi = 0, min(a.hi, b.hi - 1)
        case "and" if a.lo >= 0 or b.lo >= 0:
            lo, hi = 0, min(x.hi for x in args if x.lo >= 0)
        case "or" | "xor" if a.lo >= 0 and b.lo >= 0:
            lo, hi = 0, (1 << max(a.hi, b.hi).bit_length()) - 1
        case _:
            return None
    return (lo, hi) if dtype.limits[0] <= lo and hi <= dtype.limits[1] else None


class Shuffle(Expr):
    """The lanes `picks` of `args` laid end to end: extraction, broadcast and concatenation."""

    __slots__ = ("picks",)

    def __init__(self, args: tuple[Expr, ...], picks: tuple[int, ...]) -> None:
        super().__init__(args[0].dtype, len(picks), args)
        self.picks = picks
        self.lo, self.hi = min(arg.lo for arg in args), max(arg.hi for arg in args)


class Load(Expr):
    """The elements of `buffer` at a flat `index`. Where `mask` is false: zero, and no access."""

    __slots__ = ("buffer", "index", "mask")

    def __init__(self, buffer: Buffer, index: Expr, mask: Expr | None) -> None:
        args = (index,) if mask is None else (index, mask)
        super().__init__(buffer.dtype, common_lanes(args), args)
        self.buffer, self.index, self.mask = buffer, index, mask
        self.pure = self.pure and buffer.readonly


class Address(Expr):
    """A pointer to one element, as an argument of an intrinsic. Its dtype is the element's."""

    __slots__ = ("buffer", "index")

    def __init__(self, buffer: Buffer, index: Expr) -> None:
        super().__init__(buffer.dtype, 1, (index,))
        self.buffer, self.index = buffer, index


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """An instruction or library function that a plugin offers to schedules under `name`.

    Types are spelt "float32", "int8x64" (a vector) or "float32*" (an `Address`); `result` is None
    for a call made only for its effect. `emit` holds, for each code generator's language, an
    expression in which $0, $1, ... are the arguments; `declare` holds text that is needed
    once per file. `meaning` takes and returns NumPy arrays, and gets a pointer as a writable flat
    view that starts at the element. When `collective` is n, n neighbouring threads make the call
    together, and `meaning` gets and returns a list with an entry for each of them.
    """

    name: str
    key: str
    params: tuple[str, ...]
    result: str | None
    emit: Mapping[str, str]
    meaning: Callable[..., Any]
    declare: Mapping[str, str] = field(default_factory=dict)
    features: frozenset[str] = frozenset()
    collective: int = 1

    def render(self, language: str, args: Sequence[str]) -> str:
        """The text of a call."""
        if language not in self.emit:
            raise ScheduleError(f"the intrinsic {self.name} has no emit[{language!r}]")
        return re.sub(r"\$(\d+)", lambda number: args[int(number[1])], self.emit[language])


def parse_type(spelling: str) -> tuple[DType, int]:
    """The dtype and lanes of a type as `Intrinsic` spells it."""
    name, x, lanes = spelling.rstrip("*").rpartition("x")
    return (DType(name), int(lanes)) if x and lanes else (DType(spelling.rstrip("*")), 1)


class Call(Expr):
    """A use of an intrinsic. Make one with `Builder.call`."""

    __slots__ = ("intrinsic",)

    def __init__(self, intrinsic: Intrinsic, args: tuple[Expr, ...]) -> None:
        super().__init__(*parse_type(intrinsic.result or "bool"), args)
        self.intrinsic = intrinsic
        self.pure = False


def common_lanes(args: Iterable[Expr]) -> int:
    """The lanes of an operation on `args`, among which scalars are broadcast."""
    lanes = 1
    for arg in args:
        if arg.lanes not in (1, lanes):
            if lanes != 1:
                raise ScheduleError(f"vectors of {lanes} and {arg.lanes} lanes cannot be combined")
            lanes = arg.lanes
    return lanes


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression, once."""
    seen = set()
    stack = list(reversed(roots))
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            stack.extend(reversed(expr.args))
