"""Detection, and the custom operators of MediaPipe's segmentation models."""

import math
from typing import Any

from core_compiler import DType, Value, ops

from ..onnx import tensors as t
from ..onnx.operators.windows import window_of
from ..onnx.scope import Call
from .layers import transposed_conv, window
from .table import builtin


def _survivors(boxes: Value, scores: Value, eligible: Value, overlap: Any, limit: int) -> tuple[Value, Value]:
    """For each row of [rows, boxes] scores, the `limit` boxes that suppression keeps, and which are real."""
    order = t.argsort(ops.where(eligible, scores, -math.inf), 1, descending=True)
    counts = t.reshape(t.reduce(t.cast(eligible, DType.INT64), "sum", 1), [-1])
    kept = ops.suppress(ops.gather(boxes, order, axis=0), counts, overlap, limit=limit)
    return ops.gather_elements(order, kept, axis=1), ops.less_equal(0, kept)


@builtin("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppression(
    n: Call,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    floor: Value,
    sigma: Value | None = None,
) -> tuple[Value, ...]:
    if sigma:
        n.require(ops.equal(sigma, 0), "soft suppression is not supported")
    a, b = t.chunks(boxes, 1, 2)
    boxes, row = t.concat([ops.minimum(a, b), ops.maximum(a, b)], 1), t.unsqueeze(scores, 0)
    found = _survivors(boxes, row, ops.less(floor, row), t.reshape(overlap, ()), n.number(most))
    places, real = (t.squeeze(x, 0) for x in found)
    count = t.reshape(t.reduce(t.cast(real, DType.INT32), "sum", 0), ())
    chosen = [ops.where(real, ops.gather(scores, places, axis=0), 0)] if sigma else []
    return ops.where(real, places, 0), *chosen, count


@builtin("TFLite_Detection_PostProcess")
def detections(
    n: Call,
    encoded: Value,
    scores: Value,
    anchors: Value,
    *,
    num_classes: int,
    max_detections: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: int = 0,
    **scales: float,
) -> tuple[Value, ...]:
    """Boxes, classes, scores and their count. Suppression is by class if regular, else by a box's best."""
    t.expect(encoded.shape[0] == 1, "it takes a batch of one")
    divisors = t.along([scales[f"{side}_scale"] for side in "yxhw"], 0, 1, DType.FLOAT32)
    shift, growth = t.chunks(t.narrow(t.at(encoded, 0, 0), 1, 0, 4) / divisors, 1, 2)
    centre, size = t.chunks(anchors, 1, 2)
    centre, half = shift * size + centre, ops.exp(growth) * size * 0.5
    boxes = t.concat([centre - half, centre + half], 1)
    scores = t.narrow(t.at(scores, 0, 0), 1, scores.shape[2] - num_classes, scores.shape[2])

    def survivors(rows: Value, limit: int) -> tuple[Value, Value]:
        overlap = t.full((), nms_iou_threshold, DType.FLOAT32)
        return _survivors(boxes, rows, ops.less_equal(nms_score_threshold, rows), overlap, limit)

    if use_regular_nms:
        each, rows = min(detections_per_class, max_detections), t.move(scores, 0, 1)
        places, real = survivors(rows, each)
        best = t.reshape(ops.where(real, ops.gather_elements(rows, places, axis=1), -math.inf), [-1])
        best = t.pad(best, {0: (0, max(max_detections - best.size, 0))}, -math.inf)
        order = t.argsort(best, 0, max_detections, descending=True)
        places, best = (t.unsqueeze(ops.gather(x, order, axis=0), 1) for x in (t.reshape(places, [-1]), best))
        classes, real = t.unsqueeze(order / each, 1), ops.less(-math.inf, best)
    else:
        places, real = (
            t.move(x, 0, 1) for x in survivors(t.move(t.reduce(scores, "max", 1), 0, 1), max_detections)
        )
        rows = ops.gather(scores, t.squeeze(places, 1), axis=0)
        classes = t.argsort(rows, 1, min(max_classes_per_detection, num_classes), descending=True)
        best = ops.gather_elements(rows, classes, axis=1)

    def laid(x: Value) -> Value:
        """Of [detections, classes of each, ...]."""
        x = ops.where(t.per_channel(real, x.rank, 0), t.cast(x, DType.FLOAT32), 0)
        spare = max_classes_per_detection - x.shape[1]
        if use_regular_nms:
            return t.unsqueeze(t.pad(t.merge(x, 0, 2), {0: (0, spare * max_detections)}), 0)
        return t.unsqueeze(t.merge(t.pad(x, {1: (0, spare)}), 0, 2), 0)

    found = ops.gather(boxes, t.broadcast(places, best.shape), axis=0)
    return (
        laid(found),
        laid(classes),
        laid(best),
        t.reshape(t.reduce(t.cast(real, DType.FLOAT32), "sum", 0), [1]),
    )


@builtin("Convolution2DTransposeBias")
def transposed(n: Call, x: Value, weights: Value, bias: Value, **options: int) -> Value:
    axes = zip(x.shape[1:3], weights.shape[1:3], window(**options)["strides"], strict=True)
    same = not options["padding"]
    size = [(m - 1) * s + k - (max(k - (m - 1) % s - 1, 0) if same else 0) for m, k, s in axes]
    return transposed_conv(n, x, weights, bias, size, **options)


@builtin("MaxPoolingWithArgmax2D")
def pool_with_places(n: Call, x: Value, **options: int) -> tuple[Value, Value]:
    """A place is the number of a tap within its window."""
    sliding = window_of(x.shape[1:3], **window(**options))
    y = ops.pool(x, window=sliding, kind="max")
    padded, place = t.pad(x, dict(enumerate(sliding.pads, 1)), -math.inf), t.full((), 0, DType.FLOAT32)
    t.expect(math.prod(sliding.size) <= 256, "its window has more than 256 taps")
    for tap in reversed(range(math.prod(sliding.size))):
        axes = zip((1, 2), divmod(tap, sliding.size[1]), sliding.strides, strict=True)
        under = t.select(
            padded, {a: range(first, first + y.shape[a] * step, step) for a, first, step in axes}
        )
        place = ops.where(ops.equal(under, y), tap, place)
    return y, place


@builtin("MaxUnpooling2D")
def unpool(n: Call, x: Value, places: Value, **options: int) -> Value:
    attrs = window(**options)
    t.expect(
        attrs["strides"] == attrs["kernel_shape"], "windows that overlap or leave gaps are not supported"
    )
    high, wide = attrs["strides"]
    taps = t.reshape(t.iota([high * wide], 0, DType.INT32), (high, 1, wide, 1))
    y = ops.where(ops.equal(t.unsqueeze(t.cast(places, DType.INT32), 2, 4), taps), t.unsqueeze(x, 2, 4), 0)
    return t.merge(t.merge(y, 3, 5), 1, 3)
