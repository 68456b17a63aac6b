"""Instance and group normalisation between convolutions, in a form that can stay channels-last.

A group's elements lie side by side only when channels come first. A GPU's threads can reduce over
them wherever they lie. A CPU's vectors run along the channels, so there the statistics are made from
sums for each channel, and then applied as a scale and a shift.
"""

import math
from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops


def _source(x: Value, known: dict[Value, Value]) -> Value:
    """Where `x` gets its layout: through the largest operand of each op that keeps one."""
    path = []
    while x not in known:
        images = [y for y in x.inputs if y.rank == x.rank and not y.is_constant]
        keeps_layout = x.op.role is cc.Role.ELEMENTWISE or x.op in (ops.concat, ops.strided_slice)
        if images and keeps_layout:
            path.append(x)
            x = max(images, key=lambda y: cc.bound(y.size))
        else:
            known[x] = x
    known |= dict.fromkeys(path, known[x])
    return known[x]


def _is_channels_last(x: Value, sources: dict[Value, Value]) -> bool:
    """Whether the layout pass will hold `x`, whose second axis is its channels, with those last."""
    x = _source(x, sources)
    if x.op is not ops.transpose or x.attrs["axes"] != _channels_first(x.rank):
        return False
    # With three axes, this may as well be the transpose that turns an image into a row of tokens.
    return x.rank > 3 or _source(x.inputs[0], sources).op in (ops.conv, ops.pool)


def _channels_first(rank: int) -> cc.Shape:
    return (0, rank - 1, *range(1, rank - 1))


def _by_channel(by_group: Value, image: Value) -> Value:
    """[batch, groups, 1] as [batch, channels, 1, ...]."""
    (batch, groups, _), channels = by_group.shape, image.shape[1]
    spread = ops.gather(by_group, np.arange(channels) * groups // channels, axis=1)
    return ops.reshape(spread, shape=(batch, channels, *[1] * (image.rank - 2)))


def _group_means(image: Value, groups: int) -> Value:
    rows = ops.reduce(image, kind="sum", axes=[image.rank - 1])  # which are many, and so run in parallel
    sums = ops.reduce(rows, kind="sum", axes=range(2, image.rank))
    grouped = ops.reshape(sums, shape=(image.shape[0], groups, image.shape[1] // groups))
    totals = ops.reduce(grouped, kind="sum", axes=[2])
    count = math.prod(image.shape[1:]) // groups
    return totals / count if cc.is_free(count) else totals * (1 / count)


def _from_channel_sums(image: Value, groups: int, epsilon: float) -> Value:
    mean = _by_channel(_group_means(image, groups), image)
    centred = image - mean
    scale = _by_channel(1 / ops.sqrt(_group_means(centred * centred, groups) + epsilon), image)
    return image * scale - mean * scale


def _in_place(image: Value, groups: int, epsilon: float) -> Value:
    batch, channels, *pixels = image.shape
    last = ops.transpose(image, axes=(0, *range(2, image.rank), 1))
    pixels = pixels if cc.is_free(*pixels) else [math.prod(pixels)]
    grouped = ops.reshape(last, shape=(batch, *pixels, groups, channels // groups))
    axes = (*range(1, grouped.rank - 2), grouped.rank - 1)
    result = ops.reshape(ops.normalize(grouped, axes=axes, epsilon=epsilon), shape=last.shape)
    return ops.transpose(result, axes=_channels_first(image.rank))


def normalize_by_channel(graph: cc.Graph, target: cc.Target, _precision: cc.Precision | None) -> cc.Graph:
    on_a_gpu = "gpu" in target.keys and "cpu" not in target.machine.features
    normalized = _in_place if on_a_gpu else _from_channel_sums
    regrouped: set[Value] = set()
    sources: dict[Value, Value] = {}

    def grouped_as(image: Value, value: Value) -> Value:
        regrouped.add(view := ops.reshape(image, shape=value.shape))
        return view

    def spell_out(value: Value, _: Mapping[Value, int]) -> Value | None:
        if value.op is not ops.normalize or value.dtype is not cc.DType.FLOAT32 or not value.attrs["center"]:
            return None
        x = value.inputs[0].inputs[0] if value.inputs[0].op is ops.reshape else value.inputs[0]
        if min(x.rank, value.rank) < 3 or value.attrs["axes"] != tuple(range(2, value.rank)):
            return None
        batch, groups = value.shape[:2]
        if x.shape[0] != batch or x.shape[1] % groups or not _is_channels_last(x, sources):
            return None
        return grouped_as(normalized(x, groups, value.attrs["epsilon"]), value)

    def ungroup(value: Value, _: Mapping[Value, int]) -> Value | None:
        """Exporters put a scale and a shift for each group before the reshape that restores the image."""
        if value.op not in (ops.mul, ops.add) or value.inputs[0] not in regrouped:
            return None
        view, operand = value.inputs
        image, groups = view.inputs[0], view.shape[1]
        each_group = (1, groups, *[1] * (view.rank - 2))
        if (1,) * (view.rank - operand.rank) + operand.shape != each_group:
            return None
        by_channel = _by_channel(ops.reshape(operand, shape=(1, groups, 1)), image)
        return grouped_as(value.op(image, by_channel), value)

    return graph.rewrite(spell_out, ungroup)
