"""Matrix products."""

from core_compiler import DType, Value

from .. import tensors as t
from ..scope import Call
from ..table import operator


@operator("MatMul")
def matmul(n: Call, a: Value, b: Value) -> Value:
    return t.cast(t.matmul(a, b), a.dtype)


@operator("Gemm")
def gemm(
    n: Call,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transa: int,
    transb: int,
) -> Value:
    t.expect(a.rank == b.rank == 2, "it takes two matrices")
    y = t.matmul(t.move(a, 0, transa), t.move(b, 0, transb))
    if y.dtype.is_integer and (alpha % 1 or beta % 1):
        y = t.cast(y, DType.FLOAT64)
    y = y * alpha if alpha != 1 else y
    if c and beta:
        y = y + (t.cast(c, y.dtype) * beta if beta != 1 else t.cast(c, y.dtype))
    return t.cast(y, a.dtype)
