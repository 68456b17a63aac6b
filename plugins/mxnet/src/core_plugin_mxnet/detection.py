"""The two operators of the single-shot detector, SSD. A box is its left, top, right and bottom."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ops

from .layers import narrow, reshape, split


def priors(
    x: Value,
    *,
    sizes: Any = 1,
    ratios: Any = 1,
    steps: Sequence[float] = (-1, -1),
    offsets: Sequence[float] = (0.5, 0.5),
    clip: int = 0,
) -> Value:
    """The default boxes around each pixel. They depend only on the shape, so they are a constant."""
    (height, width), sizes, ratios = x.shape[2:], np.ravel(sizes), np.ravel(ratios)
    shapes = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = np.array([(size * ratio**0.5 * height / width, size / ratio**0.5) for size, ratio in shapes]) / 2
    axes = zip((height, width), offsets, steps, strict=True)
    rows, columns = ((np.arange(n) + offset) * (step if step > 0 else 1 / n) for n, offset, step in axes)
    centres = np.stack(np.meshgrid(columns, rows), -1)[:, :, None]
    boxes = np.concatenate([centres - halves, centres + halves], -1).reshape(1, -1, 4)
    return cc.constant(boxes.clip(0, 1) if clip else boxes, x.dtype)


def _decoded(shifts: Value, anchors: Value, variances: Sequence[float]) -> Value:
    low, high = split(anchors, num_outputs=2, axis=2)
    shift, growth = split(
        reshape(shifts, shape=(0, -1, 4)) * cc.constant(variances, shifts.dtype), num_outputs=2, axis=2
    )
    centre, half = shift * (high - low) + (low + high) / 2, ops.exp(growth) * (high - low) / 2
    return ops.concat(centre - half, centre + half, axis=2)


def _leading(flags: Value) -> Value:
    """The order of each row that puts what is flagged first, and otherwise changes nothing."""
    return ops.argsort(ops.cast(flags, dtype=DType.INT32), count=flags.shape[1], descending=True)


def _rows(table: Value, order: Value) -> Value:
    spread = ops.broadcast(reshape(order, shape=(0, 0, 1)), shape=(*order.shape, table.shape[2]))
    return ops.gather_elements(table, spread, axis=1)


def _survivors(boxes: Value, groups: Value, overlap: float) -> Value:
    """Which of [batch, boxes] outlast suppression within the [batch, group, boxes] that flag them."""
    batch, count, extent = groups.shape
    members = reshape(groups, shape=(-3, 0))
    order = _leading(members)
    ranked = ops.reshape(
        _rows(boxes, ops.reshape(order, shape=(batch, count * extent))), shape=(*order.shape, 4)
    )
    sizes = reshape(ops.reduce(ops.cast(members, dtype=DType.INT64), kind="sum", axes=[1]), shape=[-1])
    # MXNet suppresses at the threshold too.
    kept = ops.suppress(
        ranked, sizes, cc.constant(np.nextafter(np.float32(overlap), -1), boxes.dtype), limit=extent
    )
    places = reshape(ops.gather_elements(order, kept, axis=1), shape=(batch, -1, 1))
    real = reshape(ops.cast(ops.less_equal(0, kept), dtype=DType.INT32), shape=(batch, -1, 1))
    none = ops.broadcast(cc.constant(0, DType.INT32), shape=(batch, extent, 1))
    return ops.less(0, ops.scatter(none, places, real, kind="max"))


def detections(
    odds: Value,
    shifts: Value,
    anchors: Value,
    *,
    clip: int = 1,
    threshold: float = 0.01,
    nms_threshold: float = 0.5,
    force_suppress: int = 0,
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
    background_id: int = 0,
) -> Value:
    """[batch, anchors, 6]: a class, a score and a box, best first. A row that is dropped has the class -1.

    Class 0 is the background whatever `background_id` says, as in MXNet.
    """
    odds = ops.transpose(narrow(odds, axis=1, begin=1), axes=(0, 2, 1))
    (_, extent, classes), scores = odds.shape, ops.reduce(odds, kind="max", axes=[2])
    boxes = _decoded(shifts, anchors, variances)
    boxes = ops.minimum(ops.maximum(boxes, 0), 1) if clip else boxes
    labels = ops.cast(ops.arg_reduce(odds, kind="max", axis=2), dtype=boxes.dtype)
    found = ops.less_equal(threshold, scores)
    table = ops.where(found, ops.concat(labels, ops.cast(scores, dtype=boxes.dtype), boxes, axis=2), -1)
    unsorted = _rows(table, _leading(reshape(found, shape=(0, -1))))
    if not 0 < nms_threshold <= 1:
        return unsorted
    most = min(nms_topk, extent) if nms_topk > 0 else extent
    keys = reshape(ops.where(found, scores, -math.inf), shape=(0, -1))
    best = _rows(table, ops.argsort(keys, count=most, descending=True))
    labels = narrow(best, axis=2, end=1)
    row = reshape(labels, shape=(0, 1, -1))
    groups = (
        ops.less_equal(0, row)
        if force_suppress
        else ops.equal(row, cc.constant(np.arange(classes)[:, None], row.dtype))
    )
    labels = ops.where(_survivors(narrow(best, axis=2, begin=2), groups, nms_threshold), labels, -1)
    # Past the best, MXNet leaves the rows as they were before sorting.
    rest = narrow(ops.concat(best, narrow(unsorted, axis=1, begin=most), axis=1), axis=2, begin=1)
    return ops.concat(ops.pad(labels, -1, pads=((0, 0), (0, extent - most), (0, 0))), rest, axis=2)


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_contrib_MultiBoxPrior", "MultiBoxPrior"), priors),
    **dict.fromkeys(("_contrib_MultiBoxDetection", "MultiBoxDetection"), detections),
}
