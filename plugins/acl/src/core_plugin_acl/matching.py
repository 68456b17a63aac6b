"""Reads a layer off the graph: a product or a pool, and as much after it as the library can fuse."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from . import layers
from .layers import Kind, Layer

_POINT = ops.Window.square(1)


class RefusedError(Exception):
    """Says why the library cannot have a node."""


@dataclass(frozen=True)
class Match:
    """`op(members[0].inputs[0], *constants)` can stand for the last of `members`."""

    op: cc.Op
    layer: Layer
    constants: tuple[Value, ...]
    members: tuple[Value, ...]


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusedError(reason)


class _Chain:
    """Walks from a value to its only reader, for as long as that is what is asked for."""

    def __init__(self, first: Value, sole_reader: Mapping[Value, Value]) -> None:
        self.members, self._sole_reader = [first], sole_reader

    def peek(self, op: cc.Op) -> Value | None:
        last = self.members[-1]
        reader = self._sole_reader.get(last)
        fits = reader and reader.op is op and reader.inputs[0] is last and reader.shape == last.shape
        return reader if fits else None

    def take(self, op: cc.Op, dtype: DType | None = None) -> bool:
        if (reader := self.peek(op)) and dtype in (None, reader.dtype):
            self.members.append(reader)
            return True
        return False

    def per_channel(self, op: cc.Op) -> Value | None:
        """Takes an op whose other operand is a constant for each channel, and gives that."""
        if (reader := self.peek(op)) and (operand := reader.inputs[1]).is_constant:
            if operand.size in (1, *operand.shape[-1:]):
                self.members.append(reader)
                return ops.reshape(operand, shape=[operand.size])
        return None

    def number(self, op: cc.Op) -> float | None:
        """Takes an op whose other operand is one finite number, and gives that."""
        reader = self.peek(op)
        number = cc.scalar(reader.inputs[1]) if reader else None
        if reader is None or number is None or not math.isfinite(number):
            return None
        self.members.append(reader)
        return number

    def bounds(self) -> tuple[float, float]:
        low = 0.0 if self.take(ops.relu) else self.number(ops.maximum)
        high = self.number(ops.minimum)
        if low is not None and high is not None and high < low:
            self.members.pop()
            high = None
        return -math.inf if low is None else low, math.inf if high is None else high


def match(value: Value, sole_reader: Mapping[Value, Value]) -> Match:
    """The layer that begins at `value`. Raises `RefusedError` if there is none."""
    if value.op not in (ops.conv, ops.matmul, ops.pool, ops.reduce):
        raise RefusedError("only convolution, fully connected and pooling layers go to the library")
    x, chain = value.inputs[0], _Chain(value, sole_reader)
    _require(x.dtype in layers.TYPES, f"layers go to the library in fp32 or 8 bits, not {x.dtype}")
    _require(0 < max(x.nbytes, value.nbytes) < 1 << 31 and x.size, "a tensor is empty or over 2 GB")
    if value.op in (ops.pool, ops.reduce):
        return Match(layers.POOL, _pool(value, chain), (), tuple(chain.members))
    _require(value.inputs[1].is_constant, "the weights are not constant")
    layer, weights = _conv(value) if value.op is ops.conv else _dense(value)
    if x.dtype.is_float:
        _require(weights.dtype is x.dtype, f"the weights are {weights.dtype}")
        _require(not value.attrs.get("fill"), "the padding is not zero")
        bias = ops.broadcast(chain.per_channel(ops.add) or cc.constant([0.0]), shape=[layer.filters])
        constants: tuple[Value, ...] = weights, bias, cc.constant([1.0])
        if layer.filters % 4 == 0:  # past the last whole vector, the library's activations lose NaN
            layer = replace(layer, bounds=chain.bounds())
    else:
        layer, constants = _quantised(value, chain, layer, weights)
    conv = layers.DEPTHWISE if layer.kind is Kind.DEPTHWISE else layers.CONV
    return Match(conv if value.op is ops.conv else layers.DENSE, layer, constants, tuple(chain.members))


def _planar(x: Value, window: ops.Window) -> tuple[cc.Shape, ops.Window]:
    """An image and its window, in two dimensions."""
    _require(x.rank in (3, 4), "its window has neither one dimension nor two")
    _require(min(map(min, window.pads)) >= 0, "the padding is negative")
    for pads, span in zip(window.pads, window.spans, strict=True):
        _require(max(pads) < span, "a window lies wholly in the padding")
    if x.rank == 4:
        return x.shape, window
    flat = (1, *window.size), (1, *window.strides), ((0, 0), *window.pads), (1, *window.dilations)
    return (x.shape[0], 1, *x.shape[1:]), ops.Window(*flat)


def _conv(value: Value) -> tuple[Layer, Value]:
    (x, weights), groups = value.inputs, value.attrs["groups"]
    image, window = _planar(x, value.attrs["window"])
    weights = ops.reshape(weights, shape=(*window.size, *weights.shape[-2:]))
    if 1 < groups == image[3]:
        layer, axes = Layer(Kind.DEPTHWISE, image, value.shape[-1], window), (2, 0, 1, 3)
    else:
        layer, axes = Layer(Kind.CONV, image, value.shape[-1], window), (3, 0, 1, 2)
    return replace(layer, groups=groups), ops.transpose(weights, axes=axes)


def _dense(value: Value) -> tuple[Layer, Value]:
    x, weights = value.inputs
    depth, filters = weights.shape[-2:]
    _require(weights.size == depth * filters, "the weights differ along the batch")
    rows = ops.transpose(ops.reshape(weights, shape=(depth, 1, 1, filters)), axes=(3, 1, 2, 0))
    return Layer(Kind.DENSE, (x.size // depth, 1, 1, depth), filters, _POINT), rows


def _pool(value: Value, chain: _Chain) -> Layer:
    x, kind = value.inputs[0], value.attrs["kind"]
    if value.op is ops.reduce:
        spatial = x.rank == 4 and tuple(value.attrs["axes"]) == (1, 2) and kind in ("max", "sum")
        _require(spatial, "it does not pool an image")
    image, window = _planar(x, value.attrs.get("window") or replace(_POINT, size=x.shape[1:3]))
    _require(set(window.dilations) == {1}, "the library has no dilated pooling")
    layer = Layer(Kind.MAX_POOL, image, image[3], window, x.dtype)
    if kind == "max":
        return layer
    for op in (ops.mul, ops.div):
        if x.dtype.is_float and (reader := chain.peek(op)) and reader.inputs[1].is_constant:
            factors = np.broadcast_to(reader.inputs[1].array(), value.shape).reshape(layer.result)
            for average in (Kind.AVERAGE_POOL, Kind.AVERAGE_POOL_INSIDE):
                shares = layers.shares(replace(layer, kind=average))[..., None]
                if np.allclose(factors, shares if op is ops.mul else 1 / shares, rtol=1e-6, atol=0):
                    chain.take(op)
                    return replace(layer, kind=average)
    raise RefusedError("its sums do not become an average in fp32")


def _quantised(value: Value, chain: _Chain, layer: Layer, weights: Value) -> tuple[Layer, tuple[Value, ...]]:
    """cast(clamp(rint(float(relu(sum - offset + bias)) * scale) + zero)), some of it optional."""
    dtype, fill = value.inputs[0].dtype, int(value.attrs.get("fill", 0))
    _require(weights.dtype in layers.TYPES[1:], f"the weights are {weights.dtype}")
    _require(dtype.limits[0] <= fill <= dtype.limits[1], f"the padding is not a {dtype}")
    w_zero = _weights_zero(value, chain)
    bias = np.zeros(layer.filters, np.int64)
    while addend := chain.per_channel(ops.add):
        bias = bias + addend.array()
    rectified = chain.take(ops.relu)
    scale = chain.per_channel(ops.mul) if chain.take(ops.cast, DType.FLOAT32) else None
    rounded = chain.take(ops.rint)
    zero, (low, high) = chain.number(ops.add) or 0, chain.bounds()
    least, greatest = dtype.limits
    saturated = least <= min(low, zero) and max(high, zero) <= greatest
    if not (scale and rounded and saturated and chain.take(ops.cast, dtype)):
        raise RefusedError(f"its sums are not requantised to {dtype} by constant scales")
    _require(low % 1 == high % 1 == zero % 1 == 0, "its zero point or its bounds are not whole")
    low = min(max(low, zero), high) if rectified else low
    factors = scale.array()[: 1 if np.ptp(scale.array()) == 0 else None]
    _require(((factors > 0) & (factors < 1)).all(), "it requantises by a factor not between 0 and 1")

    # The library subtracts the zero points first, so its padding is `fill` and its bias has less to do.
    centred = weights.array().astype(np.int16) - w_zero
    others = (0, 1, 2) if layer.kind is Kind.DEPTHWISE else (1, 2, 3)
    bias = bias + fill * centred.sum(others, dtype=np.int64)
    _require(np.abs(bias).max() < 1 << 30, "its bias is too large")
    if len(factors) > 1:
        _require(-128 <= centred.min() <= centred.max() < 128, "its weights are not symmetric")
        kind = Kind.CONV if layer.kind is Kind.DENSE else layer.kind
        layer, w_zero = replace(layer, kind=kind, weights=DType.INT8), 0
    else:  # the weights take the input's sign
        layer = replace(layer, weights=dtype)
        w_zero += int(least - weights.dtype.limits[0])
    zeros, bounds = (fill, w_zero, int(zero)), (low - zero, high - zero)
    layer = replace(layer, dtype=dtype, zeros=zeros, scales=len(factors), bounds=bounds)
    # Under the least factor, every sum rounds to within a step of zero, and a shift would overflow.
    arrays = (centred + w_zero).astype(layer.weights.numpy), bias.astype(np.int32), factors.clip(2.0**-31)
    return layer, tuple(map(cc.constant, arrays))


def _weights_zero(value: Value, chain: _Chain) -> int:
    """Takes `value - zero * (the sum of the inputs under each window)`, and gives that zero."""
    reader = chain.peek(ops.sub)
    if not reader or (offset := reader.inputs[1]).op is not ops.mul:
        return 0
    (sums, factor), (x, weights) = offset.inputs, value.inputs
    if value.op is ops.conv:
        alike = sums.op is ops.conv and sums.inputs[0] is x and sums.attrs == value.attrs
        alike = alike and sums.inputs[1].is_constant and bool((sums.inputs[1].array() == 1).all())
    else:
        alike = sums.op is ops.reduce and sums.attrs == {"kind": "sum", "axes": (x.rank - 1,)}
        alike = alike and sums.inputs[0].op is ops.cast and sums.inputs[0].inputs[0] is x
    zero, (least, greatest) = cc.scalar(factor), weights.dtype.limits
    if not alike or zero is None or not least <= zero <= greatest:
        return 0
    chain.take(ops.sub)
    return int(zero)
