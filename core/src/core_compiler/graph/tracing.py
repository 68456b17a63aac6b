"""Models whose graph depends on their inputs: on shapes, or on values that decide a shape or a branch.

A front end builds such a model's graph through a `Trace`. It has the trace `count` a size that comes
from data, and `ask` for any other value that it must know to go on. Each question cuts the graph into
segments, which `runtime.routes` describes.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from ..dtypes import Array, DType
from ..errors import ModelError
from ..runtime.routes import Parameter, Result, Route, Segment, Variant, part_name, size_names
from ..sizes import FreeSizeError, Size, Undecided, bound, free_in
from . import native, ops
from .graph import Graph
from .loops import Slots
from .measures import sizes_in
from .native import Branch, NotNative, Turn
from .values import INPUT, Value, topological


class Sized(NamedTuple):
    """A result of which only the first `size` elements along `axis` count."""

    value: Value
    axis: int
    size: Value


Argument: TypeAlias = Value | list[Value] | None


class Traceable(ABC):
    """A model that a front end can turn into graphs."""

    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]

    @abstractmethod
    def trace(self, trace: Trace, arguments: Sequence[Argument]) -> Sequence[Argument | Sized]:
        """The outputs. Given the same shapes and answers, it must build the same values.

        The arguments' shapes may hold free sizes. If it needs the value of one, it is traced for each value.
        """


@dataclass
class Loop:
    """The places at which one loop has been entered, by the types of its state."""

    entries: dict[object, tuple[Route, list[str]]] = field(default_factory=dict)
    counted: set[Size] | None = None
    """The sizes that had been counted before it began."""


class _Cut(BaseException):
    """Ends a trace at the first question that has no answer yet."""


class Trace:
    """Follows a model along a route, to the `graph` and `segment` at its end.

    If the target `runs_loops`, loops and branches stay within the graph where they can.
    """

    def __init__(self, model: Traceable, route: Route, *, runs_loops: bool = False) -> None:
        self.runs_loops, self._loops = runs_loops, 0
        self._loop_names: set[str] = set()
        self.inside: Slots | None = None
        self.graph, self.segment = Graph(), Segment()
        self._parameters, self._route = model.inputs, route
        self._variant = Variant.parse(route[0])
        self._names = set(size_names(model.inputs))
        self._counted: dict[Value, int] = {}
        self._asked = self._registers = 0
        self._homes: dict[Value, str] = {}
        self._answers: dict[Value, Array] = {}
        self.pending = Graph()
        try:
            self._finish(model, list(map(self._cut, model.trace(self, self._arguments()))))
        except _Cut:
            return

    @property
    def has_free_sizes(self) -> bool:
        return bool(self._variant.ranges or self._counted)

    def require(self, condition: Value, message: str) -> None:
        """As `Graph.require`."""
        self.pending.require(condition, message)

    def assume(self, condition: object, message: str) -> None:
        """Makes a run fail unless a comparison of sizes holds."""
        if isinstance(condition, Undecided):
            self.pending.conditions[condition.margin] = message
        elif not condition:
            raise ModelError(message)

    def count(
        self,
        value: Value,
        name: str,
        most: int | None = None,
        live: Iterable[Value] = (),
        *,
        limit: int | None = None,
    ) -> int:
        """The size that an integer scalar gives, which is never above `most`, if that is known.

        Otherwise its limit is a guess, which grows when a run passes it. `live` is as for `ask`.
        """
        if value not in self._counted:
            variant, (known,) = self._variant, sizes_in(value)
            if known is None and self.inside:
                raise NotNative
            while name in self._names:
                name += "'"
            self._names.add(name)
            if known is None and not limit and (variant.room is None or name in variant.pinned):
                known = self.ask(
                    value, variant.pinned.get(name, f"the size {name!r} is counted"), live
                ).item()
            elif known is None:
                guess = limit or self.room(name)
                if most is not None:
                    guess = (
                        bound(most)
                        if variant.generous and name not in variant.ranges
                        else min(bound(most), guess)
                    )
                known = self.pending.count(name, value, guess) if guess else 0
            self._counted[value] = known
        return self._counted[value]

    def room(self, name: str) -> int:
        """The limit for a size that is counted from data."""
        if self._variant.room is None or name in self._variant.pinned:
            raise NotNative
        return self._variant.ranges.get(name, (0, self._variant.room))[1]

    def repeat(
        self, name: str, count: Value | None, go: Value, state: Sequence[Value], body: Turn
    ) -> list[Value] | None:
        """A loop of at most `count` turns, if `go`: the last state, and then each of the body's rows stacked.

        None if it cannot stay within the graph; use `iterate` then.
        """
        while name in self._names or name in self._loop_names:
            name += "'"
        self._loop_names.add(name)
        return self._natively(lambda: native.repeat(self, name, count, go, state, body))

    def choose(self, condition: Value, then: Branch, otherwise: Branch) -> list[Value] | None:
        """The results of one of two branches. None if they cannot stay within the graph; use `ask` then."""
        return self._natively(lambda: native.choose(self, condition, (then, otherwise)))

    def slots(self, go: Value) -> Slots:
        self._loops += 1
        return Slots(self._loops, go, self.inside)

    def _natively(self, build: Callable[[], list[Value]]) -> list[Value] | None:
        checks = len(self.pending.checks)
        with suppress(NotNative):
            return build() if self.runs_loops else None
        del self.pending.checks[checks:]
        return None

    def ask(self, question: Value, reason: str, live: Iterable[Value] = ()) -> Array:
        """The elements of a small value. `reason` says who needs them.

        `live` are the values that will be read afterwards. One that is left out is computed again.
        """
        if question.is_constant:
            return question.array()
        if question not in self._answers:
            if self.inside:
                raise NotNative
            if question in self._homes and not self.pending.results:
                writes = {}
            else:
                writes = self._spill([question, *live])
            homes = self._homes | {value: name for name, value in writes.items()}
            self._answers[question] = self._answer(question, homes[question], writes, reason)
        return self._answers[question]

    def iterate(
        self, loop: Loop, question: Value, state: Sequence[Value], reason: str, live: Iterable[Value]
    ) -> tuple[Array, list[Value]]:
        """`ask` at the head of a loop. Gives also the values that stand for `state` from here on.

        Coming round with a state of the same types as before closes the loop, and ends the trace.
        What follows must therefore depend on the iteration only through the state and the answer.
        """
        if self.inside:
            raise NotNative
        values = [question, *state]
        types = tuple((x.shape, x.dtype) for x in values)
        counted = set(free_in(tuple(self._counted.values())))
        loop.counted = counted if loop.counted is None else loop.counted
        for size in (counted - loop.counted).intersection(free_in(types)):
            raise FreeSizeError(size, reason)
        if types in loop.entries:
            resume, names = loop.entries[types]
            self._stop(dict(zip(names, values, strict=True)), Segment(resume, names[0], reason))
        writes, names = self._spill(live), [self._register() for _ in values]
        loop.entries[types] = self._route[: self._asked + 1], names
        kept = dict(self._homes) | {value: name for name, value in writes.items()}
        writes |= dict(zip(names, values, strict=True))
        answer = self._answer(question, names[0], writes, reason)
        self._homes = kept
        return answer, [self._leaf(n, x.shape, x.dtype) for n, x in zip(names[1:], state, strict=True)]

    def _arguments(self) -> list[Argument]:
        arguments: list[Argument] = []
        for number, (x, shape) in enumerate(zip(self._parameters, self._variant.shapes, strict=True)):
            if shape is not None and x.sequence:
                names = (part_name(self._parameters, number, n) for n in range(len(shape)))
                arguments.append([self._leaf(n, s, x.dtype) for n, s in zip(names, shape, strict=True)])
            else:
                arguments.append(
                    None if shape is None else self._leaf(x.name, map(self._variant.size, shape), x.dtype)
                )
        return arguments

    def _leaf(self, register: str, shape: Iterable[int], dtype: DType) -> Value:
        value = Value(INPUT, (), {}, tuple(shape), dtype)
        self._homes[value] = register
        return value

    def _register(self) -> str:
        self._registers += 1
        return part_name(self._parameters, self._registers)

    def _spill(self, values: Iterable[Value]) -> dict[str, Value]:
        """Registers for those of the values that need one."""
        homeless = (x for x in values if not x.is_constant and x not in self._homes)
        return {self._register(): x for x in dict.fromkeys(homeless)}

    def _answer(self, question: Value, home: str, writes: dict[str, Value], reason: str) -> Array:
        self._asked += 1
        if self._asked == len(self._route):
            branches = question.dtype is DType.BOOL and not question.shape
            self._stop(writes, Segment(self._route, home, reason, branches=branches))
        self._homes |= {value: name for name, value in writes.items()}
        self.pending = Graph()
        answer = np.array(json.loads(self._route[self._asked]), question.dtype.numpy)
        return answer.reshape(question.shape)

    def _stop(self, writes: Mapping[str, Value], segment: Segment) -> NoReturn:
        self.graph, self.segment = self._extract(writes), segment
        raise _Cut

    def _cut(self, x: Argument | Sized) -> Argument:
        if not isinstance(x, Sized):
            return x
        shape, rank = list(x.value.shape), x.value.rank
        shape[x.axis] = self.count(x.size, "size", shape[x.axis])
        return ops.strided_slice(x.value, starts=[0] * rank, steps=[1] * rank, shape=shape)

    def _finish(self, model: Traceable, results: Sequence[Argument]) -> None:
        names = [x.name for x in model.outputs]
        if not self._asked and all(isinstance(x, Value) for x in results):
            inputs = {name: value for value, name in self._homes.items()}
            outputs: dict[str, Any] = dict(zip(names, results, strict=True))
            self.graph = replace(self.pending, inputs=inputs, outputs=outputs)
            self.segment = Segment(results=tuple(Result((name,)) for name in names))
            return
        writes: dict[str, Value] = {}

        def write(*values: Value) -> tuple[str, ...]:
            new = {self._register(): value for value in values}
            writes.update(new)
            return tuple(new)

        def result(x: Argument) -> Result:
            return Result(write(*x), True) if isinstance(x, list) else Result(write(x) if x else ())

        reason = "its outputs are gathered by the host"
        self.segment = Segment(reason=reason, results=tuple(map(result, results)))
        self.graph = self._extract(writes)

    def _extract(self, writes: Mapping[str, Value]) -> Graph:
        """The graph that computes `writes` and the pending counts and checks from the registers."""
        graph = replace(self.pending, inputs={}, outputs=dict(writes))
        new: dict[Value, Value] = {}
        for x in topological(graph.results, lambda x: x.is_constant or x in self._homes):
            if x.is_constant:
                new[x] = x
            elif x in self._homes:
                new[x] = graph.input(self._homes[x], x.shape, x.dtype)
            else:
                new[x] = x.with_inputs(*(new[y] for y in x.inputs))
        return graph.replaced(new)
