"""Resize: one axis at a time, as a weighted sum of gathers whose positions and weights are constant."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator


def cubic(distance: Any, a: float, far: Any) -> Any:
    """Keys' kernel, within 1 or (`far`) within 2, of arrays or of values."""
    if far:
        return (((distance - 5) * distance + 8) * distance - 4) * a
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str = "oldest"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def sources(self, extent: int, size: int, scale: float, roi: list[float]) -> cc.Array:
        """The input coordinate of each output position."""
        i = np.arange(size, dtype=np.float64)
        centred = (i + 0.5) / scale - 0.5
        match self.coordinate_transformation_mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + extent / 2 * (1 - size / (scale * extent))
            case "pytorch_half_pixel":
                return centred if size > 1 else i
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "align_corners":
                return i * (extent - 1) / max(size - 1, 1)
            case "asymmetric":
                return i / scale
            case "tf_crop_and_resize":
                share = i / (size - 1) if size > 1 else i + 0.5
                return np.asarray((roi[0] + share * (roi[1] - roi[0])) * (extent - 1))
        raise cc.ModelError(f"there is no mode {self.coordinate_transformation_mode!r}")

    def nearest(self, sources: cc.Array, scale: float) -> cc.Array:
        close = np.rint(sources * 2) / 2  # a tie that rounding has moved is still a tie
        sources = np.where(np.abs(sources - close) < 1e-9, close, sources)
        choices = {
            "round_prefer_floor": np.ceil(sources - 0.5),
            "round_prefer_ceil": np.floor(sources + 0.5),
            "floor": np.floor(sources),
            "ceil": np.ceil(sources),
            "oldest": np.ceil(sources) if scale < 1 else np.floor(sources),
        }
        return np.asarray(choices[self.nearest_mode])

    def taps(self, sources: cc.Array, extent: int, scale: float) -> tuple[cc.Array, cc.Array]:
        """Positions and weights, [tap, output position]."""
        stretch = min(scale, 1) if self.antialias else 1
        reach = math.ceil({"linear": 1, "bilinear": 1, "cubic": 2}[self.mode] / stretch)
        places = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
        distance, a = np.abs(places - sources) * stretch, self.cubic_coeff_a
        weights = np.maximum(1 - distance, 0)
        if self.mode == "cubic":
            pieces = [cubic(distance, a, False), cubic(distance, a, True)]
            weights = np.select([distance <= 1, distance < 2], pieces)
        if self.exclude_outside:
            weights *= (places >= 0) & (places < extent)
        total = weights.sum(0)
        return places, weights / np.where(total, total, 1)

    def apply(self, x: Value, axis: int, size: int, scale: float, roi: list[float]) -> Value:
        extent = x.shape[axis]
        sources = self.sources(extent, size, scale, roi)

        def take(places: cc.Array) -> Value:
            return ops.gather(x, cc.constant(places.clip(0, extent - 1).astype(np.int32)), axis=axis)

        if size == extent and scale == 1 and roi == [0, 1]:
            return x
        if self.mode == "nearest":
            y = take(self.nearest(sources, scale))
        else:
            places, weights = self.taps(sources, extent, scale)
            shares = cc.constant(weights.reshape(*weights.shape, *(1,) * (x.rank - axis - 1)), x.dtype)
            if len(places) > 4:
                y = t.squeeze(t.reduce(take(places) * shares, "sum", axis), axis)
            else:
                first, *rest = (take(tap) * t.at(shares, 0, i) for i, tap in enumerate(places))
                y = sum(rest, first)
        if self.coordinate_transformation_mode == "tf_crop_and_resize":
            outside = t.along((sources < 0) | (sources > extent - 1), axis, x.rank, DType.BOOL)
            y = ops.where(outside, t.full((), self.extrapolation_value, y.dtype), y)
        return y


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
        wanted = n.numbers(sizes)
        factors = [size / max(extent, 1) for size, extent in zip(wanted, extents, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            common = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](factors)
            factors, wanted = [common] * len(chosen), [int(common * m + 0.5) for m in extents]
    else:
        factors = n.numbers(scales)
        wanted = [int(np.float32(f) * np.float32(m)) for f, m in zip(factors, extents, strict=True)]
    cropping = method.coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = n.numbers(roi) if cropping else [0.0] * len(chosen) + [1.0] * len(chosen)
    blended = method.mode != "nearest"
    y = t.cast(x, DType.FLOAT32) if blended and x.dtype is not DType.FLOAT64 else x
    for i in sorted(range(len(chosen)), key=lambda i: (factors[i], -i)):
        y = method.apply(y, chosen[i], wanted[i], factors[i], bounds[i :: len(chosen)])
    if blended and x.dtype.is_integer:
        y = t.clip(ops.rint(y), *x.dtype.limits)
    return t.cast(y, x.dtype)


@operator("Upsample")
def upsample(n: Call, x: Value, scales: Value, *, mode: str) -> Value:
    return resize(n, x, None, scales, mode=mode)
