"""Random numbers, as a function of the run's seed, the node and the element's position.

The generator is Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy
as 1, 2, 3"). It needs only 32-bit sums, shifts and exclusive ors, so every target draws the same bits.
"""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

import core_compiler as cc
from core_compiler import DType, Value, ir, ops

from .. import tensors as t
from ..protos import dtype_of
from ..scope import Call
from ..table import operator

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _threefry(*inputs: ir.Tensor, word: int) -> cc.Compute:
    def element(*index: ir.Expr) -> ir.Expr:
        first, second, a, b = (x[ops.broadcast_index(index, x.shape)] for x in inputs)
        keys = first, second, first ^ second ^ 0x1BD1_1BDA
        a, b = a + first, b + second
        for turn in range(1, 6):
            for bits in _ROTATIONS[(turn - 1) % 2]:
                a = a + b
                b = (b << bits | b >> 32 - bits) ^ a
            a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn
        return (a, b)[word]

    return cc.Compute(inputs[2].shape, element)


threefry = cc.Op("threefry", _threefry, cc.Role.ELEMENTWISE)
"""One `word` of the block for a key and a counter, each of two uint32."""


def _words(key: Value, shape: Sequence[int], stream: int, seed: float | None) -> list[Value]:
    """Two random words for each element. A node's own `seed` replaces the half that is drawn by chance."""
    chance, run = (t.cast(half, DType.UINT32) for half in (ops.shift_right(key, 32), key))
    if seed is not None:
        chance, stream = cc.constant(np.float32(seed).view(np.uint32)), 0
    position = t.full((), 0, DType.UINT32)
    for axis, extent in enumerate(shape):
        position = position * extent + t.iota(shape, axis, DType.UINT32)
    return [threefry(chance, run, position, stream, word=word) for word in range(2)]


def _uniform(words: Sequence[Value], dtype: DType) -> Value:
    """From 0 up to, but not including, 1."""
    real = dtype.accumulator
    coarse = t.cast(t.cast(ops.shift_right(words[0], 8), DType.INT32), real) * 2.0**-24
    if real is DType.FLOAT32:
        return coarse
    return coarse + t.cast(ops.shift_right(words[1], 3), real) * 2.0**-53


def _result(like: Value | None, shape: Sequence[int], code: int) -> tuple[Sequence[int], DType]:
    dtype = like.dtype if like and not code else dtype_of(code or TensorProto.FLOAT)
    t.expect(dtype.is_float, f"it draws floats, not {dtype}")
    return like.shape if like else shape, dtype


@operator("core.Stir")
def stir(n: Call, key: Value, *, stream: int) -> Value:
    """A step of Knuth's 64-bit congruential generator, with an odd increment for each stream."""
    increment = (2 * stream + 1) * 0x9E37_79B9_7F4A_7C15 % 2**64
    return key * np.uint64(6_364_136_223_846_793_005) + np.uint64(increment)


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(
    n: Call,
    key: Value,
    like: Value | None = None,
    *,
    low: float,
    high: float,
    stream: int,
    seed: float | None = None,
    shape: Sequence[int] = (),
    dtype: int = 0,
) -> Value:
    shape, real = _result(like, shape, dtype)
    unit = _uniform(_words(key, shape, stream, seed), real)
    y = t.cast(unit * high + (1 - unit) * low, real)
    least, greatest = np.array([low, high]).astype(real.numpy)
    return t.clip(y, least, np.nextafter(greatest, least)) if low <= high else y


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    n: Call,
    key: Value,
    like: Value | None = None,
    *,
    mean: float,
    scale: float,
    stream: int,
    seed: float | None = None,
    shape: Sequence[int] = (),
    dtype: int = 0,
) -> Value:
    """By the Box-Muller transform."""
    shape, real = _result(like, shape, dtype)
    halves = (t.cast(ops.shift_right(x, 1), DType.INT32) for x in _words(key, shape, stream, seed))
    area, turn = ((t.cast(x, real.accumulator) + 0.5) * 2.0**-31 for x in halves)
    radius = ops.sqrt(ops.absolute(ops.log(area)) * 2)
    return t.cast(radius * ops.cos((turn - 0.5) * math.tau) * scale + mean, real)


@operator("Bernoulli")
def bernoulli(
    n: Call, key: Value, odds: Value, *, stream: int, seed: float | None = None, dtype: int = 0
) -> Value:
    drawn = ops.less(_uniform(_words(key, odds.shape, stream, seed), odds.dtype), t.widen(odds))
    return t.cast(drawn, dtype_of(dtype) if dtype else odds.dtype)


@operator("Multinomial")
def multinomial(
    n: Call,
    key: Value,
    logits: Value,
    *,
    sample_size: int,
    dtype: int,
    stream: int,
    seed: float | None = None,
) -> Value:
    (batch, classes), logits = logits.shape, t.widen(logits)
    weights = ops.exp(logits - t.reduce(logits, "max", 1))
    ends = t.unsqueeze(ops.scan(weights, kind="sum", axis=1), 1)
    unit = _uniform(_words(key, (batch, sample_size, 1), stream, seed), logits.dtype)
    passed = ops.less_equal(ends, unit * t.narrow(ends, 2, classes - 1, classes))
    return t.squeeze(t.reduce(t.cast(passed, dtype_of(dtype)), "sum", 2), 2)
