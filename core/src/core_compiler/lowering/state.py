"""Makes a cache that a run extends into memory that it writes only the new rows of."""

from collections.abc import Mapping
from dataclasses import replace

from ..graph import ops
from ..graph.graph import Graph
from ..graph.loops import size_value
from ..graph.ops.memory import overwrite
from ..graph.passes import scalar
from ..graph.values import INPUT, Value


def keep_in_place(graph: Graph, state: Mapping[str, str]) -> Graph:
    """`state` has the output that feeds each input. An input that is kept becomes as large as its output."""
    readers, graph = graph.readers(), replace(graph, conditions=graph.assumed())
    plans = {
        graph.outputs[y]: (x, y, found)
        for x, y in state.items()
        if (found := _extension(graph.inputs[x], graph.outputs[y], readers))
    }
    inputs, outputs, kept = dict(graph.inputs), dict(graph.outputs), {}
    new: dict[Value, Value] = {}
    for result, (x, _, _) in plans.items():
        del inputs[x]
        old, inputs[x] = graph.inputs[x], Value(INPUT, (), {}, result.shape, result.dtype)
        new[old] = ops.strided_slice(inputs[x], starts=[0] * old.rank, steps=[1] * old.rank, shape=old.shape)
    for value in graph.values():
        if value in plans:
            x, y, (rows, starts, attrs) = plans[value]
            new[value] = overwrite(inputs[x], new.get(rows, rows), new.get(starts, starts), **attrs).label(
                *value.origin
            )
            kept[y] = outputs.pop(y)
        elif value not in new:
            new[value] = value if value.is_constant else value.with_inputs(*(new[x] for x in value.inputs))
    return replace(graph, inputs=inputs, outputs=outputs, kept=kept).replaced(new)


def _extension(
    x: Value, y: Value, readers: Mapping[Value, int]
) -> tuple[Value, Value, dict[str, int | None]] | None:
    """The rows, their starts, and the attributes with which `overwrite` makes `y` of `x`."""
    if y.op not in (ops.concat, ops.update):
        return None
    axis, base = y.attrs["axis"], y.inputs[0]
    if (
        any(m != n for a, (m, n) in enumerate(zip(x.shape, y.shape, strict=False)) if a != axis)
        or x.rank != y.rank
    ):
        return None
    if y.op is ops.concat:  # The old rows stay as they are, so anything may read them.
        fits = base is x and len(y.inputs) == 2
        return (
            (y.inputs[1], size_value(x.shape[axis]), {"axis": axis, "zeros_from": x.shape[axis]})
            if fits
            else None
        )
    padded = base.op is ops.pad and base.attrs["mode"] == "constant" and scalar(base.inputs[1]) == 0
    if padded and (readers[base] > 1 or any(before for before, _ in base.attrs["pads"])):
        return None
    if (base.inputs[0] if padded else base) is not x or readers[x] > 1:
        return None
    return y.inputs[1], y.inputs[2], {"axis": axis, "zeros_from": x.shape[axis] if padded else None}
