"""float16 and bfloat16 by integer arithmetic, for machines that cannot convert them."""

from ..dtypes import DType
from .arith import bitcast, const, minimum, unary, where
from .nodes import Expr


def half_value(bits: Expr, dtype: DType) -> Expr:
    """The float32 that the low half of the uint32 `bits` stands for."""
    if dtype is DType.BFLOAT16:
        return bitcast(bits << 16, "float32")
    magnitude = (bits & 0x7FFF) << 13
    # A GPU may flush subnormal operands, so none is made on the way.
    subnormal = bitcast(bitcast(magnitude + (113 << 23), "float32") - 2.0**-14, "uint32")
    normal = magnitude + where(magnitude >= 0x7C00 << 13, const(224 << 23, "uint32"), 112 << 23)
    return bitcast(where(magnitude < 1 << 23, subnormal, normal) | (bits & 0x8000) << 16, "float32")


def half_bits(x: Expr, dtype: DType) -> Expr:
    """The half that is nearest to the float32 `x`, ties to even, as a uint32."""
    bits = bitcast(x, "uint32")
    magnitude = bits & 0x7FFF_FFFF
    is_nan = magnitude > 0x7F80_0000
    if dtype is DType.BFLOAT16:
        return where(is_nan, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = bitcast(unary("fabs", x) + 0.5, "uint32") - 0x3F00_0000
    finite = where(magnitude < 113 << 23, subnormal, minimum(normal, 0x7C00))
    return where(is_nan, 0x7E00, finite) | (bits >> 16 & 0x8000)
