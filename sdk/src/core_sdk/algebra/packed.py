"""Products with weights of a few bits, which stay packed in memory."""

import core_compiler as cc
from core_compiler import DType, ceil_div, ops
from core_compiler.ir import Expr, Tensor


def code_at(codes: Tensor, row: Expr, position: Expr, bits: int) -> Expr:
    """The int32 at a `position` along a row of bytes, each of which holds its first code lowest."""
    each = 8 // bits
    shift = (position % each * bits).cast(DType.INT32)
    return codes[row, position // each].cast(DType.INT32) >> shift & (1 << bits) - 1


@cc.op
def packed_matmul(
    a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, *, bits: int, block: int
) -> cc.Compute:
    """[..., K] times the transpose of the [N, K] weights (code - zero) * scale.

    `codes` is uint8 [N, at least K * bits / 8]. Each `block` of codes along K has one of the [N, blocks]
    `scales`, and one of the `zeros`, which broadcast to those.
    """
    (*outer, depth), columns = a.shape, codes.shape[0]
    if bits not in (2, 4, 8) or block < 1 or codes.dtype is not DType.UINT8 or not a.dtype.is_float:
        raise cc.ModelError("it takes floats, and bytes that hold blocks of 2, 4 or 8 bits each")
    blocks = (columns, ceil_div(depth, block))
    if codes.shape[1] * 8 < depth * bits or scales.shape != blocks or zeros.shape not in ((), blocks):
        raise cc.ModelError("the codes, scales and zero points do not fit the depth")
    real = a.dtype.accumulator

    def term(*index: Expr) -> Expr:
        *row, column, r = index
        zero, scale = (
            x[ops.broadcast_index((column, r // block), x.shape)].cast(real) for x in (zeros, scales)
        )
        return a[(*row, r)].cast(real) * ((code_at(codes, column, r, bits).cast(real) - zero) * scale)

    return cc.Compute((*outer, columns), term, cc.Reduction("sum", (depth,)))
