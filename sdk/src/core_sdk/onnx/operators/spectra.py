"""Fourier transforms, as products with a constant matrix."""

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops

from .. import tensors as t
from ..protos import dtype_of
from ..scope import Call
from ..table import operator

_LONGEST = 8192


def _transform(x: Value, length: int, inverse: int, onesided: int) -> Value:
    """Of [..., samples, 1 or 2], cut or padded to `length`."""
    t.expect(0 < length <= _LONGEST, f"a transform has 1 to {_LONGEST} points, not {length}")
    half = length // 2 + 1
    given = min(x.shape[-2], half if inverse and onesided else length)
    wanted = half if onesided and not inverse else length
    turns = np.outer(np.arange(given), np.arange(wanted)) % length / length
    factors = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if onesided and not inverse:
        # Exporters spell atan2 so that an imaginary part of exactly 0 gives -pi, where frameworks give pi.
        # So the frequencies that are real are turned that way, by far less than a rounding.
        real = 2 * np.arange(wanted) % length == 0
        factors[:, real] = factors[:, real].real * (1 - 1j * float(np.finfo(x.dtype.numpy).eps) ** 2)
    matrix = np.stack([factors, factors * 1j][: x.shape[-1]], 1)
    matrix = np.stack([matrix.real, matrix.imag], -1)
    if inverse and onesided:  # each frequency stands for its mirror image too
        matrix = matrix[..., :1] * np.where(2 * np.arange(given) % length, 2, 1)[:, None, None, None]
    rows = t.merge(t.narrow(x, -2, 0, given), x.rank - 2, x.rank)
    y = t.matmul(rows, cc.constant(matrix.reshape(rows.shape[-1], -1), x.dtype))
    return t.reshape(y, (*x.shape[:-2], *matrix.shape[-2:]))


@operator("DFT", wide=True)
def dft(
    n: Call,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    along = t.axis_of(-2 if axis is None else n.number(axis), x.rank)
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    points = n.number(length) if length else natural
    return t.move(_transform(t.move(x, along, -2), points, inverse, onesided), -2, along)


@operator("STFT", wide=True)
def stft(
    n: Call, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    size = window.size if window else n.number(length) if length else x.shape[1]
    hop = n.number(step)
    t.expect(hop > 0, f"the frame step is {hop}, and must be positive")
    shape = cc.greatest((x.shape[1] - size) // hop + 1, 0), size
    places = t.iota(shape, 0) * hop + t.iota(shape, 1)
    frames = ops.gather(x if x.rank == 3 else t.unsqueeze(x, 2), places, axis=1)
    return _transform(frames * t.unsqueeze(window, 1) if window else frames, size, 0, onesided)


@operator("MelWeightMatrix")
def mel_weight_matrix(n: Call, *inputs: Value, output_datatype: int) -> Value:
    bands, length, rate, *hertz = map(n.number, inputs)
    lowest, highest = np.log1p(np.array(hertz) / 700)
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(mels) // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slope = (bins - centre) / np.maximum(np.where(bins < centre, centre - left, right - centre), 1)
    return cc.constant(np.maximum(1 - np.abs(slope), 0), dtype_of(output_datatype))
