"""Aims the suite at a target's own code: the cases that reach it, hand-offs to its host, and threads."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import core_compiler as cc
from core_compiler import Array

from .. import interpreter
from ..checking.agreement import mismatch, tolerance
from . import trials
from .case import Sample

_THREADS, _RUNS = 4, 12


def schedules(target: cc.Target) -> set[str]:
    """Those that are offered for the target's kind or device, and not inherited."""
    keys = {target.kind.name, target.options.device}
    offered = {x.name for _, x in target.registry.collect("strategies") if x.key in keys}
    return offered | {x.name for _, (key, x) in target.registry.collect("schedules") if key in keys}


def eager(target: cc.Target) -> cc.Target:
    """The accelerator that takes all that it can, worth its copies or not."""
    return replace(target, options=target.options.model_copy(update={"min_ops_per_byte": 0}))


def reaches(sample: Sample, target: cc.Target) -> bool:
    if cc.host_of(target):
        history = cc.Placement.survey(cc.optimize(sample.graph, target), eager(target))
        return any(site.reason is None for site in history.sites)
    return wins(trials.natural(sample, target), schedules(target))


def wins(trial: trials.Trial, names: set[str]) -> bool:
    """Whether one of these schedules is the first to accept some workload of a trial."""
    return any(next(c for c in cc.candidates(w) if not c.refusal(w)).name in names for w in trial.workloads)


def joined(samples: Iterable[Sample]) -> tuple[cc.Graph, dict[str, Array]]:
    """One graph with an output for each sample, and its inputs."""
    graph, inputs = cc.Graph(), dict[str, Array]()
    for number, sample in enumerate(samples):
        graph.inputs |= {f"{number}.{name}": x for name, x in sample.graph.inputs.items()}
        inputs |= {f"{number}.{name}": array for name, array in sample.inputs.items()}
        graph.output(str(number), sample.graph.outputs["y"])
    return graph, inputs


def under_threads(samples: Sequence[Sample], target: cc.Target, remote: str | None) -> str | None:
    """Runs a saved and loaded module from several threads, each run with other inputs."""
    graph, inputs = joined(samples)
    with tempfile.TemporaryDirectory() as folder:
        cc.compile(graph, eager(target) if cc.host_of(target) else target).save(
            path := Path(folder, "own.ccm")
        )
        module = cc.load(path, registry=target.registry, remote=remote)
        batches = [{name: np.roll(x, turn) for name, x in inputs.items()} for turn in range(_THREADS)]
        alone = [module.run(batch) for batch in batches]
        with ThreadPoolExecutor(_THREADS) as pool:
            together = list(pool.map(module.run, batches * (_RUNS // _THREADS)))
    for number, sample in enumerate(samples):
        if problem := sample.mismatch(alone[0][number], target.machine):
            return f"{sample.case.name}, in a module that has run again since: {problem}"
        for turn, outputs in enumerate(together):
            first, dtype = alone[turn % _THREADS][number], sample.graph.outputs["y"].dtype
            if problem := mismatch(outputs[number], first, dtype, tolerance(sample.dtypes)):
                return (
                    f"{sample.case.name} is right alone, and wrong from {_THREADS} threads at once: {problem}"
                )
    return None


def variants(target: cc.Target, *, every: bool) -> Iterator[tuple[cc.Target, int]]:
    """An accelerator, and one with scratchpads so small that every case is tiled; each with the
    rank of the configuration to use."""
    machine, whole = target.machine, eager(target)
    tiny = replace(machine, scratchpads={name: size // 16 for name, size in machine.scratchpads.items()})
    cramped = replace(whole, kind=replace(target.kind, describe=lambda _: tiny))
    for rank, each in enumerate([whole, cramped] if machine.scratchpads else [whole]):
        yield from ((each, n) for n in (range(4) if every else [rank]))


def place(
    samples: Sequence[Sample], target: cc.Target, rank: int, name: str | None, config: cc.Config | None
) -> cc.Placement:
    def choose(w: cc.Workload) -> cc.Choice | None:
        willing = (c for c in cc.candidates(w) if name in (None, c.name) and not c.refusal(w))
        if w.target is not target or not (candidate := next(willing, None)):
            return None
        configs = [config] if config else list(islice(candidate.schedule.space(w), rank + 1))
        return cc.Choice(candidate.name, configs[-1]) if configs else None

    lowering = cc.lower(joined(samples)[0], target, choose=choose)
    assert isinstance(lowering, cc.Placement)
    return lowering


def judge(samples: Sequence[Sample], placement: cc.Placement, device: cc.Device | None) -> list[str | None]:
    """What is wrong with each sample on an accelerator and its host: interpreted, and then run."""
    inputs, target = joined(samples)[1], placement.target

    def wrong(outputs: list[Array], words: str) -> list[str | None]:
        problems = (sample.mismatch(y, target.machine) for sample, y in zip(samples, outputs, strict=True))
        return [problem and words.format(problem) for problem in problems]

    problems = wrong(
        interpreter.run(placement, inputs), "as interpreted: {}\nsuspect what take() gives, or the schedule"
    )
    program = placement.build()
    if any(problems) or not device:
        return problems
    outputs = cc.Module(program, target, device=lambda: device).run(inputs)
    return wrong(outputs, "{}\nthe interpreter gets it right: suspect the code generator or the device")
