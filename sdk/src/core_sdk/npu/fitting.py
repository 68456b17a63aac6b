"""Takes layers for a matrix unit. The host does what the machine cannot: signs, padding, odd sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .layers import BYTES, Layer
from .products import LAYER, SUMS
from .tiling import Product, tilings


def take_layer(offer: cc.Offer) -> Value:
    """Takes a whole quantised layer, as the op `LAYER`."""
    layer = Layer.whole(offer)
    offer.require(layer.scale is not None, "it is not quantised")
    layer = _fitted(layer, offer)
    offer.require(not layer.weights_zero, "its weights have a zero point")
    operands = layer.x, layer.weights, layer.offset.astype(np.int32), np.asarray(layer.scale)
    attrs = {"zero": layer.output_zero, "bounds": layer.bounds, "dtype": layer.dtype, "shape": layer.shape}
    return LAYER(*operands, product=_product(layer, offer), **attrs)


def take_product(offer: cc.Offer, sums: Callable[..., Value] = SUMS) -> Value:
    """Takes a product alone, as `sums(x, weights, product=)`, with whole tiles of filters."""
    layer, unit = _fitted(Layer.product(offer), offer), _unit(offer)
    weights = layer.weights
    if layer.weights_zero:  # One more filter sums the inputs.
        weights = _padded(weights, 3, 1, 1)
    weights = _padded(weights, 3, -weights.shape[3] % unit.columns, 0)
    wide = sums(layer.x, weights, product=_product(replace(layer, weights=weights), offer))

    def columns(start: int, count: int) -> Value:
        return ops.strided_slice(
            wide, starts=(0, 0, 0, start), steps=(1,) * 4, shape=(*wide.shape[:3], count)
        )

    total = columns(0, layer.filters)
    if layer.weights_zero:
        total -= columns(layer.filters, 1) * layer.weights_zero
    total = ops.reshape(total, shape=layer.shape)
    return total + offset.astype(total.dtype.numpy) if (offset := layer.offset).any() else total


def _unit(offer: cc.Offer) -> cc.MatrixUnit:
    machine = offer.target.machine
    if not (
        machine.dma and machine.matrix_unit and {*machine.matrix_unit.scratchpads} <= {*machine.scratchpads}
    ):
        raise cc.PluginError(f"{offer.target.kind.name} must describe a matrix unit, its scratchpads and DMA")
    return machine.matrix_unit


def _product(layer: Layer, offer: cc.Offer) -> Product:
    product, machine = (
        Product(layer.image, layer.window, layer.filters, layer.input_zero),
        offer.target.machine,
    )
    fits = tilings(product, machine, layer.x.dtype, layer.weights.dtype)
    offer.require(fits, "its window does not fit the scratchpads")
    unit, limit = _unit(offer), machine.max_buffer_bytes
    packed = cc.aligned(layer.image[3], unit.depth) * cc.aligned(layer.filters, unit.columns)
    packed *= math.prod(layer.window.size) * layer.weights.dtype.size
    largest = max(layer.x.nbytes, packed, math.prod(product.result) * layer.dtype.size)
    offer.require(largest <= limit, f"a tensor is over the {limit:,} bytes that one buffer can have")
    return product


def _fitted(layer: Layer, offer: cc.Offer) -> Layer:
    """The same layer, on operands that the machine takes."""
    unit, dma = _unit(offer), offer.target.machine.dma
    assert dma
    (x, left), (weights, right) = _signed(layer.x, unit.left), _signed(layer.weights, unit.right)
    types = f"{' or '.join(unit.left)} by {' or '.join(unit.right)}"
    offer.require(x.dtype in unit.left and weights.dtype in unit.right, f"the matrix unit multiplies {types}")
    offer.require(layer.groups == 1, "the matrix unit does not suit a grouped convolution")
    zeros = layer.input_zero + left, layer.weights_zero + right
    layer = replace(layer, x=x, weights=weights, input_zero=zeros[0], weights_zero=zeros[1])

    step = math.lcm(dma.granule, x.dtype.size * (1 if dma.pads else unit.depth)) // x.dtype.size
    ragged = layer.image[3] % step
    if ragged or (not dma.pads and any(map(any, layer.window.pads))):
        layer = _with_margins(layer)
    if ragged and 2 * layer.image[3] <= unit.depth:
        layer = _unfolded(layer)
    if extra := -layer.image[3] % step:
        x = _padded(ops.reshape(layer.x, shape=layer.image), 3, extra, layer.input_zero)
        layer = replace(
            layer, x=x, image=x.shape, weights=_padded(layer.weights, 2, extra, layer.weights_zero)
        )
    if layer.window == ops.Window.square(1):
        layer = replace(layer, image=(1, 1, math.prod(layer.image[:3]), layer.image[3]))
    return layer


def _signed(x: Value, dtypes: tuple[str, ...]) -> tuple[Value, int]:
    """Bytes of the sign that is wanted, and what was added to make them so."""
    if x.dtype in dtypes or x.dtype not in BYTES:
        return x, 0
    other, shift = (DType.INT8, -128) if x.dtype is DType.UINT8 else (DType.UINT8, 128)
    return ops.cast(ops.cast(x, dtype=DType.INT32) + shift, dtype=other), shift


def _padded(x: Value, axis: int, count: int, fill: int) -> Value:
    return ops.pad(x, fill, pads=[(0, count * (a == axis)) for a in range(x.rank)]) if count else x


def _with_margins(layer: Layer) -> Layer:
    image, pads = ops.reshape(layer.x, shape=layer.image), ((0, 0), *layer.window.pads, (0, 0))
    x = ops.pad(image, layer.input_zero, pads=pads)
    return replace(layer, x=x, image=x.shape, window=replace(layer.window, pads=((0, 0), (0, 0))))


def _unfolded(layer: Layer) -> Layer:
    """Each row of the window as one pixel, so that a few channels do not leave most of the unit idle."""
    window, (batch, height, _, channels) = layer.window, layer.image
    width, (rows, taps) = window.output(layer.image[1:3])[1], window.size
    under = np.add.outer(np.arange(width) * window.strides[1], np.arange(taps) * window.dilations[1])
    x = ops.gather(layer.x, under.astype(np.int32), axis=2)
    weights = ops.reshape(layer.weights, shape=(rows, 1, taps * channels, layer.filters))
    column = ops.Window((rows, 1), (window.strides[0], 1), window.pads, (window.dilations[0], 1))
    return replace(layer, x=x, image=(batch, height, width, taps * channels), weights=weights, window=column)
