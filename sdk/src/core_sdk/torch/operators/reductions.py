"""Reductions, softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ...onnx.operators import reductions as onnx
from ..table import operator
from .elementwise import typed

if TYPE_CHECKING:
    from ..scope import Site

_REDUCTIONS = {
    "sum": "ReduceSum",
    "prod": "ReduceProd",
    "mean": "ReduceMean",
    "logsumexp": "ReduceLogSumExp",
    **dict.fromkeys(("amax", "max"), "ReduceMax"),
    **dict.fromkeys(("amin", "min"), "ReduceMin"),
}


def _axes(x: Value, axes: int | Sequence[int] | None) -> Sequence[int]:
    """None, or an empty list, means all."""
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


@operator("sum", "prod", "mean", "logsumexp", "amax", "amin", "max.default", "min.default", lifted=True)
@operator("prims.sum", "prims.prod", "prims.amax", "prims.amin", lifted=True)
def reduce(n: Site, x: Value, axes: Any = None, _keep: bool = False, *, output_dtype: Any = None) -> Value:
    if n.call.op.startswith("prims.") and not axes:
        return x
    return onnx.REDUCTIONS[_REDUCTIONS[n.op]](t.widen(typed(x, n.dtype)), *_axes(x, axes))


@operator("any", "all", lifted=True)
def any_or_all(n: Site, x: Value, axes: Any = None, _keep: bool = False) -> Value:
    over = [] if axes == [] else _axes(x, axes)
    return t.reduce(t.cast(x, DType.BOOL), "max" if n.op == "any" else "min", *over)


def _moments(x: Value, axes: Sequence[int], correction: float = 0) -> tuple[Value, Value]:
    """The variance and the mean."""
    mean, count = t.mean(x, *axes), math.prod(x.shape[axis] for axis in axes)
    squares = t.reduce((x - mean) * (x - mean), "sum", *axes)
    return squares / ops.maximum(typed(count, x.dtype) - correction, 0), mean


@operator("var.correction", "var_mean.correction", wide=True, lifted=True)
def variance(n: Site, x: Value, axes: Any, *, correction: float | None, keepdim: bool) -> Any:
    both = _moments(x, _axes(x, axes), 1 if correction is None else correction)
    return both[0] if n.op == "var" else both


@operator("cumsum.default", "cumprod.default", lifted=True)
def accumulate(n: Site, x: Value, axis: int) -> Value:
    return ops.scan(t.widen(typed(x, n.dtype)), kind=n.op.removeprefix("cum"), axis=t.axis_of(axis, x.rank))


@operator("_softmax", "_log_softmax", wide=True, lifted=True)
def softmax(n: Site, x: Value, axis: int, _half_to_float: bool) -> Value:
    return ops.softmax(x, axis=t.axis_of(axis, x.rank), log=n.op == "_log_softmax")


def _statistics(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Callable[[], Value], ...]:
    """What a norm saves for its gradient: the mean, and one over the deviation."""
    return lambda: t.mean(x, *axes), lambda: 1 / ops.sqrt(_moments(x, axes)[0] + epsilon)


def _affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x * t.cast(scale, x.dtype) if scale else x
    return x + t.cast(bias, x.dtype) if bias else x


def _by_channel(x: Value, *vectors: Value | None) -> Value:
    return _affine(x, *(vector and t.per_channel(vector, x.rank) for vector in vectors))


@operator("native_layer_norm", wide=True)
def layer_norm(n: Site, x: Value, shape: Sequence[int], scale: Any, bias: Any, epsilon: float) -> Any:
    axes = range(x.rank - len(shape), x.rank)
    return _affine(ops.normalize(x, axes=axes, epsilon=epsilon), scale, bias), *_statistics(x, axes, epsilon)


@operator("native_group_norm", wide=True)
def group_norm(n: Site, x: Value, scale: Any, bias: Any, *sizes: Any) -> Any:
    (batch, channels, *spatial), (*_, groups, epsilon) = x.shape, sizes
    grouped = t.reshape(x, (batch, groups, channels // groups, *spatial))
    axes = range(2, grouped.rank)
    y = t.reshape(ops.normalize(grouped, axes=axes, epsilon=epsilon), x.shape)
    return _by_channel(y, scale, bias), *_statistics(grouped, axes, epsilon)


@operator("_native_batch_norm_legit.no_stats", wide=True)
def instance_norm(
    n: Site, x: Value, scale: Any, bias: Any, training: bool, _rate: float, epsilon: float
) -> Any:
    t.expect(training, "it has no statistics")
    axes = [0, *range(2, x.rank)]
    y = ops.normalize(x, axes=axes, epsilon=epsilon)
    return _by_channel(y, scale, bias), *_statistics(x, axes, epsilon)


@operator("_native_batch_norm_legit_no_training", "_batch_norm_no_update", wide=True)
def batch_norm(
    n: Site, x: Value, scale: Any, bias: Any, mean: Value, spread: Value, rate: float, epsilon: float
) -> Any:
    scale, bias = scale or t.full(mean.shape, 1, x.dtype), bias or t.full(mean.shape, 0, x.dtype)
    (y,) = onnx.batch_normalization(n, x, scale, bias, mean, spread, epsilon=epsilon, momentum=rate)
    return y, None, None, None
