"""Operators that read or write at positions given by data."""

from core_compiler import Value, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator


@operator("Gather")
def gather(n: Call, x: Value, indices: Value, *, axis: int) -> Value:
    axis = t.axis_of(axis, x.rank)
    extent = x.shape[axis]
    checked = n.indices(indices, extent)
    if indices.is_constant and indices.size and (run := _run(indices, extent)):
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return t.reshape(t.select(x, {axis: run}), shape)
    return ops.gather(x, checked, axis=axis)


def _run(indices: Value, extent: int) -> range | None:
    """Constant indices as a range, if they are evenly spaced."""
    places = indices.array().ravel().astype("int64") % extent
    first, step = int(places[0]), int(places[1] - places[0]) if places.size > 1 else 1
    even = step and (places[1:] - places[:-1] == step).all()
    return range(first, first + step * places.size, step) if even else None


@operator("GatherElements")
def gather_elements(n: Call, x: Value, indices: Value, *, axis: int) -> Value:
    axis = t.axis_of(axis, x.rank)
    return ops.gather_elements(x, n.indices(indices, x.shape[axis]), axis=axis)
