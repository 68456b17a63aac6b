"""Free sizes, as a header computes and checks them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import core_compiler as cc


class Axis(NamedTuple):
    """A free axis of a tensor, with its `formula` in C. It is `late` if a run must count something first."""

    tensor: int
    axis: int
    formula: str
    late: bool


class Rule(NamedTuple):
    """A condition in C that is a `problem` if it holds."""

    broken: str
    problem: str
    late: bool


class Sizes:
    """A plan's inputs and outputs as its caller sees them. In C, `v` holds the given and counted sizes."""

    def __init__(self, name: str, plan: cc.Plan) -> None:
        self.name, self.plan, self.given, self.counted = name, plan, plan.given, plan.counted
        self.inputs = plan.inputs[: len(plan.inputs) - bool(plan.given)]
        self.outputs = plan.outputs[: len(plan.outputs) - len(plan.counted) - len(plan.checks)]
        self._places = {size.name: n for n, size in enumerate((*plan.given, *plan.counted))}

    def __bool__(self) -> bool:
        return bool(self._places)

    @property
    def sources(self) -> list[tuple[int, int]]:
        """For each given size, the input and the axis that have it."""
        places = {
            size.name: (n, axis)
            for n, spec in reversed(list(enumerate(self.inputs)))
            for axis, size in enumerate(spec.sizes or ())
            if isinstance(size, cc.Size)
        }
        if lacking := [size.name for size in self.given if size.name not in places]:
            raise cc.InputError(f"no input's shape gives the size {lacking[0]!r}; fix it with --shape")
        return [places[size.name] for size in self.given]

    @property
    def axes(self) -> Iterator[Axis]:
        for n, spec in enumerate((*self.inputs, *self.outputs)):
            for axis, size in enumerate(spec.sizes or ()):
                if isinstance(size, cc.Size):
                    yield Axis(n, axis, self._formula(size), self._is_late(size))

    @property
    def ranges(self) -> Iterator[Rule]:
        for size in (*self.given, *self.counted):
            (least, limit), value, late = size.span, self._formula(size), self._is_late(size)
            past = f"the size {size.name!r} is past its limit of {limit}; export with a greater --limit"
            yield Rule(f"{value} > {limit}", past, late)
            yield Rule(f"{value} < {least}", f"the size {size.name!r} must be at least {least}", late)

    @property
    def conditions(self) -> Iterator[Rule]:
        for margin, problem in self.plan.conditions:
            named = " and ".join(dict.fromkeys(size.name for size in cc.sizes.free_in(margin)))
            yield Rule(f"{self._formula(margin)} < 0", f"with this {named}, {problem}", self._is_late(margin))

    def _is_late(self, size: int) -> bool:
        return any(self._places[x.name] >= len(self.given) for x in cc.sizes.free_in(size))

    def _formula(self, size: int) -> str:
        if not isinstance(size, cc.Size):
            return f"{size}LL"
        if size.op == "free":
            return f"v[{self._places[size.name]}]"
        parts = map(self._formula, size.args)
        if sign := {"add": " + ", "mul": " * "}.get(size.op):
            return f"({sign.join(parts)})"
        return reduce(lambda a, b: f"{self.name}_{size.op}_({a}, {b})", parts)
