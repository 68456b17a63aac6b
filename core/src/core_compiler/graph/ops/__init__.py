"""The primitive ops. Front ends lower to these, so every target runs every model."""

from ..values import PRIMITIVES
from .base import broadcast_index
from .contractions import Window, attention, conv, matmul, pool
from .elementwise import (
    absolute,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atanh,
    bit_and,
    bit_or,
    bit_xor,
    bitcast,
    cast,
    ceil,
    copy,
    cos,
    cosh,
    div,
    equal,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    invert,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    mod,
    mul,
    negate,
    power,
    relu,
    rem,
    rint,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    sub,
    tan,
    tanh,
    where,
)
from .movement import broadcast, concat, gather, gather_elements, pad, reshape, strided_slice, transpose
from .procedures import argsort, scan, scatter, suppress
from .reductions import arg_reduce, normalize, reduce, softmax

__all__ = [
    "PRIMITIVES", "Window", "absolute", "acos", "acosh", "add", "arg_reduce", "argsort", "asin",
    "asinh", "atan", "atanh", "attention", "bit_and", "bit_or", "bit_xor", "bitcast", "broadcast",
    "broadcast_index", "cast", "ceil", "concat", "conv", "copy", "cos", "cosh", "div", "equal",
    "erf", "exp", "expm1", "floor", "gather", "gather_elements", "gelu", "invert", "less",
    "less_equal", "log", "log1p", "matmul", "maximum", "minimum", "mod", "mul", "negate",
    "normalize", "pad", "pool", "power", "reduce", "relu", "rem", "reshape", "rint", "scan",
    "scatter", "shift_left", "shift_right", "sigmoid", "sin", "sinh", "softmax", "sqrt",
    "strided_slice", "sub", "suppress", "tan", "tanh", "transpose", "where",
]  # fmt: skip
