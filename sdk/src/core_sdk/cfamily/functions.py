"""C's float32 functions from `exp`, `log` and `sqrt`, for languages that lack them or let them err.

A shader compiler may reorder arithmetic, so no formula depends on how a float operation rounds.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

from core_compiler import ir
from core_compiler.ir import Expr, where

from ..algebra.vectormath import erf, polynomial, tanh

_abs, _exp, _log, _sqrt = (partial(ir.unary, name) for name in ("fabs", "exp", "log", "sqrt"))

_TURNS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
"""The bits of 1 / 2π, after a word for its whole part."""


def _signed(size: Expr, like: Expr) -> Expr:
    return ir.bitcast(ir.bitcast(size, "uint32") ^ ir.bitcast(like, "uint32") & 1 << 31, "float32")


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """The integers m and e for which |x| is m * 2 ** (e - 150)."""
    bits = ir.bitcast(x, "uint32") & 0x7FFF_FFFF
    exponent = ir.maximum(bits >> 23, 1)
    return bits - (exponent - 1 << 23), exponent


def _is_finite(x: Expr) -> Expr:
    return _parts(x)[1] < 255


def _taylor(x: Expr, first: int, sign: int, terms: int) -> Expr:
    """The series of sin, cos or sinh, without its `first` power of x."""
    return polynomial(x * x, [sign**n / math.factorial(first + 2 * n) for n in range(terms)])


def _inverse_tangent(x: Expr, sign: int) -> Expr:
    """The series of atan or atanh, for |x| < 0.42."""
    return x * polynomial(x * x, [sign**n / (2 * n + 1) for n in range(9)])


def expm1(x: Expr) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 10)])
    return where(_abs(x) < 0.5, series, _exp(x) - 1)


def log1p(x: Expr) -> Expr:
    return where(_abs(x - 0.4) < 0.9, 2 * _inverse_tangent(x / (2 + x), 1), _log(1 + x))


def _hyperbolic(x: Expr, sign: int) -> Expr:
    root = _exp(_abs(x) * 0.5)  # exp(|x|) would overflow before the result does
    return 0.5 * root * root + sign * 0.5 * _exp(-_abs(x))


def sinh(x: Expr) -> Expr:
    return where(_abs(x) < 1, x * _taylor(x, 1, 1, 6), _signed(_hyperbolic(x, -1), x))


def asinh(x: Expr) -> Expr:
    size = _abs(x)
    return _signed(
        where(size < 4096, log1p(size + x * x / (1 + _sqrt(1 + x * x))), _log(size) + math.log(2)), x
    )


def acosh(x: Expr) -> Expr:
    return where(
        x < 1, math.nan, where(x < 4096, log1p(x - 1 + _sqrt((x - 1) * (x + 1))), _log(x) + math.log(2))
    )


def atan(x: Expr) -> Expr:
    size = _abs(x)
    slope = where(size > 1, 1 / size, size)
    angle = 2 * _inverse_tangent(slope / (1 + _sqrt(1 + slope * slope)), -1)
    return _signed(where(size > 1, math.pi / 2 - angle, angle), x)


def _quadrant(x: Expr) -> tuple[Expr, Expr]:
    """q and r, at most π / 4 in size, for which |x| is q * π / 2 + r less whole turns. In integers."""
    mantissa, exponent = _parts(x)
    place = ir.maximum(exponent, 118) - 118

    def word(n: int) -> Expr:
        choose = lambda rest, k: where((place >> 5).eq(k), _TURNS[k + n], rest)  # noqa: E731
        return reduce(choose, range(1, 5), ir.const(_TURNS[n], "uint32"))

    high, low = (word(n) << (place & 31) | word(n + 1) >> 1 >> 31 - (place & 31) for n in (0, 1))
    (m0, m1), (l0, l1) = ((y & 0xFFFF, y >> 16) for y in (mantissa, low))
    middle = m0 * l1 + (m0 * l0 >> 16)
    turns = mantissa * high + m1 * l1 + (middle >> 16) + (m1 * l0 + (middle & 0xFFFF) >> 16)
    quadrant = turns + (1 << 29) >> 30
    rest = (turns - (quadrant << 30)).cast("int32").cast("float32") + (mantissa * low).cast(
        "float32"
    ) * 2.0**-32
    small = _abs(x) < 0.75
    return where(small, 0, quadrant), where(small, _abs(x), rest * (math.tau / 2**32))


def _wave(x: Expr, ahead: int) -> Expr:
    """The sine of |x|, `ahead` quarter turns on."""
    quadrant, r = _quadrant(x)
    size = where((quadrant + ahead & 1).eq(0), r * _taylor(r, 1, -1, 5), _taylor(r, 0, -1, 6))
    return where(_is_finite(x), where((quadrant + ahead & 2).eq(0), size, -size), math.nan)


def power(a: Expr, b: Expr) -> Expr:
    """Small whole powers are products, so that they are exact where they can be."""
    is_whole, count = ir.unary("floor", b).eq(b), where(_abs(b) < 2.0**24, _abs(b), 0).cast("uint32")
    product, square = ir.const(1, "float32"), where(b < 0, 1 / _abs(a), _abs(a))
    for bit in range(5):
        product, square = where((count >> bit & 1).eq(1), product * square, product), square * square
    size = where(is_whole & (_abs(b) < 32), product, where(_abs(a).eq(1), 1, _exp(b * _log(_abs(a)))))
    is_real = is_whole | ~((a < 0) & _is_finite(a))
    return where(is_real, where(is_whole & (count & 1).eq(1), _signed(size, a), size), math.nan)


def fmod(a: Expr, b: Expr) -> Expr:
    """Exact: the remainder of the mantissas, doubled as often as the exponents differ, eight at a time."""
    (rest, above), (divisor, below) = _parts(a), _parts(b)
    gap = ir.maximum(above, below) - below
    for done in range(0, 256, 8):
        rest = ir.binary("rem", rest << ir.clamp(gap, done, done + 8) - done, ir.maximum(divisor, 1))
    size = rest.cast("float32") * 2.0**-23 * ir.bitcast(below << 23, "float32")
    is_real = _is_finite(a) & divisor.ne(0) & ~b.ne(b)
    return where(is_real, where(_abs(a) < _abs(b), a, _signed(size, a)), math.nan)


FORMULAS: dict[str, Callable[..., Expr]] = {
    "erf": erf,
    "expm1": expm1,
    "log1p": log1p,
    "sin": lambda x: _signed(_wave(x, 0), x),
    "cos": lambda x: _wave(x, 1),
    "tan": lambda x: _signed(_wave(x, 0) / _wave(x, 1), x),
    "asin": lambda x: atan(x / _sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * atan(_sqrt((1 - x) / (1 + x))),
    "atan": atan,
    "sinh": sinh,
    "cosh": lambda x: _hyperbolic(x, 1),
    "tanh": tanh,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "pow": power,
    "rem": fmod,
}
"""By the name of the operation in the loop IR."""
