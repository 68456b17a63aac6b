"""Vector forms of the float32 functions that would otherwise be a library call for each lane.

They work in float64 and round once, so over the whole range they give the nearest float32 unless the true
value is within a thousandth of a step of a tie. A whole power or an exact logarithm is therefore exact.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from core_compiler import ir
from core_compiler.ir import Expr

from .vectormath import polynomial

_ROUNDER = 1.5 * 2**52
"""Adding this rounds a float64 to a whole number, and leaves that in the low bits."""
_ONE_OVER_PI = Fraction(0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5EF5DE2B0, 2**256)


def _bits(x: Expr) -> Expr:
    return ir.bitcast(x, "uint64")


def _real(bits: Expr) -> Expr:
    return ir.bitcast(bits, "float64")


def _pieces(exponent: int) -> list[float]:
    """1 / pi for floats of 2 ** `exponent` or more, less the bits that give them only whole turns.

    The first two pieces have 29 bits, so that their products with a float32 are exact.
    """
    top = min(24 - exponent, 0)
    rest, pieces = _ONE_OVER_PI % Fraction(2) ** top, []
    for step in (Fraction(2) ** (top - 29), Fraction(2) ** (top - 58)):
        pieces.append(float(rest - rest % step))
        rest %= step
    return [*pieces, float(rest)]


def _sine(x: Expr, phase: float) -> Expr:
    """sin(x + phase * pi), by way of x / pi + phase = n + rest."""
    wide, factors = x.cast("float64"), [ir.const(piece, "float64") for piece in _pieces(0)]
    for exponent in (50, 76, 102):
        beyond = ir.unary("fabs", wide) >= 2.0**exponent
        factors = [ir.where(beyond, *pair) for pair in zip(_pieces(exponent), factors, strict=True)]
    first, second, third = (wide * factor for factor in factors)
    first -= first + 2 * _ROUNDER - 2 * _ROUNDER
    biased = first + second + third + phase + _ROUNDER
    rest = first - (biased - _ROUNDER - phase) + second + third
    series = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(8)]
    return _real(_bits(rest * polynomial(rest * rest, series)) ^ (_bits(biased) << 63)).cast(x.dtype)


def _log(x: Expr) -> Expr:
    """Of a float64 that is not subnormal: x = m * 2 ** n, with m within a factor of sqrt(2) of 1."""
    one, root, whole = (int(np.float64(n).view(np.uint64)) for n in (1, 0.5**0.5, 2**52))
    shifted = _bits(x) + (one - root)
    n, m = _real(shifted >> 52 | whole) - (2.0**52 + 1023), _real((shifted & (2**52 - 1)) + root)
    ratio = (m - 1) / (m + 1)
    result = ir.fma(n, math.log(2), ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 15, 2)]))
    special = ir.where(x.eq(0), -math.inf, ir.where(x < 0, math.nan, x))
    return ir.where((x > 0) & (x < math.inf), result, special)


def _exp(x: Expr) -> tuple[Expr, Expr]:
    """A power of two and an excess, for which exp(x) = power + power * excess, as far as float32 reaches."""
    x = ir.clamp(x, -200.0, 200.0)
    biased = ir.fma(x, 1 / math.log(2), _ROUNDER + 1023)
    rest = ir.fma(biased - (_ROUNDER + 1023), -math.log(2), x)
    return _real(_bits(biased) << 52), rest * polynomial(rest, [1 / math.factorial(n) for n in range(1, 10)])


def _unless_tiny(x: Expr, result: Expr) -> Expr:
    """For a function that leaves zero with a slope of 1."""
    return ir.where(ir.unary("fabs", x) < 2.0**-27, x, result.cast(x.dtype))


def expm1(x: Expr) -> Expr:
    power, excess = _exp(x.cast("float64"))
    return _unless_tiny(x, ir.fma(power, excess, power - 1))


def power(x: Expr, y: Expr) -> Expr:
    size, small = ir.unary("fabs", x), ir.unary("fabs", y) < 2.0**24
    exponent = ir.where(size.eq(1) | y.eq(0), 0, y.cast("float64") * _log(size.cast("float64")))
    scale, excess = _exp(exponent)
    result = ir.fma(scale, excess, scale).cast(x.dtype)
    count = ir.where(small, y, 0).cast("int32")
    whole = ir.where(small, count.cast(y.dtype), y).eq(y)
    sign = ir.bitcast(x, "int32") & (count << 31)
    signed = ir.where(whole, ir.bitcast(ir.bitcast(result, "int32") | sign, x.dtype), result)
    return ir.where(~whole & (x < 0) & (x > -math.inf), math.nan, signed)


VECTOR_FORMS: dict[str, Callable[..., Expr]] = {
    "sin": lambda x: _unless_tiny(x, _sine(x, 0)),
    "cos": lambda x: _sine(x, 0.5),
    "log": lambda x: _log(x.cast("float64")).cast(x.dtype),
    "log1p": lambda x: _unless_tiny(x, _log(x.cast("float64") + 1)),
    "expm1": expm1,
    "pow": power,
}
