"""The operators whose results have a size that is counted from data."""

import math
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from ...algebra.suppression import select_boxes
from .. import tensors as t
from ..scope import Call
from ..table import operator


def true_places(n: Call, mask: Value) -> Value:
    """The positions at which a vector is true."""
    if not mask.size:
        return t.full([0], 0, DType.INT64)
    counts = ops.scan(t.cast(mask, DType.INT64), kind="sum", axis=0)
    slots = ops.where(mask, counts - 1, mask.size)
    places = t.put(t.full([mask.size + 1], 0, DType.INT64), slots, t.iota(mask.shape, 0))
    n.held.append(places)
    total = t.at(t.pad(counts, {0: (1, 0)}), 0, mask.size)
    return t.narrow(places, 0, 0, n.count(total, mask.size))


def _take(x: Value, places: Value) -> Value:
    return ops.gather(x, places, axis=0)


@operator("NonZero")
def non_zero(n: Call, x: Value) -> Value:
    if x not in n.scope.selected:
        n.scope.selected[x] = true_places(n, t.reshape(t.cast(x, DType.BOOL), [x.size]))
    places = n.scope.selected[x]
    if x.rank == 1:
        return t.unsqueeze(places, 0)
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.rank)]
    return ops.rem(places / t.numbers(strides, (x.rank, 1)), t.numbers(x.shape, (x.rank, 1)))


@operator("Compress")
def compress(n: Call, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = t.reshape(x, [x.size]) if axis is None else x
    axis = t.axis_of(axis or 0, x.rank)
    length = cc.least(condition.size, x.shape[axis])
    if length != condition.size:
        within = ops.less(t.iota(condition.shape, 0), length)
        n.require(ops.bit_or(within, ops.invert(condition)), "the condition is true beyond the tensor")
    return ops.gather(x, true_places(n, t.narrow(condition, 0, 0, length)), axis=axis)


@operator("Unique")
def unique(n: Call, x: Value, *, sorted: int, axis: int | None = None) -> Any:
    x = t.reshape(x, [x.size]) if axis is None else x
    axis = t.axis_of(axis or 0, x.rank)
    extent, rows = x.shape[axis], t.merge(t.move(x, axis, 0), 1, x.rank)
    order = counting = t.iota([extent], 0)
    if not extent:
        return x, counting, counting, counting
    # A stable sort by each column, the most significant last, puts the rows in order.
    for column in reversed(range(rows.shape[1])):
        order = _take(order, t.argsort(_take(t.step(t.move(rows, 0, 1), column), order), 0))
    a, b = _take(rows, order), _take(rows, t.pad(order, {0: (1, -1)}))
    equal = ops.bit_or(ops.equal(a, b), ops.bit_and(t.is_nan(a), t.is_nan(b)))
    begins = ops.bit_or(ops.invert(t.reshape(t.reduce(equal, "min", 1), [extent])), ops.equal(counting, 0))
    n.held = [order, begins]
    starts = true_places(n, begins)
    counts, firsts = t.pad(starts, {0: (-1, 1)}, extent) - starts, _take(order, starts)
    inverse = t.put(counting, order, ops.scan(t.cast(begins, DType.INT64), kind="sum", axis=0) - 1)
    if not sorted:
        seen, ranks = t.argsort(firsts, 0), t.iota(starts.shape, 0)
        firsts, counts = _take(firsts, seen), _take(counts, seen)
        inverse = _take(t.put(ranks, seen, ranks), inverse)
    return ops.gather(x, firsts, axis=axis), firsts, inverse, counts


@operator("NonMaxSuppression")
def non_max_suppression(n: Call, boxes: Value, scores: Value, *settings: Any, center_point_box: int) -> Any:
    most, overlap, floor = (x and t.reshape(x, ()) for x in (*settings, None, None, None)[:3])
    _, classes, extent = scores.shape
    n.agree(boxes.shape[0], scores.shape[0], "each image needs boxes and scores")
    n.agree(boxes.shape[1], extent, "each box needs a score")
    most, overlap = most or cc.constant(0, DType.INT64), overlap or cc.constant(0.0)
    n.require(t.between(overlap, 0, 1), "the threshold of overlap must lie between 0 and 1")
    limit = min(max(n.number(most), 0), cc.bound(extent)) if most.is_constant else cc.bound(extent)
    if not limit or not scores.size:
        return t.full((0, 3), 0, DType.INT64)

    a, b = t.chunks(boxes, 2, 2)
    ends = (a - b / 2, a + b / 2) if center_point_box else (ops.minimum(a, b), ops.maximum(a, b))
    settings = floor or cc.constant(math.nan), overlap, most
    chosen = t.reshape(select_boxes(t.concat(ends, 2), scores, *settings, limit=limit), [-1])
    n.held = [chosen]
    places = true_places(n, ops.less_equal(0, chosen))
    row = places / limit
    return t.stack([row / classes, ops.rem(row, classes), _take(chosen, places)], 1)
