"""What each operation of the loop IR computes, in NumPy. This is the list that a back end covers.

Integers wrap. Integer "div" and "rem" truncate and are never given a zero divisor; shifts are
never given a count outside the type. "min" and "max" occur on integers only, and of the operations
below only "select" occurs on half types.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import Array


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.float64) * b + c


MATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "fabs": np.abs,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}
"""Functions of one float, named as in C."""

OPERATIONS: dict[str, Callable[..., Any]] = {
    **MATH_FUNCTIONS,
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.power,
    "fma": _fma,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
}


def perform(op: str, args: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """The result of an `Apply` node."""
    with np.errstate(all="ignore"):
        if op == "bitcast":
            return np.asarray(args[0], order="C").view(dtype)
        result = args[0] if op == "cast" else OPERATIONS[op](*args)
        return np.asarray(result).astype(dtype, copy=False)
