"""Instance and group normalisation between convolutions, in a form that can stay channels-last.

A group's elements lie side by side only when channels come first. Sums for each channel suit any
layout, so the statistics are made from those, and then applied as a scale and a shift.
"""

from collections.abc import Mapping

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops

_REACH = 8
"""How many ops may lie between the convolution and the normalisation."""


def _is_channels_last(x: Value, steps: int = _REACH) -> bool:
    """Whether the layout pass will hold `x`, whose second axis is its channels, with those last."""
    if x.op is ops.transpose:
        return bool(x.attrs["axes"] == (0, x.rank - 1, *range(1, x.rank - 1)))
    if not steps or not (x.op.role is cc.Role.ELEMENTWISE or x.op in (ops.concat, ops.strided_slice)):
        return False
    images = [y for y in x.inputs if y.rank == x.rank and not y.is_constant]
    return bool(images) and _is_channels_last(max(images, key=lambda y: y.size), steps - 1)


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
    return totals * (totals.size / image.size)


def normalize_by_channel(graph: cc.Graph, _target: cc.Target, _precision: cc.Precision | None) -> cc.Graph:
    regrouped: set[Value] = set()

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
        if x.shape[0] != batch or x.shape[1] % groups or not _is_channels_last(x):
            return None
        mean = _by_channel(_group_means(x, groups), x)
        centred = x - mean
        scale = _by_channel(1 / ops.sqrt(_group_means(centred * centred, groups) + value.attrs["epsilon"]), x)
        return grouped_as(x * scale - mean * scale, value)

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
