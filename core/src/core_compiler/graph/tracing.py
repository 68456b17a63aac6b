"""Models whose graph depends on their inputs: on shapes, or on values that decide a shape or a branch.

A front end builds such a model's graph through a `Trace`, and asks it for any value that it must
know to go on. Each question cuts the graph. What lies before it is one `Segment`, an ordinary
program that computes the answer, and what follows is traced again for each answer that occurs.
A `Route`, the inputs' shapes and the answers so far, thus names a segment. Segments pass tensors
to each other through named registers.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from ..dtypes import Array, DType
from .graph import Graph
from .values import INPUT, Value, topological

Route: TypeAlias = tuple[str, ...]
"""JSON texts: a list of the inputs' shapes, then the answer to each question."""


@dataclass(frozen=True)
class Parameter:
    """An input of a model. A size that is free has a name; if the rank is free, `shape` is None."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    sequence: bool = False
    optional: bool = False

    @property
    def fixed(self) -> bool:
        sized = self.shape is not None and not any(isinstance(n, str) for n in self.shape)
        return sized and not self.sequence and not self.optional

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(n, str) or n == m for n, m in zip(self.shape, shape, strict=True))
        )

    @property
    def sizes(self) -> str:
        return "(...)" if self.shape is None else f"({', '.join(map(str, self.shape))})"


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
        """The outputs. Given the same shapes and answers, it must build the same values."""


class Result(NamedTuple):
    """The registers of one output, and the one that holds its size along `axis`, if any."""

    registers: tuple[str, ...]
    sequence: bool = False
    axis: int = 0
    size: str | None = None


@dataclass(frozen=True)
class Segment:
    """What follows a program, whose inputs and outputs are registers.

    With a `question`, the run goes on at the route `resume` plus that register's contents; `resume`
    is the segment's own route unless it closes a loop. Otherwise the run ends with `results`.
    """

    resume: Route = ()
    question: str | None = None
    reason: str = ""
    results: tuple[Result, ...] = ()


@dataclass
class Loop:
    """The places at which one loop has been entered, by the types of its state."""

    entries: dict[object, tuple[Route, list[str]]] = field(default_factory=dict)


class _Cut(BaseException):
    """Ends a trace at the first question that has no answer yet."""


def part_name(parameters: Iterable[Parameter], *place: int) -> str:
    """A register's name, which no input has."""
    longest = max((len(x.name) - len(x.name.lstrip("%")) for x in parameters), default=0)
    return "%" * (longest + 1) + ".".join(map(str, place))


class Trace:
    """Follows a model along a route, to the `graph` and `segment` at its end."""

    def __init__(self, model: Traceable, route: Route) -> None:
        self.graph, self.segment = Graph(), Segment()
        self.branches = False
        """Whether the question at the end is a single bool."""
        self._parameters, self._route = model.inputs, route
        self._asked = self._registers = 0
        self._homes: dict[Value, str] = {}
        self._answers: dict[Value, Array] = {}
        self._pending = Graph()
        try:
            results = model.trace(self, self._arguments())
        except _Cut:
            return
        self._finish(model, results)

    def require(self, condition: Value, message: str) -> None:
        """As `Graph.require`."""
        self._pending.require(condition, message)

    def ask(self, question: Value, reason: str, live: Iterable[Value] = ()) -> Array:
        """The elements of a small value. `reason` says who needs them.

        `live` are the values that will be read afterwards. One that is left out is computed again.
        """
        if question.is_constant:
            return question.array()
        if question not in self._answers:
            if question in self._homes and not self._pending.checks:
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
        values = [question, *state]
        types = tuple((x.shape, x.dtype) for x in values)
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
        shapes = json.loads(self._route[0])
        for number, (x, shape) in enumerate(zip(self._parameters, shapes, strict=True)):
            if shape is not None and x.sequence:
                names = (part_name(self._parameters, number, n) for n in range(len(shape)))
                arguments.append([self._leaf(n, s, x.dtype) for n, s in zip(names, shape, strict=True)])
            else:
                arguments.append(None if shape is None else self._leaf(x.name, shape, x.dtype))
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
            self.branches = question.dtype is DType.BOOL and not question.shape
            self._stop(writes, Segment(self._route, home, reason))
        self._homes |= {value: name for name, value in writes.items()}
        self._pending = Graph()
        answer = np.array(json.loads(self._route[self._asked]), question.dtype.numpy)
        return answer.reshape(question.shape)

    def _stop(self, writes: Mapping[str, Value], segment: Segment) -> NoReturn:
        self.graph, self.segment = self._extract(writes), segment
        raise _Cut

    def _finish(self, model: Traceable, results: Sequence[Argument | Sized]) -> None:
        names = [x.name for x in model.outputs]
        if not self._asked and all(isinstance(x, Value) for x in results):
            inputs = {name: value for value, name in self._homes.items()}
            outputs: dict[str, Any] = dict(zip(names, results, strict=True))
            self.graph = Graph(inputs, outputs, self._pending.checks)
            self.segment = Segment(results=tuple(Result((name,)) for name in names))
            return
        writes: dict[str, Value] = {}

        def write(*values: Value) -> tuple[str, ...]:
            new = {self._register(): value for value in values}
            writes.update(new)
            return tuple(new)

        def result(x: Argument | Sized) -> Result:
            if isinstance(x, Sized):
                return Result(write(x.value), False, x.axis, *write(x.size))
            return Result(write(*x), True) if isinstance(x, list) else Result(write(x) if x else ())

        reason = "the size of an output is known only at run time"
        self.segment = Segment(reason=reason, results=tuple(map(result, results)))
        self.graph = self._extract(writes)

    def _extract(self, writes: Mapping[str, Value]) -> Graph:
        """The graph that computes `writes` and the pending checks from the registers."""
        graph, checks = Graph(), self._pending.checks
        new: dict[Value, Value] = {}
        roots = [*writes.values(), *(holds for holds, _ in checks)]
        for x in topological(roots, lambda x: x.is_constant or x in self._homes):
            if x.is_constant:
                new[x] = x
            elif x in self._homes:
                new[x] = graph.input(self._homes[x], x.shape, x.dtype)
            else:
                new[x] = x.with_inputs(*(new[y] for y in x.inputs))
        graph.outputs = {name: new[x] for name, x in writes.items()}
        graph.checks = [(new[holds], message) for holds, message in checks]
        return graph
