"""The ops that are written as loop IR: scan, sort, scatter and suppression."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import Shape, ops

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


def cases() -> Iterator[Case]:
    yield Case("scan.sum", partial(_scan, "sum", (3, 67), 1, "float32"))
    yield Case("scan.max-int32", partial(_scan, "max", (13, 19), 0, "int32"))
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
