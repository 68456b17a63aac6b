"""Weights of a few bits, quantised in blocks."""

from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ceil_div, ops

from ....algebra.packed import packed_matmul
from ... import tensors as t
from ...narrow import Narrow, packed, unpacked
from ...scope import Call
from ...table import microsoft

_FP4 = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_LEVELS = (*_FP4, *(-x for x in _FP4)), _NF4
"""What the sixteen codes of bitsandbytes' two types stand for."""


@microsoft("MatMulNBits")
def matmul(
    call: Call,
    a: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """Of the types that `accuracy_level` permits for `a`, only 8-bit integers are taken."""
    t.expect(not weight_prepacked, "its weights were rearranged for one GPU; export them plain")
    t.expect(a.shape[-1] == k and bits in (2, 4, 8), f"it takes {k} features, and weights of 2, 4 or 8 bits")
    blocks = ceil_div(k, block_size)
    if not codes.size:  # a projection that is left out
        return t.broadcast(bias or t.full((), 0, a.dtype), (*a.shape[:-1], n))
    codes, scales = t.reshape(codes, (n, -1)), t.reshape(scales, (n, blocks))
    if zeros:
        zeros = t.reshape(zeros, (n, -1))
        zeros = zeros if zeros.dtype.is_float else t.narrow(unpacked(zeros, bits), 1, 0, blocks)
    zeros, block = zeros or cc.constant(1 << bits - 1, DType.UINT8), block_size
    if groups:  # GPTQ's order: the features of a block are not neighbours
        groups, block = call.indices(t.narrow(groups, 0, 0, k), blocks), 1
        scales, zeros = (ops.gather(x, groups, axis=1) if x.rank else x for x in (scales, zeros))
    rounds = accuracy_level == 4 and not groups
    y = packed_matmul(a, codes, scales, zeros, bits=bits, block=block, rounds=rounds)
    return t.cast(y + t.widen(bias) if bias else y, a.dtype)


@microsoft("MatMulBnb4")
def matmul_bnb(
    call: Call,
    a: Value,
    codes: Value,
    scales: Value,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    transb: int = 1,
    training_mode: int = 0,
) -> Value:
    """The weights become floats. A byte holds its first code highest."""
    codes = t.reshape(t.flip(unpacked(t.reshape(codes, (-1, 1)), 4), 1), [-1])
    levels = ops.gather(cc.constant(_LEVELS[quant_type], DType.FLOAT32), codes, axis=0)
    levels = t.reshape(t.pad(levels, {0: (0, scales.size * block_size - codes.size)}), (-1, block_size))
    weights = t.narrow(t.reshape(levels * t.widen(t.reshape(scales, (-1, 1))), [-1]), 0, 0, n * k)
    return t.cast(t.matmul(a, t.cast(t.move(t.reshape(weights, (n, k)), 0, transb), a.dtype)), a.dtype)


@Narrow.rule("com.microsoft.GatherBlockQuantized")
@microsoft("GatherBlockQuantized")
def gather(
    n: Call,
    table: Value | Narrow,
    indices: Value,
    scales: Value,
    zeros: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are taken are unpacked. An index out of range gives zeros."""
    data, zeros, middle = n.plain(table), n.plain(zeros), 0
    axis, blocked = t.axes_of((gather_axis, quantize_axis), data.rank)
    extent, last = data.shape[axis], data.rank - 1
    indices = t.cast(indices, DType.INT64)
    indices = ops.where(ops.less(indices, 0), indices + extent, indices)
    inside = t.unsqueeze(t.between(indices, 0, extent - 1), *range(-(last - axis), 0))

    def taken(x: Value, at: Value = indices) -> Value:
        return ops.gather(x, at, axis=axis)

    if isinstance(table, Value):
        q, middle = unpacked(taken(data), bits), 1 << bits - 1
        zeros = zeros and t.narrow(unpacked(zeros, bits), -1, 0, scales.shape[-1])
    elif data.dtype.is_integer and axis < last and data.shape[last] % 2 == 0:
        least = table.limits[0]
        q = t.cast(unpacked(taken(packed(data - least, 4)), 4), DType.INT32) + least
    else:
        q = taken(data)

    def spread(x: Value) -> Value:
        x = t.cast(x, scales.dtype.accumulator)
        if axis == blocked:
            return taken(x, indices / (block_size or extent))
        at = blocked + (indices.rank - 1) * (blocked > axis)
        block = t.iota([q.shape[at]], 0, DType.INT32) / (block_size or q.shape[at])
        return ops.gather(taken(x), block, axis=at)

    y = (t.cast(q, scales.dtype.accumulator) - (spread(zeros) if zeros else middle)) * spread(scales)
    return t.cast(ops.where(inside, y, 0), scales.dtype)
