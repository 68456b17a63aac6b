"""The search that a cost model guides."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import ceil_div

from .search import Task

_SIZES = 12
_SLOTS = 96
"""Columns for configuration values, which share them by a hash of their names."""
_SETTINGS = {
    "max_depth": 6,
    "colsample_bynode": 0.5,
    "subsample": 0.85,
    "eta": 0.2,
    "min_child_weight": 1,
    "lambda": 0.3,
    "nthread": 1,
    "verbosity": 0,
}


def _features(sizes: Sequence[int], choice: cc.Choice, rank: int | None) -> list[float]:
    """What the cost model knows of a candidate: sizes, settings, and how the ones divide the others."""
    row = [math.log2(max(n, 1)) for n in (*sizes, *[1] * _SIZES)[:_SIZES]] + [math.nan] * _SLOTS
    rows, columns = math.prod(sizes[-4:-1]), math.prod(sizes[-1:])

    def put(name: str, value: float) -> None:
        row[_SIZES + zlib.crc32(name.encode()) % _SLOTS] = value

    put(choice.name, 1)
    for name, value in choice.config.items():
        if isinstance(value, int | float):
            put(name, value)
            if isinstance(value, int) and value > 1:
                put(f"{name} waste", max(ceil_div(n, value) * value / max(n, 1) for n in (rows, columns)))
        else:
            put(f"{name}={value}", 1)
    # Tile sizes multiply into the registers or the memory that a kernel needs.
    put("product", math.prod(x for x in choice.config.values() if isinstance(x, int) and x > 0))
    return [*row, math.nan if rank is None else rank]


class _Space:
    """One implementation's choices for a task, and what the cost model expects of each."""

    def __init__(self, task: Task, name: str) -> None:
        self.positions = np.array(task.spaces[name])
        rows = [_features(task.sizes, task.choices[n], task.ranks[n]) for n in task.spaces[name]]
        self.features = np.array(rows, np.float32)
        self.settings = np.nan_to_num(self.features[:, _SIZES:-1], nan=-1)
        self._model: object = None

    def expected(self, model: Any) -> cc.Array:
        if model is not self._model:
            self._model, self._expected = model, np.asarray(model.inplace_predict(self.features))
        return self._expected


class Guided:
    """Tries what a boosted-tree model expects to be fastest, learning from every task's records.

    It predicts a candidate's time relative to its task's untuned one. Each implementation's favourite
    comes first. Until there is something to learn from, and more often as gains dry up, it tries a stranger.
    """

    def __init__(self, history: Sequence[cc.records.Record], seed: int) -> None:
        try:
            import xgboost
        except ImportError:
            raise cc.Error("guided search needs XGBoost; pip install './sdk[tune]'") from None
        self._xgboost: Any = xgboost
        self.history = history
        """Every record so far. Its owner appends to it."""
        self._rng = np.random.default_rng(seed)
        self._spaces: dict[tuple[Task, str], _Space] = {}
        self._model: Any = None
        self._rows: list[list[float]] = []
        self._targets: list[float] = []
        self._baselines: dict[tuple[str, str], float] = {}

    def __call__(self, task: Task) -> int:
        if fresh := [space[0] for space in task.spaces.values() if space[0] not in task.tried]:
            return fresh[0]
        name = self._implementation(task)
        if (task, name) not in self._spaces:
            self._spaces[task, name] = _Space(task, name)
        space = self._spaces[task, name]
        untried = np.flatnonzero(~np.isin(space.positions, list(task.tried)))
        if len(self.history) < 3 or self._rng.random() < min(0.04 * task.stale, 0.25):
            # A space lists its most promising configurations first.
            return int(space.positions[untried[int(len(untried) ** self._rng.random() ** 0.5) - 1]])
        if len(self.history) > len(self._rows) * 1.03:
            self._learn()
        scores = space.expected(self._model) + self._rng.normal(0, 0.005, len(space.positions))
        times = task.times
        if own := [n for n in times if task.choices[n].name == name]:
            # Where the model sees no difference, stay close to the best so far.
            best = space.settings[task.ranks[min(own, key=times.__getitem__)]]
            scores += 0.01 * (space.settings != best).sum(axis=1)
        return int(space.positions[untried[np.argmin(scores[untried])]])

    def _implementation(self, task: Task) -> str:
        """One that has choices left, by chance: the likelier, the nearer its best is to the task's."""
        bests: dict[str, float] = {}
        for position, time in task.times.items():
            name = task.choices[position].name
            bests[name] = min(max(time, 1e-12), bests.get(name, math.inf))
        fastest = min(bests.values(), default=1.0)
        names = [name for name, space in task.spaces.items() if not task.tried.keys() >= set(space)]
        weights = np.array([(fastest / bests.get(name, 2 * fastest)) ** 8 for name in names]) + 1e-12
        return names[self._rng.choice(len(names), p=weights / weights.sum())]

    def _learn(self) -> None:
        for record in self.history[len(self._rows) :]:
            task, slowdown = (record.workload, record.device), math.inf
            if record.time:
                slowdown = record.time / self._baselines.setdefault(task, record.time)
            self._rows.append(_features(record.sizes, record.choice, record.rank))
            self._targets.append(min(math.log(slowdown), 1))
        weights = np.exp(-2 * np.array(self._targets))  # The order of the fast ones is what matters.
        examples = self._xgboost.DMatrix(np.array(self._rows), self._targets, weight=weights)
        self._model = self._xgboost.train(_SETTINGS, examples, 40)
