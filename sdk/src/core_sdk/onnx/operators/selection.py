"""The operators whose results are ragged."""

import math
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator
from .ragged import Ragged, as_tensor, ragged, sizes_of, true_places, whole


@Ragged.rule("NonZero")
@operator("NonZero")
def non_zero(n: Call, x: Value | Ragged) -> Value | Ragged:
    mask = t.cast(x.filled(0) if isinstance(x, Ragged) else x, DType.BOOL)
    places, count = true_places(t.reshape(mask, [-1]))
    if mask.rank == 1:
        return ragged(t.unsqueeze(places, 0), 1, count)
    strides = [math.prod(mask.shape[axis + 1 :]) for axis in range(mask.rank)]
    return ragged(ops.rem(places / t.along(strides, 0, 2), t.along(mask.shape, 0, 2)), 1, count)


@Ragged.rule("Compress")
@operator("Compress")
def compress(n: Call, x: Any, condition: Any, *, axis: int | None = None) -> Any:
    x, condition = as_tensor(n, x), as_tensor(n, condition)
    if isinstance(x, Ragged) and (x.rank > 1 if axis is None else axis % x.rank != x.axis):
        return NotImplemented
    if axis is None and isinstance(x, Value):
        x = t.reshape(x, [-1])
    axis = t.axis_of(axis or 0, x.rank)
    mask = condition.filled(0) if isinstance(condition, Ragged) else condition
    own = sizes_of(x)[axis]
    if mask.size > own.bound or isinstance(x, Ragged):
        within = ops.less(t.iota(mask.shape, 0), own.value)
        n.require(ops.bit_or(within, ops.invert(mask)), "the condition is true beyond the tensor")
    places, count = true_places(t.narrow(mask, 0, 0, min(mask.size, own.bound)))
    return ragged(ops.gather(whole(x), places, axis=axis), axis, count)


@Ragged.rule("Unique")
@operator("Unique")
def unique(n: Call, given: Value | Ragged, *, sorted: int, axis: int | None = None) -> Any:
    if isinstance(given, Ragged) and given.rank > 1:
        return NotImplemented
    x = t.reshape(whole(given), [-1]) if axis is None else whole(given)
    axis = t.axis_of(axis or 0, x.rank)
    extent, rows = x.shape[axis], t.merge(t.move(x, axis, 0), 1, x.rank)
    size = sizes_of(given if isinstance(given, Ragged) else x)[axis].value
    counting = t.iota([extent], 0)
    if not extent:
        return x, counting, counting, counting

    def take(y: Value, places: Value) -> Value:
        return ops.gather(y, places, axis=0)

    # A stable sort by each column, the most significant last, puts the rows in order.
    keys = [t.step(t.move(rows, 0, 1), column) for column in reversed(range(rows.shape[1]))]
    if isinstance(given, Ragged):
        keys.append(ops.invert(given.valid))
    order = counting
    for key in keys:
        order = take(order, t.argsort(take(key, order), 0))
    ordered = take(rows, order)
    a, b = t.narrow(ordered, 0, 0, extent - 1), t.narrow(ordered, 0, 1, extent)
    equal = ops.bit_or(ops.equal(a, b), ops.bit_and(t.is_nan(a), t.is_nan(b)))
    repeats = t.pad(t.reshape(t.reduce(equal, "min", 1), [extent - 1]), {0: (1, 0)})
    begins = ops.bit_and(ops.invert(repeats), ops.less(counting, size))
    starts, count = true_places(begins)
    counts = ops.where(ops.less(counting + 1, count), take(starts, counting + 1), size) - starts
    firsts = take(order, starts)
    inverse = t.put(counting, order, ops.scan(t.cast(begins, DType.INT64), kind="sum", axis=0) - 1)
    if not sorted:
        seen = t.argsort(ops.where(ops.less(counting, count), firsts, extent), 0)
        firsts, counts = take(firsts, seen), take(counts, seen)
        inverse = take(t.put(counting, seen, counting), inverse)
    values = ragged(ops.gather(x, firsts, axis=axis), axis, count)
    return values, ragged(firsts, 0, count), ragged(inverse, 0, size), ragged(counts, 0, count)


@Ragged.rule("NonMaxSuppression")
@operator("NonMaxSuppression")
def non_max_suppression(n: Call, boxes: Any, scores: Any, *settings: Any, center_point_box: int) -> Any:
    if any(isinstance(x, Ragged) and x.axis != axis for x, axis in ((boxes, 1), (scores, 2))):
        return NotImplemented
    most, overlap, floor = (x and t.reshape(n.plain(x), ()) for x in (*settings, None, None, None)[:3])
    n.require(ops.equal(sizes_of(boxes)[1].value, sizes_of(scores)[2].value), "each box needs a score")
    eligible = scores.valid if isinstance(scores, Ragged) else cc.constant(True)
    boxes, scores = whole(boxes), whole(scores)
    _, classes, extent = scores.shape
    most, overlap = most or cc.constant(0, DType.INT64), overlap or cc.constant(0.0)
    n.require(t.between(overlap, 0, 1), "the threshold of overlap must lie between 0 and 1")
    limit = min(max(n.number(most), 0), extent) if most.is_constant else extent
    if not limit or not scores.size:
        return t.full((0, 3), 0, DType.INT64)

    eligible = ops.bit_and(eligible, ops.less(floor, scores) if floor else ops.equal(scores, scores))
    order = t.argsort(ops.where(eligible, scores, -math.inf), 2, descending=True)
    a, b = t.chunks(boxes, 2, 2)
    ends = (a - b / 2, a + b / 2) if center_point_box else (ops.minimum(a, b), ops.maximum(a, b))
    corners = t.merge(t.concat(ends, 2), 0, 2)
    ranked = ops.gather(corners, order + t.iota(order.shape, 0) * boxes.shape[1], axis=0)
    counts = t.reshape(t.reduce(t.cast(eligible, DType.INT64), "sum", 2), [-1])
    kept = ops.suppress(t.merge(ranked, 0, 2), counts, overlap, limit=limit)

    taken = ops.bit_and(ops.less_equal(0, kept), ops.less(t.iota(kept.shape, 1), most))
    places, count = true_places(t.reshape(taken, [-1]))
    chosen = t.reshape(ops.gather_elements(t.merge(order, 0, 2), kept, axis=1), [-1])
    row = places / limit
    found = t.stack([row / classes, ops.rem(row, classes), ops.gather(chosen, places, axis=0)], 1)
    return ragged(found, 0, count)
