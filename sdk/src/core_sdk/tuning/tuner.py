"""The tuning loop: spend the budget where the model's time goes, and confirm the winners."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import core_compiler as cc

from .benches import Bench, ClusterBench, LocalBench
from .finals import Finals
from .guided import Guided
from .search import Search, Task, exhaustive, random_search
from .trial import Excerpt

_HOPELESS = 8
"""If this many trials fail before any succeeds, the fault is not the candidates'."""


@dataclass(frozen=True)
class TaskProgress:
    """`untuned` and `best` are the times of one of the model's `count` uses of the kernel."""

    workload: str
    count: int
    candidates: int
    trials: int
    untuned: float | None
    best: float | None
    schedule: str

    @classmethod
    def of(cls, task: Task) -> TaskProgress:
        times, trials = task.times, sum(map(bool, task.tried.values()))
        best = min(times, key=times.__getitem__, default=0)
        counts = task.count, len(task.choices), trials
        return cls(task.description, *counts, times.get(0), times.get(best), task.choices[best].name)


@dataclass(frozen=True)
class Progress:
    """`trials` are this run's. `measured_gain` is of the whole model, and known only at the end."""

    tasks: list[TaskProgress]
    trials: int
    failures: int
    unit: str
    estimated_gain: float
    measured_gain: float | None = None


def tune(
    model: object,
    target: cc.TargetLike,
    records: str | os.PathLike[str],
    *,
    trials: int | None = None,
    seconds: float | None = None,
    search: Literal["guided", "random", "exhaustive"] | None = None,
    patience: int | None = None,
    seed: int = 0,
    shapes: Mapping[str, Sequence[int] | int] | None = None,
    limits: Mapping[str, Sequence[int] | int] | None = None,
    precision: cc.Precision | None = None,
    remote: str | None = None,
    cluster: str | None = None,
    timeout: float = 60,
    report: Callable[[Progress], None] = lambda _: None,
) -> Progress:
    """Searches for up to `trials` more trials or `seconds`, appending each to the file `records`.

    The search is guided if XGBoost is installed, and else random. A task is left alone after
    `patience` trials without a gain. A trial that takes over `timeout` seconds has failed.
    """
    if trials is None and seconds is None and search != "exhaustive":
        raise cc.InputError("tuning needs a budget: give a number of trials, or of seconds")
    if remote and cluster:
        raise cc.InputError("a cluster's workers name their own remote devices, in $CORE_REMOTE")
    if host := cc.host_of(cc.Target.parse(target)):
        raise cc.TargetError(f"the tuner needs a target that runs every op, such as this one's host, {host}")
    deadline, path = time.monotonic() + (math.inf if seconds is None else seconds), Path(records)
    if isinstance(model, str | os.PathLike):
        cc.spare(cc.Target.parse(target).registry.files_of(Path(model)), path)
    history = cc.records.read_records(path) if path.exists() else []
    method = _search(search or ("guided" if find_spec("xgboost") else "random"), history, seed)
    lowering = cc.lower(model, target, shapes=shapes, limits=limits, precision=precision)
    cc.records.append_records(path, [])
    bench = (
        ClusterBench(cluster, lowering.target.kind.name, timeout) if cluster else LocalBench(remote, timeout)
    )
    with closing(bench):
        tuner = _Tuner(lowering, path, history, bench, report)
        while time.monotonic() < deadline:
            room = bench.width if trials is None else min(bench.width, trials - tuner.trials)
            if not (batch := tuner.next_batch(method, room, patience or math.inf)):
                break
            tuner.run(batch)
        return tuner.progress(tuner.confirm())


def _search(name: str, history: Sequence[cc.records.Record], seed: int) -> Search:
    match name:
        case "guided":
            return Guided(history, seed)
        case "random":
            return random_search(seed)
        case "exhaustive":
            return exhaustive
    raise cc.InputError(
        f"there is no search {name!r}. {cc.suggest(name, ['guided', 'random', 'exhaustive'])}"
    )


class _Tuner:
    def __init__(
        self,
        lowering: cc.Lowering,
        path: Path,
        history: list[cc.records.Record],
        bench: Bench,
        report: Callable[[Progress], None],
    ) -> None:
        self.lowering, self.path, self.history = lowering, path, history
        self.bench, self.report = bench, report
        self.device = cc.records.device_key(lowering.target)
        self.trials = self.failures = 0
        uses = Counter(id(selection) for _, selection in lowering.scheduled)
        self.workloads = {
            Task.of(x, uses[id(x)]): x.workload
            for x in lowering.selections
            if x.workload.group.anchor.op.folds
        }
        weights = sum(value.nbytes for value in lowering.graph.values() if value.is_constant)
        self.excerpts = {task: Excerpt.of(w.group, w.target, weights) for task, w in self.workloads.items()}
        for task, workload in self.workloads.items():
            self._resume(task, workload)

    def _resume(self, task: Task, workload: cc.Workload) -> None:
        """Takes up earlier trials, of those schedules that still make the same code."""
        ours = [x for x in self.history if (x.workload, x.device) == (workload.key, self.device)]
        key = cc.records.choice_key
        positions = {key(choice): n for n, choice in enumerate(task.choices)} if ours else {}
        current: dict[str, bool] = {}
        for record in reversed(ours):
            if record.code and record.schedule not in current:
                current[record.schedule] = bool(cc.records.current_choice(record, workload))
        for record in ours:
            position = positions.get(key(record.choice))
            if position is not None and record.status != "error" and current.get(record.schedule, True):
                task.tried[position] = record

    def next_batch(self, search: Search, size: int, patience: float) -> list[tuple[Task, int]]:
        """First each task's untuned choice, heaviest first; then a share by time, less as gains dry up."""
        batch: list[tuple[Task, int]] = []

        def urgency(task: Task) -> tuple[bool, float]:
            if not (times := task.times):
                return 0 not in task.tried, task.count * self.workloads[task].flops
            waiting = sum(other is task for other, _ in batch)
            spent = 4 + len(task.tried) + 2 * task.stale + 4 * waiting
            return False, task.count * min(times.values()) / spent

        queue = {task: urgency(task) for task in self.workloads if task.is_open and task.stale < patience}
        while queue and len(batch) < size:
            task = max(queue, key=queue.__getitem__)
            position = search(task) if 0 in task.tried else 0
            task.tried[position] = None
            batch.append((task, position))
            queue[task] = urgency(task)
            if position == 0 or not task.is_open:  # The search needs to know the untuned time first.
                del queue[task]
        return batch

    def run(self, batch: Sequence[tuple[Task, int]]) -> None:
        for task, position, record in self._trials(batch):
            task.tried[position] = record
            self.trials += 1
            self.failures += record.status != "ok"
            if self.failures >= _HOPELESS and not any(task.times for task in self.workloads):
                raise self._all_failed("the first")
            self.report(self.progress())

    def _trials(self, batch: Sequence[tuple[Task, int]]) -> Iterator[tuple[Task, int, cc.records.Record]]:
        """Runs candidates, and writes each legal one's record as soon as it is known."""
        for number, outcome in self.bench.run([(self.excerpts[task], task.choices[n]) for task, n in batch]):
            task, position = batch[number]
            if outcome.expected is not None:
                self.excerpts[task] = replace(self.excerpts[task], expected=outcome.expected)
            if outcome.device not in ("", self.device):
                raise cc.DeviceError(
                    f"a worker's device is {outcome.device}, not {self.device}; name it in the target"
                )
            if outcome.status:
                record = cc.records.Record(
                    status=outcome.status,
                    workload=self.workloads[task].key,
                    device=self.device,
                    schedule=task.choices[position].name,
                    config=dict(task.choices[position].config),
                    code=outcome.code,
                    time=outcome.time,
                    unit=outcome.unit,
                    description=task.description,
                    sizes=task.sizes,
                    rank=task.ranks[position],
                    message=outcome.message,
                )
                cc.records.append_records(self.path, [record])
                self.history.append(record)
                yield task, position, record

    def confirm(self) -> float | None:
        """Records the winners of the finals, and gives their gain."""
        if not any(task.times for task in self.workloads):
            if self.failures:
                raise self._all_failed("all")
            return None
        winners, gain = Finals(self.lowering, self.workloads, self.bench).run()
        records = (task.tried[position] for task, position in winners.items())
        cc.records.append_records(
            self.path, [record.model_copy(update={"final": True}) for record in records if record]
        )
        return gain

    def _all_failed(self, which: str) -> cc.Error:
        last = self.history[-1]
        return cc.Error(f"{which} {self.failures} trials failed; the last with {last.status}: {last.message}")

    def progress(self, measured_gain: float | None = None) -> Progress:
        tasks = [TaskProgress.of(task) for task in self.workloads]
        before = sum(x.count * x.untuned for x in tasks if x.untuned and x.best)
        after = sum(x.count * x.best for x in tasks if x.untuned and x.best)
        unit, gain = self.history[-1].unit if self.history else "s", before / after if after else 1.0
        return Progress(tasks, self.trials, self.failures, unit, gain, measured_gain)
