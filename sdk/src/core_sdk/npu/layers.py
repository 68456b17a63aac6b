"""Reads a whole layer off the graph: a product, with its bias, requantisation and activation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

import core_compiler as cc
from core_compiler import Array, DType, Value, ops

BYTES = (DType.UINT8, DType.INT8)


class Chain:
    """Extends an offer along the ops after it, for as long as they are the ones asked for."""

    def __init__(self, offer: cc.Offer) -> None:
        self.offer = offer

    def peek(self, op: cc.Op) -> Value | None:
        """The next op, if it is this one and reads the chain first. Reshapes on the way are taken."""
        while self.offer.next and self.offer.next.op is ops.reshape:
            self.offer.extend()
        last, reader = self.offer.members[-1], self.offer.next
        fits = reader and reader.op is op and reader.inputs[0] is last and reader.shape == last.shape
        return reader if fits else None

    def take(self, op: cc.Op, *dtypes: DType) -> Value | None:
        reader = self.peek(op)
        return self.offer.extend() if reader and (not dtypes or reader.dtype in dtypes) else None

    def per_channel(self, op: cc.Op) -> Array | None:
        """Takes an op whose other operand is a constant for each channel, and gives that."""
        if (reader := self.peek(op)) and (operand := reader.inputs[1]).is_constant:
            channels = self.offer.value.shape[-1]
            last = (n for n, m in zip(operand.shape[::-1], reader.shape[::-1], strict=False) if m > 1)
            if operand.size == 1 or operand.size == next(last) == channels:
                self.offer.extend()
                return np.broadcast_to(operand.array().ravel(), channels)
        return None

    def number(self, op: cc.Op, least: float = -math.inf) -> float | None:
        """Takes an op whose other operand is one finite number, above `least`, and gives that."""
        reader = self.peek(op)
        number = cc.scalar(reader.inputs[1]) if reader else None
        if number is None or not least < number < math.inf:
            return None
        self.offer.extend()
        return number

    def bounds(self, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
        """Takes any ReLU and clips, and gives what they make of these bounds."""
        while True:
            if (limit := 0 if self.take(ops.relu) else self.number(ops.maximum)) is not None:
                low, high = max(low, limit), max(high, limit)
            elif (limit := self.number(ops.minimum)) is not None:
                low, high = min(low, limit), min(high, limit)
            else:
                return low, high


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution in two dimensions, as which a product is one row of pixels. Its result is

        clamp(rint((sum((x - input_zero) * (weights - weights_zero)) + bias) * scale) + output_zero, bounds)

    or, without a `scale`, the biased sum within the bounds. The padding holds `input_zero`.
    """

    x: Value
    image: cc.Shape
    """How to read `x`: [batch, height, width, channels]."""
    weights: Value
    """A constant: [height, width, channels / groups, filters]."""
    window: ops.Window
    groups: int
    shape: cc.Shape
    dtype: DType
    """With `shape`, those of the result."""
    bias: Array
    scale: Array | None = None
    """For each filter, the input's scale times the weights' over the output's."""
    input_zero: int = 0
    weights_zero: int = 0
    output_zero: int = 0
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def filters(self) -> int:
        return self.weights.shape[3]

    @property
    def offset(self) -> Array:
        """The bias for hardware that does not subtract `input_zero`."""
        if not self.input_zero:
            return self.bias
        sums = self.weights.array().sum((0, 1, 2), np.int64)
        sums -= self.weights_zero * math.prod(self.weights.shape[:3])
        return np.asarray(self.bias - self.input_zero * sums)

    @classmethod
    def product(cls, offer: cc.Offer) -> Layer:
        """The offered product alone. Refuses the offer if it is none, or has no constant weights."""
        value = offer.value
        offer.require(value.op in (ops.conv, ops.matmul), "it is neither a convolution nor a matrix product")
        x, weights = value.inputs
        offer.require(weights.is_constant, "the weights are not constant")
        depth, filters = weights.shape[-2:]
        if value.op is ops.conv:
            image, window = planar(offer, value.attrs["window"])
        else:
            offer.require(weights.size == depth * filters, "the weights differ along the batch")
            image, window = (1, 1, x.size // depth, depth), ops.Window.square(1)
        weights = ops.reshape(weights, shape=(*window.size, depth, filters))
        fill, groups = value.attrs.get("fill", 0), value.attrs.get("groups", 1)
        bias = np.zeros(filters, np.int64 if value.dtype.is_integer else value.dtype.numpy)
        layer = cls(x, image, weights, window, groups, value.shape, value.dtype, bias)
        if x.dtype not in BYTES or weights.dtype not in BYTES:
            offer.require(not fill, "the padding is not zero")
            return layer
        offer.require(x.dtype.limits[0] <= fill <= x.dtype.limits[1], f"the padding is not a {x.dtype}")
        layer = replace(layer, input_zero=int(fill), weights_zero=_weights_zero(offer))
        return replace(layer, bias=-layer.offset)

    @classmethod
    def whole(cls, offer: cc.Offer, *, activation: bool = True) -> Layer:
        """The offered product, and the rest of its layer. One of 8 bits must be requantised."""
        layer, chain = cls.product(offer), Chain(offer)
        if layer.dtype.is_float:
            bias = chain.per_channel(ops.add)
            layer = layer if bias is None else replace(layer, bias=bias)
            layer = replace(layer, bounds=chain.bounds()) if activation else layer
            return replace(layer, shape=offer.members[-1].shape)
        offer.require({layer.x.dtype, layer.weights.dtype} <= {*BYTES}, "its integers are wider than 8 bits")
        while (addend := chain.per_channel(ops.add)) is not None:
            layer = replace(layer, bias=layer.bias + addend)
        return replace(_requantised(layer, chain), shape=offer.members[-1].shape)


def planar(offer: cc.Offer, window: ops.Window) -> tuple[cc.Shape, ops.Window]:
    """The offered op's image and its window, in two dimensions."""
    x = offer.value.inputs[0]
    offer.require(x.rank in (3, 4), "its window has neither one dimension nor two")
    offer.require(min(map(min, window.pads)) >= 0, "the padding is negative")
    if x.rank == 4:
        return x.shape, window
    flat = (1, *window.size), (1, *window.strides), ((0, 0), *window.pads), (1, *window.dilations)
    return (x.shape[0], 1, *x.shape[1:]), ops.Window(*flat)


def _weights_zero(offer: cc.Offer) -> int:
    """Takes `value - zero * (the sum of the inputs under each window)`, and gives that zero."""
    value, reader = offer.value, offer.next
    if not reader or reader.op is not ops.sub or reader.shape != value.shape:
        return 0
    if (offset := reader.inputs[1]).op is not ops.mul:
        return 0
    (sums, factor), (x, weights) = offset.inputs, value.inputs
    if value.op is ops.conv:
        alike = sums.op is ops.conv and sums.inputs[0] is x and sums.attrs == value.attrs
        alike = alike and sums.inputs[1].is_constant and bool((sums.inputs[1].array() == 1).all())
    else:
        alike = sums.op is ops.reduce and sums.attrs == {"kind": "sum", "axes": (x.rank - 1,)}
        alike = alike and sums.inputs[0].op is ops.cast and sums.inputs[0].inputs[0] is x
        alike = alike and sums.dtype is value.dtype
    zero, (least, greatest) = cc.scalar(factor), weights.dtype.limits
    if not alike or zero is None or not least <= zero <= greatest:
        return 0
    offer.extend()
    return int(zero)


def _requantised(layer: Layer, chain: Chain) -> Layer:
    """cast(clamp(rint(clamp(float(relu(sum)) * scale) / step) + zero)), much of it optional."""
    require, unfit = chain.offer.require, "its sums are not requantised to 8 bits by constant scales"
    least = 0 if chain.take(ops.relu) else -math.inf
    scale = chain.per_channel(ops.mul) if chain.take(ops.cast, DType.FLOAT32) else None
    clip, step = chain.bounds(least), np.float32(chain.number(ops.div, 0) or 1)
    require(scale is not None and chain.take(ops.rint), unfit)
    assert scale is not None
    zero = chain.number(ops.add) or 0
    low, high = chain.bounds(*(np.rint(np.array(clip, np.float32) / step) + zero).tolist())
    result = chain.take(ops.cast, *BYTES)
    require(
        result and result.dtype.limits[0] <= min(low, zero) <= max(high, zero) <= result.dtype.limits[1],
        unfit,
    )
    require(low % 1 == high % 1 == zero % 1 == 0, "its zero point or its bounds are not whole")
    require(((scale > 0) & np.isfinite(scale / step)).all(), "its scales are not positive")
    dtype, bounds = chain.offer.members[-1].dtype, chain.bounds(low, high)
    return replace(layer, dtype=dtype, scale=scale / step, output_zero=int(zero), bounds=bounds)
