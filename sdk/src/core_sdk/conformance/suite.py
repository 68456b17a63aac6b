"""Runs the checks and the cases: first in the interpreter, then on the device between guards."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

import numpy as np

import core_compiler as cc
from core_compiler import Array, ir

from .. import interpreter
from ..checking.probe import Probe
from . import drawn, free, own, trials
from .case import Case, Sample
from .catalogue import CASES
from .contract import CHECKS, Subject
from .outcome import Failure, Outcome
from .trials import Batch, Trial

_THREADS, _FREE = "device.own_code_under_threads", "device.free_sizes"
_ENOUGH, _DRAWN = 16, 32
"""Cases are drawn until enough reach the target's own code. An accelerator gets a fixed number."""
_TOGETHER = 8
"""Cases in the module that runs under threads."""


def run(
    target: cc.TargetLike,
    *,
    thorough: bool = False,
    only: Sequence[str] = (),
    schedule: str | None = None,
    config: cc.Config | None = None,
    seed: int = 0,
    remote: str | None = None,
    device: bool = True,
    extra: Iterable[Case] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    """Tests a target.

    `only` holds glob patterns for the names of checks and cases. `schedule` runs just that
    schedule, under `config` or else every configuration. Without a `device`, kernels are
    interpreted and compiled but not run. `extra` cases reach a plugin's special schedules.
    """
    target = cc.Target.parse(target)
    suite = _Suite(target, target.registry.device(target, remote) if device else None, remote, seed)
    cases, draws = [*CASES, *extra], list(drawn.cases())
    names = [*CHECKS, _THREADS, _FREE, *(case.name for case in (*cases, *draws))]
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise cc.InputError(f"no case matches {pattern!r}. {cc.suggest(pattern, names)}")
    wanted = {name for name in names if any(fnmatchcase(name, x) for x in only or ["*"])}
    if schedule is None:
        suite.run_checks([name for name in CHECKS if name in wanted])

    hosted, own_schedules = bool(cc.host_of(target)), own.schedules(target)
    chosen = (c for c in cases if c.name in wanted and (thorough or not c.thorough or c.name in only))
    samples = list(suite.samples(chosen))
    reaching = list(suite.reaching(samples)) if hosted or own_schedules else []
    if hosted or own_schedules or only:
        more = suite.samples(case for case in draws if case.name in wanted)
        room = 3 * _DRAWN if thorough else _DRAWN if hosted else max(_ENOUGH - len(reaching), 0)
        found = list(islice(suite.reaching(more) if hosted or own_schedules else more, room))
        samples, reaching = [*samples, *found], [*found, *reaching]
    if hosted:
        suite.run_hosted(reaching, schedule, config, thorough, progress)
    else:
        suite.run_trials(samples, schedule, config, thorough, progress)

    if schedule is None and _THREADS in wanted and (hosted or own_schedules) and suite.outcome.ok:
        suite.run_threads(reaching or list(islice(suite.reaching(suite.samples(draws)), _TOGETHER)))
    if schedule is None and _FREE in wanted and not hosted and suite.outcome.ok:
        suite.run_free(range(3) if thorough else [0])
    if not only and schedule is None:
        offered = {x.name for _, x in target.registry.collect("strategies") if x.key in target.keys}
        suite.outcome.unreached = sorted(offered - suite.outcome.schedules.keys())
        if (hosted or own_schedules) and not reaching and suite.outcome.ok:
            advice = "`sdk explain` gives the refusals; conformance.check(extra=) adds cases of your own"
            problem = f"no case reached the target's own code, so that none of it was tested\n{advice}"
            suite.outcome.failures.append(
                Failure("reach", problem, (), shlex.join(["sdk", "test", str(target)]))
            )
    return suite.outcome


def check(target: cc.TargetLike, **options: object) -> Outcome:
    """`run`, for a test: any failure is an `AssertionError`."""
    __tracebackhide__ = True
    outcome = run(target, **options)  # type: ignore[arg-type]
    if not outcome.ok:
        raise AssertionError(str(outcome))
    return outcome


@dataclass
class _Entry:
    """One trial's part of a program."""

    trial: Trial
    result: cc.Value
    values: set[cc.Value]
    scheduled: list[tuple[cc.Group, cc.Selection]]
    machine: cc.Machine

    def mismatch(self, found: Array) -> str | None:
        return self.trial.sample.mismatch(found, self.machine)


class _Suite:
    def __init__(self, target: cc.Target, device: cc.Device | None, remote: str | None, seed: int) -> None:
        self.target, self.device, self.remote, self.seed = target, device, remote, seed
        self.outcome = Outcome(str(target))
        if device:
            self.outcome.device, self.outcome.emulated = device.description, device.emulated

    def record(
        self,
        name: str,
        problem: str | None,
        choice: cc.Choice | None = None,
        selections: Iterable[cc.Selection] = (),
    ) -> None:
        kernels = []
        for selection in selections:
            self.outcome.schedules[selection.candidate.name] += 1
            config = ", ".join(f"{key}={value!r}" for key, value in selection.config.items())
            kernels.append(f"{selection.workload} by {selection.candidate.name}({config})")
        if problem is None:
            self.outcome.passed[name.partition(".")[0]] += 1
            return
        words = ["sdk", "test", str(self.target), "--case", name]
        if choice:
            words += ["--schedule", choice.name, "--config", json.dumps(dict(choice.config))]
        words += ["--seed", str(self.seed)] * bool(self.seed)
        words += ["--remote", self.remote] if self.remote else ["--no-device"] * (not self.device)
        self.outcome.failures.append(Failure(name, problem, tuple(kernels), shlex.join(words)))

    def run_checks(self, names: Iterable[str]) -> None:
        subject = Subject(self.target, self.remote)
        for name in names:
            if self.device or name.startswith("descriptor."):
                try:
                    self.record(name, CHECKS[name](subject))
                except Exception as error:
                    self.record(name, _told(error))

    def samples(self, cases: Iterable[Case]) -> Iterator[Sample]:
        for case in cases:
            if case.applies(self.target.machine):
                sample = Sample(case, self.seed)
                if sample.dtypes & self.target.machine.refused_dtypes:
                    self.outcome.inapplicable.append(case.name)
                else:
                    yield sample

    def reaching(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Those that reach the target's own code. One that makes it raise has reached it too."""
        for sample in samples:
            try:
                reached = own.reaches(sample, self.target)
            except Exception:
                reached = True
            if reached:
                yield sample

    def run_trials(
        self,
        samples: Iterable[Sample],
        schedule: str | None,
        config: cc.Config | None,
        thorough: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        natural = []
        for sample in samples:
            try:
                natural.append(trials.natural(sample, self.target))
            except Exception as error:
                self.record(sample.case.name, _told(error))
        if schedule is None:
            planned = [*natural, *trials.sampled(natural, self.seed, thorough=thorough)]
        elif not (planned := [x for t in natural for x in trials.forced(t, schedule, config)]):
            raise cc.InputError(f"none of these cases can run as {schedule}({config or ''})")
        done = 0
        for batch in trials.batches(planned):
            progress(done, len(planned))
            self.run_batch(batch)
            done += len(batch.trials)

    def run_hosted(
        self,
        samples: Sequence[Sample],
        schedule: str | None,
        config: cc.Config | None,
        thorough: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        """The cases that an accelerator takes some of. The others would test only its host."""
        if schedule and schedule not in (known := own.schedules(self.target)):
            raise cc.InputError(f"the target has no schedule {schedule!r}. {cc.suggest(schedule, known)}")

        def attempt(some: Sequence[Sample], target: cc.Target, rank: int) -> None:
            selections: list[cc.Selection] = []
            try:
                placement = own.place(some, target, rank, schedule, config)
                selections = [x for x in placement.selections if x.workload.target is target]
                problems = own.judge(some, placement, self.device)
            except Exception as error:
                problems = [_told(error)]
            if any(problems) and len(some) > 1:
                known = len(self.outcome.failures)
                attempt(some[: len(some) // 2], target, rank)
                attempt(some[len(some) // 2 :], target, rank)
                if len(self.outcome.failures) == known:
                    together = ", ".join(sample.case.name for sample in some)
                    self.record("*", f"only in one module with {together}: {next(filter(None, problems))}")
                return
            for sample, problem in zip(some, problems, strict=True):
                self.record(sample.case.name, problem, None, selections if sample is some[0] else ())

        variants = list(own.variants(self.target, every=thorough or bool(schedule and not config)))
        for number, (target, rank) in enumerate(variants):
            for start in range(0, len(samples), _DRAWN):
                progress(number * len(samples) + start, len(variants) * len(samples))
                attempt(samples[start : start + _DRAWN], target, rank)

    def run_threads(self, samples: Sequence[Sample]) -> None:
        if self.device and samples:
            try:
                self.record(_THREADS, own.under_threads(samples[:_TOGETHER], self.target, self.remote))
            except Exception as error:
                self.record(_THREADS, _told(error))

    def run_free(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            try:
                if self.device:
                    self.record(_FREE, free.check(self.target, self.device, rank))
            except cc.FreeSizeError:  # Its library takes fixed shapes, so that no kernel meets a free size.
                return
            except Exception as error:
                self.record(_FREE, _told(error))

    def run_batch(self, batch: Batch) -> None:
        """A program that cannot be built or run is halved, until the trial at fault stands alone."""
        try:
            verdicts = self._judge(batch)
        except Exception as error:
            if len(batch.trials) > 1:
                half = len(batch.trials) // 2
                self.run_batch(Batch(batch.trials[:half], batch.choices))
                self.run_batch(Batch(batch.trials[half:], batch.choices))
            else:
                (trial,) = batch.trials
                lines = [*map(str, trial.workloads), _told(error)]
                self.record(trial.sample.case.name, "\n".join(lines), trial.choice)
            return
        for entry, problem in verdicts:
            selections = (selection for _, selection in entry.scheduled)
            self.record(entry.trial.sample.case.name, problem, entry.trial.choice, selections)

    def _judge(self, batch: Batch) -> list[tuple[_Entry, str | None]]:
        graph, inputs = own.joined(trial.sample for trial in batch.trials)
        target = trials.target_for(batch.trials[0].sample.case, self.target)
        lowering = cc.lower(graph, target, choose=lambda w: batch.choices.get(w.key))

        arrays = {value: inputs[name] for name, value in lowering.graph.inputs.items()}
        verdicts = [(x, _ill_formed(x) or _interpret(x, arrays)) for x in _entries(batch, lowering)]
        if faulty := [(entry, problem) for entry, problem in verdicts if problem]:
            # Their kernels could bring the process down, so the rest go to the device without them.
            sound = [entry.trial for entry, problem in verdicts if not problem]
            return [*faulty, *(self._judge(Batch(sound, batch.choices)) if sound else ())]
        probe = Probe(lowering)
        if not self.device:
            return verdicts
        probe.run(self.device, inputs)
        overruns = dict(probe.overruns())
        return [(x, _inspect(x, probe, overruns)) for x in _entries(batch, lowering)]


def _entries(batch: Batch, lowering: cc.Lowering) -> Iterator[_Entry]:
    for trial, result in zip(batch.trials, lowering.graph.outputs.values(), strict=True):
        values = set(cc.topological([result]))
        scheduled = [(group, x) for group, x in lowering.scheduled if group.root in values]
        yield _Entry(trial, result, values, scheduled, lowering.target.machine)


def _ill_formed(entry: _Entry) -> str | None:
    """Dispatch passes over what the verifier refuses, which would hide a schedule's mistakes."""
    for _, selection in entry.scheduled:
        workload, forced = selection.workload, entry.trial.choice
        if not forced or entry.trial.key != workload.key:
            first = next(c for c in cc.candidates(workload) if not c.refusal(workload))
            wanted = [(first, config) for config in islice(first.schedule.space(workload), 1)]
        else:
            wanted = [(c, forced.config) for c in cc.candidates(workload) if c.name == forced.name]
        for candidate, config in wanted[:1]:
            if (candidate.name, config) != (selection.candidate.name, selection.config):
                if mistake := _mistake(workload, candidate.schedule, config):
                    return f"{candidate.name} {dict(config)} was passed over as illegal: {mistake}"
    return None


def _mistake(workload: cc.Workload, schedule: cc.Schedule, config: cc.Config) -> str | None:
    """What the verifier has against a configuration, other than that it is too big."""
    most, machine = sys.maxsize, replace(workload.target.machine, missing_dtypes=frozenset())
    roomy = replace(machine, max_threads=most, shared_bytes=most, local_bytes=most)
    roomy = replace(roomy, scratchpads=dict.fromkeys(machine.scratchpads, most))
    k = ir.Builder(workload.target.intrinsics)
    try:
        schedule.build(k, workload, **config)
        kernels = k.finish()
        for kernel in kernels:
            ir.verify(kernel, roomy)
    except cc.ScheduleError as error:
        return str(error)
    written = any(workload.output in kernel.params for kernel in kernels)
    return None if written else "it never writes its result"


def _interpret(entry: _Entry, arrays: dict[cc.Value, Array]) -> str | None:
    try:
        interpreter.run_groups(entry.scheduled, arrays)
    except interpreter.Fault as fault:
        return str(fault)
    problem = entry.mismatch(arrays[entry.result]) if entry.result.size else None
    return problem and f"the loop IR is wrong, as interpreted: {problem}"


def _inspect(entry: _Entry, probe: Probe, overruns: dict[cc.Group | cc.Value, str]) -> str | None:
    own = entry.values | {group for group, _ in entry.scheduled}
    problems = [problem for culprit, problem in overruns.items() if culprit in own]
    if wrong := entry.mismatch(probe.array(entry.result)):
        missed = np.count_nonzero(probe.untouched(entry.result))
        problems.append(wrong + f"; {missed} were never written" * bool(missed))
    if not problems:
        return None
    blame = "the interpreter gets it right: suspect the code generator, an intrinsic or the device"
    return "\n".join([*problems, blame])


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, cc.Error) else f"{type(error).__name__}: {error}"
