"""Convolution, pooling and sampling of images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ...onnx.operators import sampling, windows as onnx
from ..table import operator

if TYPE_CHECKING:
    from ..scope import Site


def _each(sizes: Sequence[int] | int, rank: int) -> list[int]:
    """One size may stand for every axis."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * rank if len(listed) == 1 else listed


def _attributes(rank: int, strides: Any, pads: Any, dilations: Any = 1) -> dict[str, Any]:
    return dict(strides=_each(strides, rank), pads=_each(pads, rank) * 2, dilations=_each(dilations, rank))


@operator("convolution")
def convolution(n: Site, x: Value, weights: Value, bias: Value | None, *options: Any) -> Value:
    strides, pads, dilations, transposed, extra, groups = options
    attrs = _attributes(x.rank - 2, strides, pads, dilations)
    attrs.update(group=groups, auto_pad="NOTSET")
    if transposed:
        return onnx.conv_transpose(n, x, weights, bias, output_padding=_each(extra, x.rank - 2), **attrs)
    return onnx.conv(n, x, weights, bias, **attrs)


def _pooled(n: Site, x: Value, size: Any, strides: Any, *options: Any) -> tuple[Value, dict[str, Any]]:
    """`x` with an axis for the batch, and the attributes of its window."""
    rank = int(n.op.partition("_pool")[2][0])
    attrs = _attributes(rank, strides or size, *options) | dict(kernel_shape=_each(size, rank))
    return t.unsqueeze(x, *range(rank + 2 - x.rank)), attrs


def _greatest(x: Value, taps: Sequence[cc.Array]) -> tuple[Value, Value]:
    """Each window's first greatest element, or else its last NaN, and where in the image that is.

    `taps` has the position under each [place, tap], for each of the last axes.
    """
    places, stride = t.full((), 0, DType.INT64), 1
    for axis, under in zip(range(x.rank - 1, -1, -1), reversed(taps), strict=False):
        places = t.broadcast(places + t.iota(x.shape, axis) * stride, x.shape)
        stride *= x.shape[axis]
        x, places = (ops.gather(y, cc.constant(under), axis=axis) for y in (x, places))
        first, last = (ops.arg_reduce(x, kind="max", axis=axis + 1, last=end) for end in (False, True))
        best = ops.where(t.is_nan(t.reduce(x, "max", axis + 1)), last, first)
        x, places = (t.squeeze(ops.gather_elements(y, best, axis=axis + 1), axis + 1) for y in (x, places))
    return x, places


@operator("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(n: Site, x: Value, size: Any, strides: Any, pads: Any, dilations: Any, ceil: bool) -> Any:
    x, attrs = _pooled(n, x, size, strides, pads, dilations)
    spatial = x.shape[2:]
    window = onnx.ceiled(onnx.window_of(spatial, **attrs), spatial, ceil)

    def places() -> Value:
        taps = []
        for under, extent in zip(onnx.taps_of(window, spatial), spatial, strict=True):
            inside = np.ma.masked_outside(under, 0, extent - 1)  # padding repeats the nearest tap inside
            t.expect(inside.count(1).all(), "a window lies wholly in the padding")
            taps.append(under.clip(inside.min(1).data[:, None], inside.max(1).data[:, None]))
        return _greatest(x, taps)[1]

    return onnx.pool(x, window, "max"), places


@operator("avg_pool2d", "avg_pool3d", wide=True)
def average_pool(
    n: Site, x: Value, size: Any, strides: Any, pads: Any, ceil: bool, count_pads: bool, divisor: int | None
) -> Value:
    x, attrs = _pooled(n, x, size, strides, pads)
    if divisor is None and x.dtype.is_float:
        return onnx.average_pool(n, x, ceil_mode=ceil, count_include_pad=count_pads, **attrs)
    stated = onnx.window_of(x.shape[2:], **attrs)
    window = onnx.ceiled(stated, x.shape[2:], ceil)
    if divisor is not None:
        return onnx.pool(x, window, "sum") / divisor
    counted = t.pad(t.full((1, 1, *x.shape[2:]), 1, x.dtype), dict(enumerate(stated.pads, 2)), count_pads)
    overhang = tuple((0, all_of[1] - own[1]) for all_of, own in zip(window.pads, stated.pads, strict=True))
    return onnx.pool(x, window, "sum") / onnx.pool(counted, replace(window, pads=overhang), "sum")


def _bins(extent: int, count: int) -> tuple[cc.Array, cc.Array]:
    """The position under each [bin, tap], and whether it counts. A short bin repeats its last."""
    edges = np.arange(count + 1)[:, None] * extent
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    taps = starts + np.arange((stops - starts).max())
    return np.minimum(taps, stops - 1), taps < stops


@operator("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(n: Site, x: Value, sizes: Sequence[int]) -> tuple[Value, Value]:
    return _greatest(x, [_bins(*pair)[0] for pair in zip(x.shape[-len(sizes) :], sizes, strict=True)])


@operator("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", wide=True)
def adaptive_average_pool(n: Site, x: Value, sizes: Sequence[int]) -> Value:
    for axis, count in enumerate(sizes, x.rank - len(sizes)):
        if x.shape[axis] % count == 0:
            split = count, x.shape[axis] // count
            x = t.mean(t.reshape(x, (*x.shape[:axis], *split, *x.shape[axis + 1 :])), axis + 1)
        else:
            taps, counted = _bins(x.shape[axis], count)
            mask = cc.constant(counted.reshape(*taps.shape, *(1,) * (x.rank - axis - 1)))
            under = ops.where(mask, ops.gather(x, cc.constant(taps), axis=axis), 0)
            x = t.reduce(under, "sum", axis + 1) / t.along(counted.sum(1), axis, under.rank, x.dtype)
        x = t.squeeze(x, axis + 1)
    return x


@operator("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(n: Site, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    t.expect(not grid.dtype.is_half, "PyTorch rounds each coordinate to the half type")
    n.require(ops.less(ops.absolute(grid), 2.0**24), "a point of the grid is not finite")
    modes = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(n, x, grid, align_corners=align_corners, mode=modes[0], padding_mode=modes[1])
