"""Operators that read an image at fractional positions given by data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from ...algebra import regions
from .. import tensors as t
from ..ranges import as_real, saturated
from ..scope import Call
from ..table import operator
from .resizing import cubic
from .windows import channels_first, channels_last, window_of


class Taps(NamedTuple):
    """Whole positions along one axis of an image, and their weights: [*points, tap]."""

    places: Value
    weights: Value


def _taps(position: Value, mode: str) -> Taps:
    position = t.unsqueeze(position, -1)
    if mode == "nearest":
        return Taps(ops.rint(position), t.full(position.shape, 1, position.dtype))
    offsets = {"linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode.removeprefix("bi")]
    places = ops.floor(position) + cc.constant(offsets, position.dtype)
    distance = ops.absolute(places - position)
    if len(offsets) == 2:
        return Taps(places, 1 - distance)
    far = cc.constant([True, False, False, True])
    return Taps(places, ops.where(far, cubic(distance, -0.75, True), cubic(distance, -0.75, False)))


def _sample(images: Value, image: Value, taps: Sequence[Taps]) -> Value:
    """The weighted pixels [*points, *taps, channels] of the numbered `image`; outside it they are 0."""
    rank, flat = len(taps), t.unsqueeze(image, *range(-len(taps), 0))
    inside, weight = cc.constant(True), t.full((), 1, images.dtype)
    for axis, (extent, tap) in enumerate(zip(images.shape[1:-1], taps, strict=True)):
        places, weights = (t.unsqueeze(x, *(a - rank for a in range(rank) if a != axis)) for x in tap)
        within = t.between(places, 0, extent - 1)
        flat = flat * extent + t.cast(ops.where(within, places, 0), DType.INT64)
        inside, weight = ops.bit_and(inside, within), weight * weights
    pixels = ops.gather(t.merge(images, 0, rank + 1), flat, axis=0)
    return ops.where(t.unsqueeze(inside, -1), pixels * t.unsqueeze(weight, -1), 0)


def _summed(terms: Value, count: int) -> Value:
    axes = range(-count - 1, -1)
    return t.squeeze(t.reduce(terms, "sum", *axes), *axes)


@operator("GridSample")
def grid_sample(n: Call, x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str) -> Value:
    images = x if mode == "nearest" and x.dtype is not DType.BOOL else as_real(x)
    real = images.dtype if images.dtype is DType.FLOAT64 else t.widen(grid).dtype
    rank, margin = x.rank - 2, 0 if align_corners else 0.5
    t.expect(grid.shape[0] == x.shape[0] and grid.shape[-1] == rank, "the grid does not fit the input")

    def folded(position: Value, extent: int) -> Value:
        if padding_mode == "zeros":
            return position
        if {"border": False, "reflection": True}[padding_mode] and (span := extent - 1 + 2 * margin):
            position = span - ops.absolute(ops.mod(position + margin, 2 * span) - span) - margin
        return t.clip(position, 0, extent - 1)

    taps = []
    for axis, extent in enumerate(x.shape[2:]):
        share = t.cast(t.at(grid, -1, rank - 1 - axis), real) + 1
        position = share / 2 * (extent - 1) if align_corners else (share * extent - 1) / 2
        places, weights = _taps(folded(position, extent) if "linear" in mode else position, mode)
        taps.append(Taps(folded(places, extent), t.cast(weights, images.dtype)))
    terms = _sample(channels_last(images), t.iota(grid.shape[:-1], 0), taps)
    return saturated(channels_first(_summed(terms, rank)), x.dtype)


@operator("RoiAlign", wide=True)
def roi_align(
    n: Call,
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    n.require(t.between(images, 0, x.shape[0] - 1), "a batch index is out of range")
    shift, bins = 0.5 if coordinate_transformation_mode == "half_pixel" else 0, (output_height, output_width)
    starts, ends = (t.flip(corner, 1) for corner in t.chunks(rois * spatial_scale - shift, 1, 2))
    steps = (ends - starts if shift else ops.maximum(ends - starts, 1)) / cc.constant(bins, x.dtype)
    counts = t.full(steps.shape, sampling_ratio, x.dtype) if sampling_ratio > 0 else ops.ceil(steps)
    problem = f"a region needs over {regions.MOST_SAMPLES} samples along a side of a bin"
    n.require(ops.invert(ops.less(regions.MOST_SAMPLES, counts)), problem)
    kind = {"avg": "mean", "max": "max"}[mode]
    return channels_first(
        regions.roi_align(channels_last(x), starts, steps, counts, images, bins=bins, kind=kind)
    )


@operator("DeformConv", wide=True)
def deform_conv(
    n: Call,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    **attrs: Any,
) -> Value:
    """Points are [image, offset group, tap, place]."""
    (batch, channels, *spatial), rank = x.shape, x.rank - 2
    window = window_of(x.shape[2:], **{"kernel_shape": weights.shape[2:], **attrs})
    output = window.output(x.shape[2:])
    points = (batch, offset_group, math.prod(window.size), math.prod(output))
    moves = t.reshape(offsets, (*points[:3], rank, points[3]))
    taps = []
    for axis in range(rank):
        tap = np.indices(window.size)[axis].reshape(-1, 1) * window.dilations[axis]
        place = np.indices(output)[axis].ravel() * window.strides[axis] - window.pads[axis][0]
        taps.append(_taps(t.at(moves, 3, axis) + cc.constant(tap + place, x.dtype), "linear"))
    images = t.reshape(x, (batch * offset_group, channels // offset_group, *spatial))
    numbers = cc.constant(np.arange(batch * offset_group).reshape(batch, offset_group, 1, 1))
    columns = _summed(_sample(channels_last(images), numbers, taps), rank)
    if mask:
        columns *= t.reshape(mask, (*points, 1))
    columns = t.reshape(t.move(columns, -1, 2), (batch, group, -1, points[3]))
    y = ops.matmul(t.reshape(weights, (group, weights.shape[0] // group, -1)), columns)
    y = t.reshape(y, (batch, weights.shape[0], *output))
    return y + t.per_channel(bias, y.rank) if bias else y
