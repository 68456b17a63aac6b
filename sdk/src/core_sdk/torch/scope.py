"""Walks a function's calls, lowering each."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.fx.node import map_aggregate

import core_compiler as cc
from core_compiler import DType, Value

from ..onnx import tensors as t
from ..onnx.scope import Call as OnnxCall, values_in
from . import operators as operators
from .calls import Call, Number, Ref, Tensor, evaluate, leaves, overload, read, symbols_in
from .table import lowering_of
from .tensors import dtype_of

_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
_UNFORESEEN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a lowering raises when it is given a sort of argument that it was not written for."""


def bound(call: Call, types: Mapping[str, Any]) -> Call:
    """The call with every argument of its schema, and with formulas for the numbers that shape it.

    A number that is only computed with stays a reference, and becomes an input of no axes.
    """
    if not isinstance(call.op, str):
        return call

    def sized(x: Any) -> Any:
        return types[x.name].formula if type(x) is Ref and isinstance(types[x.name], Number) else x

    args, kwargs = [], {}
    for place, parameter in enumerate(overload(call.op)._schema.arguments):
        given = call.kwargs.get(parameter.name, parameter.default_value)
        given = call.args[place] if place < len(call.args) else given
        if not any(sort in str(parameter.type) for sort in ("Tensor", "number")):
            given = map_aggregate(given, sized)
        if not parameter.kwarg_only:
            args.append(given)
        elif parameter.name in call.kwargs or parameter.name not in _PLACEMENT:
            kwargs[parameter.name] = given
    return Call(call.name, call.op, tuple(args), kwargs)


class _Known(dict[Any, Any]):
    """A number that the data decides becomes a size when it is first needed as one."""

    def __init__(self, trace: Any, known: Mapping[Any, Any]) -> None:
        super().__init__(known)
        self.trace = trace
        self.computed: dict[Any, Value] = {}

    def __missing__(self, symbol: Any) -> Any:
        if (number := self.computed[symbol]).dtype.is_integer:
            return self.trace.count(number, str(symbol))
        return self.trace.ask(number, f"{symbol} is known only at run time").item()


class Scope:
    """The values of a function's names, and the sizes of its symbols, so far."""

    def __init__(
        self, trace: cc.Trace | cc.Graph, types: Mapping[str, Any], known: Mapping[Any, Any]
    ) -> None:
        self.trace, self.types, self.known = trace, types, _Known(trace, known)
        self.selected: dict[Value, Value] = {}
        """Where each mask is true, which the ONNX lowerings remember."""
        for name, x in known.items():
            if isinstance(types.get(name), Number):
                self.known.computed[types[name].formula] = x

    def run(self, calls: Iterable[Call]) -> None:
        for call in calls:
            try:
                self.lower(call)
            except cc.ModelError as error:
                raise cc.ModelError(f"node {call.name!r} ({call.op}): {error}") from None

    def lower(self, call: Call) -> None:
        """`call` has been `bound`."""
        try:
            result = self.known[call.name] = self._results(call)
        except _UNFORESEEN as error:
            raise cc.ModelError(f"these arguments are not supported ({error})") from error
        for value in leaves(result):
            if isinstance(value, Value) and not value.is_constant:
                value.label(call.name)

    def _results(self, call: Call) -> Any:
        kind = self.types[call.name]
        lowering = lowering_of(call.op)
        if isinstance(kind, Tensor) and 0 in kind.shape and (lowering or call.op is operator.getitem):
            return t.full(self.shape(kind), 0, dtype_of(kind.dtype))
        if call.op is operator.getitem:
            part = self.known[call.args[0].name][call.args[1]]
            t.expect(part is not None, f"its result {call.args[1]} is not supported")
            return self._fitted(part() if callable(part) else part, kind)
        if call.op is torch.ops.higher_order.cond:
            return self._branch(*map_aggregate(call.args, self.find))
        if call.op == "aten._local_scalar_dense.default":
            number = t.cast(t.reshape(self.find(call.args[0]), ()), dtype_of(kind.kind))
            return self.known.computed.setdefault(kind.formula, number)
        if isinstance(kind, Number):
            return None  # its formula will do
        if not lowering:
            raise cc.ModelError("it is not supported")

        def argument(x: Any) -> Any:
            if not isinstance(x := self.find(x), Value):
                return x
            x = t.widen(x) if lowering.wide else x
            return t.unsqueeze(x, 0) if lowering.lifted and not x.rank else x

        kwargs = {name: x for name, x in call.kwargs.items() if name not in _PLACEMENT}
        args, kwargs = map_aggregate((call.args, kwargs), argument)
        result = lowering.lower(Site(self, call), *args, **kwargs)
        return self._fitted(result, kind) if isinstance(kind, Tensor) else result

    def _branch(self, condition: Any, then: Any, otherwise: Any, operands: Any) -> list[Value]:
        """Follows `torch.cond`."""
        if isinstance(condition, Value):
            condition = self.known.trace.ask(t.reshape(condition, ()), "a branch depends on the data")
        function = read(then if condition else otherwise)
        known = {x: size for x, size in self.known.items() if not isinstance(x, str)}
        scope = Scope(self.trace, function.types, known | dict(zip(function.inputs, operands, strict=True)))
        scope.known.computed |= self.known.computed
        scope.run(bound(call, function.types) for call in function.calls)
        return [scope.value(x.name) for x in function.results]

    def value(self, name: str) -> Value:
        x = self.find(Ref(name))
        return x if isinstance(x, Value) else t.full((), x, dtype_of(self.types[name].kind))

    def find(self, x: Any) -> Any:
        """What an argument stands for."""
        if type(x) is not Ref:
            return evaluate(x, self.known)
        if self.known.get(x.name) is not None:
            return self.known[x.name]
        return evaluate(self.types[x.name].formula, self.known)

    def shape(self, kind: Tensor) -> cc.Shape:
        return tuple(evaluate(n, self.known) for n in kind.shape)

    def _fitted(self, x: Value, kind: Tensor) -> Value:
        """A size that the data decides is learnt here. One that is free keeps the lowering's spelling."""
        for n, size in zip(kind.shape, x.shape, strict=False):
            if symbols_in(n) == {n} and n not in self.known.computed:
                self.known.setdefault(n, size)
        shape = self.shape(kind)
        own, wanted = ([n for n in sizes if n != 1] for sizes in (x.shape, shape))
        fits = len(own) == len(wanted) and (own == wanted or cc.is_free(*own, *wanted))
        t.expect(fits, f"its result would have shape {x.shape}, where PyTorch's has {shape}")
        return t.reshape(t.cast(x, dtype_of(kind.dtype)), [n if n == 1 else own.pop(0) for n in shape])


class Site(OnnxCall):
    """One call, as its lowering sees it, and as the ONNX lowerings that serve it do.

    `dtype` and `shape` are those of its first result.
    """

    def __init__(self, scope: Scope, call: Call) -> None:
        self.scope: Any = scope
        self.call, self.name, self.op, self.held = call, call.name, call.op.split(".")[1], []

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.call.op})"

    def live(self) -> Iterator[Value]:
        return values_in(self.held)

    def sizes(self, x: Any) -> list[int]:
        return list(x)

    @cached_property
    def result(self) -> Tensor:
        first: Tensor = next(leaves(self.scope.types[self.call.name]))
        return first

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result.dtype)

    @property
    def shape(self) -> cc.Shape:
        return tuple(self.scope.shape(self.result))

    def type_of(self, place: int) -> Tensor:
        """The traced type of a tensor among the arguments."""
        kind: Tensor = self.scope.types[self.call.args[place].name]
        return kind

    def promoted(self, *places: int) -> DType:
        """The type in which PyTorch compares two of the arguments."""

        def example(x: Any) -> Any:
            kind = self.scope.types[x.name] if type(x) is Ref else x
            if isinstance(kind, Tensor):
                return torch.empty((0,) * len(kind.shape), dtype=kind.dtype, device="meta")
            return kind.kind() if isinstance(kind, Number) else x

        return dtype_of(torch.result_type(*(example(self.call.args[place]) for place in places)))

    def places(self, x: Value, extent: int) -> Value:
        """`x`, checked to hold positions along an axis that do not count from its end."""
        self.require(t.between(x, 0, extent - 1), f"an index is out of range for an axis of size {extent}")
        return x


def problem_with(calls: Iterable[Call], types: Mapping[str, Any], hints: Mapping[Any, int]) -> str | None:
    """Why the calls cannot be lowered, at the sizes with which they were traced."""
    scope = Scope(graph := cc.Graph(), types, dict(hints))
    try:
        for call in calls:
            for name in dict.fromkeys(call.reads):
                if name not in scope.known:
                    scope.known[name] = graph.input(name, *signature(types[name], hints))
            scope.lower(call)
    except cc.ModelError as error:
        return str(error)
    return None


def signature(kind: Any, known: Mapping[Any, int]) -> tuple[cc.Shape, DType]:
    if isinstance(kind, Number):
        return (), dtype_of(kind.kind)
    t.expect(isinstance(kind, Tensor), "it reads something that is neither a tensor nor a number")
    return tuple(evaluate(n, known) for n in kind.shape), dtype_of(kind.dtype)
