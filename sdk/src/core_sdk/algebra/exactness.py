"""Finds the convolutions that Winograd's method would harm, by their weights or by what reads them.

Its rounding errors are small beside a typical result, but they move a result that a plain sum gives
exactly, and they come from every tap, even one whose weight is zero.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import core_compiler as cc
from core_compiler import Role, Value, ops


@dataclass(frozen=True, eq=False, repr=False)
class DirectConv(cc.Op):
    """A convolution that must be summed as it is defined. It is dispatched as any other."""

    reason: str = ""


_WHOLE, _UNEVEN, _READ = (
    DirectConv(ops.conv.name, ops.conv.define, reason=reason)
    for reason in (
        "a filter's weights are whole numbers of one step, so that a plain sum can be exact",
        "a filter ignores a tap or many channels, which the transforms would mix in",
        "the result is compared, rounded or divided by, which would magnify the transforms' error",
    )
)

_CARRIERS = {
    *(ops.add, ops.sub, ops.mul, ops.div, ops.minimum, ops.maximum, ops.where),
    *(ops.relu, ops.absolute, ops.negate, ops.copy, ops.cast),
}
_STEEP = {
    *(ops.floor, ops.ceil, ops.rint, ops.rem, ops.mod, ops.bitcast, ops.arg_reduce, ops.argsort),
    *(ops.log, ops.sqrt, ops.power),
}


def _by_weights(weights: cc.Array) -> DirectConv | None:
    sizes = np.abs(weights.astype(np.float32, copy=False)).reshape(9, *weights.shape[2:])
    kernels = sizes.max(0)
    if not np.isfinite(kernels).all():
        return _UNEVEN
    peaks = kernels.max(0)
    live = peaks > np.finfo(np.float32).tiny * 2**8
    step = np.minimum(np.ldexp(np.float32(1), np.frexp(peaks)[1] - 8), 1)
    suspects = live & (np.fmod(kernels, step, where=live, out=np.ones_like(kernels)) == 0).all(0)
    if (np.fmod(sizes[..., suspects], step[suspects]) == 0).all((0, 1)).any():
        return _WHOLE
    if not live.any():
        return None
    # A channel's weights may all be large or small, to suit its data: its share of each filter counts.
    shares = kernels[:, live] / peaks[live]
    usual = np.maximum(shares.mean(1, keepdims=True), 2.0**-64)
    ignored = (usual * (shares < usual / 1024)).sum(0) / usual.sum()
    taps = np.stack([(tap / usual).max(0) for tap in sizes])[:, live]
    return _UNEVEN if ignored.max() > 1 / 4 or (taps.min(0) < taps.max(0) / 256).any() else None


def _is_steep(reader: Value, x: Value, its_readers: Sequence[Value]) -> bool:
    """Whether the least change in `x` can change `reader` greatly."""
    if reader.op in (ops.less, ops.less_equal):  # unless it picks a piece of `x`'s own curve, as in LeakyRelu
        return not its_readers or not all(y.op is ops.where and x in y.inputs for y in its_readers)
    if reader.op is ops.equal:
        return len(set(reader.inputs)) > 1
    if reader.op is ops.cast:
        return not reader.dtype.is_float
    return reader.op in _STEEP or (reader.op is ops.div and reader.inputs[1] is x)


def _carries(reader: Value) -> bool:
    """Whether exact operands tend to give an exact result."""
    picks = reader.op in (ops.pool, ops.reduce) and reader.attrs["kind"] in ("max", "min")
    return picks or reader.op in _CARRIERS or reader.op.role in (Role.VIEW, Role.GATHER)


def _is_candidate(value: Value) -> bool:
    if value.op is not ops.conv or not value.dtype.is_float or not value.inputs[1].is_constant:
        return False
    window = value.attrs["window"]
    return (window.size, window.strides, value.attrs["groups"]) == ((3, 3), (1, 1), 1)


def keep_direct(graph: cc.Graph, *_: object) -> cc.Graph:
    """Makes a `DirectConv` of each convolution that needs to be one."""
    values = [value for value in graph.values() if not value.is_constant]
    if not any(map(_is_candidate, values)):
        return graph
    readers: defaultdict[Value, list[Value]] = defaultdict(list)
    delicate = set()
    for value in reversed(values):
        for x in value.inputs:
            readers[x].append(value)
            if x.dtype.is_float and (
                _is_steep(value, x, readers[value]) or (value in delicate and _carries(value))
            ):
                delicate.add(x)
    new = {value: value for value in graph.values()}
    for value in values:
        inputs = [new[x] for x in value.inputs]
        if _is_candidate(value) and (op := _READ if value in delicate else _by_weights(inputs[1].array())):
            new[value] = op(*inputs, **value.attrs)
            new[value].origin = value.origin
        else:
            new[value] = value.with_inputs(*inputs)
    return graph.replaced(new)


PASSES = [cc.Pass(f"keep_direct.{key}", "lower", keep_direct, key, priority=-100) for key in ("cpu", "gpu")]
