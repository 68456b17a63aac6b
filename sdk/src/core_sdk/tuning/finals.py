"""The finals: the leaders of the search run again, in their places in the whole model.

Alone, a kernel finds its code in the cache, and overlaps with copies of itself. In a model it does
neither, so the fastest alone is often not the fastest there.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import core_compiler as cc

from .benches import Bench
from .search import Task
from .trial import profiles, race

Lineup: TypeAlias = dict[Task, int]
"""For each task, the position of one of its choices."""

_LEADERS = 3
_MARGIN = 0.985
"""A leader must take less than this share of the untuned time."""


def _finalists(task: Task) -> list[int]:
    """The untuned choice, unless it failed, and then the leaders, the fastest first."""
    times = task.times
    leaders = sorted((n for n in times if times[n] < _MARGIN * times.get(0, math.inf)), key=times.__getitem__)
    return [0] * (0 in times) + leaders[:_LEADERS]


class Finals:
    def __init__(self, lowering: cc.Lowering, workloads: Mapping[Task, cc.Workload], bench: Bench) -> None:
        self.lowering, self.workloads, self.bench = lowering, workloads, bench
        self.finalists = {task: _finalists(task) for task in workloads if task.times}

    def run(self) -> tuple[Lineup, float]:
        """The winners, and how many times as fast as untuned they make the model: never less than 1."""
        rounds = range(max(map(len, self.finalists.values())))
        lineups = [{task: ns[min(n, len(ns) - 1)] for task, ns in self.finalists.items()} for n in rounds]
        if len(lineups) == 1:
            return lineups[0], 1.0
        programs = [self._build(lineup) for lineup in lineups]
        mixed = self._best_in_place(lineups, programs)
        del lineups[2:], programs[2:]
        if mixed not in lineups:
            lineups.append(mixed)
            programs.append(self._build(mixed))
        times = self.bench.call(race, programs, self.lowering.target.registry)
        return lineups[times.index(min(times))], times[0] / min(times)

    def _build(self, lineup: Lineup) -> cc.Program:
        choices = {self.workloads[task].key: task.choices[n] for task, n in lineup.items()}
        return self.lowering.again(lambda w: choices.get(w.key)).build()

    def _best_in_place(self, lineups: Sequence[Lineup], programs: Sequence[cc.Program]) -> Lineup:
        """A step of a profile is noisy, so a finalist's time alone counts for a quarter of its score."""
        found = self.bench.call(profiles, programs, self.lowering.target.registry)
        if found is None:
            return lineups[1]
        in_place: defaultdict[tuple[Task, int], list[float]] = defaultdict(list)
        for lineup, program, steps in zip(lineups, programs, found, strict=True):
            for task, position in lineup.items():
                uses = (group for group in program.report.groups if group.key == self.workloads[task].key)
                in_place[task, position] += [sum(steps[n] for n in group.steps) for group in uses]

        def best(task: Task) -> int:
            times = task.times
            return min(self.finalists[task], key=lambda n: 3 * statistics.fmean(in_place[task, n]) + times[n])

        return {task: best(task) for task in self.finalists}
