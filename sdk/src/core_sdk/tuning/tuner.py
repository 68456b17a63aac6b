"""The tuning loop: spend the budget where the model's time goes, and confirm the winners."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import core_compiler as cc
from core_compiler.records import Record, RecordChooser, append_records, device_key, is_current, read_records

from .benches import Bench, ClusterBench, LocalBench
from .search import Guided, Search, Task, exhaustive, random_search
from .trial import Problem, race

_HOPELESS = 8
"""If this many trials fail before any succeeds, the fault is not the candidates'."""
_MARGIN = 0.985
"""A winner must take less than this share of the untuned time."""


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
    shapes: Mapping[str, Sequence[int]] | None = None,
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
    deadline, path = time.monotonic() + (math.inf if seconds is None else seconds), Path(records)
    history = read_records(path) if path.exists() else []
    method = _search(search or ("guided" if find_spec("xgboost") else "random"), history, seed)
    lowering = cc.lower(model, target, shapes=shapes, precision=precision)
    append_records(path, [])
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


def _search(name: str, history: Sequence[Record], seed: int) -> Search:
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
        history: list[Record],
        bench: Bench,
        report: Callable[[Progress], None],
    ) -> None:
        self.lowering, self.path, self.history, self.bench, self.report = (
            lowering,
            path,
            history,
            bench,
            report,
        )
        self.device = device_key(lowering.target)
        self.trials = self.failures = 0
        uses = Counter(id(selection) for _, selection in lowering.scheduled)
        self.workloads = {Task.of(x, uses[id(x)]): x.workload for x in lowering.selections}
        self.model_bytes = sum(value.nbytes for value in lowering.graph.values() if value.is_constant)
        for task, workload in self.workloads.items():
            self._resume(task, workload)

    def _resume(self, task: Task, workload: cc.Workload) -> None:
        """Takes up earlier trials, of those schedules that still make the same code."""
        positions = {repr(choice): n for n, choice in enumerate(task.choices)}
        ours = [x for x in self.history if (x.workload, x.device) == (workload.key, self.device)]
        current: dict[str, bool] = {}
        for record in reversed(ours):
            if record.code and record.schedule not in current:
                current[record.schedule] = is_current(record, workload)
        for record in ours:
            if repr(record.choice) in positions and current.get(record.schedule, True):
                if record.status != "error":
                    task.tried[positions[repr(record.choice)]] = record

    def next_batch(self, search: Search, size: int, patience: float) -> list[tuple[Task, int]]:
        """First each task's untuned choice, heaviest first; then a share by time, less as gains dry up."""
        batch: list[tuple[Task, int]] = []

        def urgency(task: Task) -> tuple[bool, float]:
            if not (times := task.times):
                return 0 not in task.tried, task.count * self.workloads[task].flops
            waiting = sum(other is task for other, _ in batch)
            return False, task.count * min(times.values()) / (
                4 + len(task.tried) + 2 * task.stale + 4 * waiting
            )

        while len(batch) < size:
            running = {task for task, position in batch if position == 0}
            open_ = [t for t in self.workloads if t.untried and t.stale < patience and t not in running]
            if not open_:
                break
            task = max(open_, key=urgency)
            position = search(task) if 0 in task.tried else 0
            task.tried[position] = None
            batch.append((task, position))
        return batch

    def run(self, batch: Sequence[tuple[Task, int]]) -> None:
        for task, position, record in self._trials(batch):
            task.tried[position] = record
            self.trials += 1
            self.failures += record.status != "ok"
            if self.failures >= _HOPELESS and not any(task.times for task in self.workloads):
                raise cc.Error(
                    f"the first {self.failures} trials all failed; "
                    f"the last with {record.status}: {record.message}"
                )
            self.report(self.progress())

    def _trials(self, batch: Sequence[tuple[Task, int]]) -> Iterator[tuple[Task, int, Record]]:
        """Runs candidates, and writes each legal one's record as soon as it is known."""
        target = self.lowering.target
        problems = {
            task: Problem.of(self.workloads[task].group, target, self.model_bytes) for task, _ in batch
        }
        for number, outcome in self.bench.run([(problems[task], task.choices[n]) for task, n in batch]):
            task, position = batch[number]
            if outcome.device not in ("", self.device):
                raise cc.DeviceError(
                    f"a worker's device is {outcome.device}, not {self.device}; name it in the target"
                )
            if outcome.status:
                record = Record(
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
                    message=outcome.message,
                )
                append_records(self.path, [record])
                self.history.append(record)
                yield task, position, record

    def confirm(self) -> float | None:
        """Measures the leaders again beside the untuned choices, and then the whole model both ways."""
        if not any(task.times for task in self.workloads):
            if self.failures:
                last = self.history[-1]
                raise cc.Error(
                    f"all {self.failures} trials failed; the last with {last.status}: {last.message}"
                )
            return None
        contenders = []
        for task in self.workloads:
            times = task.times
            leaders = sorted(
                (n for n in times if n and times[n] < _MARGIN * times.get(0, math.inf)), key=times.__getitem__
            )
            contenders += [(task, n) for n in [0, *leaders[:2]] if leaders and n in times]
        for start in range(0, len(contenders), self.bench.width):
            for task, position, record in self._trials(contenders[start : start + self.bench.width]):
                earlier = task.tried[position]
                if record.time and earlier and earlier.time:  # the search's minimum was partly luck
                    record = record.model_copy(
                        update={"time": statistics.fmean([record.time, record.time, earlier.time])}
                    )
                task.tried[position] = record

        winners = {}
        for task in filter(lambda task: task.times, self.workloads):
            times = task.times
            finalists = [n for n in times if n == 0 or (task, n) in contenders] or list(times)
            winners[task] = min(finalists, key=lambda n: times[n] / (_MARGIN if n else 1))
        gain = 1.0
        if any(winners.values()):
            gain = self._race(self._final(winners))
            if gain < 1:
                winners, gain = ({task: 0 if 0 in task.times else n for task, n in winners.items()}, 1.0)
        append_records(self.path, self._final(winners))
        return gain

    def _final(self, winners: Mapping[Task, int]) -> list[Record]:
        records = (task.tried[position] for task, position in winners.items())
        return [record.model_copy(update={"final": True}) for record in records if record]

    def _race(self, records: Sequence[Record]) -> float:
        graph, target = self.lowering.graph, self.lowering.target
        programs = [self.lowering.build(), cc.Lowering(graph, target, RecordChooser(records, target)).build()]
        untuned, tuned = self.bench.call(race, programs, target.registry)
        return untuned / tuned

    def progress(self, measured_gain: float | None = None) -> Progress:
        tasks, before, after = [], 0.0, 0.0
        for task in self.workloads:
            times = task.times
            best = min(times, key=times.__getitem__, default=0)
            trials = sum(map(bool, task.tried.values()))
            name = task.choices[best].name
            tasks.append(
                TaskProgress(
                    task.description,
                    task.count,
                    len(task.choices),
                    trials,
                    times.get(0),
                    times.get(best),
                    name,
                )
            )
            if 0 in times:
                before, after = before + task.count * times[0], after + task.count * times[best]
        unit = self.history[-1].unit if self.history else "s"
        return Progress(
            tasks, self.trials, self.failures, unit, before / after if after else 1.0, measured_gain
        )
