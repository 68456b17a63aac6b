"""Which layers go to the library, and in what form."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops
from core_sdk import npu

from . import layers
from .layers import Kind, Layer
from .validation import objection

_Form = tuple[cc.Op, Layer, tuple[Value | cc.Array, ...]]
"""An op of the library's, its layer, and its constant operands."""


def take(offer: cc.Offer) -> Value | str:
    value = offer.value
    if value.op not in (ops.conv, ops.matmul, ops.pool, ops.reduce):
        return "only convolution, fully connected and pooling layers go to the library"
    x = value.inputs[0]
    offer.require(x.dtype in layers.TYPES, f"layers go to the library in fp32 or 8 bits, not {x.dtype}")
    offer.require(max(x.nbytes, value.nbytes) < 1 << 31, "a tensor is over 2 GB")
    op, layer, constants = _weighted(offer) if value.op in (ops.conv, ops.matmul) else _pooled(offer)
    for pads, span in zip(layer.window.pads, layer.window.spans, strict=True):
        offer.require(max(pads) < span, "a window lies wholly in the padding")
    return objection(layer, offer.target) or op(x, *constants, layer=layer, shape=offer.members[-1].shape)


def _pooled(offer: cc.Offer) -> _Form:
    value, chain = offer.value, npu.Chain(offer)
    x, kind = value.inputs[0], value.attrs["kind"]
    if value.op is ops.reduce:
        spatial = x.rank == 4 and tuple(value.attrs["axes"]) == (1, 2) and kind in ("max", "sum")
        offer.require(spatial, "it does not pool an image")
    window = value.attrs.get("window") or replace(ops.Window.square(1), size=x.shape[1:3])
    image, window = npu.planar(offer, window)
    offer.require(set(window.dilations) == {1}, "the library has no dilated pooling")
    layer = Layer(Kind.MAX_POOL, image, image[3], window, x.dtype)
    if kind == "max":
        return layers.POOL, layer, ()
    for op in (ops.mul, ops.div):
        if x.dtype.is_float and (reader := chain.peek(op)) and reader.inputs[1].is_constant:
            factors = np.broadcast_to(reader.inputs[1].array(), reader.shape).reshape(layer.result)
            for average in (Kind.AVERAGE_POOL, Kind.AVERAGE_POOL_INSIDE):
                shares = layers.shares(replace(layer, kind=average))[..., None]
                if np.allclose(factors, shares if op is ops.mul else 1 / shares, rtol=1e-6, atol=0):
                    offer.extend()
                    return layers.POOL, replace(layer, kind=average), ()
    raise cc.RefusedError("its sums do not become an average in fp32")


def _weighted(offer: cc.Offer) -> _Form:
    # Past the last whole vector, the library's activations lose NaN.
    whole = npu.Layer.whole(offer, activation=offer.value.shape[-1] % 4 == 0)
    image, dtype = whole.image, whole.x.dtype
    if offer.value.op is ops.matmul:
        op, kind, image = layers.DENSE, Kind.DENSE, (image[2], 1, 1, image[3])
    elif 1 < whole.groups == image[3]:
        op, kind = layers.DEPTHWISE, Kind.DEPTHWISE
    else:
        op, kind = layers.CONV, Kind.CONV
    layer = Layer(kind, image, whole.filters, whole.window, groups=whole.groups, bounds=whole.bounds)
    weights = ops.transpose(whole.weights, axes=(2, 0, 1, 3) if kind is Kind.DEPTHWISE else (3, 0, 1, 2))
    if whole.scale is None:
        offer.require(weights.dtype is dtype, f"the weights are {weights.dtype}")
        return op, layer, (weights, whole.bias, np.ones(1, np.float32))

    offer.require(whole.dtype is dtype, f"its sums are not requantised to {dtype}")
    factors = whole.scale[: 1 if np.ptp(whole.scale) == 0 else None]
    offer.require((factors < 1).all(), "it requantises by a factor not between 0 and 1")
    offer.require(np.abs(whole.bias).max() < 1 << 30, "its bias is too large")
    centred = weights.array().astype(np.int16) - whole.weights_zero
    if len(factors) > 1:
        offer.require(-128 <= centred.min() <= centred.max() < 128, "its weights are not symmetric")
        layer, w_zero = replace(layer, kind=Kind.CONV if kind is Kind.DENSE else kind, weights=DType.INT8), 0
    else:  # the weights take the input's sign
        layer = replace(layer, weights=dtype)
        w_zero = whole.weights_zero + int(dtype.limits[0] - weights.dtype.limits[0])
    zeros, (low, high) = (whole.input_zero, w_zero, whole.output_zero), whole.bounds
    bounds = low - whole.output_zero, high - whole.output_zero
    layer = replace(layer, dtype=dtype, zeros=zeros, scales=len(factors), bounds=bounds)
    # Under the least factor, every sum rounds to within a step of zero, and a shift would overflow.
    stored = (centred + w_zero).astype(layer.weights.numpy)
    return op, layer, (stored, whole.bias.astype(np.int32), factors.clip(2.0**-31))
