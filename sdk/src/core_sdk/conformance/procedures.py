"""The ops that are written as loop IR: scan, sort, scatter, suppression and RoiAlign."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import Shape, ops

from ..algebra.regions import roi_align
from ..algebra.suppression import select_boxes
from .case import Case, Draw


def _scan(kind: str, shape: Shape, axis: int, dtype: str, d: Draw) -> cc.Value:
    return ops.scan(d.input(shape, dtype), kind=kind, axis=axis)


def _sort(length: int, count: int, dtype: str, d: Draw) -> cc.Value:
    x = np.round(d.array((3, length), "float32", (0, 9))).astype(cc.DType(dtype).numpy)  # with ties
    if cc.DType(dtype).is_float:
        x[1, length // 2] = np.nan
    return ops.argsort(d.given(x), count=count, descending=count < length)


def _scatter(kind: str, width: int, dtype: str, d: Draw) -> cc.Value:
    indices = d.input((2, 11, width), "int64", (-7, 6))  # with repeats
    return ops.scatter(d.input((2, 7, 5), dtype), indices, d.input((2, 11, 5), dtype), kind=kind)


def _suppress(d: Draw) -> cc.Value:
    """Whole coordinates and an odd threshold, so that no overlap is a close call."""
    corner, extent = d.array((2, 23, 2), "int32", (0, 6)), d.array((2, 23, 2), "int32", (2, 6))
    boxes = d.given(np.concatenate([corner, corner + extent], axis=2).astype(np.float32))
    counts, overlap = d.given(np.array([23, 5])), d.given(np.array(0.3137, np.float32))
    return ops.suppress(boxes, counts, overlap, limit=9)


def _select(d: Draw) -> cc.Value:
    corner, extent = d.array((2, 75, 2), "int32", (0, 30)), d.array((2, 75, 2), "int32", (2, 9))
    boxes = np.concatenate([corner, corner + extent], axis=2).astype(np.float32)
    scores = d.array((2, 2, 75), "int32", (0, 40)).astype(np.float32)  # with ties
    scores[0, 1, :70] = np.nan
    floor, overlap, most = (d.given(np.array(x)) for x in (np.float32(9), np.float32(0.3137), 35))
    return select_boxes(d.given(boxes), d.given(scores), floor, overlap, most, limit=37)


def _align(kind: str, channels: int, d: Draw) -> cc.Value:
    """Positions are exact in binary, so that none is a close call at an edge."""
    starts, steps = (d.array((5, 2), "int32", span).astype(np.float32) / 4 for span in ((-9, 20), (1, 9)))
    counts = np.array([[1, 1], [2, 4], [4, 1], [0, 2], [2, 2]], np.float32)
    x, images = d.input((2, 7, 9, channels), "float32"), d.input((5,), "int64", (0, 1))
    return roi_align(x, d.given(starts), d.given(steps), d.given(counts), images, bins=(2, 3), kind=kind)


def cases() -> Iterator[Case]:
    yield Case("scan.sum", partial(_scan, "sum", (3, 67), 1, "float32"))
    yield Case("scan.max-int32", partial(_scan, "max", (13, 19), 0, "int32"))
    yield Case("scan.rows", partial(_scan, "sum", (19, 37), 1, "float32"))
    yield Case("scan.prod", partial(_scan, "prod", (2, 7, 5), 1, "float32"), thorough=True)
    yield Case("scan.long", partial(_scan, "sum", (4099,), 0, "int64"), thorough=True)
    yield Case("argsort.top", partial(_sort, 37, 5, "float32"))
    yield Case("argsort.whole-int32", partial(_sort, 13, 13, "int32"))
    yield Case("argsort.one", partial(_sort, 1, 1, "float32"), thorough=True)
    yield Case("argsort.long-float16", partial(_sort, 300, 70, "float16"), thorough=True)
    yield Case("scatter.set", partial(_scatter, "set", 5, "float32"))
    yield Case("scatter.sum-int32", partial(_scatter, "sum", 1, "int32"))
    yield Case("scatter.max", partial(_scatter, "max", 5, "float32"), thorough=True)
    yield Case("suppress.boxes", _suppress)
    yield Case("suppress.scores", _select)
    yield Case("roi_align.mean", partial(_align, "mean", 19))
    yield Case("roi_align.max", partial(_align, "max", 131), thorough=True)
