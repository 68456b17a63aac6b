"""Tasks, and the searches that decide which of a task's candidates to try next."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import core_compiler as cc


@dataclass(eq=False)
class Task:
    """One distinct kernel of a model. `choices` begin with the one that dispatch makes untuned."""

    description: str
    sizes: tuple[int, ...]
    count: int
    choices: list[cc.Choice]
    tried: dict[int, cc.records.Record | None] = field(default_factory=dict)
    """By position in `choices`, in the order of trial; None if illegal or still running."""

    @classmethod
    def of(cls, selection: cc.Selection, count: int) -> Task:
        w, first = selection.workload, cc.Choice(selection.candidate.name, selection.config)
        *offered, fallback = (c for c in cc.candidates(w) if not c.refusal(w))
        # The default schedule can be a thousand times slower at a product, and never wins one.
        offered += [fallback] * (w.flops < 1e6)
        choices = [first, *(cc.Choice(c.name, dict(x)) for c in offered for x in c.schedule.space(w))]
        shapes = [*(x.shape for x in w.group.anchor.inputs[:2]), w.shape]
        sizes = [n for shape in shapes for n in (1, 1, 1, 1, *cc.bounds(shape))[-4:]]
        return cls(str(w), tuple(sizes), count, list({repr(choice): choice for choice in choices}.values()))

    @property
    def times(self) -> dict[int, float]:
        return {n: x.time for n, x in self.tried.items() if x and x.status == "ok" and x.time is not None}

    @property
    def is_open(self) -> bool:
        return len(self.tried) < len(self.choices)

    @property
    def untried(self) -> list[int]:
        return [n for n in range(len(self.choices)) if n not in self.tried]

    @property
    def stale(self) -> int:
        """The trials since the last that gained 1%."""
        best, since = math.inf, 0
        for record in filter(None, self.tried.values()):
            since += 1
            if record.time is not None and record.time < 0.99 * best:
                best, since = record.time, 0
        return since

    @cached_property
    def spaces(self) -> dict[str, list[int]]:
        """The positions of each implementation's choices, its most promising first."""
        spaces: dict[str, list[int]] = {}
        for position, choice in enumerate(self.choices):
            spaces.setdefault(choice.name, []).append(position)
        return spaces

    @cached_property
    def ranks(self) -> dict[int, int]:
        return {position: rank for space in self.spaces.values() for rank, position in enumerate(space)}


Search = Callable[[Task], int]
"""Gives the position of a choice that the task has not tried."""


def exhaustive(task: Task) -> int:
    return task.untried[0]


def random_search(seed: int) -> Search:
    rng = np.random.default_rng(seed)
    return lambda task: int(rng.choice(task.untried))
