"""Tasks, and the searches that decide which of a task's candidates to try next."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler.records import Record

_SIZES = 12
_SLOTS = 96
"""Columns for configuration values, which share them by a hash of their names."""


@dataclass(eq=False)
class Task:
    """One distinct kernel of a model. `choices` begin with the one that dispatch makes untuned."""

    description: str
    sizes: tuple[int, ...]
    count: int
    choices: list[cc.Choice]
    tried: dict[int, Record | None] = field(default_factory=dict)
    """By position in `choices`, in the order of trial; None if illegal or still running."""

    @classmethod
    def of(cls, selection: cc.Selection, count: int) -> Task:
        w, first = selection.workload, cc.Choice(selection.candidate.name, selection.config)
        *offered, fallback = (c for c in cc.candidates(w) if not c.refusal(w))
        # The default schedule can be a thousand times slower at a product, and never wins one.
        offered += [fallback] * (w.flops < 1e6)
        choices = [first, *(cc.Choice(c.name, dict(x)) for c in offered for x in c.schedule.space(w))]
        shapes = [*(x.shape for x in w.group.anchor.inputs[:2]), w.shape]
        sizes = [n for shape in shapes for n in (1, 1, 1, 1, *shape)[-4:]]
        return cls(str(w), tuple(sizes), count, list({repr(choice): choice for choice in choices}.values()))

    @property
    def times(self) -> dict[int, float]:
        return {n: x.time for n, x in self.tried.items() if x and x.status == "ok" and x.time is not None}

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
    def features(self) -> cc.Array:
        return np.array([features(self.sizes, choice) for choice in self.choices])


def features(sizes: Sequence[int], choice: cc.Choice) -> list[float]:
    """What the cost model knows of a candidate: sizes, settings, and how the ones divide the others."""
    row = [math.log2(max(n, 1)) for n in (*sizes, *[1] * _SIZES)[:_SIZES]] + [math.nan] * _SLOTS
    rows, columns = math.prod(sizes[-4:-1]), math.prod(sizes[-1:])

    def put(name: str, value: float) -> None:
        row[_SIZES + zlib.crc32(name.encode()) % _SLOTS] = value

    put(choice.name, 1)
    for name, value in choice.config.items():
        if isinstance(value, int | float):
            put(name, value)
            if value > 1:
                put(f"{name} waste", max(-(-n // value) * value / max(n, 1) for n in (rows, columns)))
        else:
            put(f"{name}={value}", 1)
    return row


Search = Callable[[Task], int]
"""Gives the position of a choice that the task has not tried."""


def exhaustive(task: Task) -> int:
    return task.untried[0]


def random_search(seed: int) -> Search:
    rng = np.random.default_rng(seed)
    return lambda task: int(rng.choice(task.untried))


class Guided:
    """Tries what a boosted-tree model expects to be fastest, learning from every task's records.

    It predicts a candidate's time relative to its task's untuned one. Until there is something to
    learn from, and then one time in five, it tries each implementation's favourite, or a stranger.
    """

    def __init__(self, history: Sequence[Record], seed: int) -> None:
        try:
            import xgboost
        except ImportError:
            raise cc.Error("guided search needs XGBoost; install core-sdk with its extra [tune]") from None
        self._xgboost: Any = xgboost
        self.history = history
        """Every record so far. Its owner appends to it."""
        self._rng = np.random.default_rng(seed)
        self._model: Any = None
        self._learnt = 0

    def __call__(self, task: Task) -> int:
        untried = task.untried
        seen = {task.choices[n].name for n in task.tried}
        if fresh := [n for n in untried if task.choices[n].name not in seen]:
            return fresh[0]
        if len(self.history) < 6 or self._rng.random() < 0.2:
            # A space lists its most promising configurations first.
            return untried[int(len(untried) * self._rng.random() ** 2)]
        if len(self.history) > self._learnt * 1.03:
            self._learn()
        expected = self._model.inplace_predict(task.features[untried])
        times = task.times
        near = np.zeros(len(untried))
        if times:  # where the model sees no difference, stay close to the best so far
            best = np.nan_to_num(task.features[min(times, key=times.__getitem__)], nan=-1)
            near = (np.nan_to_num(task.features[untried], nan=-1) != best).sum(axis=1)
        return untried[int(np.argmin(expected + 0.01 * near + self._rng.normal(0, 0.005, len(untried))))]

    def _learn(self) -> None:
        baselines: dict[tuple[str, str], float] = {}
        rows, targets = [], []
        for record in self.history:
            key = (record.workload, record.device)
            baseline = baselines.setdefault(key, record.time) if record.time else None
            rows.append(features(record.sizes, record.choice))
            targets.append(min(math.log(record.time / baseline), 1) if record.time and baseline else 1)
        settings = {
            "max_depth": 5,
            "eta": 0.2,
            "min_child_weight": 1,
            "lambda": 0.3,
            "nthread": 1,
            "verbosity": 0,
        }
        weights = np.exp(-2 * np.array(targets))  # the order of the fast ones is what matters
        self._model = self._xgboost.train(
            settings, self._xgboost.DMatrix(np.array(rows), targets, weight=weights), 40
        )
        self._learnt = len(self.history)
