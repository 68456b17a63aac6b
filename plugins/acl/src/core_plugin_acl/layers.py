"""A layer as the library is told of it, and as an op with a definition like any other."""

from __future__ import annotations

import math
import struct
from dataclasses import astuple, dataclass
from enum import IntEnum

import numpy as np

import core_compiler as cc
from core_compiler import DType, ir, ops
from core_compiler.ir import Expr, Tensor

TYPES = (DType.FLOAT32, DType.UINT8, DType.INT8)


class Kind(IntEnum):
    CONV = 0
    DEPTHWISE = 1
    DENSE = 2
    MAX_POOL = 3
    AVERAGE_POOL = 4
    AVERAGE_POOL_INSIDE = 5
    """The padding does not count among a window's elements."""


@dataclass(frozen=True)
class Layer:
    """Images are [batch, height, width, channels]; the rows of a dense layer are its batch.

    Weights are [filters, height, width, channels], or if depthwise [1, height, width, filters].
    In 8 bits, `zeros` belong to the input, the weights and the output, and the sum is multiplied
    by one of `scales` factors. The result is clamped to `bounds`, before its zero is added.
    """

    kind: Kind
    image: cc.Shape
    filters: int
    window: ops.Window
    dtype: DType = DType.FLOAT32
    weights: DType = DType.FLOAT32
    zeros: tuple[int, int, int] = (0, 0, 0)
    scales: int = 0
    groups: int = 1
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def result(self) -> cc.Shape:
        return (self.image[0], *self.window.output(self.image[1:3]), self.filters)

    def words(self, threads: int = 0) -> cc.Array:
        """The `Layer` of bridge.cpp."""
        size, strides, pads, dilations = astuple(self.window)
        types = TYPES.index(self.dtype), TYPES.index(self.weights)
        numbers = [self.kind, *types, *self.image, *self.result]
        numbers += [*size, *strides, *pads[0], *pads[1], *dilations]
        numbers += [*self.zeros, self.scales, self.groups, threads]
        return np.frombuffer(struct.pack(f"<{len(numbers)}i2f", *numbers, *self.bounds), "<i4")


def _weighted(
    x: Tensor, w: Tensor, bias: Tensor, scale: Tensor, *, layer: Layer, shape: cc.Shape
) -> cc.Compute:
    x_zero, w_zero, zero = layer.zeros
    wide, depthwise = layer.dtype.accumulator, layer.kind is Kind.DEPTHWISE
    image = ops.reshape.define(x, shape=layer.image)
    centred = cc.Compute(layer.image, lambda *i: image[i].cast(wide) - x_zero)
    weights = cc.Compute(
        (*layer.window.size, w.shape[0 if depthwise else 3], layer.filters),
        lambda y, x, c, f: (w[c, y, x, f] if depthwise else w[f, y, x, c]).cast(wide) - w_zero,
    )
    total = ops.conv.define(centred, weights, window=layer.window, groups=layer.groups)

    def finish(*i: Expr) -> Expr:
        value = total[i] + bias[i[3]]
        if layer.scales:
            value = ir.unary("rint", value.cast(DType.FLOAT32) * scale[i[3] % layer.scales])
        value = ir.minimum(ir.maximum(value, layer.bounds[0]), layer.bounds[1])
        return (value + zero).cast(layer.dtype) if layer.scales else value

    return _shaped(cc.Compute(layer.result, finish), shape)


def _pooled(x: Tensor, *, layer: Layer, shape: cc.Shape) -> cc.Compute:
    image = ops.reshape.define(x, shape=layer.image)
    if layer.kind is Kind.MAX_POOL:
        return _shaped(ops.pool.define(image, window=layer.window, kind="max"), shape)
    pooled = ops.pool.define(image, window=layer.window, kind="sum")
    table = cc.Table(shares(layer), layer.dtype)
    return _shaped(cc.Compute(layer.result, lambda *i: pooled[i] * table[i[1:3]]), shape)


def _shaped(tensor: Tensor, shape: cc.Shape) -> cc.Compute:
    shaped = ops.reshape.define(tensor, shape=shape)
    assert isinstance(shaped, cc.Compute)
    return shaped


def shares(layer: Layer) -> cc.Array:
    """For each place of an average pool, the weight of one element."""
    window, counts = layer.window, []
    for axis, extent in enumerate(layer.image[1:3]):
        starts = np.arange(layer.result[1 + axis]) * window.strides[axis] - window.pads[axis][0]
        stops = starts + window.size[axis]
        if layer.kind is Kind.AVERAGE_POOL_INSIDE:
            starts, stops = starts.clip(0), stops.clip(max=extent)
        counts.append(stops - starts)
    return np.asarray(1 / np.outer(*counts).clip(1))


CONV = cc.Op("acl_conv", _weighted, cc.Role.OPAQUE)
DEPTHWISE = cc.Op("acl_depthwise", _weighted, cc.Role.OPAQUE)
DENSE = cc.Op("acl_dense", _weighted, cc.Role.OPAQUE)
POOL = cc.Op("acl_pool", _pooled, cc.Role.OPAQUE)
