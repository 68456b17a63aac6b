"""Reductions and the ops made of them. Reduced axes stay, with size 1."""

import math
from collections.abc import Callable
from typing import Literal

from ... import ir
from ...dtypes import DType, Shape
from ...ir import Expr, Index, Tensor
from ...sizes import greatest, is_free
from ..compute import Compute, Reduction, ReductionKind
from ..values import Role
from .base import broadcast_index, primitive, replaced, require, require_axes


def widened(x: Expr) -> Expr:
    return x.cast(DType.FLOAT32) if x.dtype.is_half else x


def over(shape: Shape, axes: Shape, kind: ReductionKind, term: Callable[[Index], Expr]) -> Compute:
    """The reduction of `term(index)` along `axes` of `shape`."""
    rank = len(shape)
    return Compute(
        (1 if axis in axes else n for axis, n in enumerate(shape)),
        lambda *i: term(ir.as_index(replaced(i[:rank], axes, i[rank:]))),
        Reduction(kind, tuple(shape[axis] for axis in axes)),
    )


def beside(reduced: Tensor, index: Index) -> Expr:
    """The element of a reduction to which `index` contributed."""
    return reduced[broadcast_index(index, reduced.shape)]


@primitive(Role.REDUCTION)
def reduce(x: Tensor, *, kind: ReductionKind, axes: Shape) -> Compute:
    """Half types give float32."""
    require_axes(x, axes)
    require(kind in ("sum", "prod", "max", "min"), f"{kind!r} is not a reduction")
    return over(x.shape, axes, kind, lambda i: widened(x[i]))


@primitive(Role.ANCHOR)
def arg_reduce(x: Tensor, *, kind: Literal["max", "min"], axis: int, last: bool = False) -> Compute:
    """The int64 position of the first or `last` extreme. NaN counts as the extreme."""
    require_axes(x, [axis])
    require(x.shape[axis] > 0, "an empty axis has no extreme")
    extreme = over(x.shape, (axis,), kind, lambda i: widened(x[i]))

    def position(i: Index) -> Expr:
        found = widened(x[i]).eq(beside(extreme, i)) | x[i].ne(x[i])
        return ir.where(found, i[axis].cast(DType.INT64), 0 if last else x.shape[axis] - 1)

    return over(x.shape, (axis,), "max" if last else "min", position)


def exponentials(x: Tensor, axis: int) -> tuple[Compute, Compute]:
    """`x` less its greatest value along `axis`, and the sum of the exponentials of that."""
    peak = over(x.shape, (axis,), "max", lambda i: widened(x[i]))
    shifted = Compute(x.shape, lambda *i: widened(x[i]) - beside(peak, i))
    return shifted, over(x.shape, (axis,), "sum", lambda i: ir.unary("exp", shifted[i]))


@primitive(Role.ANCHOR)
def softmax(x: Tensor, *, axis: int, log: bool = False) -> Compute:
    require_axes(x, [axis])
    shifted, total = exponentials(x, axis)
    if not log:
        return Compute(
            x.shape, lambda *i: (ir.unary("exp", shifted[i]) * (1 / beside(total, i))).cast(x.dtype)
        )
    # The peak's own 1 is kept out of the sum, where it would swamp small probabilities.
    peaks = over(x.shape, (axis,), "sum", lambda i: shifted[i].eq(0).cast(shifted.dtype))
    rest = over(x.shape, (axis,), "sum", lambda i: ir.where(shifted[i].eq(0), 0, ir.unary("exp", shifted[i])))
    excess = Compute(rest.shape, lambda *i: rest[i] + (peaks[i] - 1))
    return Compute(x.shape, lambda *i: (shifted[i] - ir.unary("log1p", beside(excess, i))).cast(x.dtype))


@primitive(Role.ANCHOR)
def normalize(x: Tensor, *, axes: Shape, epsilon: float, center: bool = True) -> Compute:
    """(x - mean) / sqrt(variance + epsilon); without `center`, x over its root mean square.

    With a scale and a bias after it, this is layer, instance, group and RMS normalisation.
    """
    require_axes(x, axes)
    count = greatest(math.prod(x.shape[axis] for axis in axes), 1)
    share = 1 / ir.as_expr(count, x.dtype.accumulator) if is_free(count) else 1 / count
    total = over(x.shape, axes, "sum", lambda i: widened(x[i]))
    centred = Compute(x.shape, lambda *i: widened(x[i]) - (beside(total, i) * share if center else 0))
    squares = over(x.shape, axes, "sum", lambda i: centred[i] * centred[i])
    return Compute(
        x.shape,
        lambda *i: (centred[i] * (1 / ir.unary("sqrt", beside(squares, i) * share + epsilon))).cast(x.dtype),
    )
