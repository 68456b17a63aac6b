"""Non-maximum suppression as one op, which ranks only the boxes that pass, and only as it needs them."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ceil_div, ir, ops
from core_compiler.ir import Expr, Tensor

from .heaps import Heap, grade, key_of, position_of, sieve


def select(k: ir.Builder, out: ir.Buffer, operands: tuple[Tensor, ...], lanes: int = 1) -> None:
    """A task for each row takes boxes from a heap, and tries each against vectors of those kept."""
    boxes, scores, floor, overlap, most = operands
    (images, classes, extent), (rows, limit) = scores.shape, out.shape
    keys = k.workspace((rows, extent), DType.INT64)
    chosen = k.workspace((rows, ceil_div(limit, lanes), 4, lanes), boxes.dtype)
    for image, kind in k.parallel(images, classes):
        row, threshold, count, kept = image * classes + kind, k.let(floor[()]), k.register(0), k.register(0)
        heap, wanted = Heap(k, keys, row), k.let(ir.clamp(most[()], 0, limit).cast(DType.INDEX))

        def passes(position: Expr) -> Expr:
            score = scores[image, kind, position]
            return (position < extent) & score.eq(score) & ~(score <= threshold)

        for i in sieve(k, extent, 2 * lanes, lambda start, n: _any(k, passes(start + ir.lane(n)))):
            with k.when(passes(i)):
                heap.put(count, ~key_of(grade(scores[image, kind, i]), i))
                k.set(count, count + 1)
        size = k.assume(count, 0, cc.bound(extent))
        for n in k.range(size // 2):
            heap.sink(size // 2 - 1 - n, heap[size // 2 - 1 - n], size)
        for n in k.range(size):
            with k.when(kept < wanted):
                best, place = k.let(position_of(~heap.pop(size - n))), k.assume(kept, 0, limit - 1)
                box = [k.let(boxes[image, best.cast(DType.INDEX), side]) for side in range(4)]
                alive = k.register(True)
                for group in k.range((place + lanes - 1) // lanes):
                    with k.when(alive):
                        others = [chosen[row, group, side, ir.lane(lanes)] for side in range(4)]
                        k.set(alive, ~_any(k, ops.too_close(box, others, overlap[()])))
                with k.when(alive):
                    with k.when((place % lanes).eq(0)):  # an empty box is close to none
                        for side in range(4):
                            k.store(chosen, (row, place // lanes, side, ir.lane(lanes)), 0.0)
                    for side in range(4):
                        k.store(chosen, (row, place // lanes, side, place % lanes), box[side])
                    k.store(out, (row, place), best)
                    k.set(kept, kept + 1)
        for place in k.range(k.assume(kept, 0, limit), limit):
            k.store(out, (row, place), -1)


def _any(k: ir.Builder, condition: Expr) -> Expr:
    return ir.fold_lanes(lambda a, b: a | b, k.let(condition.cast("int32"))).ne(0)


def _by_sorting(boxes: Value, scores: Value, floor: Value, overlap: Value, most: Value, limit: int) -> Value:
    """The same from primitives, whose sort has work for all the threads of a grid."""
    images, classes, extent = scores.shape
    rows, room = images * classes, cc.bound(extent)
    passes = ops.bit_and(ops.equal(scores, scores), ops.invert(ops.less_equal(scores, floor)))
    # NaN sorts last, behind even a score of minus infinity.
    keys = ops.pad(
        ops.where(passes, ops.negate(scores), math.nan), math.nan, pads=[(0, 0), (0, 0), (0, room - extent)]
    )
    order = ops.argsort(ops.reshape(keys, shape=(rows, room)), count=room)
    places = ops.broadcast(
        ops.reshape(order, shape=(images, classes * room, 1)), shape=(images, classes * room, 4)
    )
    ranked = ops.reshape(ops.gather_elements(boxes, places, axis=1), shape=(rows, room, 4))
    counts = ops.reduce(ops.cast(passes, dtype=DType.INT64), kind="sum", axes=[2])
    kept = ops.suppress(ranked, ops.reshape(counts, shape=[rows]), overlap, limit=limit)
    taken = ops.bit_and(ops.less_equal(0, kept), ops.less(np.arange(limit), most))
    return ops.where(taken, ops.gather_elements(order, kept, axis=1), -1)


def _define(*operands: Tensor, limit: int) -> cc.Procedure:
    """Of `boxes` [B, N, 4], `scores` [B, C, N], and the scalars `floor`, `overlap` and `most`.

    For each of the B * C rows of scores: the positions of the first `most` boxes that `ops.suppress`
    keeps, best first, and then -1 up to `limit`. A score counts unless it is NaN or at most `floor`.
    """
    boxes, scores, *scalars = operands
    pairs = zip(boxes.shape, (*scores.shape[::2], 4), strict=False)
    fits = all(a == b or cc.is_free(a, b) for a, b in pairs)
    if not fits or (boxes.rank, scores.rank) != (3, 3) or any(x.rank for x in scalars):
        raise cc.ModelError("it takes boxes [B, N, 4], scores [B, C, N] and three scalars")

    def meaning(*arrays: cc.Array) -> cc.Array:
        boxes, scores, floor, overlap, most = map(cc.constant, arrays)
        return _by_sorting(boxes, scores, floor, overlap, most, limit).array()

    shape = (scores.shape[0] * scores.shape[1], limit)
    return cc.Procedure(shape, DType.INT64, partial(select, operands=operands), meaning)


select_boxes = cc.Op("select_boxes", _define, cc.Role.OPAQUE)


def _spelt_out(value: Value, _: Mapping[Value, int]) -> Value | None:
    if value.op is not select_boxes:
        return None
    boxes, scores, floor, overlap, most = value.inputs
    return _by_sorting(boxes, scores, floor, overlap, most, value.attrs["limit"])


def sort_on_grids(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    return graph.rewrite(_spelt_out) if target.machine.execution == "grid" else graph


PASSES = [cc.Pass("sort_on_grids", "match", sort_on_grids)]
