"""Where free sizes enter and leave a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..dtypes import DType
from ..graph.graph import Graph
from ..graph.measures import sizes_in
from ..graph.ops.counting import compact, spread
from ..graph.ops.memory import carried
from ..graph.passes import Group
from ..graph.values import Value
from ..runtime.program import Condition, Kept, Plan, TensorSpec
from ..sizes import Size, bounds, free_in, is_free


class Boundary:
    """`graph` takes and gives dense vectors for the tensors of `outer` that have free sizes.

    A last input holds the sizes that are given.
    """

    def __init__(self, outer: Graph) -> None:
        self.outer = self.graph = outer
        values = outer.values()
        used = {size for x in (*values, *outer.inputs.values()) for size in x.free}
        used.update(free_in(tuple(outer.conditions)))
        self.given = tuple(sorted(used - outer.counts.keys() - _carried(values).keys(), key=repr))
        self._holders: dict[Size, tuple[Value, int]] = {}
        self._supplied: Graph | None = None
        if not used:
            return
        inner, new, resident = Graph(), {}, {x.home for x in outer.kept.values()}
        for name, x in outer.inputs.items():
            if is_free(*x.shape) and x not in resident:
                new[x] = spread(inner.input(name, [math.prod(bounds(x.shape))], x.dtype), shape=x.shape)
            else:
                new[x] = inner.inputs[name] = x
        for x in values:
            if x not in new:
                new[x] = x if x.is_constant else x.with_inputs(*(new[y] for y in x.inputs))
        if self.given:
            name = "sizes" + "'" * max(map(len, outer.inputs), default=0) * ("sizes" in outer.inputs)
            holder = inner.input(name, [len(self.given)], DType.INT32)
            self._holders = {size: (holder, place) for place, size in enumerate(self.given)}
        graph = outer.replaced(new)
        outputs = {name: compact(x) if is_free(*x.shape) else x for name, x in graph.outputs.items()}
        self.graph = replace(graph, inputs=inner.inputs, outputs=outputs)

    def supply(self, group: Group, graph: Graph) -> None:
        """Tells a group of `graph` where the free sizes that it uses are held."""
        if graph is not self._supplied:
            held = graph.counts | _carried(graph.values())
            self._supplied, self._holders = graph, self._holders | {size: (x, 0) for size, x in held.items()}
        used = {size for member in group.members for size in member.free}
        group.sizes = {size: self._holders[size] for size in sorted(used, key=repr)}

    def declare(self, plan: Plan) -> Plan:
        """The plan for `graph`, with what its caller must know of the free sizes."""

        def shaped(specs: tuple[TensorSpec, ...], tensors: dict[str, Value]) -> tuple[TensorSpec, ...]:
            free = (
                replace(spec, shape=bounds(x.shape), sizes=x.shape) if is_free(*x.shape) else spec
                for spec, x in zip(specs, tensors.values(), strict=False)
            )
            return (*free, *specs[len(tensors) :])

        return replace(
            plan,
            inputs=shaped(plan.inputs, self.outer.inputs),
            outputs=shaped(plan.outputs, self.outer.outputs),
            kept=tuple(map(self._kept, self.outer.kept)),
            given=self.given,
            counted=tuple(self.outer.counts),
            conditions=tuple(Condition(*pair) for pair in self.outer.conditions.items()),
        )

    def _kept(self, output: str) -> Kept:
        value = self.outer.kept[output]
        (name,) = (name for name, x in self.outer.inputs.items() if x is value.home)
        before = list(value.shape)
        if (length := value.attrs["zeros_from"]) is not None:
            before[value.attrs["axis"]] = length
        return Kept(name, output, tuple(before), sizes_in(value.inputs[2]) == [length] != [None])


def _carried(values: Sequence[Value]) -> dict[Size, Value]:
    """The free sizes that loops carry, each with its slot."""
    return {x.attrs["size"]: x.inputs[0] for x in values if x.op is carried and x.attrs["size"]}
