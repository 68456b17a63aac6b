"""Convolution and pooling. The primitives are channels-last; the layout pass drops the transposes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator


def channels_last(x: Value) -> Value:
    return t.move(x, 1, -1)


def channels_first(x: Value) -> Value:
    return t.move(x, -1, 1)


def filters_last(weights: Value) -> Value:
    return t.transpose(weights, (*range(2, weights.rank), 1, 0))


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Splits padding, with any odd element where `auto_pad` wants it."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def window_of(
    spatial: cc.Shape,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> ops.Window:
    rank, ones = len(spatial), (1,) * len(spatial)
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
    window = ops.Window(
        tuple(kernel_shape), tuple(strides) or ones, ((0, 0),) * rank, tuple(dilations) or ones
    )
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(spatial, window.strides, window.spans, strict=True)
        pairs = tuple(halves(max((-(-n // s) - 1) * s + k - n, 0), auto_pad) for n, s, k in axes)
    else:
        t.expect(auto_pad in ("NOTSET", "VALID", ""), f"there is no auto_pad {auto_pad!r}")
    return replace(window, pads=pairs) if pairs and auto_pad != "VALID" else window


def convolve(x: Value, weights: Value, fill: int = 0, *, group: int, **attrs: Any) -> Value:
    """A convolution in ONNX's layout, in the operands' accumulator type."""
    window = window_of(x.shape[2:], **{"kernel_shape": weights.shape[2:], **attrs})
    return channels_first(
        ops.conv(channels_last(x), filters_last(weights), window=window, groups=group, fill=fill)
    )


@operator("Conv")
def conv(n: Call, x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    y = convolve(x, weights, **attrs)
    return t.cast(y + t.per_channel(t.cast(bias, y.dtype), y.rank) if bias else y, x.dtype)


def _ceiled(window: ops.Window, spatial: cc.Shape, ceil_mode: int) -> ops.Window:
    """Pads for a last, partial window, unless that would start in the trailing padding."""
    if not ceil_mode:
        return window
    pads = []
    for n, (before, after), span, stride in zip(
        spatial, window.pads, window.spans, window.strides, strict=True
    ):
        last = -(-(n + before + after - span) // stride)
        last -= last * stride >= n + before
        pads.append((before, max(last * stride + span - n - before, 0)))
    return replace(window, pads=tuple(pads))


def _pool(x: Value, window: ops.Window, kind: str) -> Value:
    return channels_first(ops.pool(channels_last(x), window=window, kind=kind))


def _taps(window: ops.Window, spatial: cc.Shape) -> list[cc.Array]:
    """For each axis, the input position under each [place, tap]."""
    axes = zip(
        window.output(spatial),
        window.size,
        window.strides,
        window.dilations,
        window.pads,
        strict=True,
    )
    return [np.arange(n)[:, None] * s + np.arange(k) * d - p[0] for n, k, s, d, p in axes]


@operator("MaxPool")
def max_pool(
    n: Call, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **attrs: Any
) -> tuple[Value, ...]:
    spatial = x.shape[2:]
    window = _ceiled(window_of(spatial, **attrs), spatial, ceil_mode)
    y = t.cast(_pool(x, window, "max"), x.dtype)
    if not any(n.node.outputs[1:]):
        return (y,)
    # Each window's first greatest element, as a flat position in its plane.
    rank, plane = len(spatial), math.prod(spatial)
    taps = [
        tap.reshape([tap.shape[a // rank] if a % rank == axis else 1 for a in range(2 * rank)])
        for axis, tap in enumerate(_taps(window, spatial))
    ]
    places = np.ravel_multi_index(taps, spatial, mode="clip")
    inside = math.prod((tap >= 0) & (tap < size) for tap, size in zip(taps, spatial, strict=True))
    sources = cc.constant(places.reshape(*y.shape[2:], -1))
    under = ops.gather(t.merge(x, 2, x.rank), sources, axis=2)
    found = ops.bit_or(ops.equal(under, t.unsqueeze(y, -1)), t.is_nan(under))
    found = ops.bit_and(found, cc.constant(np.reshape(inside, sources.shape), "bool"))
    first = t.squeeze(t.reduce(ops.where(found, sources, plane - 1), "min", -1), -1)
    if storage_order:
        by_column = np.arange(plane).reshape(spatial[::-1]).T.ravel()
        first = ops.gather(cc.constant(by_column), first, axis=0)
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *(1,) * rank)
    return y, first + cc.constant(planes * plane)


@operator("AveragePool", wide=True)
def average_pool(
    n: Call, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Value:
    spatial = x.shape[2:]
    stated = window_of(spatial, **attrs)
    window = _ceiled(stated, spatial, ceil_mode)
    counts = np.ones(())
    for taps, size, pads in zip(_taps(window, spatial), spatial, stated.pads, strict=True):
        before, after = pads if count_include_pad else (0, 0)
        counts = np.multiply.outer(counts, ((taps >= -before) & (taps < size + after)).sum(1))
    shares = 1 / np.maximum(counts, 1)
    uniform = shares.size and (shares == shares.flat[0]).all()
    return _pool(x, window, "sum") * cc.constant(shares.flat[0] if uniform else shares, x.dtype)


@operator("LpPool", wide=True)
def lp_pool(n: Call, x: Value, *, p: int, ceil_mode: int = 0, **attrs: Any) -> Value:
    window = _ceiled(window_of(x.shape[2:], **attrs), x.shape[2:], ceil_mode)
    return ops.power(_pool(ops.power(ops.absolute(x), p), window, "sum"), 1 / p)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", wide=True)
def global_pool(n: Call, x: Value, *, p: int = 0) -> Value:
    axes = range(2, x.rank)
    if p:
        return ops.power(t.reduce(ops.power(ops.absolute(x), p), "sum", *axes), 1 / p)
    return t.reduce(x, "max", *axes) if n.op == "GlobalMaxPool" else t.mean(x, *axes)
