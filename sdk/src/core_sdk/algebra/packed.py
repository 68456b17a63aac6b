"""Products with weights of a few bits, which stay packed in memory."""

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Expr, Tensor


def code_at(codes: Tensor, row: Expr, position: Expr, bits: int) -> Expr:
    """The int32 at a `position` along a row of bytes, each of which holds its first code lowest."""
    each = 8 // bits
    shift = (position % each * bits).cast(DType.INT32)
    return codes[row, position // each].cast(DType.INT32) >> shift & (1 << bits) - 1


def steps_of(peak: Expr) -> tuple[Expr, Expr]:
    """The step that makes 127 of a block's greatest magnitude, and one over it."""
    peak = ir.maximum(peak, 1e-30)
    return peak / 127, 127 / peak


def _rounded(a: Tensor, block: int) -> Tensor:
    (*outer, depth), real = a.shape, a.dtype.accumulator

    def magnitude(*index: Expr) -> Expr:
        r = index[-2] * block + index[-1]
        return ir.unary("fabs", ir.guard(r < depth, a[(*index[:-2], r)]).cast(real))

    peaks = cc.Compute((*outer, ceil_div(depth, block)), magnitude, cc.Reduction("max", (block,)))

    def element(*index: Expr) -> Expr:
        step, inverse = steps_of(peaks[(*index[:-1], index[-1] // block)])
        return ir.unary("rint", a[index].cast(real) * inverse) * step

    return cc.Compute(a.shape, element).stage.live


@cc.op
def packed_matmul(
    a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, *, bits: int, block: int, rounds: bool = False
) -> cc.Compute:
    """[..., K] times the transpose of the [N, K] weights (code - zero) * scale.

    `codes` is uint8 [N, at least K * bits / 8]. Each `block` of codes along K has one of the [N, blocks]
    `scales`, and one of the `zeros`, which broadcast to those. If it `rounds`, each block of `a` is first
    rounded to 8 bits.
    """
    (*outer, depth), columns = a.shape, codes.shape[0]
    if bits not in (2, 4, 8) or block < 1 or codes.dtype is not DType.UINT8 or not a.dtype.is_float:
        raise cc.ModelError("it takes floats, and bytes that hold blocks of 2, 4 or 8 bits each")
    blocks = (columns, ceil_div(depth, block))
    if codes.shape[1] * 8 < depth * bits or scales.shape != blocks or zeros.shape not in ((), blocks):
        raise cc.ModelError("the codes, scales and zero points do not fit the depth")
    real, a = a.dtype.accumulator, _rounded(a, block) if rounds else a

    def term(*index: Expr) -> Expr:
        *row, column, r = index
        zero, scale = (
            x[ops.broadcast_index((column, r // block), x.shape)].cast(real) for x in (zeros, scales)
        )
        return a[(*row, r)].cast(real) * ((code_at(codes, column, r, bits).cast(real) - zero) * scale)

    return cc.Compute((*outer, columns), term, cc.Reduction("sum", (depth,)))
