"""Elementwise ops. By default each runs in its main type and one other, so all types get a turn."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import Array, DType, ops

from .case import Case, Draw

FLOATS = ("float32", "float16", "float64", "bfloat16")
INTEGERS = ("int32", "uint8", "int64", "int8", "uint16", "uint32", "int16", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
EVERY = (*NUMBERS, "bool")

_FUNCTIONS = (
    "sqrt floor ceil rint erf exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh sigmoid gelu"
)
_FAMILIES = (  # ops, operands, types, and whether the default run tries a second type
    (_FUNCTIONS, 1, FLOATS, False),
    ("negate absolute relu", 1, NUMBERS, True),
    ("copy", 1, EVERY, True),
    ("invert", 1, (*INTEGERS, "bool"), True),
    ("add sub mul div rem mod minimum maximum less less_equal equal", 2, NUMBERS, True),
    ("power", 2, FLOATS, False),
    ("bit_and bit_or bit_xor", 2, ("bool", *INTEGERS), True),
    ("shift_left shift_right", 2, INTEGERS, True),
)
_LENGTH = 67
"""A prime that is longer than a vector of bytes on most machines."""

_CASTS = (
    "float32>float16 float32>bfloat16 float16>float32 bfloat16>float32 float32>int32 float32>uint8 "
    "float32>bool float64>float32 float32>float64 int8>float32 uint8>int32 int32>int8 int64>int32 "
    "int16>uint64 uint32>float32 uint64>float32 bool>float32 int64>bool float16>int64"
)


def _operand(d: Draw, dtype: str, position: int) -> Array:
    """Large, small and special values. Those of a first and a second operand meet in many ways."""
    kind = DType(dtype)
    values = d.array((_LENGTH,), dtype, (-4, 4) if kind.is_float else None)
    if kind.is_float:
        values[::3] /= 4
        special = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5, 0.5, 30.0, -30.0, 1e-3]
    else:
        values[::2] = d.array(values[::2].shape, dtype, (-9, 70))
        special = [*kind.limits, 0, max(-1, kind.limits[0])]
    spread = np.array(special, kind.numpy)
    spread = np.repeat(spread, 4) if position else np.tile(spread, 4)
    values[: min(spread.size, 48)] = spread[:48]
    return values


def _apply(op: cc.Op, operands: int, dtype: str, d: Draw) -> cc.Value:
    return op(*(d.given(_operand(d, dtype, position)) for position in range(operands)))


def _cast(source: str, result: str, d: Draw) -> cc.Value:
    if DType(source).is_float and DType(result).is_integer:  # undefined outside the result's range
        x = d.input((_LENGTH,), source, (max(DType(result).limits[0], -100), 100))
    else:
        x = d.given(_operand(d, source, 0))
    return ops.cast(x, dtype=DType(result))


def _bitcast(source: str, result: str, d: Draw) -> cc.Value:
    return ops.bitcast(d.input((_LENGTH,), source), dtype=DType(result))


def _where(dtype: str, d: Draw) -> cc.Value:
    return ops.where(d.input((3, 37), "bool"), d.input((3, 1), dtype), d.input((37,), dtype))


def _chain(shape: cc.Shape, d: Draw) -> cc.Value:
    x, last = d.input(shape), shape[-1:]
    return ops.tanh(x * d.constant(last) + d.input((*shape[:-1], 1) if shape else ())) - x


def cases() -> Iterator[Case]:
    turn = itertools.count()
    for names, operands, dtypes, second in _FAMILIES:
        for name in names.split():
            others = [x for x in dtypes[1:] if second and x != "bool"]
            usual = {dtypes[0], others[next(turn) * 3 % len(others)] if others else None}
            usual |= {"int32"} if name in ("div", "mod") else set()
            usual |= {"float16", "float64"} if name == "exp" else set()
            for dtype in dtypes:
                build = partial(_apply, ops.PRIMITIVES[name], operands, dtype)
                yield Case(f"{name}.{dtype}", build, thorough=dtype not in usual)
    for source, result in itertools.permutations(EVERY, 2):
        rare = f"{source}>{result}" not in _CASTS.split()
        yield Case(f"cast.{source}-{result}", partial(_cast, source, result), thorough=rare)
    yield Case("bitcast.float32-int32", partial(_bitcast, "float32", "int32"))
    yield Case("bitcast.float16-uint16", partial(_bitcast, "float16", "uint16"), thorough=True)
    for dtype in EVERY:
        rare = dtype not in ("float32", "float16", "int8")
        yield Case(f"where.{dtype}", partial(_where, dtype), thorough=rare)
    shapes = {"scalar": (), "one": (1, 1), "empty": (3, 0, 5), "narrow": (41, 3), "long": (3, 4099)}
    for name, shape in shapes.items():
        yield Case(f"fused.elementwise-{name}", partial(_chain, shape))
    yield Case("relu.nan", lambda d: ops.relu(d.given(np.array([np.nan, 1, -2], np.float32))))
