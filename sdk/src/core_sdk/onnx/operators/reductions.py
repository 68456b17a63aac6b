"""Reductions, softmax and the normalisations."""

import math
from collections.abc import Callable

from core_compiler import DType, Value, ops

from .. import tensors as t
from ..protos import dtype_of
from ..ranges import as_real, average, saturated
from ..scope import Call
from ..table import operator


def _mean(x: Value, *axes: int) -> Value:
    count = math.prod(x.shape[axis] for axis in set(axes))
    return average(x, t.full((), count, DType.INT64), *axes) if x.dtype.is_integer else t.mean(x, *axes)


def _squares(x: Value, *axes: int) -> Value:
    return t.reduce(x * x, "sum", *axes)


def _log_sum_exp(x: Value, *axes: int) -> Value:
    x = as_real(x)
    peak = t.reduce(x, "max", *axes)
    peak = ops.where(ops.less(ops.absolute(peak), math.inf), peak, 0)
    return ops.log(t.reduce(ops.exp(x - peak), "sum", *axes)) + peak


REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": lambda x, *axes: t.reduce(x, "sum", *axes),
    "ReduceProd": lambda x, *axes: t.reduce(x, "prod", *axes),
    "ReduceMax": lambda x, *axes: t.reduce(x, "max", *axes),
    "ReduceMin": lambda x, *axes: t.reduce(x, "min", *axes),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, *axes: t.reduce(ops.absolute(x), "sum", *axes),
    "ReduceL2": lambda x, *axes: ops.sqrt(_squares(as_real(x), *axes)),
    "ReduceSumSquare": _squares,
    "ReduceLogSum": lambda x, *axes: ops.log(t.reduce(as_real(x), "sum", *axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduced_axes(n: Call, rank: int, axes: Value | None, noop: int) -> list[int]:
    given = [] if axes is None else t.axes_of(n.numbers(axes), rank)
    return given if given or noop else list(range(rank))


@operator(*REDUCTIONS, wide=True)
def reduce(
    n: Call, x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Value:
    over = reduced_axes(n, x.rank, axes, noop_with_empty_axes)
    y = saturated(REDUCTIONS[n.op](x, *over), x.dtype)
    return y if keepdims else t.squeeze(y, *over)


@operator("ArgMax", "ArgMin")
def arg_reduce(n: Call, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    axis = t.axis_of(axis, x.rank)
    y = ops.arg_reduce(x, kind=n.op.removeprefix("Arg").lower(), axis=axis, last=bool(select_last_index))
    return y if keepdims else t.squeeze(y, axis)


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(n: Call, x: Value, *, axis: int) -> Value:
    axis = t.axis_of(axis, x.rank)
    rows = x if n.opset >= 13 else t.merge(x, axis, x.rank)
    if not x.size:
        return x
    if n.op == "Hardmax":
        first = ops.arg_reduce(rows, kind="max", axis=axis)
        return t.reshape(t.cast(ops.equal(first, t.iota(rows.shape, axis)), x.dtype), x.shape)
    return t.reshape(ops.softmax(rows, axis=axis, log=n.op == "LogSoftmax"), x.shape)


@operator("BatchNormalization")
def batch_normalization(
    n: Call,
    given: Value,
    *statistics: Value,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    x = t.widen(given)

    def spread(v: Value) -> Value:
        v = t.cast(v, x.dtype)
        return t.per_channel(v, x.rank) if spatial and x.rank > 1 else v

    scale, bias, mean, variance = map(spread, statistics)
    if not training_mode:
        factor = scale / ops.sqrt(variance + epsilon)
        return (t.cast(x * factor + (bias - mean * factor), given.dtype),)
    axes = [0, *range(2, x.rank)]
    centre = t.mean(x, *axes)
    spreads = t.mean((x - centre) * (x - centre), *axes)
    running = (
        t.cast(t.reshape(old * momentum + new * (1 - momentum), [-1]), statistics[2].dtype)
        for old, new in ((mean, centre), (variance, spreads))
    )
    return (t.cast(ops.normalize(x, axes=axes, epsilon=epsilon) * scale + bias, given.dtype), *running)


@operator("InstanceNormalization", "GroupNormalization", wide=True)
def group_normalization(
    n: Call, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int = 0, stash_type: int = 1
) -> Value:
    batch, channels, *spatial = x.shape
    groups = num_groups or channels
    grouped = t.reshape(x, (batch, groups, channels // groups, *spatial)) if num_groups else x
    y = ops.normalize(grouped, axes=range(2, grouped.rank), epsilon=epsilon)
    if scale.size == channels:  # before opset 21, each group had one scale
        y = t.reshape(y, x.shape)
    return t.reshape(y * t.per_channel(scale, y.rank) + t.per_channel(bias, y.rank), x.shape)


@operator("LayerNormalization", "RMSNormalization")
def layer_normalization(
    n: Call, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    axes, wide = range(t.axis_of(axis, x.rank), x.rank), t.widen(x)
    y = ops.normalize(wide, axes=axes, epsilon=epsilon, center=n.op == "LayerNormalization")
    y = y * t.cast(scale, y.dtype)
    y = t.cast(y + t.cast(bias, y.dtype) if bias else y, scale.dtype)
    if n.outputs == 1:
        return (y,)
    mean = t.mean(wide, *axes)
    inverse = 1 / ops.sqrt(t.mean((wide - mean) * (wide - mean), *axes) + epsilon)
    return y, t.cast(mean, dtype_of(stash_type)), t.cast(inverse, dtype_of(stash_type))


@operator("MeanVarianceNormalization", wide=True)
def mean_variance_normalization(n: Call, x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    """ONNX's own function takes the square of the mean from the mean of the squares, which cancels."""
    centred = x - t.mean(x, *axes)
    return centred / (ops.sqrt(t.mean(centred * centred, *axes)) + epsilon)


@operator("LpNormalization", wide=True)
def lp_normalization(n: Call, x: Value, *, axis: int, p: int) -> Value:
    norm = REDUCTIONS[f"ReduceL{p}"](x, axis)
    return ops.where(ops.equal(norm, 0), 0, x / norm)


@operator("LRN", wide=True)
def lrn(n: Call, x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    padded = t.pad(x, {1: ((size - 1) // 2, size // 2)})
    first, *rest = (t.narrow(padded, 1, start, start + x.shape[1]) for start in range(size))
    squares = sum((part * part for part in rest), first * first)
    return x * ops.exp(ops.log(squares * (alpha / size) + bias) * -beta)
