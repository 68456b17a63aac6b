"""Sizes that are known only at run time, each under a bound.

A `Size` stands in a shape where an int would, and arithmetic on it gives a formula in normal form, or
an int once nothing free is left. What would need its value raises `FreeSizeError`, so code that was
written for ints is either right for every size or is found out.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from .errors import Error
from .memo import cached_property

if TYPE_CHECKING:
    _Int = int
else:
    _Int = object

_Terms: TypeAlias = dict[tuple["Size", ...], int]
"""A polynomial: the coefficient of each product of formulas that are not sums or products."""

_LONGEST = 4000
"""Characters in a formula. One that doubles with each layer must stop somewhere."""

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda a, b: a // greatest(b, 1),
    "mod": lambda a, b: a % greatest(b, 1),
    "min": lambda a, b: least(a, b),
    "max": lambda a, b: greatest(a, b),
}


class FreeSizeError(Error):
    """Something needs the value of a size that is known only at run time."""

    def __init__(self, size: Size, user: str = "") -> None:
        super().__init__(size, user)
        self.size, self.user = size, user

    def __str__(self) -> str:
        return f"{self.user or 'this'} needs the value of the free size `{self.size}`"


def _arithmetic(function: Callable[[int, int], Any], *, swapped: bool = False) -> Any:
    def apply(self: Size, other: Any) -> Any:
        if isinstance(other, float):
            raise FreeSizeError(self)
        if not isinstance(other, Size):
            if not hasattr(other, "__index__"):
                return NotImplemented
            other = operator.index(other)
        return function(other, self) if swapped else function(self, other)

    return apply


@dataclass(frozen=True, eq=False)
class Size(_Int):
    """One of the `OPERATIONS` on `args`, or a "free" size with a `name`, between its two `args`.

    `==` says whether two sizes are the same formula, and every size is true: both answer for sizes in
    general, not for 0, 1 or a coincidence. `<` gives a bool if the ranges decide it.
    """

    op: Literal["free", "add", "mul", "div", "mod", "min", "max"]
    args: tuple[int | Size, ...]
    name: str = ""

    __array_ufunc__ = None

    @classmethod
    def free(cls, name: str, limit: int, *, least: int = 0) -> Size:
        """A size that each run may choose, up to `limit`."""
        return cls("free", (least, limit), name)

    __add__ = __radd__ = _arithmetic(lambda a, b: _sum([(a, 1), (b, 1)]))
    __sub__ = _arithmetic(lambda a, b: _sum([(a, 1), (b, -1)]))
    __rsub__ = _arithmetic(lambda a, b: _sum([(b, 1), (a, -1)]))
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _product(a, b))
    __floordiv__ = _arithmetic(lambda a, b: _quotient(a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: _quotient(a, b), swapped=True)
    __mod__ = _arithmetic(lambda a, b: _remainder(a, b))
    __rmod__ = _arithmetic(lambda a, b: _remainder(a, b), swapped=True)
    __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __lt__, __le__ = _arithmetic(lambda a, b: _sign(b - a - 1)), _arithmetic(lambda a, b: _sign(b - a))
    __gt__, __ge__ = _arithmetic(lambda a, b: _sign(a - b - 1)), _arithmetic(lambda a, b: _sign(a - b))

    def _needed(self, *_: object, **__: object) -> NoReturn:
        raise FreeSizeError(self)

    __index__ = __int__ = __float__ = __array__ = __pow__ = __rpow__ = bit_length = _needed
    __and__ = __rand__ = __lshift__ = __rshift__ = _needed
    __truediv__ = __rtruediv__ = _arithmetic(lambda a, b: float(a) / float(b))

    def __neg__(self) -> int:
        return _sum([(self, -1)])

    def __abs__(self) -> int:
        return greatest(self, -self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """The formula, with the range of each free size."""
        text = f"{self.op}{self.name!r}({','.join(map(repr, self.args))})"
        if len(text) > _LONGEST:
            raise FreeSizeError(max(free_in(self.args), key=str))
        return text

    @cached_property
    def span(self) -> tuple[int, int]:
        """No run makes it less than the first of these, nor greater than the second."""
        if self.op == "free":
            return self.args[0], self.args[1]
        if self.op == "add" and len(choices := [x for x in _linear(self) if x[0].op in ("min", "max")]) == 1:
            ((atom, factor),) = choices  # Each case may cancel against the other terms.
            lows, highs = zip(*(span(self + factor * (case - atom)) for case in atom.args), strict=True)
            pick = max if (atom.op == "max") == (factor > 0) else min
            return pick(lows), pick(highs)
        (lo, hi), *others = map(span, self.args)
        for a, b in others:
            if self.op == "mod":
                lo, hi = 0, max(b - 1, 0) if lo < 0 else min(hi, max(b - 1, 0))
            else:
                corners = [OPERATIONS[self.op](x, y) for x in (lo, hi) for y in (a, b)]
                lo, hi = min(corners), max(corners)
        return lo, hi

    def __repr__(self) -> str:
        return self.key

    def __str__(self) -> str:
        if self.op in ("free", "min", "max"):
            return self.name or f"{self.op}({', '.join(map(str, self.args))})"
        simple = ("free", "min", "max", *("mul", "div", "mod") * (self.op == "add"))
        parts = [f"({x})" if isinstance(x, Size) and x.op not in simple else str(x) for x in self.args]
        sign = {"add": " + ", "mul": " * ", "div": " // ", "mod": " % "}[self.op]
        return sign.join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ")


@dataclass(frozen=True)
class Undecided:
    """What comparing sizes gives when only a run can tell: it holds if `margin` is 0 or more."""

    margin: Size

    def __bool__(self) -> bool:
        raise FreeSizeError(self.margin)


def span(size: int) -> tuple[int, int]:
    return size.span if isinstance(size, Size) else (size, size)


def bound(size: int) -> int:
    """The most that a size can be, for which memory is set aside."""
    return max(size.span[1], 0) if isinstance(size, Size) else size


def bounds(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def is_free(*sizes: int) -> bool:
    """Whether any of the sizes is known only at run time."""
    return Size in map(type, sizes)


def describe(shape: Iterable[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def free_in(thing: object) -> Iterator[Size]:
    """The free sizes in a size, or in tuples of them."""
    if isinstance(thing, Size):
        yield from [thing] if thing.op == "free" else free_in(thing.args)
    elif type(thing) is tuple:
        for part in thing:
            yield from free_in(part)


def resolve(thing: Any, values: Mapping[str, int]) -> Any:
    """A size, or tuples of them, with the free sizes that are named in `values` put in."""
    if not isinstance(thing, Size):
        return tuple([resolve(part, values) for part in thing]) if type(thing) is tuple else thing
    if thing.op == "free":
        return values.get(thing.name, thing)
    result, *others = resolve(thing.args, values)
    for other in others:
        result = OPERATIONS[thing.op](result, other)
    return result


def least(a: int, b: int) -> int:
    """`min`, for sizes that may be free."""
    return _extreme("min", a, b) if is_free(a, b) else min(a, b)


def greatest(a: int, b: int) -> int:
    """`max`, for sizes that may be free."""
    return _extreme("max", a, b) if is_free(a, b) else max(a, b)


def _extreme(op: Literal["min", "max"], *pair: int) -> int:
    def covers(a: int, b: int) -> bool:
        return _never_negative(a - b if op == "max" else b - a)

    kept: list[int] = []
    for x in (part for y in pair for part in (y.args if isinstance(y, Size) and y.op == op else [y])):
        if not any(covers(other, x) for other in kept):
            kept = [*(other for other in kept if not covers(x, other)), x]
    return Size(op, tuple(sorted(kept, key=repr, reverse=True))) if kept[1:] else kept[0]


def _never_negative(x: int, depth: int = 4) -> bool:
    """By its range, or by each case of a least or a greatest in it, or by what a division rounds off."""
    lo, hi = span(x)
    if lo >= 0 or hi < 0 or not depth:
        return lo >= 0
    for atom, factor in _linear(x):
        rest = x - factor * atom
        if atom.op in ("min", "max"):
            needed = any if (atom.op == "max") == (factor > 0) else all
            if needed(_never_negative(rest + factor * case, depth - 1) for case in atom.args):
                return True
        elif atom.op == "div" and not is_free(c := atom.args[1]):
            worst = atom.args[0] - (c - 1) * (factor > 0)
            if _never_negative(rest * c + factor * worst + c - 1, depth - 1):
                return True
    return False


def _sign(margin: int) -> bool | Undecided:
    if _never_negative(margin) or _never_negative(-1 - margin):
        return _never_negative(margin)
    assert isinstance(margin, Size)
    return Undecided(margin)


def _terms(x: int) -> _Terms:
    if not isinstance(x, Size):
        return {(): x} if x else {}
    if x.op == "add":
        return {atoms: factor for term in x.args for atoms, factor in _terms(term).items()}
    parts = x.args if x.op == "mul" else (x,)
    atoms = tuple(part for part in parts if isinstance(part, Size))
    return {atoms: math.prod(part for part in parts if not is_free(part))}


def _linear(x: int) -> list[tuple[Size, int]]:
    """The terms that are not products, each with its factor."""
    return [(atoms[0], factor) for atoms, factor in _terms(x).items() if len(atoms) == 1]


def _order(atoms: tuple[Size, ...]) -> tuple[int, list[str]]:
    return -len(atoms), [atom.key for atom in atoms]


def _polynomial(terms: _Terms) -> int:
    def joined(op: Literal["add", "mul"], parts: list[int], empty: int) -> int:
        return Size(op, tuple(parts)) if parts[1:] else parts[0] if parts else empty

    ordered = sorted((atoms for atoms, factor in terms.items() if factor), key=_order)
    return joined("add", [joined("mul", [terms[x]] * (terms[x] != 1) + list(x), 1) for x in ordered], 0)


def _sum(parts: Iterable[tuple[int, int]]) -> int:
    terms: _Terms = Counter()
    for part, sign in parts:
        for atoms, factor in _terms(part).items():
            terms[atoms] += sign * factor
    return _polynomial(terms)


def _product(a: int, b: int) -> int:
    terms: _Terms = Counter()
    for left, f in _terms(a).items():
        for right, g in _terms(b).items():
            terms[tuple(sorted(left + right, key=repr))] += f * g
    return _polynomial(terms)


def _exactly(a: int, b: int) -> int | None:
    """a / b by long division, if that leaves nothing."""
    quotient, (divisor, factor) = 0, next(iter(_terms(b).items()))
    while a:
        atoms, multiple = next(iter(_terms(a).items()))
        if Counter(divisor) - Counter(atoms) or multiple % factor:
            return None
        step = _polynomial({tuple((Counter(atoms) - Counter(divisor)).elements()): multiple // factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def _split(a: int, c: int) -> tuple[int, int]:
    """(q, r) with a = q * c + r, where q takes the terms that are multiples of c."""
    terms = _terms(a)
    whole = _polynomial({atoms: f // c for atoms, f in terms.items() if not atoms or f % c == 0})
    return whole, a - whole * c


def _quotient(a: int, b: int) -> int:
    """Rounds down. A free divisor counts as 1 when it is 0, and goes into nothing negative."""
    if is_free(b):
        exact = _exactly(a, b)
        return Size("div", (greatest(a, 0), b)) if exact is None else exact
    if b <= 0:
        return -a // -b if b else 1 // b
    whole, rest = _split(a, b)
    lo, hi = span(rest)
    if lo // b == hi // b:
        return whole + lo // b
    terms = _terms(rest)
    offset = terms.pop((), 0)
    if (common := math.gcd(b, *terms.values())) > 1:
        scaled = _polynomial({atoms: factor // common for atoms, factor in terms.items()})
        return whole + (scaled + offset // common) // (b // common)
    inner = rest - offset
    if isinstance(inner, Size) and inner.op == "div" and not is_free(c := inner.args[1]):
        return whole + (inner.args[0] + offset * c) // (b * c)
    return _sum([(whole, 1), (Size("div", (rest, b)), 1)])


def _remainder(a: int, b: int) -> int:
    if is_free(b):
        return Size("mod", (greatest(a, 0), b)) if _exactly(a, b) is None else 0
    if b <= 0:
        return -(-a % -b) if b else 1 % b
    _, rest = _split(a, b)
    lo, hi = span(rest)
    return rest - lo // b * b if lo // b == hi // b else Size("mod", (rest, b))
