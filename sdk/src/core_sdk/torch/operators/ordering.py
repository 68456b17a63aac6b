"""Sorting, and what picks or searches by order. Equal elements keep their order, and NaN is greatest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ..table import operator
from .elementwise import typed

if TYPE_CHECKING:
    from ..scope import Site


def _comparable(x: Value) -> Value:
    return t.cast(x, DType.UINT8) if x.dtype is DType.BOOL else x


def _picked(x: Value, axis: int, places: Value) -> tuple[Value, Value]:
    return ops.gather_elements(x, places, axis=t.axis_of(axis, x.rank)), places


@operator("sort.default", lifted=True)
def sort(n: Site, x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    return top(n, x, x.shape[axis], axis, descending, True)


@operator("sort.stable", lifted=True)
def stable_sort(n: Site, x: Value, *, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    return sort(n, x, dim, descending)


@operator("topk", lifted=True)
def top(n: Site, x: Value, count: int, axis: int, largest: bool, _sorted: bool) -> tuple[Value, Value]:
    return _picked(x, axis, t.argsort(_comparable(x), axis, count, descending=largest))


@operator("kthvalue.default", lifted=True)
def kth(n: Site, x: Value, k: int, axis: int, _keep: bool) -> tuple[Value, Value]:
    return _picked(x, axis, t.narrow(t.argsort(x, axis, k), axis, k - 1, k))


@operator("median.default", "median.dim", "nanmedian.default", "nanmedian.dim", lifted=True)
def median(n: Site, x: Value, axis: int | None = None, _keep: bool = False) -> Any:
    if axis is None:
        return median(n, t.reshape(x, [-1]), 0)[0]
    numbers = t.reduce(t.cast(ops.equal(x, x), DType.INT64), "sum", axis)
    rank = ops.maximum(numbers - 1, 0) / 2
    if n.op == "median":
        rank = ops.where(ops.less(numbers, x.shape[axis]), numbers, rank)
    return _picked(x, axis, _picked(t.argsort(x, axis), axis, rank)[0])


@operator("max.dim", "min.dim", lifted=True)
def extreme(n: Site, x: Value, axis: int, keep: bool) -> tuple[Value, Value]:
    return t.reduce(x, "max" if n.op == "max" else "min", axis), place_of_extreme(n, x, axis, keep)


@operator("argmax", "argmin", lifted=True)
def place_of_extreme(n: Site, x: Value, axis: int | None, _keep: bool) -> Value:
    x, axis = (t.reshape(x, [-1]), 0) if axis is None else (x, t.axis_of(axis, x.rank))
    return ops.arg_reduce(_comparable(x), kind=n.op.removeprefix("arg"), axis=axis)


@operator("cummax.default", "cummin.default", wide=True, lifted=True)
def running_extreme(n: Site, x: Value, axis: int) -> tuple[Value, Value]:
    x, axis = _comparable(x), t.axis_of(axis, x.rank)
    best = ops.scan(x, kind=n.op.removeprefix("cum"), axis=axis)
    records = ops.where(ops.bit_or(ops.equal(x, best), t.is_nan(x)), t.iota(x.shape, axis), 0)
    return best, ops.scan(records, kind="max", axis=axis)


@operator("searchsorted")
def search(
    n: Site, rows: Value, wanted: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    """PyTorch's own bisection, so that rows which are not sorted give what they give there."""
    common, extent = n.promoted(0, 1), rows.shape[-1]
    rows = _picked(rows, -1, n.places(sorter, extent))[0] if sorter else rows
    rows, wanted = typed(rows, common), typed(wanted, common)
    wanted = t.reshape(wanted, [-1]) if rows.rank == 1 else wanted
    beyond = ops.less if right or side == "right" else ops.less_equal
    start, stop = (t.full(wanted.shape, end, DType.INT64) for end in (0, extent))
    for _ in range(cc.bound(extent).bit_length()):
        middle = ops.shift_right(start + stop, 1)
        found = ops.bit_or(beyond(wanted, _picked(rows, -1, middle)[0]), ops.equal(start, stop))
        start, stop = ops.where(found, start, middle + 1), ops.where(found, middle, stop)
    return t.reshape(start, n.shape)


@operator("bucketize")
def bucketize(n: Site, x: Any, boundaries: Value, **options: bool) -> Value:
    return search(n, boundaries, x, side=None, sorter=None, **options)
