"""A whole model: what it needs is checked at once, then its graph is lowered."""

from __future__ import annotations

from collections.abc import Mapping

import core_compiler as cc

from . import operators as operators
from .protos import Parser, dtype_of, load, opsets_of
from .scope import Scope


def read(model: object, shapes: Mapping[str, cc.Shape]) -> cc.Graph:
    proto, path = load(model)
    parser = Parser(path)
    body, opsets = parser.graph(proto.graph), opsets_of(proto)
    functions = {(f.domain, f.name, f.overload): parser.function(f) for f in proto.functions}
    del proto
    graph = cc.Graph()
    for port in body.inputs:
        shape = shapes.get(port.name, port.shape)
        if shape is None or any(isinstance(n, str) for n in shape):
            raise cc.InputError(f"input {port.name!r} has shape {shape}; fix it with shapes=")
        graph.input(port.name, map(int, shape), dtype_of(port.code))
    results = Scope(graph, functions, opsets).run(body, list(graph.inputs.values()))
    for port, result in zip(body.outputs, results, strict=True):
        graph.output(port.name, result if isinstance(result, cc.Value) else result.plain(None))
    return graph
