"""Ops that move elements without changing them."""

import math
from functools import lru_cache
from itertools import accumulate, product
from typing import Literal

from ... import ir
from ...dtypes import DType, Shape
from ...ir import Expr, Index, Tensor
from ...sizes import bound, describe, greatest, is_free, least
from ..compute import Compute
from ..values import Role
from .base import agreed, broadcast_index, broadcast_shape, moved, primitive, replaced, require, require_axes


def _reshaped(index: Index, source: Shape, *, shape: Shape) -> Index:
    if is_free(*source, *shape) and (cut := _cut(source, shape)):
        i, j = cut
        return _reshaped(index[:i], source[:i], shape=shape[:j]) + _reshaped(
            index[i:], source[i:], shape=shape[j:]
        )
    return ir.unravel(ir.ravel(index, source), shape)


@lru_cache(maxsize=1024)
def _cut(a: Shape, b: Shape) -> tuple[int, int] | None:
    """Where a reshape falls into two, so that a free size that it leaves alone takes no part."""
    for i, j in product(range(1, len(a)), range(1, len(b))):
        if math.prod(a[:i]) == math.prod(b[:j]) or math.prod(a[i:]) == math.prod(b[j:]):
            return i, j
    return None


def _transposed(index: Index, _source: Shape, *, axes: Shape) -> Index:
    return tuple(index[axis] for axis in axes)


@primitive(Role.VIEW, forward=_reshaped)
def reshape(x: Tensor, *, shape: Shape) -> Compute:
    agreed(math.prod(shape), x.size, problem=f"{x.size} elements cannot take shape {describe(shape)}")
    return moved(x, shape, lambda *i: _reshaped(i, shape, shape=x.shape))


@primitive(Role.VIEW, forward=_transposed)
def transpose(x: Tensor, *, axes: Shape) -> Compute:
    require(sorted(axes) == list(range(x.rank)), f"{list(axes)} is not an order of the axes")
    return Compute((x.shape[a] for a in axes), lambda *i: x[[i[axes.index(a)] for a in range(x.rank)]])


@primitive(Role.VIEW)
def broadcast(x: Tensor, *, shape: Shape) -> Compute:
    require(x.rank <= len(shape), problem := f"it does not broadcast to {describe(shape)}")
    for pair in zip(broadcast_shape(x.shape, shape), shape, strict=True):
        agreed(*pair, problem=problem)
    return moved(x, shape, lambda *i: broadcast_index(i, x.shape))


@primitive(Role.VIEW)
def strided_slice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Compute:
    """`shape` elements along each axis, from `starts`, `steps` apart."""
    require(len(starts) == len(steps) == len(shape) == x.rank, "each axis needs a start, step and size")
    for start, step, count, extent in zip(starts, steps, shape, x.shape, strict=True):
        some = 0 if 0 in shape else least(count, 1)
        first, last = (start, start + (count - 1) * step)[:: 1 if step >= 0 else -1]
        # An empty slice may start anywhere. Most others are seen to fit without that allowance.
        for margin in (first, extent - 1 - last):
            require((margin >= 0) is True or margin * some >= 0, "the slice leaves the tensor")
    return moved(x, shape, lambda *i: [a + n * b for n, a, b in zip(i, starts, steps, strict=True)], *starts)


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
    for n, pair in zip(x.shape, pads, strict=True):
        if mode != "constant" and 0 not in shape and any(pair):
            require(n > 0, "an empty tensor has no edge to repeat")
    ends = [n if after else bound(n) for n, (_, after) in zip(x.shape, pads, strict=True)]

    def fold(i: Expr, n: int, pair: tuple[int, int]) -> Expr:
        if not any(pair):
            return i
        if mode == "wrap":
            n = greatest(n, 1)
            return ir.maximum(i + n * bound(pair[0]), 0) % n if is_free(n) else i % n
        if mode == "reflect" and bound(n) > 1:
            period = greatest(2 * n - 2, 1)
            phase = (ir.maximum(ir.maximum(i, -i), 0) if is_free(n) else i) % period
            i = ir.minimum(phase, period - phase)
        return ir.maximum(ir.minimum(i, n - 1), 0)

    def element(*index: Expr) -> Expr:
        source = [i - before for i, (before, _) in zip(index, pads, strict=True)]
        if mode == "constant":
            return ir.guard(ir.inside(source, ends), x[source], fill[(0,) * fill.rank])
        return x[list(map(fold, source, x.shape, pads))]

    return Compute(shape, element)


@primitive(Role.GATHER)
def concat(*parts: Tensor, axis: int) -> Compute:
    require_axes(parts[0], [axis])
    require(len({x.rank for x in parts}) == 1, problem := f"the shapes may differ only along axis {axis}")
    axes = enumerate(zip(*(x.shape for x in parts), strict=True))
    shape = [sum(sizes) if a == axis else agreed(*sizes, problem=problem) for a, sizes in axes]
    starts = [0, *accumulate(x.shape[axis] for x in parts)]

    def among(first: int, stop: int, index: Index) -> Expr:
        i = index[axis]
        if stop - first == 1:
            own = (i >= starts[first]) & (i < starts[stop])
            return ir.guard(own, parts[first][replaced(index, [axis], [i - starts[first]])])
        middle = (first + stop) // 2
        return ir.where(i < starts[middle], among(first, middle, index), among(middle, stop, index))

    return Compute(shape, lambda *i: among(0, len(parts), i))


@primitive(Role.GATHER)
def update(x: Tensor, rows: Tensor, starts: Tensor, *, axis: int) -> Compute:
    """`x`, with `rows` put along `axis` from `starts`, which broadcasts along the axes before it."""
    require_axes(x, [axis])
    require(rows.rank == x.rank and rows.dtype is x.dtype, problem := "the rows must fit the tensor")
    pairs = enumerate(zip(x.shape, rows.shape, strict=True))
    shape = [pair[0] if a == axis else agreed(*pair, problem=problem) for a, pair in pairs]
    require(rows.shape[axis] <= x.shape[axis], problem)

    def element(*index: Expr) -> Expr:
        row = index[axis] - first_row(starts, index[:axis], x.shape[axis] - rows.shape[axis])
        new = ir.inside([row], [rows.shape[axis]])
        return ir.where(new, ir.masked(new, rows[replaced(index, [axis], [row])]), x[index])

    return Compute(shape, element)


def first_row(starts: Tensor, index: Index, last: int) -> Expr:
    """The start for an index, held between 0 and `last`."""
    start = starts[broadcast_index(index, starts.shape)].cast(DType.INT64)
    return ir.clamp(start, 0, greatest(last, 0)).cast(DType.INDEX)


def position(index: Expr, extent: int) -> Expr:
    """An integer from data as an index: counted from the end if negative, then kept in bounds."""
    require(index.dtype.is_integer, "indices must be integers")
    wide = index if index.dtype in (DType.INT32, DType.INT64) else index.cast(DType.INT64)
    wide = wide if bound(extent) < 2**31 else wide.cast(DType.INT64)
    return ir.clamp(ir.where(wide < 0, wide + extent, wide), 0, greatest(extent - 1, 0)).cast(DType.INDEX)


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
    require(indices.rank == x.rank, problem := "the indices must fit the tensor's other axes")
    for a, n in enumerate(indices.shape):
        require(a == axis or n <= x.shape[a], problem)
    require(x.shape[axis] or not indices.size, "an empty axis has nothing to take")
    return moved(x, indices.shape, lambda *i: replaced(i, [axis], [position(indices[i], x.shape[axis])]))
