"""Winograd's minimal filtering for 3x3 convolution: the algebra, for any target's schedule.

A tile of (m + 2) x (n + 2) inputs gives m x n outputs with one product for each input:

    output_transform(sum over channels of input_transform(tile) * transformed_weights)

Each output then bears rounding errors from every input of its tile, and not only from its own window.
A `Gauge` finds the tiles in which that matters, for the schedule to sum them directly.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product

import numpy as np

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Expr, Index, Tensor

from .exactness import DirectConv

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""Where the polynomials are sampled, besides infinity. Pairs of opposite sign share their sums."""

_HEADROOM = 2.0**16
"""More than the transforms and the sums enlarge any value by."""

Grid = Sequence[Sequence[Expr]]
Line = Callable[[Sequence[Expr]], list[Expr]]


def harm(w: cc.Workload) -> str | None:
    """Why the result of a 3x3 convolution would suffer, whatever its data, or None."""
    op, window = w.group.anchor.op, w.attrs["window"]
    if any(max(pads) > 2 * d for pads, d in zip(window.pads, window.dilations, strict=True)):
        return "some windows hold nothing but padding"
    return op.reason if isinstance(op, DirectConv) else None


def refusal(w: cc.Workload) -> str | None:
    """Why a convolution cannot be done this way, or None."""
    window = w.attrs["window"]
    if (window.size, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return "the window is not 3x3 with stride and dilation 1"
    if w.attrs["groups"] != 1:
        return "the convolution is grouped"
    if any(x.dtype is not cc.DType.FLOAT32 for x in w.inputs):
        return "the operands are not float32"
    return harm(w) if cc.is_constant(w.inputs[1]) else "the weights are not constant"


@cache
def _matrices(outputs: int) -> tuple[cc.Array, cc.Array, cc.Array]:
    """The transforms of inputs, weights and products for F(outputs, 3), by Toom-Cook."""
    points = _POINTS[: outputs + 1]

    def sampling(terms: int) -> cc.Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod([p - q for q in points if q != p]) for p in points), 1.0])[:, None]
    inputs = (np.linalg.inv(sampling(outputs + 2)).T * scales).round(9)
    return inputs, sampling(3) / scales, sampling(outputs).T


def _weighted(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """The sum of factor * value, with unit factors first, so that the rest are multiply-adds."""
    (first, total), *rest = sorted(terms, key=lambda term: (term[0] != 1, abs(term[0]) != 1))
    total = total * first
    for factor, value in rest:
        total = total - value if factor == -1 else ir.fma(value, factor, total)
    return total


def _input_line(values: Sequence[Expr]) -> list[Expr]:
    line = []
    for row in _matrices(len(values) - 2)[0].tolist():
        even, odd = ([(f, x) for f, x in zip(row[n::2], values[n::2], strict=True) if f] for n in (0, 1))
        halves = []
        for half in filter(None, (even, odd)):
            lead = half[-1][0]
            halves.append((lead, _weighted([(f / lead, x) for f, x in half])))
        line.append(_weighted(halves))
    return line


def _output_line(values: Sequence[Expr]) -> list[Expr]:
    line = []
    for row in _matrices(len(values) - 2)[2].tolist():
        terms = [(row[0], values[0]), (row[-1], values[-1])]
        for n in range(1, len(values) - 1, 2):
            a, b = values[n : n + 2]
            terms.append((row[n], a + b if row[n] == row[n + 1] else a - b))
        line.append(_weighted([term for term in terms if term[0]]))
    return line


def _both_ways(down: Line, across: Line, grid: Grid, keep: Callable[[Expr], Expr]) -> Grid:
    columns = [list(map(keep, down(column))) for column in zip(*grid, strict=True)]
    return [across(row) for row in zip(*columns, strict=True)]


def input_transform(tile: Grid, keep: Callable[[Expr], Expr] = lambda x: x) -> Grid:
    """`tile` has 4, 6 or 8 rows and columns, for 2, 4 or 6 of output.

    With `Builder.let` for `keep`, the columns are finished first, which takes fewer registers.
    """
    return _both_ways(_input_line, _input_line, tile, keep)


def output_transform(products: Grid, keep: Callable[[Expr], Expr] = lambda x: x) -> Grid:
    return _both_ways(_output_line, _output_line, products, keep)


def transformed_weights(weights: Tensor, height: int, width: int) -> cc.Compute:
    """float32 [positions, channels, filters], for output tiles of `height` x `width`."""
    factors = cc.Table(np.kron(_matrices(height)[1], _matrices(width)[1]), "float32")
    return cc.Compute(
        (factors.shape[0], *weights.shape[2:]),
        lambda p, c, f, tap: factors[p, tap] * weights[tap // 3, tap % 3, c, f].cast("float32"),
        cc.Reduction("sum", (9,)),
    )


def channel_scales(weights: Tensor) -> ir.Buffer:
    """float32 [channels]: the greatest weight, times each channel's mean share of a filter's greatest."""
    channels, filters = weights.shape[2:]

    def greatest(shape: cc.Shape, extents: cc.Shape, term: Callable[..., Expr]) -> cc.Compute:
        return cc.Compute(shape, term, cc.Reduction("max", extents))

    kernels = greatest(
        (channels, filters), (3, 3), lambda c, f, i, j: ir.unary("fabs", weights[i, j, c, f].cast("float32"))
    )
    peaks = greatest((filters,), (channels,), lambda f, c: kernels[c, f])
    top = greatest((), (filters,), lambda f: peaks[f])
    return cc.Compute(
        (channels,),
        lambda c, f: ir.where(peaks[f] > 0, kernels[c, f] / peaks[f] * (top[()] / filters), 0),
        cc.Reduction("sum", (filters,)),
    ).stage


def _bits(x: Expr) -> Expr:
    """Of a magnitude. They order as the magnitudes do, with NaN above infinity."""
    return ir.bitcast(x, "uint32")


def greater(a: Expr, b: Expr) -> Expr:
    """The greater of two of a gauge's levels."""
    return ir.bitcast(ir.maximum(_bits(a), _bits(b)), "float32")


def is_even(levels: Sequence[Expr], contrast: float) -> Expr:
    """Whether a tile is far from overflow, and no input is `contrast` times as large as some window's."""
    peak, *witnesses = map(_bits, levels)
    least = ir.bitcast(reduce(ir.minimum, witnesses), "float32")
    return (peak <= _bits(least * contrast)) & (peak < _bits(ir.const(np.inf, "float32")))


class Gauge:
    """Transforms the inputs of the tile at `corner`, some channels at a time, and finds how large they are.

    Its `levels` are magnitudes times `channel_scales`, the greatest that each lane has met: first of the
    whole tile, and then of a few pixels, its witnesses, of which every output's window holds one.
    """

    def __init__(
        self, k: ir.Builder, w: cc.Workload, scales: ir.Buffer, corner: Index, size: cc.Shape, lanes: int = 1
    ) -> None:
        self.k, self.w, self.scales, self.corner, self.size = k, w, scales, corner, size
        window, places = w.attrs["window"], []
        axes = zip(corner[1:], size, w.live.inputs[0].shape[1:3], window.pads, window.dilations, strict=True)
        for start, side, extent, (before, _), dilation in axes:
            last = (extent - 1 + before - start) // dilation  # one beyond the image gives way to its edge
            places.append([k.let(ir.minimum(last, n)) for n in self._witnesses(side)])
        self.witnesses = list(product(*places))
        self.levels = [k.register(0.0, lanes) for _ in range(self.count(*size))]

    @staticmethod
    def _witnesses(side: int) -> list[int]:
        return [2, side - 1] if side > 2 else [2]

    @classmethod
    def count(cls, height: int, width: int) -> int:
        """How many levels a tile of this size has."""
        return 1 + len(cls._witnesses(height)) * len(cls._witnesses(width))

    def read(self, place: Sequence[Expr | int], channel: Expr) -> Expr:
        w = self.w
        element = w.attrs["window"].read(w.inputs[0], self.corner, place, channel, w.attrs["fill"])
        return ir.splat(element.cast("float32"), channel.lanes)

    def transform(self, channel: Expr) -> Grid:
        k, (height, width) = self.k, self.size
        peaks: list[Expr] = []

        def down(column: Sequence[Expr]) -> list[Expr]:
            column = list(map(k.let, column))
            peaks.append(k.let(reduce(greater, [*(ir.unary("fabs", x) for x in column), *peaks[-1:]])))
            return _input_line(column)

        patch = [[self.read((i, j), channel) for j in range(width + 2)] for i in range(height + 2)]
        transformed = _both_ways(down, _input_line, patch, k.let)
        witnesses = [ir.unary("fabs", self.read(place, channel)) for place in self.witnesses]
        for level, magnitude in zip(self.levels, [peaks[-1], *witnesses], strict=True):
            scaled = k.let(magnitude * _HEADROOM * self.scales[channel])
            whole = ir.shuffle([scaled], [min(n, scaled.lanes - 1) for n in range(level.lanes)])
            k.set(level, greater(level, whole))
        return transformed
