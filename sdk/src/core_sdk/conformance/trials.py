"""Decides which schedules each case runs under, and packs those trials into few programs."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import core_compiler as cc

from .case import Case, Sample

_WORKLOADS, _CONFIGS = 4, 3
"""By default, the workloads for each schedule; when thorough, the configurations for each pair."""
_BATCH = 120
"""Trials in one program."""


@dataclass(frozen=True, eq=False)
class Trial:
    """A sample, with `choice` for its workload `key`, or else as dispatch would have it."""

    sample: Sample
    workloads: Sequence[cc.Workload]
    key: str | None = None
    choice: cc.Choice | None = None

    def under(self, key: str, schedule: str, config: cc.Config) -> Trial:
        return replace(self, key=key, choice=cc.Choice(schedule, config))


@dataclass
class Batch:
    """Trials that can share a program, where equal workloads share their kernels."""

    trials: list[Trial] = field(default_factory=list)
    choices: dict[str, cc.Choice | None] = field(default_factory=dict)

    def admit(self, trial: Trial) -> bool:
        wanted = {w.key: trial.choice if w.key == trial.key else None for w in trial.workloads}
        if len(self.trials) >= _BATCH or any(trial.sample is x.sample for x in self.trials):
            return False
        if self.trials and self.trials[0].sample.case.cramped != trial.sample.case.cramped:
            return False
        if any(self.choices.get(key, choice) != choice for key, choice in wanted.items()):
            return False
        self.trials.append(trial)
        self.choices |= wanted
        return True


def batches(trials: Iterable[Trial]) -> list[Batch]:
    packed: list[Batch] = []
    for trial in trials:
        if not any(batch.admit(trial) for batch in packed):
            packed.append(Batch())
            packed[-1].admit(trial)
    return packed


def target_for(case: Case, target: cc.Target) -> cc.Target:
    if not case.cramped:
        return target
    machine = target.machine
    tiny = replace(machine, cores=min(machine.cores, 2), l1_bytes=8 << 10, l2_bytes=64 << 10)
    return replace(target, kind=replace(target.kind, describe=lambda _: tiny))


def natural(sample: Sample, target: cc.Target) -> Trial:
    target = target_for(sample.case, target)
    groups = cc.fuse(cc.optimize(sample.graph, target))
    return Trial(sample, [cc.Workload(group, target) for group in groups if group.root.size])


def _offers(trial: Trial) -> Iterator[tuple[cc.Workload, int, cc.Candidate]]:
    """The candidates that accept each workload, with their places in dispatch."""
    for workload in trial.workloads:
        willing = (c for c in cc.candidates(workload) if not c.refusal(workload))
        yield from ((workload, place, candidate) for place, candidate in enumerate(willing))


def forced(trial: Trial, schedule: str, config: cc.Config | None) -> Iterator[Trial]:
    """A trial for each workload that the named schedule accepts, under one configuration or all."""
    for workload, _, candidate in _offers(trial):
        if candidate.name == schedule:
            for each in candidate.schedule.space(workload):
                if config is None or each == config:
                    yield trial.under(workload.key, schedule, each)


def sampled(trials: Sequence[Trial], seed: int, *, thorough: bool) -> Iterator[Trial]:
    """Further trials: the schedules that lose dispatch, and the configurations after the first."""
    rng = random.Random(seed)
    pools: defaultdict[str, list[tuple[Trial, str, list[cc.Config]]]] = defaultdict(list)
    for trial in trials:
        for workload, place, candidate in _offers(trial):
            configs = list(candidate.schedule.space(workload))[1 if place == 0 else 0 :]
            if trial.sample.case.exhaustive:
                yield from (trial.under(workload.key, candidate.name, config) for config in configs)
            elif configs:
                pools[candidate.name].append((trial, workload.key, configs))
    for name, pool in sorted(pools.items()):
        simplest = sorted(rng.sample(pool, len(pool)), key=lambda x: len(x[0].workloads) > 1)
        for trial, key, configs in pool if thorough else simplest[:_WORKLOADS]:
            for config in rng.sample(configs, min(len(configs), _CONFIGS if thorough else 1)):
                yield trial.under(key, name, config)
