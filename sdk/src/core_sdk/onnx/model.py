"""A whole model: everything that it needs is checked at once, before any of it is lowered."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from onnx.defs import onnx_opset_version

import core_compiler as cc

from . import operators as operators
from .protos import DTYPES, MAX_DEPTH, TOO_DEEP, Body, Node, Parser, Port, load, opsets_of
from .schemas import has_function, schema_of
from .scope import MAX_NODES, TOO_MANY, Call, Scope
from .seeds import add_seed
from .table import OPERATORS

OLDEST_OPSET, NEWEST_OPSET = 7, 29


class Model(cc.Traceable):
    def __init__(self, source: object, given: Container[str] = ()) -> None:
        proto, path = load(source)
        parser = Parser(path, given)
        self.body, self.opsets = parser.graph(proto.graph), opsets_of(proto)
        self.functions = {(f.domain, f.name, f.overload): parser.function(f) for f in proto.functions}
        problems = {f"the type {name}": users for name, users in parser.unsupported.items()}
        for body in (self.body, *self.functions.values()):
            for node in body.walk():
                if problem := self._problem(node, self.opsets | body.opsets):
                    problems.setdefault(problem, []).append(node.name)
        if problems:
            lines = [f"  {problem}, in {_some(names)}" for problem, names in problems.items()]
            raise cc.ModelError("\n".join([f"{path or 'the model'} uses what is not supported:", *lines]))
        if self._size(self.body, {}) > MAX_NODES:
            raise cc.ModelError(TOO_MANY)
        add_seed(self.body, self.functions)
        for ports in (self.body.inputs, self.body.outputs):
            if len({port.name for port in ports}) < len(ports):
                raise cc.ModelError("two of the model's inputs, or of its outputs, have one name")
        if untyped := [port.name for port in self.body.inputs if not port.code]:
            raise cc.ModelError(f"the model gives no type for its input {_some(untyped)}")
        self.inputs = tuple(map(_parameter, self.body.inputs))
        self.outputs = tuple(map(_parameter, self.body.outputs))

    def _size(self, body: Body, known: dict[Body, int], depth: int = 0) -> int:
        """The nodes of a body, with those of its subgraphs and of the functions that it calls."""
        if depth > MAX_DEPTH:
            raise cc.ModelError(TOO_DEEP)
        if body not in known:
            called = (self.functions.get((x.domain, x.op, x.overload)) for x in body.nodes)
            inner = [*filter(None, called), *(part for x in body.nodes for part in x.bodies)]
            known[body] = len(body.nodes) + sum(self._size(x, known, depth + 1) for x in inner)
        return known[body]

    def _problem(self, node: Node, opsets: Mapping[str, int]) -> str | None:
        if (node.domain, node.op, node.overload) in self.functions:
            return None
        version = opsets.get(node.domain, 0)
        schema = schema_of(node.domain, node.op, version)
        if not node.domain and version > (newest := min(NEWEST_OPSET, onnx_opset_version())):
            return f"opset {version} (export at {newest} or lower, or upgrade core-sdk and onnx)"
        if node.kind not in OPERATORS and not (schema and has_function(schema)):
            return f"the operator {node.kind!r}"
        if not schema:
            return f"the operator {node.kind!r} at opset {version}, which does not have it"
        if not node.domain and schema.since_version < _since(node.op, OLDEST_OPSET):
            return f"opset {version} (onnx.version_converter can raise it to {OLDEST_OPSET})"
        return None

    def trace(self, trace: cc.Trace, arguments: Sequence[cc.Argument]) -> list[Any]:
        scope = Scope(trace, self.functions, self.opsets)
        results = scope.run(self.body, arguments)
        end = Call(scope, Node("", "output", "", [], [], {}))
        return list(map(end.plain, results))


def _since(op: str, version: int) -> int:
    schema = schema_of("", op, version)
    return schema.since_version if schema else 0


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 5} more" if len(distinct) > 5 else ""
    return ", ".join(map(repr, distinct[:5])) + more


def _parameter(port: Port) -> cc.Parameter:
    """Exporters give a sequence the shape of one of its elements, so that is not held to."""
    dtype = DTYPES.get(port.code, cc.DType.FLOAT32)
    shape = None if port.sequence else port.shape
    return cc.Parameter(port.name, dtype, shape, port.sequence, port.optional)
