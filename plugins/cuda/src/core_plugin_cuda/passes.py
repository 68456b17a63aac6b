"""A graph rewrite that lets a network's first convolution copy whole pixels asynchronously."""

from collections.abc import Mapping

import core_compiler as cc
from core_compiler import Value, ops


def _padded(x: Value, axis: int) -> Value:
    """`x` with zeros up to a multiple of four along an axis that is counted from the end."""
    if x.op is ops.cast:
        return x.with_inputs(_padded(x.inputs[0], axis))
    return ops.pad(x, 0, pads=[(0, -x.shape[a] % 4 * (a == axis)) for a in range(-x.rank, 0)])


def _pad_channels(value: Value, _: Mapping[Value, int]) -> Value | None:
    """The kernel that rounds the image to a half type does the padding too."""
    if value.op is not ops.conv or value.attrs["groups"] > 1:
        return None
    x, weights = value.inputs
    if not x.dtype.is_half or x.shape[-1] % 2 == 0 or not weights.is_constant:
        return None
    return value.with_inputs(_padded(x, -1), _padded(weights, -2))


PASSES = [cc.Pass("pad_channels", "lower", lambda graph, *_: graph.rewrite(_pad_channels), "cuda")]
