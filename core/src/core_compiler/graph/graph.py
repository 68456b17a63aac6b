"""A model: the values that are its inputs and outputs, and rewrites of what lies between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from ..dtypes import Array, DType
from ..errors import ModelError
from ..history import History
from ..sizes import FreeSizeError, Size, describe, is_free, span
from . import ops
from .values import INPUT, Value, evaluate, topological

Rule: TypeAlias = Callable[[Value, Mapping[Value, int]], Value | None]
"""Given a value and how many readers each value has: an equal value to use instead, or None."""


def _offer(rule: Rule, value: Value, readers: Mapping[Value, int]) -> Value | None:
    try:
        found = rule(value, readers)
    except FreeSizeError:
        return None
    if not found or (found.shape, found.dtype) == (value.shape, value.dtype):
        return found
    if is_free(*found.shape, *value.shape):  # the same size may have several spellings
        return None
    raise ModelError(f"a rewrite replaced `{value}` by `{found}`")


@dataclass
class Graph:
    """A model: named inputs and outputs, and conditions that its inputs must meet.

    A free size is *given* by the shape of an input, unless the graph computes it as one of its `counts`.
    """

    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    checks: list[tuple[Value, str]] = field(default_factory=list)
    history: History = field(default_factory=History)
    counts: dict[Size, Value] = field(default_factory=dict)
    conditions: dict[Size, str] = field(default_factory=dict)
    """Sizes that must not be negative, each with what is wrong if it is."""
    kept: dict[str, Value] = field(default_factory=dict)
    """Outputs that are left in the memory of an input, for the next run to find."""

    def input(self, name: str, shape: Iterable[int], dtype: DType | str = DType.FLOAT32) -> Value:
        sizes = tuple(n if is_free(n) else int(n) for n in shape)
        if name in self.inputs or any(span(n)[1] < 0 for n in sizes):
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

    def count(self, name: str, value: Value, limit: int) -> Size:
        """A free size that an integer scalar gives. A run fails unless that is from 0 to `limit`."""
        size, wide = Size.free(name, limit), ops.cast(ops.reshape(value, shape=()), dtype=DType.INT64)
        self.counts[size] = ops.cast(ops.minimum(ops.maximum(wide, -1), 2**31 - 1), dtype=DType.INT32)
        return size

    def assumed(self) -> dict[Size, str]:
        """The conditions, with those that its ops put on free sizes."""
        found: dict[Size, str] = {}
        for x in self.values():
            if x.inputs and any(x.free):
                operands = ", ".join(describe(y.shape) for y in x.inputs)
                where = f"node {x.origin[0]!r}" if x.origin else "the graph"
                found |= dict.fromkeys(x.inferred.margins, f"{where} cannot take {x.op}({operands})")
        return found | self.conditions

    @property
    def results(self) -> list[Value]:
        """The outputs, the counts, then the checks."""
        return [*self.outputs.values(), *self.counts.values(), *(holds for holds, _ in self.checks)]

    @property
    def _roots(self) -> list[Value]:
        return [*self.counts.values(), *self.results, *self.kept.values()]

    def values(self) -> list[Value]:
        """What the results depend on, inputs first, and a count before its uses. Constants are leaves."""
        return topological(self._roots, lambda value: value.is_constant)

    def readers(self) -> Counter[Value]:
        """How many times each value is read, by an op or as a result."""
        computed = (value for value in self.values() if not value.is_constant)
        return Counter(x for value in computed for x in value.inputs) + Counter(
            [*self.results, *self.kept.values()]
        )

    def rewrite(self, *rules: Rule) -> Graph:
        """A graph in which the rules have been offered each computed value, inputs first.

        A replacement is offered to the rules again; values newly made beneath it are not. A rule
        that needs the value of a free size is passed over there.
        """
        before = self.readers()
        readers: Counter[Value] = Counter()
        new: dict[Value, Value] = {}
        for old in self.values():
            value = old
            if not old.is_constant and old.op is not INPUT:
                value = old.with_inputs(*(new[x] for x in old.inputs))
                while found := next(filter(None, (_offer(rule, value, readers) for rule in rules)), None):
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
        messages: dict[Value, str] = {}
        for holds, message in self.checks:  # every layer may make the same check
            messages.setdefault(new[holds], message)
        checks = list(messages.items())
        counts = {size: new[value] for size, value in self.counts.items()}
        kept = {name: new[value] for name, value in self.kept.items()}
        return replace(self, outputs=outputs, checks=checks, counts=counts, kept=kept)

    def copy(self) -> Graph:
        """The same graph, of values of its own. Constants' arrays are shared."""
        new: dict[Value, Value] = {}
        for old in topological(self._roots):
            new[old] = old if old.op is INPUT else old.twin(tuple(new[x] for x in old.inputs))
        return self.replaced(new)

    def evaluate(self, inputs: Mapping[str, Array], *, wide: bool = False) -> list[Array]:
        """The outputs according to the compute definitions: slow, and independent of any target."""
        known = {value: np.asarray(inputs[name]) for name, value in self.inputs.items()}
        axes = (pair for x, array in known.items() for pair in zip(x.shape, array.shape, strict=False))
        sizes = {size.name: n for size, n in axes if isinstance(size, Size)}
        for size, value in self.counts.items():
            sizes[size.name] = evaluate([value], known, wide=wide, sizes=sizes)[0].item()
        return evaluate(list(self.outputs.values()), known, wide=wide, sizes=sizes)

    def __str__(self) -> str:
        names = {value: repr(name) for name, value in self.inputs.items()}
        lines = [f"{name}: {value.dtype}{describe(value.shape)}" for value, name in names.items()]
        for number, value in enumerate(self.values()):
            if value.is_constant:
                names[value] = f"constant{describe(value.shape)}"
            elif value not in names:
                names[value] = f"%{number}"
                args = [names[x] for x in value.inputs] + [f"{k}={v!r}" for k, v in value.attrs.items()]
                lines.append(
                    f"%{number}: {value.dtype}{describe(value.shape)} = {value.op}({', '.join(args)})"
                )
        return "\n".join([*lines, f"return {', '.join(names[v] for v in self.outputs.values())}"])
