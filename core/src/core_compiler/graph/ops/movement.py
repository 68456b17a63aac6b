"""Ops that move elements without changing them."""

import math
from itertools import accumulate
from typing import Literal

from ... import ir
from ...dtypes import DType, Shape
from ...ir import Expr, Index, Tensor
from ..compute import Compute
from ..values import Role
from .base import broadcast_index, broadcast_shape, primitive, replaced, require, require_axes


def _reshaped(index: Index, source: Shape, *, shape: Shape) -> Index:
    return ir.unravel(ir.ravel(index, source), shape)


def _transposed(index: Index, _source: Shape, *, axes: Shape) -> Index:
    return tuple(index[axis] for axis in axes)


@primitive(Role.VIEW, forward=_reshaped)
def reshape(x: Tensor, *, shape: Shape) -> Compute:
    require(math.prod(shape) == x.size, f"{x.size} elements cannot take shape {list(shape)}")
    return Compute(shape, lambda *i: x[_reshaped(i, shape, shape=x.shape)])


@primitive(Role.VIEW, forward=_transposed)
def transpose(x: Tensor, *, axes: Shape) -> Compute:
    require(sorted(axes) == list(range(x.rank)), f"{list(axes)} is not an order of the axes")
    return Compute((x.shape[a] for a in axes), lambda *i: x[[i[axes.index(a)] for a in range(x.rank)]])


@primitive(Role.VIEW)
def broadcast(x: Tensor, *, shape: Shape) -> Compute:
    require(broadcast_shape(x.shape, shape) == shape, f"it does not broadcast to {list(shape)}")
    return Compute(shape, lambda *i: x[broadcast_index(i, x.shape)])


@primitive(Role.VIEW)
def strided_slice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Compute:
    """`shape` elements along each axis, from `starts`, `steps` apart."""
    require(len(starts) == len(steps) == len(shape) == x.rank, "each axis needs a start, step and size")
    for start, step, count, extent in zip(starts, steps, shape, x.shape, strict=True):
        ends = (start, start + (count - 1) * step)
        require(0 in shape or (min(ends) >= 0 and max(ends) < extent), "the slice leaves the tensor")
    return Compute(shape, lambda *i: x[[a + n * b for n, a, b in zip(i, starts, steps, strict=True)]])


@primitive(Role.GATHER)
def pad(
    x: Tensor,
    fill: Tensor,
    *,
    pads: tuple[tuple[int, int], ...],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Compute:
    """Adds (before, after) elements along each axis; a negative count removes. `fill` is a scalar."""
    require(len(pads) == x.rank and fill.size == 1, "it takes a pair for each axis, and one fill value")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"{mode!r} is not a padding mode")
    shape = [n + before + after for n, (before, after) in zip(x.shape, pads, strict=True)]
    require(mode == "constant" or x.size or 0 in shape, "an empty tensor has no edge to repeat")

    def fold(i: Expr, n: int) -> Expr:
        if mode == "wrap":
            return i % max(n, 1)
        if mode == "edge" or n < 2 or (i.lo >= 0 and i.hi < n):
            return ir.clamp(i, 0, n - 1)
        phase = i % (2 * n - 2)
        return ir.minimum(phase, 2 * n - 2 - phase)

    def element(*index: Expr) -> Expr:
        source = [i - before for i, (before, _) in zip(index, pads, strict=True)]
        if mode == "constant":
            return ir.guard(ir.inside(source, x.shape), x[source], fill[(0,) * fill.rank])
        return x[[fold(i, n) for i, n in zip(source, x.shape, strict=True)]]

    return Compute(shape, element)


@primitive(Role.GATHER)
def concat(*parts: Tensor, axis: int) -> Compute:
    require_axes(parts[0], [axis])
    others = {(x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    require(len(others) == 1, f"the shapes may differ only along axis {axis}")
    starts = [0, *accumulate(x.shape[axis] for x in parts)]

    def among(first: int, stop: int, index: Index) -> Expr:
        i = index[axis]
        if stop - first == 1:
            own = (i >= starts[first]) & (i < starts[stop])
            return ir.guard(own, parts[first][replaced(index, [axis], [i - starts[first]])])
        middle = (first + stop) // 2
        return ir.where(i < starts[middle], among(first, middle, index), among(middle, stop, index))

    shape = (*parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :])
    return Compute(shape, lambda *i: among(0, len(parts), i))


def position(index: Expr, extent: int) -> Expr:
    """An integer from data as an index: counted from the end if negative, then kept in bounds."""
    require(index.dtype.is_integer, "indices must be integers")
    wide = index if index.dtype in (DType.INT32, DType.INT64) else index.cast(DType.INT64)
    wide = wide if extent < 2**31 else wide.cast(DType.INT64)
    return ir.clamp(ir.where(wide < 0, wide + extent, wide), 0, max(extent - 1, 0)).cast(DType.INDEX)


@primitive(Role.GATHER)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Compute:
    """NumPy's `take`. An index out of range reads the nearest element: see `Graph.require`."""
    require_axes(x, [axis])
    stop, extent = axis + indices.rank, x.shape[axis]
    require(extent or not indices.size, "an empty axis has nothing to take")
    return Compute(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        lambda *i: x[(*i[:axis], position(indices[i[axis:stop]], extent), *i[stop:])],
    )


@primitive(Role.GATHER)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Compute:
    """NumPy's `take_along_axis`, with `gather`'s treatment of indices."""
    require_axes(x, [axis])
    fits = all(a == axis or n <= x.shape[a] for a, n in enumerate(indices.shape[: x.rank]))
    require(indices.rank == x.rank and fits, "the indices must fit the tensor's other axes")
    require(x.shape[axis] or not indices.size, "an empty axis has nothing to take")
    return Compute(indices.shape, lambda *i: x[replaced(i, [axis], [position(indices[i], x.shape[axis])])])
