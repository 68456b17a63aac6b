"""Operations that C lacks or leaves undefined, stated with ones that it has."""

from core_compiler import DType, ir
from core_compiler.ir import Expr


def lowered(x: ir.Apply) -> Expr | None:
    """An equal expression that is simpler to print, or None if `x` can be printed as it is."""
    a, b = x.args[0], x.args[-1]
    match x.op:
        case "cast" if a.dtype is DType.BOOL:
            return ir.where(a, ir.const(1, x.dtype), 0)
        case "cast" if a.dtype.is_half:
            bits = ir.bitcast(a, DType.UINT16).cast(DType.UINT32)
            return _float(bits << 16) if a.dtype is DType.BFLOAT16 else _from_float16(bits)
        case "cast" if x.dtype.is_half:
            bits = _to_bfloat16(a) if x.dtype is DType.BFLOAT16 else _to_float16(a)
            return ir.bitcast(bits.cast(DType.UINT16), x.dtype)
        case "lt" | "le" if a.dtype is DType.BOOL:
            return ~a & b if x.op == "lt" else ~a | b
        case "min" | "max":
            return ir.where(a < b if x.op == "min" else b < a, a, b)
        case "div" | "rem" if (
            x.dtype.is_signed and a.lo == x.dtype.limits[0] and b.lo < 0 <= b.hi + 1
        ):
            if x.dtype is DType.INDEX or _is_safe_divisor(b):
                return None
            # The least integer divided by -1 overflows, which traps on some machines.
            result = ir.binary(x.op, a, ir.where(b.eq(-1), 1, b))
            return ir.where(b.eq(-1), -a, result) if x.op == "div" else result
    return None


def _is_safe_divisor(x: Expr) -> bool:
    if not (isinstance(x, ir.Apply) and x.op == "select"):
        return False
    return x.args[0] is x.args[2].eq(-1) and ir.is_const(x.args[1], 1)


def _float(bits: Expr) -> Expr:
    return ir.bitcast(bits, DType.FLOAT32)


def _bits(x: Expr) -> Expr:
    return ir.bitcast(x, DType.UINT32)


def _to_bfloat16(x: Expr) -> Expr:
    bits = _bits(x)
    return ir.where(x.ne(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


def _from_float16(bits: Expr) -> Expr:
    size = bits & 0x7FFF
    normal = (size << 13) + ir.where(size >= 0x7C00, ir.const(224 << 23, DType.UINT32), 112 << 23)
    subnormal = _bits(size.cast(DType.INT32).cast(DType.FLOAT32) * 2.0**-24)
    return _float(ir.where(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16)


def _to_float16(x: Expr) -> Expr:
    bits = _bits(x)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    # The last place of 0.5 is float16's least subnormal, so this sum does the rounding.
    subnormal = _bits(_float(size) + 0.5) - (126 << 23)
    finite = ir.where(size < 113 << 23, subnormal, ir.minimum(normal, 0x7C00))
    return ir.where(size > 0x7F800000, 0x7E00, finite) | (bits >> 16) & 0x8000
