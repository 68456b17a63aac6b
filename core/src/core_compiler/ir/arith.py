"""Functions that build expressions, checking types and simplifying as they go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from ..dtypes import DType
from ..errors import ScheduleError
from ..sizes import Size
from . import affine
from .meaning import perform
from .nodes import Address, Affine, Apply, Call, Const, Expr, Load, Operand, Shuffle, intern

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_BITWISE = frozenset({"and", "or", "xor", "shl", "shr"})
_NATURAL: dict[type, DType] = {bool: DType.BOOL, int: DType.INDEX}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}


def const(value: float, dtype: DType | str) -> Expr:
    """A literal, rounded to `dtype`."""
    dtype = DType(dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return intern(Const, repr(float(dtype.numpy.type(value))), dtype)
    if not dtype.limits[0] <= value <= dtype.limits[1] or value != int(value):
        raise ScheduleError(f"{value!r} is not a value of {dtype}; cast the other operand")
    return intern(Const, int(value), dtype)


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """`value`, or a literal of `dtype` (by default bool, index or float32) for a number."""
    if isinstance(value, Expr):
        return value
    if type(value) is Size:
        return cast(affine.literal(value), dtype or DType.INDEX)
    dtype = dtype or _NATURAL.get(type(value), DType.FLOAT32)
    return affine.literal(value) if dtype is DType.INDEX and type(value) is int else const(value, dtype)


def _unify(op: str, *operands: Operand) -> tuple[Expr, ...]:
    """The operands as expressions of one type."""
    typed = [x.dtype for x in operands if isinstance(x, Expr)]
    args = tuple([as_expr(x, typed[0] if typed else None) for x in operands])
    if len({arg.dtype for arg in args}) > 1:
        types = " and ".join(arg.dtype for arg in args)
        raise ScheduleError(f"{op} needs operands of one type, not {types}; use .cast()")
    return args


def _apply(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    known = [arg for arg in args if isinstance(arg, Const)]
    if len(known) == len(args) and (op != "bitcast" or dtype.size == args[0].dtype.size):
        folded = perform(op, [np.array(x.value, x.dtype.numpy) for x in known], dtype.numpy).item()
        if op != "bitcast" or folded == folded:  # a literal cannot hold a NaN's payload
            return const(folded, dtype)
    return intern(Apply, op, args, dtype)


def is_const(x: Expr, value: float) -> bool:
    return isinstance(x, Const) and x.value == value


def cast(x: Expr, dtype: DType) -> Expr:
    """The same value in another type. Floats become integers by truncation."""
    if x.dtype is dtype:
        return x
    if dtype is DType.BOOL:
        return x.ne(0)
    if (x.dtype.is_half or dtype.is_half) and DType.FLOAT32 not in (x.dtype, dtype):
        return cast(cast(x, DType.FLOAT32), dtype)
    if isinstance(x, Apply) and x.op == "cast" and x.args[0].dtype is dtype:
        widened = x.dtype.is_float and dtype.is_float and x.dtype.size > dtype.size
        if widened or (x.dtype is DType.INT64 and dtype is DType.INDEX):
            return x.args[0]
    return _apply("cast", (x,), dtype)


def bitcast(x: Expr, dtype: DType | str) -> Expr:
    """The same bits as another type; the number of lanes changes with the element's size."""
    dtype = DType(dtype)
    if x.lanes * x.dtype.size % dtype.size or {x.dtype, dtype} & {DType.BOOL, DType.INDEX}:
        raise ScheduleError(f"{x.lanes} lanes of {x.dtype} cannot be reinterpreted as {dtype}")
    return x if x.dtype is dtype else _apply("bitcast", (x,), dtype)


def unary(op: str, x: Expr) -> Expr:
    """One of `meaning.MATH_FUNCTIONS`, or "neg", of a float."""
    if not x.dtype.is_float:
        raise ScheduleError(f"{op} takes a float, not {x.dtype}")
    if x.dtype.is_half:
        return unary(op, x.cast(DType.FLOAT32)).cast(x.dtype)
    return _apply(op, (x,), x.dtype)


def binary(op: str, left: Operand, right: Operand) -> Expr:
    """One of the two-operand `meaning.OPERATIONS`."""
    a, b = _unify(op, left, right)
    dtype = a.dtype
    if dtype is DType.INDEX and (simple := _index_binary(op, a, b)) is not None:
        return simple
    if dtype.is_half:
        wide = binary(op, a.cast(DType.FLOAT32), b.cast(DType.FLOAT32))
        return wide if op in _COMPARISONS else wide.cast(dtype)
    if op in _COMPARISONS:
        return _apply(op, (a, b), DType.BOOL)
    if dtype is DType.BOOL:
        return _logical(op, a, b)
    if op in _BITWISE if dtype.is_float else op == "pow":
        raise ScheduleError(f"{op} is not defined on {dtype}")
    if op in _RIGHT_IDENTITY and is_const(b, _RIGHT_IDENTITY[op]):
        return a
    if op in ("add", "mul") and is_const(a, _RIGHT_IDENTITY[op]):
        return b
    if op in ("min", "max"):
        return _extreme(op, a, b)
    return _apply(op, (a, b), dtype)


def _index_binary(op: str, a: Expr, b: Expr) -> Expr | None:
    match op:
        case "add" | "sub":
            return affine.linear([(a, 1), (b, 1 if op == "add" else -1)])
        case "mul" if isinstance(a, Const) or isinstance(b, Const):
            return affine.linear([(b, a.lo) if isinstance(a, Const) else (a, b.lo)])
        case "div" | "rem" if isinstance(b, Const) and b.lo > 0 and a.lo >= 0:
            return (affine.floordiv if op == "div" else affine.mod)(a, b.lo)
        case "lt" | "le":
            return affine.less(a, b if op == "lt" else b + 1)
        case "eq" | "ne":
            gap = a - b
            if gap.lo == gap.hi or not gap.lo <= 0 <= gap.hi:
                return const(is_const(gap, 0) == (op == "eq"), DType.BOOL)
    return None


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    op = {"min": "and", "mul": "and", "max": "or", "add": "or"}.get(op, op)
    if op not in ("and", "or", "xor"):
        raise ScheduleError(f"{op} is not defined on bool")
    if isinstance(a, Const):
        a, b = b, a
    if op != "xor" and (a is b or isinstance(b, Const)):
        return a if is_const(b, op == "and") else b
    return a if is_const(b, 0) else _apply(op, (a, b), DType.BOOL)


def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_float:
        for low, high in ((a, b), (b, a)):
            if low.hi <= high.lo:
                return low if op == "min" else high
        return _apply(op, (a, b), a.dtype)
    if isinstance(a, Const):
        a, b = b, a
    # A NaN in `a` fails the comparison and is kept; one in `b` has to be asked for.
    return where((b < a if op == "min" else a < b) | b.ne(b), b, a)


def minimum(a: Operand, b: Operand) -> Expr:
    """The lesser operand, or NaN if either is."""
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """The greater operand, or NaN if either is."""
    return binary("max", a, b)


def clamp(x: Expr, lo: Operand, hi: Operand) -> Expr:
    return minimum(maximum(x, lo), hi)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, in one rounding where the machine has the instruction."""
    x, y, z = args = _unify("fma", a, b, c)
    fusable = x.dtype.is_float and not x.dtype.is_half
    if not fusable or is_const(x, 1) or is_const(y, 1) or is_const(z, 0):
        return x * y + z
    return _apply("fma", args, x.dtype)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """A choice between two values. Both are computed; `guard` protects loads."""
    a, b = _unify("where", then, otherwise)
    if condition.dtype is not DType.BOOL:
        raise ScheduleError(f"a condition must be bool, not {condition.dtype}")
    if isinstance(condition, Const):
        return a if condition.value else b
    if a is b or (isinstance(a, Load) and a.mask is condition and b is const(0, b.dtype)):
        return a
    return intern(Apply, "select", (condition, a, b), a.dtype)


def guard(condition: Expr, value: Expr, otherwise: Operand = 0) -> Expr:
    """Like `where`, but `value` touches no memory where the condition is false."""
    return where(condition, masked(condition, value), otherwise)


def masked(condition: Expr, value: Expr) -> Expr:
    """`value` where the condition holds; elsewhere it is unspecified, and touches no memory."""

    def mask(x: Expr) -> Expr:
        if isinstance(x, Load):
            return load_if(condition if x.mask is None else x.mask & condition, x)
        return x

    return value if is_const(condition, 1) else rewrite(value, mask)


def load_if(mask: Expr, load: Load) -> Expr:
    if isinstance(mask, Const):
        return load.buffer.flat(load.index) if mask.value else const(0, load.dtype)
    return intern(Load, load.buffer, load.index, mask)


def inside(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """Whether `index` lies within `shape`."""
    tests = (test for i, n in zip(index, shape, strict=True) for test in (i >= 0, i < n))
    return reduce(lambda a, b: a & b, tests, as_expr(True))


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """The lanes `picks` of the vectors laid end to end."""
    args, total = _unify("shuffle", *vectors), sum(vector.lanes for vector in vectors)
    if not all(0 <= pick < total for pick in picks):
        raise ScheduleError(f"lanes {list(picks)} were picked from {total}")
    if len(args) == 1 and list(picks) == list(range(total)):
        return args[0]
    return intern(Shuffle, args, tuple(picks))


def splat(x: Expr, lanes: int) -> Expr:
    """`x` with `lanes` lanes: itself, or a scalar repeated."""
    if x.lanes not in (1, lanes):
        raise ScheduleError(f"a value has {x.lanes} lanes where {lanes} are needed")
    return x if x.lanes == lanes else shuffle([x], [0] * lanes)


def join(parts: Sequence[Expr]) -> Expr:
    """One vector of the scalars or vectors `parts`."""
    return shuffle(parts, range(sum(part.lanes for part in parts)))


def lanes_of(x: Expr, start: int, count: int = 1) -> Expr:
    """`count` lanes of a vector, from `start`. A scalar stands for all of its broadcast."""
    return x if x.lanes == 1 else shuffle([x], range(start, start + count))


def fold_lanes(combine: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    """The lanes of `x` combined into a scalar, as a tree."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    folded = fold_lanes(combine, combine(lanes_of(x, 0, half), lanes_of(x, half, half)))
    return combine(folded, lanes_of(x, 2 * half)) if x.lanes % 2 else folded


def rewrite(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`root` with `change` applied to every subexpression, operands first."""
    done: dict[Expr, Expr] = {}

    def visit(x: Expr) -> Expr:
        if x not in done:
            args = tuple(map(visit, x.args))
            done[x] = change(x if args == x.args else rebuilt(x, args))
        return done[x]

    return visit(root)


def rebuilt(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """`x` with other operands."""
    match x:
        case Affine():
            return affine.linear(zip(args, x.factors, strict=True), x.offset)
        case Load():
            return load_if(args[1] if args[1:] else as_expr(True), intern(Load, x.buffer, args[0], None))
        case Address():
            return intern(Address, x.buffer, args[0])
        case Shuffle():
            return shuffle([splat(new, old.lanes) for new, old in zip(args, x.args, strict=True)], x.picks)
        case Call():
            return Call(x.intrinsic, args)
        case Apply(op="cast"):
            return cast(args[0], x.dtype)
        case Apply(op="select"):
            return where(*args)
        case Apply() if len(args) == 2:
            return binary(x.op, *args)
    assert isinstance(x, Apply)
    return _apply(x.op, args, x.dtype)
