"""Index arithmetic: sums in normal form, and division that sees through them.

Fusion composes index maps, so reshapes and tiles produce quotients and remainders. The rules here
cancel them, which is what keeps division out of inner loops and vector accesses contiguous.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce

from ..dtypes import DType
from ..errors import ScheduleError
from ..sizes import Size, bound, bounds, greatest, is_free
from .nodes import Affine, Apply, Const, Expr, Free, Index, IndexLike, Lane, Var, intern

Terms = dict[Expr, int]


@lru_cache(maxsize=4096)
def literal(value: int) -> Expr:
    """The index for a number, or for a size that may be free."""
    if not isinstance(value, Size):
        return intern(Const, int(value), DType.INDEX)
    if value.op == "free":
        return intern(Free, value.name, *value.args)
    if value.op in ("div", "mod"):
        return (floordiv if value.op == "div" else mod)(literal(value.args[0]), value.args[1])
    if value.op == "add":
        total, most = linear((literal(term), 1) for term in value.args), value.span[1]
        return total if total.hi <= most else intern(Apply, "min", (total, literal(most)), DType.INDEX)
    if value.op == "mul":
        return reduce(_times, value.args, literal(1))
    return reduce(lambda a, b: intern(Apply, value.op, (a, b), DType.INDEX), map(literal, value.args))


def _times(x: Expr, size: int) -> Expr:
    if not is_free(size) or isinstance(x, Const):
        return linear([(literal(size), x.lo) if is_free(size) else (x, size)])
    return intern(Apply, "mul", (x, literal(size)), DType.INDEX)


@lru_cache(maxsize=64)
def lane(lanes: int) -> Expr:
    """0, 1, ..., lanes - 1. Add it to an index to read, compute or write a vector."""
    return intern(Lane, lanes) if lanes > 1 else literal(0)


def as_index(index: IndexLike) -> Index:
    parts = (index,) if isinstance(index, (Expr, int)) or not isinstance(index, Sequence) else index
    return tuple(
        (part if part.dtype is DType.INDEX else part.cast(DType.INDEX))
        if isinstance(part, Expr)
        else literal(part)
        for part in parts
    )


def counters(shape: Iterable[int]) -> Index:
    """A fresh symbolic index into `shape`."""
    return tuple(Var.counter(f"i{a}", n) if n != 1 else literal(0) for a, n in enumerate(bounds(shape)))


def terms_of(x: Expr) -> tuple[Terms, int]:
    """`x` as factors of its non-affine parts, and a constant."""
    if isinstance(x, Affine):
        return dict(zip(x.args, x.factors, strict=True)), x.offset
    return ({}, int(x.value)) if isinstance(x, Const) else ({x: 1}, 0)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """`sum(expr * factor) + offset`, simplified."""
    terms: Terms = {}
    for part, factor in parts:
        if isinstance(part, Affine):
            offset += part.offset * factor
            for atom, inner in zip(part.args, part.factors, strict=True):
                terms[atom] = terms.get(atom, 0) + inner * factor
        elif part.lo == part.hi:
            offset += part.lo * factor
        else:
            terms[part] = terms.get(part, 0) + factor
    ordered = sorted([(-abs(f), a.lanes, a.serial, a, f) for a, f in terms.items() if f])
    if not ordered:
        return literal(offset)
    _, _, _, atoms, factors = zip(*ordered, strict=True)
    if factors == (1,) and offset == 0:
        return ordered[0][3]
    if len(atoms) > 1 and (rejoined := _rejoin_digits(dict(zip(atoms, factors, strict=True)))):
        return linear(rejoined, offset)
    return intern(Affine, atoms, factors, offset)


def _division(x: Expr, op: str) -> tuple[Expr, int] | None:
    """(y, c) if `x` is y // c (for "div") or y % c (for "rem")."""
    if isinstance(x, Apply) and x.op == op and isinstance(x.args[1], Const) and x.args[0].lo >= 0:
        return x.args[0], int(x.args[1].value)
    return None


def _rejoin_digits(terms: Terms) -> list[tuple[Expr, int]] | None:
    """Rewrite one y % c + c * (y // c) as y, or y % c + c * (y // c % d) as y % (c * d)."""
    for low, factor in terms.items():
        if not (found := _division(low, "rem")):
            continue
        y, c = found
        for high, high_factor in terms.items():
            if high_factor != factor * c or not isinstance(high, Apply):
                continue
            quotient, upper = floordiv(y, c), _division(high, "rem")
            if high is quotient:
                whole = y
            elif upper and high is mod(quotient, upper[1]):
                whole = mod(y, c * upper[1])
            else:
                continue
            rest = [(a, f) for a, f in terms.items() if a is not low and a is not high]
            if low not in terms_of(whole)[0]:
                return [*rest, (whole, factor)]
    return None


def _split(x: Expr, c: int) -> tuple[Expr, Expr]:
    """(q, r) with x = q * c + r, where q takes every multiple of c and r is not negative."""
    terms, offset = terms_of(x)
    rest = linear((a, f) for a, f in terms.items() if f % c)
    carry = (rest.lo + offset) // c
    quotient = linear(((a, f // c) for a, f in terms.items() if f % c == 0), carry)
    return quotient, linear([(rest, 1)], offset - carry * c)


def _digits(x: Expr, c: int) -> tuple[Expr, int, Expr] | None:
    """(high, g, low) with x = high * g + low and 0 <= low < g, for some g that divides c."""
    base = c
    for factor in terms_of(x)[0].values():
        base = math.gcd(base, factor)
        if base == 1:
            break
        high, low = _split(x, base)
        if low.hi < base:
            return high, base, low
    return None


def _check_division(x: Expr, c: int) -> None:
    if x.dtype is not DType.INDEX or not isinstance(c, int) or c < 1:
        raise ScheduleError(f"// and % take an index and a positive int, not {x.dtype} and {c!r}")


def _by_size(op: str, x: Expr, size: int) -> Expr:
    """ "div" or "rem" of an index that is not negative, by a free size."""
    return x if x.lo == x.hi == 0 else intern(Apply, op, (x, literal(greatest(size, 1))), DType.INDEX)


def floordiv(x: Expr, c: int) -> Expr:
    if type(c) is Size:
        return _by_size("div", x, c)
    _check_division(x, c)
    if c == 1:
        return x
    if x.lo // c == x.hi // c:
        return literal(x.lo // c)
    if _unbounded(x):
        return intern(Apply, "div", (x, literal(c)), DType.INDEX)
    quotient, x = _split(x, c)
    if x.hi < c:
        return quotient
    if digits := _digits(x, c):
        part = floordiv(digits[0], c // digits[1])
    elif inner := _division(x, "div"):
        part = floordiv(inner[0], inner[1] * c)
    elif (inner := _division(x, "rem")) and inner[1] % c == 0:
        part = mod(floordiv(inner[0], c), inner[1] // c)
    else:
        part = intern(Apply, "div", (x, literal(c)), DType.INDEX)
    return linear([(quotient, 1), (part, 1)])


def mod(x: Expr, c: int) -> Expr:
    if type(c) is Size:
        return _by_size("rem", x, c)
    _check_division(x, c)
    if _unbounded(x):
        return intern(Apply, "rem", (x, literal(c)), DType.INDEX)
    _, x = _split(x, c)
    if x.hi < c:
        return x
    if digits := _digits(x, c):
        high, base, low = digits
        return linear([(mod(high, c // base), base), (low, 1)])
    if (inner := _division(x, "rem")) and inner[1] % c == 0:
        return mod(inner[0], c)
    return intern(Apply, "rem", (x, literal(c)), DType.INDEX)


def _unbounded(x: Expr) -> bool:
    """Whether nothing is known of `x`. Whoever divides such an index vouches that it is >= 0."""
    return bool(x.lo <= DType.INDEX.limits[0] // 2)


def less(a: Expr, b: Expr) -> Expr:
    """a < b, decided from ranges if possible, and scalar if every lane agrees."""
    gap = linear([(a, 1), (b, -1)])
    if gap.hi < 0 or gap.lo >= 0:
        return intern(Const, int(gap.hi < 0), DType.BOOL)
    if gap.lanes > 1:
        whole, part = _split(gap, gap.lanes)
        if whole.lanes == 1 and part.hi < gap.lanes:
            gap = whole
    terms, offset = terms_of(gap)
    left = linear((atom, f) for atom, f in terms.items() if f > 0)
    right = linear(((atom, -f) for atom, f in terms.items() if f < 0), -offset)
    if isinstance(left, Const):
        left, right = literal(offset), linear([(right, 1)], offset)
    return intern(Apply, "lt", (left, right), DType.BOOL)


def ravel(index: Sequence[Expr | int], shape: Sequence[int]) -> Expr:
    """The row-major position of `index`."""
    if is_free(*shape):
        position = literal(0)
        for i, extent in zip(as_index(index), shape, strict=True):
            position = linear([(_times(position, extent if bound(extent) > 1 else 1), 1), (i, 1)])
        return position
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return linear(zip(as_index(index), strides, strict=True))


def unravel(position: Expr | int, shape: Sequence[int]) -> Index:
    """The index at a row-major position. The first axis takes whatever is left over."""
    (rest,) = as_index(position)
    if is_free(*shape):
        return _unravel_free(rest, shape)
    index = []
    for extent in reversed(shape[1:]):
        index.append(mod(rest, max(extent, 1)))
        rest = floordiv(rest, max(extent, 1))
    return (rest, *reversed(index)) if shape else ()


def _unravel_free(rest: Expr, shape: Sequence[int]) -> Index:
    """Once a free size has divided it, what is left over is held within its axis's bound."""
    index = [literal(0)] * len(shape)
    first, *axes = [axis for axis, extent in enumerate(shape) if bound(extent) > 1] or [0]
    for axis in reversed(axes):
        index[axis], rest = mod(rest, shape[axis]), floordiv(rest, shape[axis])
    last = literal(bound(shape[first]) - 1)
    if rest.hi > last.hi and is_free(*(shape[axis] for axis in axes)):
        rest = intern(Apply, "min", (rest, last), DType.INDEX)
    index[first] = rest
    return tuple(index)


def lane_stride(index: Expr) -> tuple[Expr, int] | None:
    """(base, stride) if `index` is a scalar base plus `stride * lane(n)`; stride 1 is contiguous."""
    terms, offset = terms_of(index)
    stride = terms.pop(lane(index.lanes), 0)
    base = linear(terms.items(), offset)
    return (base, stride) if base.lanes == 1 else None


def multiple_of(index: Expr) -> int:
    """The greatest number known to divide `index`; 0 if it is zero."""
    terms, offset = terms_of(index)
    return math.gcd(offset, *terms.values())
