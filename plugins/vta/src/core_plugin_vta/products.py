"""What VTA takes: 8-bit products, whose sums it stores a byte at a time for the host to join.

A store keeps only the low byte of each sum. The ALU could shift a sum into range, but requantising
also needs a multiplier, which VTA's FPGA design lacks. In parts the sums are exact.
"""

from __future__ import annotations

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ir, ops
from core_sdk import npu

STORE = ir.Instruction("store", lambda to, sums: sums.astype(to.dtype))
SHIFT = ir.Instruction("shift", lambda sums, bits: sums >> bits, updates=True)


def _parts(x: ir.Tensor, weights: ir.Tensor, *, product: npu.Product, count: int) -> cc.Compute:
    """The first `count` bytes of each sum, from the lowest, along a new first axis."""
    sums = product.sums(x, weights)
    return cc.Compute(
        (count, *sums.shape), lambda part, *i: (sums[i] >> (part * 8).cast(DType.INT32)).cast(DType.UINT8)
    )


PARTS = cc.Op("vta_product", _parts, cc.Role.OPAQUE)


def _drain(k: ir.Builder, w: cc.Workload, to: ir.View, sums: ir.View, first: ir.Expr) -> None:
    count = w.attrs["count"]
    for part in range(count):
        if part:
            k.issue(SHIFT, sums, bits=8)
        npu.transfer(k, w.target.machine, to.moved(part * w.output.size // count), sums, STORE)


SCHEDULE = npu.tiled("product.vta", _drain)


def _joined(x: Value, weights: Value, *, product: npu.Product) -> Value:
    """The weights bound the sums, so that most layers need three bytes and not four."""
    reach = 128 * int(np.abs(weights.array(), dtype=np.int16).sum((0, 1, 2), np.int64).max())
    count = min(reach.bit_length() // 8 + 1, 4)
    parts = PARTS(x, weights, product=product, count=count)

    def part(number: int) -> Value:
        plane = ops.strided_slice(
            parts, starts=(number, 0, 0, 0, 0), steps=(1,) * 5, shape=(1, *product.result)
        )
        signed = ops.bitcast(plane, dtype=DType.INT8) if number == count - 1 else plane
        return ops.mul(ops.cast(signed, dtype=DType.INT32), 256**number)

    return ops.reshape(sum(map(part, range(1, count)), part(0)), shape=product.result)


def take(offer: cc.Offer) -> Value:
    return npu.take_product(offer, _joined)
