"""Ops that no formula gives. Each is portable loop IR, beside its meaning in NumPy."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ... import ir
from ...dtypes import Array, DType, ceil_div
from ...ir import Buffer, Builder, Expr, Tensor
from ..compute import Procedure, Reduction, ReductionKind
from ..evaluator import UFUNCS
from ..values import Role
from .base import agreed, primitive, replaced, require, require_axes
from .movement import position
from .reductions import widened

_BLOCK = 512
"""A running total restarts this often, so that its rounding error stays small."""

_RUN = 32
"""The elements that one task of a sort ranks or merges."""


@primitive(Role.OPAQUE)
def scan(x: Tensor, *, kind: ReductionKind, axis: int) -> Procedure:
    """The reduction of each prefix along `axis`."""
    require_axes(x, [axis])
    require(kind in UFUNCS and not x.dtype.is_half, "it takes a reduction, and no half type")
    reduction = Reduction(kind, ())

    def build(k: Builder, out: Buffer) -> None:
        for line in k.parallel(*(1 if a == axis else n for a, n in enumerate(x.shape))):
            total = k.register(reduction.identity(x.dtype))
            for start, length in k.tiles(x.shape[axis], _BLOCK):
                part = k.register(reduction.identity(x.dtype))
                for i in k.range(length):
                    index = replaced(line, [axis], [start + i])
                    k.set(part, reduction.combine(part, x[index]))
                    k.store(out, index, reduction.combine(total, part))
                k.set(total, reduction.combine(total, part))

    def meaning(array: Array) -> Array:
        wide = np.float64 if x.dtype.is_float else array.dtype
        with np.errstate(all="ignore"):
            return UFUNCS[kind].accumulate(array, axis, wide).astype(array.dtype)

    return Procedure(x.shape, x.dtype, build, meaning)


@primitive(Role.OPAQUE)
def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, kind: ReductionKind | Literal["set"] = "set"
) -> Procedure:
    """`x` [B, N, C], with each of `updates` [B, M, C] in turn put at, or reduced into, its index.

    `indices` [B, M, C or 1] count along N, and are treated as `gather` treats them.
    """
    require(x.rank == indices.rank == updates.rank == 3, "each operand has three axes")
    (batch, extent, channels), count = x.shape, updates.shape[1]
    problem, wide = "the operands' shapes do not agree", indices.shape[2] != 1
    batch, count = (
        agreed(batch, *(y.shape[0] for y in (indices, updates)), problem=problem),
        agreed(count, indices.shape[1], problem=problem),
    )
    channels = agreed(channels, updates.shape[2], *indices.shape[2:] * wide, problem=problem)
    require(updates.dtype is x.dtype and indices.dtype.is_integer, "the operands' types do not agree")
    require(extent or not updates.size, "an empty axis has no place for updates")

    def build(k: Builder, out: Buffer) -> None:
        for index in k.parallel(*x.shape):
            k.store(out, index, x[index])
        for b, c in k.parallel(batch, channels):
            for m in k.range(count):
                place = b, k.let(position(indices[b, m, c if wide else 0], extent)), c
                new = updates[b, m, c]
                k.store(out, place, new if kind == "set" else Reduction(kind, ()).combine(out[place], new))

    def meaning(array: Array, places: Array, news: Array) -> Array:
        b, _, c = np.indices(news.shape)
        places = places.astype(np.int64)
        places = np.where(places < 0, places + extent, places).clip(0, extent - 1)
        result = array.copy()
        if kind == "set":
            result[b, places, c] = news
        else:
            with np.errstate(all="ignore"):
                UFUNCS[kind].at(result, (b, places, c), news)
        return result

    return Procedure(x.shape, x.dtype, build, meaning)


@primitive(Role.OPAQUE)
def argsort(x: Tensor, *, count: int, descending: bool = False) -> Procedure:
    """For each row of `x` [B, N], the int64 positions of its first `count` elements in order.

    Equal elements keep their order, and NaN is the greatest. It is a merge sort in which every run
    is cut to `count`, so that finding a few costs little.
    """
    require(x.rank == 2 and 0 <= count <= x.shape[1] < 2**31, "it takes rows of `count` or more")
    rows, extent, count = x.shape[0], int(x.shape[1]), int(count)

    def precedes(row: Expr, first: Expr, second: Expr) -> Expr:
        a, b = (widened(x[row, i.cast(DType.INDEX)]) for i in (first, second))
        low, high = (b, a) if descending else (a, b)
        return (low < high) | (high.ne(high) & low.eq(low))

    def build(k: Builder, out: Buffer) -> None:
        def runs(width: int) -> Buffer:
            return k.workspace((rows, ceil_div(extent, width), min(width, count)), DType.INT32)

        width, source = _RUN, runs(_RUN)
        for row, i in k.parallel(rows, extent):
            rank = k.register(0)
            for j in k.range(i // _RUN * _RUN, ir.minimum(i // _RUN * _RUN + _RUN, extent)):
                ahead = ir.where(j < i, ~precedes(row, i, j), precedes(row, j, i))
                k.set(rank, rank + ahead.cast(DType.INDEX))
            with k.when(rank < count):
                k.store(source, (row, i // _RUN, rank), i.cast(DType.INT32))
        while width < extent:
            merged = runs(2 * width)
            _merge(k, source, merged, rows, width, extent, precedes)
            width, source = 2 * width, merged
        for row, i in k.parallel(rows, count):
            k.store(out, (row, i), source[row, 0, i].cast(DType.INT64))

    def meaning(array: Array) -> Array:
        keys = array.astype(np.float32) if x.dtype.is_half else array
        if descending:
            return extent - 1 - np.argsort(keys[:, ::-1], kind="stable")[:, ::-1][:, :count]
        return np.argsort(keys, kind="stable")[:, :count]

    return Procedure((rows, count), DType.INT64, build, meaning)


def _merge(
    k: Builder,
    source: Buffer,
    merged: Buffer,
    rows: int,
    width: int,
    extent: int,
    precedes: Callable[[Expr, Expr, Expr], Expr],
) -> None:
    """Merges each pair of runs. A task finds by bisection where in both its piece starts."""
    _, pairs, length = merged.shape
    for row, pair, piece in k.parallel(rows, pairs, ceil_div(length, _RUN)):
        left, right = 2 * pair, 2 * pair + 1
        lefts, rights = (k.let(ir.clamp(extent - run * width, 0, source.shape[2])) for run in (left, right))
        start = piece * _RUN
        stop = k.let(ir.minimum(ir.minimum(start + _RUN, length), lefts + rights))
        i, bound = k.register(ir.maximum(start - rights, 0)), k.register(ir.minimum(start, lefts))
        for _ in k.range(source.shape[2].bit_length() if length > _RUN else 0):
            with k.when(i < bound):
                middle = k.let((i + bound) >> 1)
                past = k.let(precedes(row, source[row, right, start - middle - 1], source[row, left, middle]))
                k.set(bound, ir.where(past, middle, bound))
                k.set(i, ir.where(past, i, middle + 1))
        for place in k.range(start, stop):
            j = k.let(place - i)
            a = k.let(ir.guard(i < lefts, source[row, left, i]))
            b = k.let(ir.guard(j < rights, source[row, right, j]))
            from_right = k.let((j < rights) & ((i >= lefts) | precedes(row, b, a)))
            k.store(merged, (row, pair, place), ir.where(from_right, b, a))
            k.set(i, ir.where(from_right, i, i + 1))


def too_close(a: list[Expr], b: list[Expr], overlap: Expr) -> Expr:
    """Whether two boxes' intersection over union exceeds `overlap`."""
    high, wide = (ir.minimum(a[n + 2], b[n + 2]) - ir.maximum(a[n], b[n]) for n in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    common = high * wide
    return (high > 0) & (wide > 0) & (common / (first + second - common) > overlap)


@primitive(Role.OPAQUE)
def suppress(boxes: Tensor, counts: Tensor, overlap: Tensor, *, limit: int) -> Procedure:
    """Greedy non-maximum suppression of the first `counts` [B] of each row of `boxes` [B, N, 4].

    A box is its least corner, then its greatest. It is kept unless its intersection over union with
    one kept before exceeds the scalar `overlap`. Gives the first `limit` positions kept, then -1.
    """
    require(boxes.rank == 3 and boxes.shape[2] == 4, "boxes have shape [B, N, 4]")
    require(counts.shape == boxes.shape[:1] and not overlap.shape, "each row needs a count")
    rows, extent, _ = boxes.shape

    def build(k: Builder, out: Buffer) -> None:
        for (row,) in k.parallel(rows):
            kept = k.register(0)
            for i in k.range(k.let(ir.clamp(counts[row], 0, extent).cast(DType.INDEX))):
                box, alive = [k.let(boxes[row, i, n]) for n in range(4)], k.register(kept < limit)
                for j in k.range(k.assume(ir.where(alive, kept, 0), 0, limit)):
                    with k.when(alive):
                        other = k.let(out[row, j].cast(DType.INDEX))
                        k.set(alive, ~too_close(box, [boxes[row, other, n] for n in range(4)], overlap[()]))
                with k.when(alive):
                    k.store(out, (row, kept), i.cast(DType.INT64))
                    k.set(kept, kept + 1)
            for j in k.range(k.assume(kept, 0, limit), limit):
                k.store(out, (row, j), -1)

    def meaning(corners: Array, valid: Array, most: Array) -> Array:
        result = np.full((rows, limit), -1)
        for row, candidates in enumerate(corners):
            areas = (candidates[:, 2:] - candidates[:, :2]).prod(1)
            kept: list[int] = []
            for i, box in enumerate(candidates[: max(valid[row], 0)]):
                others = candidates[kept]
                sides = np.minimum(others[:, 2:], box[2:]) - np.maximum(others[:, :2], box[:2])
                common = sides.prod(1)
                with np.errstate(all="ignore"):
                    close = (sides > 0).all(1) & (common / (areas[i] + areas[kept] - common) > most)
                if len(kept) < limit and not close.any():
                    kept.append(i)
            result[row, : len(kept)] = kept
        return result

    return Procedure((rows, limit), DType.INT64, build, meaning)
