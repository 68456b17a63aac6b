"""Types that only store: floats of 8 bits or fewer, and integers of 4 or 2.

Their numbers are held exactly, in float32 or in bytes, beside the name of the type.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from core_compiler import DType, Value, ops

from . import tensors as t
from .table import Deferred

if TYPE_CHECKING:
    from .scope import Call


@dataclass(frozen=True)
class Narrow(Deferred):
    """`value`, all of whose elements the NumPy type `kind` holds."""

    value: Value
    kind: np.dtype[Any]

    @property
    def parts(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def limits(self) -> tuple[Any, Any]:
        return limits_of(self.kind)

    def plain(self, n: Call) -> Value:
        return self.value


def holder_of(kind: np.dtype[Any]) -> DType:
    return DType.FLOAT32 if "float" in kind.name else DType.UINT8 if "uint" in kind.name else DType.INT8


def _facts(kind: np.dtype[Any]) -> Any:
    return (ml_dtypes.finfo if holder_of(kind).is_float else ml_dtypes.iinfo)(kind)


def bits_of(kind: np.dtype[Any]) -> int:
    return int(_facts(kind).bits)


def limits_of(kind: np.dtype[Any]) -> tuple[Any, Any]:
    number = float if holder_of(kind).is_float else int
    return number(_facts(kind).min), number(_facts(kind).max)


def narrowed(x: Value, kind: np.dtype[Any], saturate: int = 1, round_mode: str = "up") -> Narrow:
    """As Cast: integers wrap, and floats round to the nearest, or to even."""
    least, greatest = limits_of(kind)
    if not holder_of(kind).is_float:
        wrapped = ops.bit_and(t.cast(x, DType.INT32) - least, greatest - least) + least
        return Narrow(t.cast(wrapped, holder_of(kind)), kind)
    x, info = t.cast(x, DType.FLOAT32), _facts(kind)
    if not info.nmant:
        return Narrow(_power_of_two(x, saturate, round_mode), kind)
    exponent = ops.maximum(
        ops.bit_and(ops.bitcast(x, dtype=DType.INT32), 0xFF << 23), info.minexp + 127 << 23
    )
    step = ops.bitcast(exponent - (int(info.nmant) << 23), dtype=DType.FLOAT32)
    y = ops.rint(x / step) * step
    beyond, not_a_number, minus_zero = map(float, np.array([np.inf, np.nan, -0.0]).astype(kind))
    if saturate or math.isfinite(beyond):
        y = t.clip(y, least, greatest)
    else:
        y = ops.where(ops.less(greatest, ops.absolute(y)), y * beyond, y)
    if math.copysign(1, minus_zero) > 0:
        y = ops.where(ops.equal(y, 0), 0, y)
    return Narrow(y if math.isnan(not_a_number) else ops.where(t.is_nan(x), not_a_number, y), kind)


def _power_of_two(x: Value, saturate: int, round_mode: str) -> Value:
    """The type float8e8m0, which has no sign and no zero."""
    bits = ops.bit_and(ops.bitcast(x, dtype=DType.INT32), 0x7FFF_FFFF)
    nudge = {"down": 0, "nearest": 1 << 22, "up": (1 << 23) - 1}[round_mode]
    exponent = ops.bit_and(ops.minimum(bits, 0xFF << 23) + nudge, 0xFF << 23)
    y = ops.bitcast(t.clip(exponent, 1 << 22, 0xFE << 23), dtype=DType.FLOAT32)
    held = ops.less_equal(bits, 0xFF << 23) if saturate else ops.less(exponent, 0xFF << 23)
    return ops.where(held if saturate else ops.bit_and(held, ops.less(0, bits)), y, math.nan)


def unpacked(x: Value, bits: int) -> Value:
    """The codes in the bytes along the last axis, lowest first."""
    t.expect(x.dtype is DType.UINT8 and bits in (2, 4, 8), "codes of 2, 4 or 8 bits are packed in uint8")
    if bits == 8:
        return x
    codes = ops.shift_right(t.unsqueeze(x, -1), t.along(range(0, 8, bits), 0, 1, x.dtype))
    return t.merge(ops.bit_and(codes, 2**bits - 1), x.rank - 1, x.rank + 1)


def packed(codes: Value, bits: int) -> Value:
    """The reverse of `unpacked`. The last byte is filled with zeros."""
    each, codes = 8 // bits, t.cast(codes, DType.UINT8)
    codes = t.pad(codes, {-1: (0, -codes.shape[-1] % each)})
    first, *rest = (
        t.select(codes, {-1: range(n, codes.shape[-1], each)}) * (1 << n * bits) for n in range(each)
    )
    return sum(rest, first)
