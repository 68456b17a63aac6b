"""A `Graph`, as a model that can be traced."""

from collections.abc import Sequence

from ..runtime.routes import Parameter
from ..sizes import Size, bound, is_free, resolve
from .graph import Graph
from .tracing import Argument, Trace, Traceable
from .values import INPUT, Value


class Replay(Traceable):
    def __init__(self, graph: Graph) -> None:
        def parameter(name: str, x: Value) -> Parameter:
            return Parameter(name, x.dtype, tuple(str(n) if is_free(n) else n for n in x.shape))

        self.graph = graph
        self.inputs = [parameter(*pair) for pair in graph.inputs.items()]
        self.outputs = [parameter(*pair) for pair in graph.outputs.items()]
        self.limits = {str(n): bound(n) for x in graph.inputs.values() for n in x.shape if is_free(n)}

    def trace(self, trace: Trace, arguments: Sequence[Argument]) -> list[Value]:
        graph, counts = self.graph, {value: size for size, value in self.graph.counts.items()}
        new = {
            old: x for old, x in zip(graph.inputs.values(), arguments, strict=True) if isinstance(x, Value)
        }
        axes = (pair for old, x in new.items() for pair in zip(old.shape, x.shape, strict=True))
        sizes = {own.name: n for own, n in axes if isinstance(own, Size)}
        for x in graph.values():
            if x.is_constant:
                new[x] = x
            elif x.op is not INPUT:
                attrs = {name: resolve(attr, sizes) for name, attr in x.attrs.items()}
                new[x] = x.with_inputs(*(new[y] for y in x.inputs), **attrs)
            if x in counts:
                sizes[counts[x].name] = trace.count(new[x], counts[x].name, bound(counts[x]))
        for holds, message in graph.checks:
            trace.require(new[holds], message)
        return [new[x] for x in graph.outputs.values()]
