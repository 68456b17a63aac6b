"""Winograd's minimal filtering for 3x3 convolution: the algebra, for any target's schedule.

A tile of (m + 2) x (n + 2) inputs gives m x n outputs with one product for each input:

    output_transform(sum over channels of input_transform(tile) * transformed_weights)
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Expr, Tensor

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""Where the polynomials are sampled, besides infinity. Pairs of opposite sign share their sums."""

Grid = Sequence[Sequence[Expr]]
Line = Callable[[Sequence[Expr]], list[Expr]]


def refusal(w: cc.Workload) -> str | None:
    """Why a convolution cannot be done this way, or None."""
    window = w.attrs["window"]
    if (window.size, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return "the window is not 3x3 with stride and dilation 1"
    if w.attrs["groups"] != 1:
        return "the convolution is grouped"
    if any(x.dtype is not cc.DType.FLOAT32 for x in w.inputs):
        return "the operands are not float32"
    return None if cc.is_constant(w.inputs[1]) else "the weights are not constant"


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


def _both_ways(transform: Line, grid: Grid, keep: Callable[[Expr], Expr]) -> Grid:
    columns = [list(map(keep, transform(column))) for column in zip(*grid, strict=True)]
    return [transform(row) for row in zip(*columns, strict=True)]


def input_transform(tile: Grid, keep: Callable[[Expr], Expr] = lambda x: x) -> Grid:
    """`tile` has 4, 6 or 8 rows and columns, for 2, 4 or 6 of output.

    With `Builder.let` for `keep`, the columns are finished first, which takes fewer registers.
    """
    return _both_ways(_input_line, tile, keep)


def output_transform(products: Grid, keep: Callable[[Expr], Expr] = lambda x: x) -> Grid:
    return _both_ways(_output_line, products, keep)


def transformed_weights(weights: Tensor, height: int, width: int) -> cc.Compute:
    """float32 [positions, channels, filters], for output tiles of `height` x `width`."""
    factors = cc.Table(np.kron(_matrices(height)[1], _matrices(width)[1]), "float32")
    return cc.Compute(
        (factors.shape[0], *weights.shape[2:]),
        lambda p, c, f, tap: factors[p, tap] * weights[tap // 3, tap % 3, c, f].cast("float32"),
        cc.Reduction("sum", (9,)),
    )
