"""Hands the products that the library can do to it. The others stay as generated code."""

import core_compiler as cc
from core_compiler import ir, ops

# It means what matmul means. Nothing fuses with an opaque op, so its operands are plain buffers.
GEMM = cc.Op("{{ cookiecutter.name }}_gemm", ops.matmul.define, cc.Role.OPAQUE)

ROWS = 16  # for each call; the calls run in parallel


def take(offer: cc.Offer) -> cc.Value | str:
    """Is asked about each op. A reason leaves it to generated code, and shows in `sdk explain`."""
    value = offer.value
    if value.op is not ops.matmul:
        return "the library has only products"
    a, b = value.inputs
    if a.dtype != "float32" or b.dtype != "float32" or b.rank != 2:
        return "the library multiplies float32 by one matrix"
    rows = ops.reshape(a, shape=(a.size // b.shape[0], b.shape[0]))
    return ops.reshape(GEMM(rows, b), shape=value.shape)


def _meaning(a: cc.Array, b: cc.Array, c: cc.Array, m: int, n: int, k: int) -> None:
    """What the interpreter runs in the library's place. `sdk test` checks that the two agree."""
    c[: m * n] = (a[: m * k].reshape(m, k) @ b[: k * n].reshape(k, n)).ravel()


SGEMM = ir.Intrinsic(
    name="vendor_sgemm",
    key="{{ cookiecutter.name }}",
    params=("float32*", "float32*", "float32*", "int64", "int64", "int64"),
    result=None,
    emit={"c": "vendor_sgemm($0, $1, $2, $3, $4, $5)"},
    declare={"c": '#include "vendor.h"'},
    meaning=_meaning,
)


@cc.schedule("matmul.{{ cookiecutter.name }}")
def matmul(k: ir.Builder, w: cc.Workload) -> None:
    a, b = w.inputs
    assert isinstance(a, ir.Buffer) and isinstance(b, ir.Buffer)
    (height, depth), width = a.shape, b.shape[1]
    for (tile,) in k.parallel(cc.ceil_div(height, ROWS)):
        for row, rows in k.tile(tile, height, ROWS):
            pointers = a.address((row, 0)), b.address(), w.output.address((row, 0))
            k.call(SGEMM, *pointers, rows, width, depth)
