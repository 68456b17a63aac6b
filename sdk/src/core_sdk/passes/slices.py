"""Computes only the rows of a product that are read, as when a classifier looks at one token."""

import math
from collections import defaultdict
from typing import NamedTuple

import core_compiler as cc
from core_compiler import Value, ops


class _Span(NamedTuple):
    """Part of one axis. Axes count from the end, as broadcasting does."""

    axis: int
    start: int
    size: int

    def shape_in(self, shape: cc.Shape) -> list[int]:
        return [self.size if axis == self.axis else n for axis, n in enumerate(shape, -len(shape))]

    def of(self, x: Value) -> Value:
        starts = [self.start * (axis == self.axis) for axis in range(-x.rank, 0)]
        return ops.strided_slice(x, starts=starts, steps=[1] * x.rank, shape=self.shape_in(x.shape))


def _taken(value: Value) -> _Span | None:
    """The span of a slice that takes at most half of one axis, and all of the others."""
    if value.op is not ops.strided_slice or set(value.attrs["steps"]) != {1}:
        return None
    whole = value.inputs[0].shape
    cut = [axis for axis in range(-value.rank, 0) if value.shape[axis] != whole[axis]]
    if len(cut) != 1 or 2 * cc.bound(value.size) > cc.bound(math.prod(whole)):
        return None
    return _Span(cut[0], value.attrs["starts"][cut[0]], value.shape[cut[0]])


def _needs(value: Value, span: _Span) -> list[_Span | None] | None:
    """What a span of `value` needs of each input (None for all of it), if the op is that simple."""
    axis, first = span.axis + value.rank, value.inputs[0]

    def if_it_varies(x: Value) -> _Span | None:
        return span if x.rank >= -span.axis and x.shape[span.axis] != 1 else None

    if value.op.role is cc.Role.ELEMENTWISE or (
        value.op is ops.normalize and axis not in value.attrs["axes"]
    ):
        return list(map(if_it_varies, value.inputs))
    if value.op is ops.matmul and span.axis == -2:
        return [span, None]
    if value.op is ops.attention and span.axis == -2:
        return [span, None, None, *map(if_it_varies, value.inputs[3:])]
    if value.op is ops.transpose:
        return [span._replace(axis=value.attrs["axes"][axis] - value.rank)]
    if value.op is ops.reshape:
        for source, extent in enumerate(first.shape):
            if (extent, math.prod(first.shape[:source])) == (
                value.shape[axis],
                math.prod(value.shape[:axis]),
            ):
                return [span._replace(axis=source - first.rank)]
    return None


def hoist_slices(graph: cc.Graph, _target: cc.Target, _precision: cc.Precision | None) -> cc.Graph:
    """A value shrinks if all its readers want the same span of it, and that spares a product some rows."""
    values = graph.values()
    wanted: defaultdict[Value, set[_Span | None]] = defaultdict(
        set, {x: {None} for x in (*graph.results, *graph.kept.values())}
    )
    could: dict[Value, tuple[_Span, list[_Span | None]]] = {}
    for value in reversed(values):
        if value.inputs and not value.is_constant:
            span, *others = wanted[value]
            if span and not others and (needs := _needs(value, span)):
                could[value] = span, needs
            else:
                needs = [_taken(value)] * len(value.inputs)
            for x, need in zip(value.inputs, needs, strict=True):
                wanted[x].add(need)

    new: dict[Value, Value] = {}
    shrunk: set[Value] = set()
    for value in values:
        if not value.inputs or value.is_constant:
            new[value] = value
        elif value in could and (value.op is ops.matmul or not shrunk.isdisjoint(value.inputs)):
            span, needs = could[value]
            pairs = zip(value.inputs, needs, strict=True)
            parts = [need.of(new[x]) if need and x not in shrunk else new[x] for x, need in pairs]
            attrs = {"shape": span.shape_in(value.shape)} if value.op is ops.reshape else {}
            new[value] = value.with_inputs(*parts, **attrs)
            shrunk.add(value)
        elif value.inputs[0] in shrunk:  # the slice itself
            new[value] = new[value.inputs[0]]
        else:
            new[value] = value.with_inputs(*(new[x] for x in value.inputs))
    return graph.replaced(new)
