"""Resize: one axis at a time, as a weighted sum of gathers whose positions and weights fold to constants.

Which pixel is nearest hangs on the last bit of a coordinate, so scales and coordinates are float32,
and are rounded at the same steps as in ONNX Runtime.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..ranges import as_real, saturated
from ..scope import Call
from ..table import operator

_TIE = 1e-6
"""A coordinate that is this close to the middle of two pixels was moved from it by rounding."""


def cubic(distance: Value, a: float, far: bool) -> Value:
    """Keys' kernel, within 1 or (`far`) within 2."""
    if far:
        return (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def _real(number: float) -> Value:
    return t.full((), number, DType.FLOAT32)


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str = "oldest"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def sources(self, extent: int, size: int, scale: Value, roi: list[float]) -> Value:
        """The input coordinate of each output position."""
        i, last, steps = t.iota([size], 0, DType.FLOAT32), _real(extent - 1), _real(size - 1)
        several = ops.less(0, steps)
        match self.coordinate_transformation_mode:
            case "half_pixel":
                return (i + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                offset = _real(extent) / 2 * (1 - _real(size) / (scale * _real(extent)))
                offset, i, scale = (t.cast(x, DType.FLOAT64) for x in (offset, i, scale))
                return t.cast(offset + (i + 0.5) / scale - 0.5, DType.FLOAT32)
            case "pytorch_half_pixel":
                return ops.where(several, (i + 0.5) / scale - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / scale
            case "align_corners":
                return i * last / ops.maximum(steps, 1)
            case "asymmetric":
                return i / scale
            case "tf_crop_and_resize":
                start, end = map(_real, roi)
                spread = start * last + i * (end - start) * last / steps
                return ops.where(several, spread, (start + end) * 0.5 * last)
        raise cc.ModelError(f"there is no mode {self.coordinate_transformation_mode!r}")

    def nearest(self, sources: Value, scale: Value) -> Value:
        below, above = ops.floor(sources), ops.ceil(sources)
        beyond = sources - below - 0.5
        choices = {
            "round_prefer_floor": ops.where(ops.less(_TIE, beyond), above, below),
            "round_prefer_ceil": ops.where(ops.less(beyond, -_TIE), below, above),
            "floor": below,
            "ceil": above,
            "oldest": ops.where(ops.less(scale, 1), above, below),
        }
        return choices[self.nearest_mode]

    def taps(self, sources: Value, last: Value, scale: Value) -> tuple[Value, Value]:
        """Positions and weights, [tap, output position]."""
        stretch = min(scale.array().item(), 1) if self.antialias else 1
        reach = math.ceil({"linear": 1, "bilinear": 1, "cubic": 2}[self.mode] / stretch)
        places = ops.floor(sources) + t.along(range(1 - reach, reach + 1), 0, 2, sources.dtype)
        distance, a = ops.absolute(places - sources) * stretch, self.cubic_coeff_a
        weights = ops.relu(1 - distance)
        if self.mode == "cubic":
            outer = ops.where(ops.less(distance, 2), cubic(distance, a, True), 0)
            weights = ops.where(ops.less_equal(distance, 1), cubic(distance, a, False), outer)
        if self.exclude_outside:
            weights = ops.where(t.between(places, 0, last), weights, 0)
        total = t.reduce(weights, "sum", 0)
        return places, weights / ops.where(ops.equal(total, 0), 1, total)

    def apply(self, x: Value, axis: int, size: int, scale: Value, roi: list[float]) -> Value:
        sources, last = self.sources(x.shape[axis], size, scale, roi), _real(x.shape[axis] - 1)

        def take(places: Value) -> Value:
            inside = t.clip(places, 0, t.cast(last, places.dtype))
            return ops.gather(x, t.cast(inside, DType.INT32), axis=axis)

        def laid(y: Value) -> Value:
            return t.reshape(y, (*y.shape, *(1,) * (x.rank - axis - 1)))

        if self.mode == "nearest":
            y = take(self.nearest(sources, scale))
        else:
            places, weights = self.taps(t.cast(sources, x.dtype), t.cast(last, x.dtype), scale)
            if places.shape[0] > 4:
                y = t.squeeze(t.reduce(take(places) * laid(weights), "sum", axis), axis)
            else:
                taps = range(places.shape[0])
                first, *rest = (take(t.at(places, 0, i)) * laid(t.at(weights, 0, i)) for i in taps)
                y = sum(rest, first)
        if self.coordinate_transformation_mode == "tf_crop_and_resize":
            y = ops.where(laid(t.between(sources, 0, last)), y, t.full((), self.extrapolation_value, y.dtype))
        return y


def _ratio(size: int, extent: int) -> Value:
    return _real(1) if size == extent else _real(size) / _real(cc.greatest(extent, 1))


def _scaled(n: Call, extent: int, factor: float) -> int:
    size = t.cast(_real(extent) * factor, DType.INT64)
    return n.count(size, int(np.float32(factor) * np.float32(cc.bound(extent))))


@operator("Resize")
def resize(
    n: Call,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attrs: Any,
) -> Value:
    if n.opset < 11 and n.op == "Resize":
        roi, scales = None, roi
    method, chosen = _Method(**attrs), t.axes_of(axes or range(x.rank), x.rank)
    extents = [x.shape[axis] for axis in chosen]
    if sizes and sizes.size:
        wanted = n.sizes(sizes)
        factors = list(map(_ratio, wanted, extents))
        if keep_aspect_ratio_policy != "stretch":
            ratios = [np.float32(size) / np.float32(m or 1) for size, m in zip(wanted, extents, strict=True)]
            common = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](ratios)
            factors = [_real(float(common))] * len(chosen)
            wanted = [int(float(common * np.float32(m)) + 0.5) for m in extents]
    else:
        given = n.numbers(scales)
        factors, wanted = list(map(_real, given)), [_scaled(n, *x) for x in zip(extents, given, strict=True)]
        if cc.is_free(*extents) and 1 == min(given) < max(given) < 2:
            n.assume(sum(wanted) > sum(extents), "an image that keeps its size is left as it is")
    cropping = method.coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = n.numbers(roi) if cropping else [0.0] * len(chosen) + [1.0] * len(chosen)
    if wanted == extents and not cropping:  # whatever the scales, as in ONNX Runtime and PyTorch
        return x
    y = x if method.mode == "nearest" else as_real(x)
    for i in sorted(range(len(chosen)), key=lambda i: (cc.scalar(factors[i]) or 1, -i)):
        region = bounds[i :: len(chosen)]
        if (wanted[i], cc.scalar(factors[i]), region) != (extents[i], 1, [0, 1]):
            y = method.apply(y, chosen[i], wanted[i], factors[i], region)
    return saturated(ops.rint(y) if y.dtype.is_float and x.dtype.is_integer else y, x.dtype)


@operator("Upsample")
def upsample(n: Call, x: Value, scales: Value, *, mode: str) -> Value:
    return resize(n, x, None, scales, mode=mode)
