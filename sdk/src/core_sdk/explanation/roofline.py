"""The layout of the page's roofline plot."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..checking.timing import KernelTime, Profile


@dataclass(frozen=True)
class _Axis:
    """Whole decades, laid over the pixels from `start` to `stop`."""

    decades: range
    start: int
    stop: int

    @classmethod
    def over(cls, values: list[float], start: int, stop: int) -> _Axis:
        low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        return cls(range(low, high + 1), start, stop)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.decades[0]) / (len(self.decades) - 1)
        return round(self.start + share * (self.stop - self.start), 1)


@dataclass(frozen=True)
class Roofline:
    """Kernels by arithmetic for each byte moved (x) and by GFLOP/s (y)."""

    points: list[tuple[KernelTime, float, float]]
    x: _Axis
    y: _Axis

    @classmethod
    def of(cls, profile: Profile) -> Roofline | None:
        points = [(k, k.gflops / k.gbytes, k.gflops) for k in profile.kernels if k.gflops and k.gbytes]
        if not points or not profile.peak_gbytes:
            return None
        peaks = profile.peak_gflops.values()
        across = [*(x for _, x, _ in points), *(peak / profile.peak_gbytes for peak in peaks)]
        up = [*(y for *_, y in points), *peaks]
        return cls(points, _Axis.over(across, 60, 780), _Axis.over(up, 340, 10))
