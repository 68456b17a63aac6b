"""Walks a graph's nodes, lowering each or expanding the function that defines it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops

from .protos import MAX_DEPTH, TOO_DEEP, Body, Node, Port, Reference
from .ranges import promoted, restored
from .schemas import defaults_of, function_of, has_function, schema_of
from .table import OPERATORS, Deferred
from .tensors import between, cast, expect

Functions = Mapping[tuple[str, str, str], Body]

MAX_NODES = 1_000_000
"""Once functions have been expanded, and scans and recurrences unrolled."""
TOO_MANY = f"the model has more than {MAX_NODES:,} nodes once it is expanded and unrolled"

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, StopIteration)
"""What a lowering raises when a node's inputs or attributes break its operator's rules."""


class NodeError(cc.ModelError):
    """An error that already names its node."""


def values_in(thing: Any) -> Iterator[Value]:
    """The values of a tensor, a deferred tensor, or sequences of those."""
    if isinstance(thing, Value):
        yield thing
    elif isinstance(thing, Deferred | list | tuple):
        for part in thing.parts if isinstance(thing, Deferred) else thing:
            yield from values_in(part)


@dataclass
class Scope:
    """One graph being lowered. `outer` is the node that it belongs to, if any.

    Within a function, `attrs` are the attributes that it was called with and `caller` its node's name.
    """

    trace: cc.Trace
    functions: Functions
    opsets: Mapping[str, int]
    names: ChainMap[str, Any] = field(default_factory=ChainMap)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    caller: str = ""
    outer: Call | None = None
    depth: int = 0
    body: Body | None = None
    position: int = 0
    repeats: int = 1
    """How many times the loops around it are unrolled."""
    selected: dict[Value, Value] = field(default_factory=dict)
    """Where each tensor is not zero. An exporter asks again at each use, and the counts must be one size."""

    def run(self, body: Body, inputs: Sequence[Any]) -> list[Any]:
        expect(self.depth <= MAX_DEPTH, TOO_DEEP)
        expect(len(inputs) <= len(body.inputs), f"its graph takes {len(body.inputs)} inputs")
        given = dict.fromkeys(port.name for port in body.inputs)
        given |= dict(zip(given, inputs, strict=False))
        self.body, self.names = body, self.names.new_child({"": None, **body.constants, **given})
        for position, node in enumerate(body.nodes):
            self.position = position
            results = zip(node.outputs, self.lower(node), strict=False)
            self.names.update((name, result) for name, result in results if name)
        return self.find(port.name for port in body.outputs)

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
        except cc.FreeSizeError as error:
            raise cc.FreeSizeError(error.size, error.user or str(call)) from None
        except cc.ModelError as error:
            raise NodeError(f"{call}: {error}") from None
        except _MALFORMED as error:
            raise NodeError(f"{call}: its inputs or attributes are not valid ({error})") from error
        except MemoryError:
            raise NodeError(f"{call}: its result is too large for this machine's memory") from None
        if self.trace.has_free_sizes:
            results = tuple(cc.measured(x) if isinstance(x, Value) else x for x in results)
        for value in values_in(results):
            if not value.is_constant:
                value.label(call.name)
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
        self.held: list[Any] = []
        """What the lowering has made and will use after a question."""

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
            return self._expand(function, inputs, function.defaults | attrs)
        if node.kind == "Identity":
            return tuple(inputs)
        if schema := schema_of(node.domain, node.op, self.opset):
            attrs = defaults_of(schema) | attrs
        keywords = {name.lower(): attr for name, attr in attrs.items()}
        for form in dict.fromkeys(type(x) for x in inputs if isinstance(x, Deferred)):
            if rule := form.rules.get(node.kind):
                given = [x if isinstance(x, (form, *form.companions)) else self.plain(x) for x in inputs]
                if (results := rule(self, *given, **keywords)) is not NotImplemented:
                    return results if isinstance(results, tuple) else (results,)
        inputs = [self.plain(x) for x in inputs]
        if lowering := OPERATORS.get(node.kind):
            if (results := lowering(self, *inputs, **keywords)) is not NotImplemented:
                return results if isinstance(results, tuple) else (results,)
        if not schema or not has_function(schema):
            raise cc.ModelError("it is not supported")
        wide = promoted(node.kind, inputs)
        results = self._expand(function_of(schema, self.opset, node, attrs, wide), wide, attrs)
        return restored(schema, inputs, results)

    def _expand(self, body: Body, inputs: list[Any], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
        opsets = {**self.scope.opsets, **body.opsets}
        used = zip(body.outputs, self.node.outputs, strict=False)
        body = replace(body, outputs=[port if name else Port("") for port, name in used])
        return tuple(self.run(body, inputs, opsets=opsets, names=ChainMap(), attrs=attrs, caller=self.name))

    def run(self, body: Body, inputs: Sequence[Any], **changes: Any) -> list[Any]:
        """The outputs of a graph that belongs to this node."""
        inner = replace(self.scope, outer=self, depth=self.scope.depth + 1, **changes)
        return inner.run(body, inputs)

    def unroll(self, times: int, nodes: int) -> int:
        """Checks that `nodes` can be written out `times` over, and gives the `repeats` of those."""
        expect(self.scope.repeats * times * max(nodes, 1) <= MAX_NODES, TOO_MANY)
        return self.scope.repeats * times

    def plain(self, x: Any) -> Any:
        return x.plain(self) if isinstance(x, Deferred) else x

    def live(self) -> Iterator[Value]:
        """The values that this node or a later one reads."""
        scope = self.scope
        assert scope.body
        for name, thing in scope.names.maps[0].items():
            if scope.body.last_reads.get(name, -1) >= scope.position:
                yield from values_in(thing)
        yield from values_in(self.held)
        if scope.outer:
            yield from scope.outer.live()

    @property
    def reason(self) -> str:
        return f"{self} depends on a value that is known only at run time"

    def array(self, x: Any) -> cc.Array:
        """The elements of an attribute, or of an input on which what follows is specialised."""
        if isinstance(x := self.plain(x), Value):
            if not x.size:
                return np.empty(x.shape, x.dtype.numpy)
            return self.scope.trace.ask(x, self.reason, self.live())
        return np.asarray(x)

    def numbers(self, x: Any) -> list[Any]:
        """As `array`, but those that follow from shapes may be free sizes."""
        return self._known(x, lambda _: None) or list(self.array(x).ravel().tolist())

    def number(self, x: Any) -> Any:
        (only,) = self.numbers(x)
        return only

    def sizes(self, x: Any) -> list[int]:
        """As `numbers`, but a scalar that comes from data becomes a free size too."""
        return self._known(x, self.count) or self.numbers(x)

    def _known(self, x: Any, unknown: Callable[[Value], int | None]) -> list[Any] | None:
        if not isinstance(x := self.plain(x), Value) or x.is_constant or not x.dtype.is_integer:
            return None
        found = cc.sizes_in(x, unknown)
        return None if None in found else found

    def count(self, x: Value, most: int | None = None) -> int:
        """The size that an integer scalar gives, which is never above `most`, if that is known."""
        return self.scope.trace.count(x, self.name or self.op, most, self.live())

    def assume(self, condition: object, problem: str) -> None:
        """`expect`, for a comparison of sizes that may be free. Other sizes get a program of their own."""
        if isinstance(condition, bool):
            expect(condition, problem)
        else:
            self.scope.trace.assume(condition, f"{self}: {problem}")

    def agree(self, a: int, b: int, problem: str) -> None:
        self.assume(a <= b, problem)
        self.assume(a >= b, problem)

    def require(self, condition: Value, problem: str) -> None:
        """Makes a run fail unless `condition` holds everywhere."""
        if condition.is_constant:
            expect(condition.array().all(), problem)
        elif condition.size:
            self.scope.trace.require(condition.label(self.name), f"{self}: {problem}")

    def indices(self, x: Value, extent: int) -> Value:
        """`x`, checked to hold positions along an axis, which may count from its end."""
        expect(x.dtype.is_integer, "indices must be integers")
        wide = x if x.dtype is cc.DType.INT32 and cc.bound(extent) < 2**31 else cast(x, cc.DType.INT64)
        problem = f"an index is out of range for an axis of size {extent}"
        if wide.is_constant and wide.size:
            self.assume(extent >= max(int(wide.array().max()) + 1, -int(wide.array().min())), problem)
        else:
            self.require(between(wide, -extent, extent - 1), problem)
        return wide

    def positions(self, x: Value, extent: int) -> Value:
        """`indices`, as int64 counted from the start."""
        x = cast(self.indices(x, extent), cc.DType.INT64)
        return ops.where(ops.less(x, 0), x + extent, x)
