"""Layout choice.

Convolution and pooling are channels-last, so a front end brackets each with transposes. This pass
moves every transpose towards the outputs until it meets its inverse, so that tensors stay in the
layout of the op that made them. Those left over fuse into a load or a store.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ...dtypes import Shape
from .. import ops
from ..graph import Graph
from ..values import Role, Value
from .simplify import drop_identity, merge_views

_T = TypeVar("_T")


def lay_out(graph: Graph) -> Graph:
    return graph.rewrite(drop_identity, merge_views, _sink_past_op, _sink_past_reshape)


def _undone(items: Sequence[_T], axes: Shape) -> list[_T]:
    """Per-axis items of a transposed tensor, in the order of its source."""
    return [items[axes.index(axis)] for axis in range(len(axes))]


def _untransposed(x: Value, axes: Shape) -> Value:
    """The tensor whose transpose by `axes` broadcasts like `x`."""
    if x.size == 1:
        return x
    if x.rank < len(axes):
        x = ops.reshape(x, shape=(1,) * (len(axes) - x.rank) + x.shape)
    result = ops.transpose(x, axes=_undone(range(len(axes)), axes))
    while simpler := result.inputs and (drop_identity(result, {}) or merge_views(result, {})):
        result = simpler
    return result


def _sink_past_op(value: Value, _: Mapping[Value, int]) -> Value | None:
    x, attrs = value.inputs[0], value.attrs
    if value.op.role is Role.ELEMENTWISE or value.op is ops.concat:
        whole = (y for y in value.inputs if value.op is ops.concat or y.shape == value.shape)
        x = next((y for y in whole if y.op is ops.transpose and not y.is_constant), x)
        if x.shape != value.shape and value.op is not ops.concat:
            return None
    if x.op is not ops.transpose or x.is_constant:
        return None
    axes = x.attrs["axes"]
    if value.op.role is Role.ELEMENTWISE:
        moved = {}
    elif (
        value.op is ops.concat
        or value.op is ops.arg_reduce
        or (value.op is ops.softmax and attrs["axis"] != x.rank - 1)
    ):
        moved = {"axis": axes[attrs["axis"]]}
    elif value.op is ops.reduce or (value.op is ops.normalize and attrs["axes"] != (x.rank - 1,)):
        moved = {"axes": sorted(axes[axis] for axis in attrs["axes"])}
    elif value.op is ops.pad:
        moved = {"pads": _undone(attrs["pads"], axes)}
    elif value.op is ops.strided_slice:
        moved = {name: _undone(items, axes) for name, items in attrs.items()}
    elif value.op is ops.gather and value.inputs[1].rank == 1:
        return ops.transpose(
            value.with_inputs(x.inputs[0], value.inputs[1], axis=axes[attrs["axis"]]), axes=axes
        )
    else:
        return None
    return ops.transpose(
        value.with_inputs(*(_untransposed(y, axes) for y in value.inputs), **moved), axes=axes
    )


def _sink_past_reshape(value: Value, _: Mapping[Value, int]) -> Value | None:
    """A reshape may go first if the axes that it merges were neighbours before the transpose."""
    x = value.inputs[0]
    if value.op is not ops.reshape or x.op is not ops.transpose:
        return None
    source = x.inputs[0]
    real = [axis for axis in range(source.rank) if source.shape[axis] != 1]
    pending = [real.index(axis) for axis in x.attrs["axes"] if axis in real]
    places: list[tuple[int, int]] = []  # for each result axis: the source's first merged axis, then order
    run: list[int] = []
    covered = 1
    for number, extent in enumerate(value.shape):
        covered *= extent
        while (size := math.prod(source.shape[real[axis]] for axis in run)) % covered != 0:
            if not pending or (run and pending[0] != run[-1] + 1):
                return None
            run.append(pending.pop(0))
        places.append((run[0] if run else -1, number))
        if size == covered:
            run, covered = [], 1
    order = [number for _, number in sorted(places)]
    reshaped = ops.reshape(source, shape=[value.shape[number] for number in order])
    return ops.transpose(reshaped, axes=[order.index(number) for number in range(value.rank)])
