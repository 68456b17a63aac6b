"""Rewrites that only remove work: identities, repeats, and scales that weights can absorb."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from ...sizes import is_free
from .. import ops
from ..graph import Graph, Rule
from ..values import Role, Value, constant, topological

Readers = Mapping[Value, int]


def simplify(graph: Graph) -> Graph:
    return graph.rewrite(
        drop_identity,
        merge_views,
        keep_rows_apart,
        drop_broadcast,
        cheapen,
        pad_in_window,
        fold_scale,
        share_repeats(),
    )


def scalar(value: Value) -> float | None:
    """The number that a one-element constant holds, or else None."""
    return value.array().item() if value.is_constant and value.size == 1 else None


def drop_identity(value: Value, _: Readers) -> Value | None:
    if not value.size:
        return None if is_free(*value.shape) else constant(np.empty(value.shape, value.dtype.numpy))
    x, attrs = value.inputs[0], value.attrs
    if value.op is ops.concat and not all(part.size for part in value.inputs):
        return value.with_inputs(*(part for part in value.inputs if part.size))
    if value.op is ops.where and x.is_constant and (known := x.array()).all() == known.any():
        return ops.broadcast(value.inputs[1 if known.any() else 2], shape=value.shape)
    if (x.shape, x.dtype) != (value.shape, value.dtype):
        return None
    unchanged = (
        value.op in (ops.copy, ops.cast, ops.reshape, ops.broadcast, ops.concat, ops.reduce)
        or (value.op is ops.strided_slice and not any(attrs["starts"]) and set(attrs["steps"]) <= {1})
        or (value.op is ops.pad and not any(map(any, attrs["pads"])))
        or (value.op in (ops.mul, ops.div, ops.power) and scalar(value.inputs[1]) == 1)
    )
    return x if unchanged else None


def merge_views(value: Value, _: Readers) -> Value | None:
    x = value.inputs[0]
    if value.op is ops.transpose:
        axes = value.attrs["axes"]
        if x.op is ops.transpose:
            return ops.transpose(x.inputs[0], axes=[x.attrs["axes"][axis] for axis in axes])
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return ops.reshape(x, shape=value.shape)
    elif value.op is x.op and value.op in (ops.reshape, ops.broadcast):
        return value.with_inputs(x.inputs[0])
    return None


def keep_rows_apart(value: Value, readers: Readers) -> Value | None:
    """Joining two free axes moves elements. Work on the joined rows goes first, in hope of the inverse."""
    x = value.inputs[0]
    if x.op is not ops.reshape or x.is_constant or not x.reads_sizes or x.rank != 2 or value.rank != 2:
        return None
    (source,), others = x.inputs, value.inputs[1:]
    by_row = value.op is ops.matmul or value.op.role is Role.ELEMENTWISE
    if not by_row or source.shape[-1] != x.shape[-1] or value.shape[0] != x.shape[0]:
        return None
    if value.op is not ops.matmul:
        rows = source.shape[:-1]
        others = tuple(
            ops.reshape(y, shape=(*rows, y.shape[1])) if y.shape[:-1] == x.shape[:1] else y for y in others
        )
        others = tuple(merge_views(y, readers) or y if y.inputs else y for y in others)
    return ops.reshape(value.with_inputs(source, *others), shape=value.shape)


def drop_broadcast(value: Value, _: Readers) -> Value | None:
    """Elementwise ops broadcast by themselves, so they can work on the small tensor."""
    if value.op.role is Role.ELEMENTWISE and any(x.op is ops.broadcast for x in value.inputs):
        small = value.with_inputs(*(x.inputs[0] if x.op is ops.broadcast else x for x in value.inputs))
        return ops.broadcast(small, shape=value.shape)
    return None


def cheapen(value: Value, _: Readers) -> Value | None:
    """Puts a constant operand second, and multiplies for a square or a cube."""
    if value.op in (ops.add, ops.mul) and value.inputs[0].is_constant:
        return value.with_inputs(*reversed(value.inputs))
    if value.op is ops.power and value.inputs[0].shape == value.shape:
        x, exponent = value.inputs[0], scalar(value.inputs[1])
        if exponent == 2 or (exponent == 3 and not x.dtype.is_half):
            return x * x if exponent == 2 else x * x * x
    return None


def pad_in_window(value: Value, _: Readers) -> Value | None:
    padded = value.inputs[0]
    if value.op is not ops.conv or padded.op is not ops.pad or padded.attrs["mode"] != "constant":
        return None
    batch, *spatial, channel = padded.attrs["pads"]
    window = value.attrs["window"]
    if any(batch + channel) or scalar(padded.inputs[1]) != value.attrs["fill"]:
        return None
    if is_free(*chain(*spatial)) or min(min(pair) for pair in (*spatial, *window.pads, (0, 0))) < 0:
        return None
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(spatial, window.pads, strict=True))
    return value.with_inputs(padded.inputs[0], value.inputs[1], window=replace(window, pads=pads))


def fold_scale(value: Value, readers: Readers) -> Value | None:
    """Folds a scale and shift for each channel, such as a batch norm, into weights and a bias."""

    def is_product(x: Value) -> bool:
        weighted = x.op in (ops.conv, ops.matmul) and x.inputs[1].is_constant
        return weighted and x.inputs[1].dtype is x.dtype and readers.get(x, 0) <= 1

    def is_per_channel(x: Value) -> bool:
        if not x.is_constant or x.size not in (1, *x.shape[-1:]) or x.size not in (1, *value.shape[-1:]):
            return False
        return bool(np.isfinite(x.array()).all())

    if value.op not in (ops.add, ops.mul) or not value.dtype.is_float:
        return None
    x, operand = value.inputs
    biased = x.op is ops.add and readers.get(x, 0) <= 1
    product, bias = x.inputs if biased else (x, None)
    if product.shape != value.shape or not is_product(product) or not is_per_channel(operand):
        return None
    if bias and not is_per_channel(bias):
        return None
    if value.op is ops.add:
        return product + (bias + operand) if bias else None
    source, weights = product.inputs
    scaled = product.with_inputs(source, weights * ops.reshape(operand, shape=[operand.size]))
    scaled.origin += value.origin
    return scaled + bias * operand if bias else scaled


def share_repeats() -> Rule:
    """Computes once what the graph computes twice."""
    seen: dict[Hashable, Value] = {}
    originals: dict[Value, Value] = {}

    def is_small(x: Value) -> bool:
        return x.size <= 8

    def original(constant: Value) -> Value:
        """The first constant that was made as this one is, so that it is packed only once."""
        for x in topological([constant], lambda x: x in originals or is_small(x)):
            if x in originals:
                continue
            if is_small(x):
                key: Hashable = (x.dtype, x.shape, x.array().tobytes())
            else:
                key = (x.op, repr(x.attrs), *map(originals.get, x.inputs)) if x.inputs else x
            originals[x] = seen.setdefault(key, x)
        return originals[constant]

    def share(value: Value, _: Readers) -> Value | None:
        inputs = tuple(original(x) if x.is_constant else x for x in value.inputs)
        key = (value.op, repr(value.attrs), *inputs)
        if key not in seen:
            seen[key] = value.with_inputs(*inputs)
        return None if seen[key] is value else seen[key]

    return share
