"""Convolution and pooling. The primitives are channels-last; the layout pass drops the transposes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import DType, Value, ceil_div, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator


def channels_last(x: Value) -> Value:
    return t.move(x, 1, -1)


def channels_first(x: Value) -> Value:
    return t.move(x, -1, 1)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Splits padding, with any odd element where `auto_pad` wants it."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def window_of(
    spatial: cc.Shape,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> ops.Window:
    rank, ones = len(spatial), (1,) * len(spatial)
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
    unpadded = ((0, 0),) * rank
    window = ops.Window(tuple(kernel_shape), tuple(strides) or ones, unpadded, tuple(dilations) or ones)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(spatial, window.strides, window.spans, strict=True)
        pairs = tuple(_halves(cc.greatest((ceil_div(n, s) - 1) * s + k - n, 0), auto_pad) for n, s, k in axes)
    else:
        t.expect(auto_pad in ("NOTSET", "VALID", ""), f"there is no auto_pad {auto_pad!r}")
    return replace(window, pads=pairs) if pairs and auto_pad != "VALID" else window


def _padded(x: Value, window: ops.Window, fill: Any) -> tuple[Value, ops.Window]:
    """`x` channels-last, and a window whose padding is fixed. Any that follows a free size is written out."""
    if not cc.is_free(*chain(*window.pads)):
        return channels_last(x), window
    padded = t.pad(channels_last(x), dict(enumerate(window.pads, 1)), fill)
    return padded, replace(window, pads=((0, 0),) * len(window.pads))


def convolve(x: Value, weights: Value, fill: int = 0, *, group: int, **attrs: Any) -> Value:
    """A convolution in ONNX's layout, in the operands' accumulator type."""
    window = window_of(x.shape[2:], **{"kernel_shape": weights.shape[2:], **attrs})
    filters_last = t.transpose(weights, (*range(2, weights.rank), 1, 0))
    x, window = _padded(x, window, fill)
    return channels_first(ops.conv(x, filters_last, window=window, groups=group, fill=fill))


@operator("Conv")
def conv(n: Call, x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    y = convolve(x, weights, **attrs)
    return t.cast(y + t.per_channel(t.cast(bias, y.dtype), y.rank) if bias else y, x.dtype)


class _Phases(NamedTuple):
    """Neighbouring phases of a stride, whose outputs at a place all read the inputs `lags` places before."""

    lags: range
    taps: cc.Array
    """[lag, phase]"""


def _phases(size: int, stride: int, dilation: int) -> Iterator[_Phases]:
    """No phase is padded with zero weights, through which a NaN would reach outputs that do not read it."""
    common, each = math.gcd(stride, dilation), []
    for phase in range(stride):
        taps = [tap for tap in reversed(range(size)) if tap * dilation % stride == phase]
        ends = (taps[0] * dilation // stride, taps[-1] * dilation // stride - 1) if taps else (0, 0)
        each.append((range(*ends, -dilation // common), taps))
    for lags, run in groupby(each, itemgetter(0)):
        yield _Phases(lags, np.array([taps for _, taps in run], np.int32).T)


@operator("ConvTranspose")
def conv_transpose(
    n: Call,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    """Outputs at the same phase of the stride use the same taps. Phases that read the same inputs too
    are the filters of one ordinary convolution, and the results of those are interleaved."""
    spatial, rank = x.shape[2:], x.rank - 2
    given = window_of(spatial, **{"kernel_shape": weights.shape[2:], **attrs})
    t.expect(given.size == weights.shape[2:], "the weights must fit the window")
    filters, strides = weights.shape[1], given.strides
    axes, places, crop = [], [], {}
    for axis, (extent, stride, span) in enumerate(zip(spatial, strides, given.spans, strict=True)):
        whole = (extent - 1) * stride + span + (output_padding[axis] if output_padding else 0)
        before, size = given.pads[axis][0], whole - sum(given.pads[axis])
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else extent * stride
            before = max(_halves(whole - size, auto_pad)[0], 0)
        runs = list(_phases(given.size[axis], stride, given.dilations[axis]))
        first = min(before // stride, *(run.lags[0] for run in runs if run.lags))
        beyond = max((before + size - 1) // stride - extent + 1, *(run.lags[-1] for run in runs if run.lags))
        axes.append(
            [(run, (run.lags[0] - first, beyond - run.lags[-1]) if run.lags else (0, 0)) for run in runs]
        )
        places.append(extent + beyond - first)
        crop[axis + 1] = t.Span(before - first * stride, size)

    def convolved(runs: Sequence[_Phases], pads: Sequence[tuple[int, int]]) -> Value:
        """[batch, *places, group, *phases, filters]"""
        phases = (group, *(run.taps.shape[1] for run in runs), filters)
        y = t.full((x.shape[0], *places, math.prod(phases)), 0, x.dtype.accumulator)
        if all(run.lags for run in runs):
            split = t.reshape(weights, (group, x.shape[1] // group, *weights.shape[1:]))
            for axis, run in enumerate(runs):
                split = ops.gather(split, cc.constant(run.taps), axis=3 + 2 * axis)
            taps = range(3, split.rank, 2)
            phased = t.merge(
                t.transpose(split, (*taps, 1, 0, *(a + 1 for a in taps), 2)), rank + 1, split.rank
            )
            steps = tuple(-run.lags.step if len(run.lags) > 1 else 1 for run in runs)
            window = ops.Window(phased.shape[:rank], (1,) * rank, tuple(pads), steps)
            y = ops.conv(channels_last(x), phased, window=window, groups=group)
        if bias:
            spread = t.broadcast(t.reshape(bias, (group, *(1,) * rank, filters)), phases)
            y += t.cast(t.reshape(spread, [-1]), y.dtype)
        return t.reshape(t.cast(y, x.dtype), (*y.shape[:-1], *phases))

    parts = [convolved(*zip(*chosen, strict=True)) for chosen in product(*axes)]
    for axis in reversed(range(rank)):
        count = len(axes[axis])
        parts = [t.concat(parts[i : i + count], rank + 2 + axis) for i in range(0, len(parts), count)]
    (y,) = parts
    woven = [axis for a in range(1, rank + 1) for axis in (a, a + rank + 1)]
    sizes = [m * stride for m, stride in zip(y.shape[1:], strides, strict=False)]
    y = t.reshape(t.transpose(y, (0, *woven, rank + 1, -1)), (x.shape[0], *sizes, group * filters))
    return channels_first(t.select(y, crop))


def ceiled(window: ops.Window, spatial: cc.Shape, ceil_mode: int) -> ops.Window:
    """Pads for a last, partial window, unless that would start in the trailing padding."""
    if not ceil_mode:
        return window
    pads = []
    axes = zip(spatial, window.pads, window.spans, window.strides, strict=True)
    for n, (before, after), span, stride in axes:
        last = ceil_div(n + before + after - span, stride)
        last = cc.greatest(cc.least(last, (n + before - 1) // stride), last - 1)
        pads.append((before, cc.greatest(last * stride + span - n - before, 0)))
    return replace(window, pads=tuple(pads))


def pool(x: Value, window: ops.Window, kind: str) -> Value:
    x, window = _padded(x, window, x.dtype.limits[0] if kind == "max" else 0)
    return channels_first(ops.pool(x, window=window, kind=kind))


def taps_of(window: ops.Window, spatial: cc.Shape) -> list[cc.Array]:
    """For each axis, the input position under each [place, tap]."""
    output = window.output(spatial)
    axes = zip(output, window.size, window.strides, window.dilations, window.pads, strict=True)
    return [np.arange(n)[:, None] * s + np.arange(k) * d - p[0] for n, k, s, d, p in axes]


def _sources(window: ops.Window, spatial: cc.Shape) -> tuple[cc.Array, cc.Array]:
    """For each [*place, *tap], the flat input position under it, and whether that is not padding."""
    rank = len(spatial)
    taps = [
        tap.reshape([tap.shape[a // rank] if a % rank == axis else 1 for a in range(2 * rank)])
        for axis, tap in enumerate(taps_of(window, spatial))
    ]
    inside = math.prod((tap >= 0) & (tap < size) for tap, size in zip(taps, spatial, strict=True))
    return np.ravel_multi_index(taps, spatial, mode="clip"), np.asarray(inside, bool)


@operator("Col2Im")
def col2im(n: Call, x: Value, image: Value, block: Value, **attrs: Any) -> Value:
    spatial, size = tuple(n.numbers(image)), n.numbers(block)
    places, inside = _sources(window_of(spatial, size, **attrs), spatial)
    plane, taps = math.prod(spatial), math.prod(size)
    targets = np.where(inside, places, plane).reshape(-1, taps).T
    batch, channels = x.shape[0], x.shape[1] // taps
    columns = t.move(t.reshape(x, (batch * channels, targets.size)), 0, 1)
    sums = t.put(t.full((plane + 1, batch * channels), 0, x.dtype), cc.constant(targets), columns, "sum")
    return t.reshape(t.move(t.narrow(sums, 0, 0, plane), 0, 1), (batch, channels, *spatial))


@operator("MaxPool")
def max_pool(
    n: Call, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **attrs: Any
) -> tuple[Value, ...]:
    spatial = x.shape[2:]
    window = ceiled(window_of(spatial, **attrs), spatial, ceil_mode)
    y = t.cast(pool(x, window, "max"), x.dtype)
    if not any(n.node.outputs[1:]):
        return (y,)
    # Each window's first greatest element, as a flat position in its plane.
    rank, plane = len(spatial), math.prod(spatial)
    places, inside = _sources(window, spatial)
    sources = cc.constant(places.reshape(*y.shape[2:], -1))
    under = ops.gather(t.merge(x, 2, x.rank), sources, axis=2)
    found = ops.bit_or(ops.equal(under, t.unsqueeze(y, -1)), t.is_nan(under))
    found = ops.bit_and(found, cc.constant(inside.reshape(sources.shape)))
    first = t.squeeze(t.reduce(ops.where(found, sources, plane - 1), "min", -1), -1)
    if storage_order:
        by_column = np.arange(plane).reshape(spatial[::-1]).T.ravel()
        first = ops.gather(cc.constant(by_column), first, axis=0)
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *(1,) * rank)
    return y, first + cc.constant(planes * plane)


@operator("AveragePool", wide=True)
def average_pool(n: Call, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any) -> Value:
    spatial = x.shape[2:]
    stated = window_of(spatial, **attrs)
    window = ceiled(stated, spatial, ceil_mode)
    if count_include_pad and max(window.dilations) > 1:
        t.expect(
            window.output(spatial) == stated.output(spatial),
            "ONNX does not say what divides a dilated window that overhangs the padding, and its "
            "runtimes disagree; clear ceil_mode or count_include_pad",
        )
    y, counts = pool(x, window, "sum"), cc.constant(1, DType.INT32)
    for axis, extent in enumerate(spatial):
        (before, after), size, stride = window.pads[axis], window.size[axis], window.strides[axis]
        spare = stated.pads[axis] if count_include_pad else (0, 0)
        if (before, after) == spare:
            counts *= size
            continue
        places = t.iota((y.shape[axis + 2], 1), 0, DType.INT32) * stride - before
        taps = places + t.iota([size], 0, DType.INT32) * window.dilations[axis]
        inside = t.cast(t.between(taps, -spare[0], extent + spare[1] - 1), DType.INT32)
        counts *= t.per_channel(t.reduce(inside, "sum", 1), len(spatial), axis)
    return y * (1 / t.cast(ops.maximum(counts, 1), x.dtype))


@operator("LpPool", wide=True)
def lp_pool(n: Call, x: Value, *, p: int, ceil_mode: int = 0, **attrs: Any) -> Value:
    window = ceiled(window_of(x.shape[2:], **attrs), x.shape[2:], ceil_mode)
    return ops.power(pool(ops.power(ops.absolute(x), p), window, "sum"), 1 / p)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", wide=True)
def global_pool(n: Call, x: Value, *, p: int = 0) -> Value:
    axes = range(2, x.rank)
    if p:
        return ops.power(t.reduce(ops.power(ops.absolute(x), p), "sum", *axes), 1 / p)
    return t.reduce(x, "max", *axes) if n.op == "GlobalMaxPool" else t.mean(x, *axes)
