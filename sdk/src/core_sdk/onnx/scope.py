"""Walks a graph's nodes, lowering each or expanding the function that defines it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops

from .protos import Body, Node, Reference, defaults_of, function_of, schema_of
from .table import OPERATORS, Deferred
from .tensors import between, cast, expect

Functions = Mapping[tuple[str, str, str], Body]

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, StopIteration)
"""What a lowering raises when a node's inputs or attributes break its operator's rules."""


class NodeError(cc.ModelError):
    """An error that already names its node."""


@dataclass
class Scope:
    """The names that a graph sees. `caller` is the node whose function this is, if any."""

    graph: cc.Graph
    functions: Functions
    opsets: Mapping[str, int]
    names: ChainMap[str, Any] = field(default_factory=ChainMap)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    caller: str = ""

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a graph within this one."""
        expect(len(inputs) <= len(body.inputs), f"its graph takes {len(body.inputs)} inputs")
        given = dict.fromkeys(port.name for port in body.inputs)
        given |= dict(zip(given, inputs, strict=False))
        names = self.names.new_child({"": None, **body.constants, **given})
        inner = Scope(self.graph, self.functions, self.opsets, names, self.attrs, self.caller)
        for node in body.nodes:
            results = inner.lower(node)
            names.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
        return inner.find(port.name for port in body.outputs)

    def find(self, names: Iterable[str]) -> list[Any]:
        try:
            return [self.names[name] for name in names]
        except KeyError as error:
            raise cc.ModelError(f"{error} is read before any node computes it") from None

    def lower(self, node: Node) -> tuple[Any, ...]:
        call = Call(self, node)
        try:
            results = call.lower(self.find(node.inputs))
            expect(not any(node.outputs[len(results) :]), f"it has {len(results)} output(s)")
        except NodeError:
            raise
        except cc.ModelError as error:
            raise NodeError(f"{call}: {error}") from None
        except _MALFORMED as error:
            raise NodeError(f"{call}: its inputs or attributes are not valid ({error})") from error
        for result in results:
            for part in result.parts if isinstance(result, Deferred) else [result]:
                if isinstance(part, Value) and not part.is_constant:
                    part.label(call.name)
        return results


class Call:
    """One node, as its lowering sees it."""

    def __init__(self, scope: Scope, node: Node) -> None:
        self.scope = scope
        self.node = node
        self.op = node.op
        self.name = scope.caller or node.name
        self.opset = scope.opsets.get(node.domain, 0)
        self.outputs = len(node.outputs)

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.node.kind})"

    def lower(self, inputs: list[Any]) -> tuple[Any, ...]:
        node, scope = self.node, self.scope
        attrs = {
            name: scope.attrs.get(attr.name) if isinstance(attr, Reference) else attr
            for name, attr in node.attrs.items()
        }
        attrs = {name: attr for name, attr in attrs.items() if attr is not None}
        if function := scope.functions.get((node.domain, node.op, node.overload)):
            return self.expand(function, inputs, function.defaults | attrs)
        if schema := schema_of(node.domain, node.op, self.opset):
            attrs = defaults_of(schema) | attrs
        keywords = {name.lower(): attr for name, attr in attrs.items()}
        for form in dict.fromkeys(type(x) for x in inputs if isinstance(x, Deferred)):
            if rule := form.rules.get(node.kind):
                given = [x if isinstance(x, form) else self.plain(x) for x in inputs]
                if (results := rule(self, *given, **keywords)) is not NotImplemented:
                    return results if isinstance(results, tuple) else (results,)
        inputs = [self.plain(x) for x in inputs]
        if lowering := OPERATORS.get(node.kind):
            if (results := lowering(self, *inputs, **keywords)) is not NotImplemented:
                return results if isinstance(results, tuple) else (results,)
        if not schema or not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            raise cc.ModelError("it is not supported")
        return self.expand(function_of(schema, self.opset, node, attrs, inputs), inputs, attrs)

    def expand(self, body: Body, inputs: list[Any], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
        outer = self.scope
        opsets = {**outer.opsets, **body.opsets}
        scope = Scope(outer.graph, outer.functions, opsets, ChainMap(), attrs, self.name)
        return tuple(scope.run(body, inputs))

    def plain(self, x: Any) -> Any:
        return x.plain(self) if isinstance(x, Deferred) else x

    def array(self, x: Any) -> cc.Array:
        """The elements of an input or attribute that decides a shape."""
        return x.array() if isinstance(x, Value) else np.asarray(x)

    def numbers(self, x: Any) -> list[Any]:
        return list(self.array(x).ravel().tolist())

    def number(self, x: Any) -> Any:
        return self.array(x).item()

    def require(self, condition: Value, problem: str) -> None:
        """Makes a run fail unless `condition` holds everywhere."""
        if condition.is_constant:
            expect(condition.array().all(), problem)
        elif condition.size:
            self.scope.graph.require(condition, f"{self}: {problem}")

    def indices(self, x: Value, extent: int) -> Value:
        """`x`, checked to hold positions along an axis, which may count from its end."""
        wide = x if x.dtype is cc.DType.INT32 and extent < 2**31 else cast(x, cc.DType.INT64)
        inside = between(wide, -extent, extent - 1)
        self.require(inside, f"an index is out of range for an axis of size {extent}")
        return wide

    def positions(self, x: Value, extent: int) -> Value:
        """`indices`, as int64 counted from the start."""
        x = cast(self.indices(x, extent), cc.DType.INT64)
        return ops.where(ops.less(x, 0), x + extent, x)
