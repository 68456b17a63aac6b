"""Functions as plain arithmetic, for code generators whose libraries have no vector forms.

`exp`, `erf` and `tanh` take float32, keep NaN, and are within 5e-7 of the true value, relatively.
Their coefficients are minimax fits over the ranges to which they clamp.
"""

import math
from collections.abc import Callable, Sequence

from core_compiler import DType, ir
from core_compiler.ir import Expr


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = ir.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = ir.fma(total, x, coefficient)
    return total


def exp(x: Expr) -> Expr:
    """Results below 2e-38 are 0, which keeps slow subnormal numbers out of a softmax."""
    x = ir.clamp(x, -87.3, 89.0)
    # Adding this leaves n = round(x / ln 2) in the low bits, biased as the exponent of 2 ** (n - 1).
    magic = 1.5 * 2**23 + 126
    biased = ir.fma(x, 1 / math.log(2), magic)
    n = biased - magic
    rest = ir.fma(n, 355 / 512 - math.log(2), ir.fma(n, -355 / 512, x))
    series = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979311, 0.00829031476)
    half_power = ir.bitcast(ir.bitcast(biased, "int32") << 23, "float32")
    return polynomial(rest, [2 * c for c in series]) * half_power


def _saturating(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd rational function, fitted to pass 1 just before `limit`, and cut off there."""
    x = ir.clamp(x, -limit, limit)
    return ir.clamp(x * polynomial(x * x, above) / polynomial(x * x, below), -1.0, 1.0)


def erf(x: Expr) -> Expr:
    above = (1.12837915, 0.189853992, 0.0526995184, 0.00374709475, 2.85456518e-4, 2.06894796e-6)
    below = (1.0, 0.501586483, 0.113902188, 0.0149330287, 0.00115975692, 3.83123916e-5)
    return _saturating(x, 4.0, above, below)


def tanh(x: Expr) -> Expr:
    above = (1.0, 0.133968735, 0.00351455297, 2.09294097e-5, 1.38224282e-8)
    below = (1.0, 0.467301923, 0.02594874, 3.31696514e-4, 7.96238314e-7)
    return _saturating(x, 9.0, above, below)


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {"exp": exp, "erf": erf, "tanh": tanh}


def from_half(x: Expr) -> Expr:
    """A float16 or bfloat16 as float32, by integer arithmetic."""
    return ir.half_value(ir.bitcast(x, "uint16").cast("uint32"), x.dtype)


def to_half(x: Expr, dtype: DType) -> Expr:
    """A float32 as the nearest float16 or bfloat16, ties to even, by integer arithmetic."""
    return ir.bitcast(ir.half_bits(x, dtype).cast("uint16"), dtype)
