"""Operations that C lacks or leaves undefined, stated with ones that it has."""

from core_compiler import DType, ir
from core_compiler.ir import Expr

from ..algebra import vectormath
from .dialect import Dialect


def lowered(x: ir.Apply, dialect: Dialect) -> Expr | None:
    """An equal expression that is simpler to print, or None if `x` can be printed as it is."""
    a, b = x.args[0], x.args[-1]
    match x.op:
        case "cast" if a.dtype is DType.BOOL:
            return ir.where(a, ir.const(1, x.dtype), 0)
        case "cast" if a.dtype.is_half and not dialect.has(a.dtype):
            return vectormath.from_half(a)
        case "cast" if x.dtype.is_half and not dialect.has(x.dtype):
            return vectormath.to_half(a, x.dtype)
        case "lt" | "le" if a.dtype is DType.BOOL:
            return ~a & b if x.op == "lt" else ~a | b
        case "eq" | "ne" if a.dtype is DType.FLOAT32 and not dialect.compares_nan:
            if a is b:
                is_nan = ir.bitcast(a, "uint32") & 0x7FFF_FFFF > 0x7F80_0000
                return is_nan if x.op == "ne" else ~is_nan
            return ~a.eq(b) if x.op == "ne" else None
        case "rem" if x.dtype.is_signed and min(a.lo, b.lo) < 0 and not dialect.signed_remainder:
            return a - ir.binary("div", a, b) * b
        case "min" | "max":
            return ir.where(a < b if x.op == "min" else b < a, a, b)
        case "div" | "rem" if x.dtype.is_signed and a.lo == x.dtype.limits[0] and b.lo < 0 <= b.hi + 1:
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
