"""A model: the values that are its inputs and outputs, and rewrites of what lies between."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from ..dtypes import Array, DType
from ..errors import ModelError
from ..history import History
from . import ops
from .values import INPUT, Value, evaluate, topological

Rule: TypeAlias = Callable[[Value, Mapping[Value, int]], Value | None]
"""Given a value and how many readers each value has: an equal value to use instead, or None."""


@dataclass
class Graph:
    """A model: named inputs and outputs, and conditions that its inputs must meet."""

    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    checks: list[tuple[Value, str]] = field(default_factory=list)
    history: History = field(default_factory=History)

    def input(self, name: str, shape: Iterable[int], dtype: DType | str = DType.FLOAT32) -> Value:
        sizes = tuple(map(int, shape))
        if name in self.inputs or min(sizes, default=0) < 0:
            raise ModelError(f"input {name!r} needs a name of its own and sizes of 0 or more")
        self.inputs[name] = Value(INPUT, (), {}, sizes, DType(dtype))
        return self.inputs[name]

    def output(self, name: str, value: Value) -> None:
        if name in self.outputs:
            raise ModelError(f"there is already an output named {name!r}")
        self.outputs[name] = value

    def require(self, condition: Value, message: str) -> None:
        """Makes a run fail with `message` unless `condition` is true everywhere."""
        holds = ops.reduce(condition, kind="min", axes=range(condition.rank))
        if not holds.is_constant:
            self.checks.append((holds, message))
        elif not holds.array().all():
            raise ModelError(message)

    @property
    def results(self) -> list[Value]:
        """The outputs, then the checks."""
        return [*self.outputs.values(), *(holds for holds, _ in self.checks)]

    def values(self) -> list[Value]:
        """What the results depend on, inputs first. Constants are leaves."""
        return topological(self.results, lambda value: value.is_constant)

    def readers(self) -> Counter[Value]:
        """How many times each value is read, by an op or as a result."""
        computed = (value for value in self.values() if not value.is_constant)
        return Counter(x for value in computed for x in value.inputs) + Counter(self.results)

    def rewrite(self, *rules: Rule) -> Graph:
        """A graph in which the rules have been offered each computed value, inputs first.

        A replacement is offered to the rules again; values newly made beneath it are not.
        """
        before = self.readers()
        readers: Counter[Value] = Counter()
        new: dict[Value, Value] = {}
        for old in self.values():
            value = old
            if not old.is_constant and old.op is not INPUT:
                value = old.with_inputs(*(new[x] for x in old.inputs))
                while found := next(filter(None, (rule(value, readers) for rule in rules)), None):
                    if (found.shape, found.dtype) != (old.shape, old.dtype):
                        raise ModelError(f"a rewrite replaced `{old}` by `{found}`")
                    readers[found] -= found in value.inputs
                    value = found.label(*value.origin)
                    if value.is_constant or value.op is INPUT:
                        break
            new[old] = value
            readers[value] += before[old]
        return self.replaced(new)

    def replaced(self, new: Mapping[Value, Value]) -> Graph:
        """The graph whose results are those that `new` gives for this one's."""
        outputs = {name: new[value] for name, value in self.outputs.items()}
        return replace(self, outputs=outputs, checks=[(new[holds], text) for holds, text in self.checks])

    def copy(self) -> Graph:
        """The same graph, of values of its own. Constants' arrays are shared."""
        new: dict[Value, Value] = {}
        for old in topological(self.results):
            new[old] = old if old.op is INPUT else old.twin(tuple(new[x] for x in old.inputs))
        return self.replaced(new)

    def evaluate(self, inputs: Mapping[str, Array], *, wide: bool = False) -> list[Array]:
        """The outputs according to the compute definitions: slow, and independent of any target."""
        known = {value: np.asarray(inputs[name]) for name, value in self.inputs.items()}
        return evaluate(list(self.outputs.values()), known, wide=wide)

    def __str__(self) -> str:
        names = {value: repr(name) for name, value in self.inputs.items()}
        lines = [f"{name}: {value.dtype}{list(value.shape)}" for value, name in names.items()]
        for number, value in enumerate(self.values()):
            if value.is_constant:
                names[value] = f"constant{list(value.shape)}"
            elif value not in names:
                names[value] = f"%{number}"
                args = [names[x] for x in value.inputs] + [f"{k}={v!r}" for k, v in value.attrs.items()]
                lines.append(f"%{number}: {value.dtype}{list(value.shape)} = {value.op}({', '.join(args)})")
        return "\n".join([*lines, f"return {', '.join(names[v] for v in self.outputs.values())}"])


vars(sys.modules[Value.__module__]).update(Graph=Graph)  # until the last modules import it from here
