"""Dispatch: picks one implementation for a workload, and keeps the fate of every other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from .. import ir
from ..errors import Error, PluginError, ScheduleError
from ..graph.passes import Group
from ..runtime.program import Fate
from ..sizes import FreeSizeError
from .default_schedule import default
from .limits import fit
from .live import fit_to_sizes
from .strategy import ANY_OP, Config, Schedule, Strategy
from .workload import Workload

_TRIES = 32
"""How many of a schedule's configurations may prove illegal before it is passed over."""


class Choice(NamedTuple):
    """An implementation, by name, and its configuration."""

    name: str
    config: Config


@dataclass(frozen=True)
class Candidate:
    """A strategy that a workload's target can reach, with the schedule that it has there."""

    strategy: Strategy
    schedule: Schedule
    plugin: str

    @property
    def name(self) -> str:
        return self.schedule.name

    def refusal(self, workload: Workload) -> str | None:
        """Why it cannot implement the workload, or None if it can."""
        if self.schedule is not default and not all(x.size for x in workload.group.anchor.inputs):
            return "an operand is empty"
        reason = self.strategy.check(workload)
        if reason is not None and not isinstance(reason, str):
            raise PluginError(f"the check of {self.name} must return None or a reason, not {reason!r}")
        return reason


@dataclass
class Selection:
    """The kernels for a workload, and how they were chosen."""

    workload: Workload
    candidate: Candidate
    config: Config
    kernels: list[ir.Kernel]
    fates: list[Fate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def contents(self, group: Group) -> Callable[[ir.Buffer], Hashable]:
        """What each buffer holds when the kernels run for `group`: a value, or the group's own data."""
        inputs = group.inputs
        values = {buffer: inputs[n] for buffer, n in self.workload.buffers.items()}
        values[self.workload.output] = group.root
        return lambda buffer: values.get(buffer.base) or (group, buffer.base)


def candidates(workload: Workload) -> list[Candidate]:
    """By the order of the target's keys, then priority, then name. The default schedule is last."""
    keys, registry = workload.target.keys, workload.target.registry
    found = []
    for plugin, strategy in registry.collect("strategies"):
        if strategy.key in keys and strategy.op in (workload.op, ANY_OP):
            versions = [(keys.index(strategy.key), plugin.name, strategy.schedule)]
            for owner, (key, schedule) in registry.collect("schedules"):
                if key in keys and schedule.name == strategy.name:
                    versions.insert(0, (keys.index(key), owner.name, schedule))
            _, name, schedule = min(versions, key=lambda version: version[0])
            found.append(Candidate(strategy, schedule, name))
    found.sort(key=lambda c: (keys.index(c.strategy.key), -c.strategy.priority, c.name, c.plugin))
    return [*found, Candidate(Strategy(ANY_OP, "", default), default, "core")]


def build_kernels(workload: Workload, schedule: Schedule, config: Config) -> list[ir.Kernel]:
    """A schedule's kernels, verified and fitted to the machine. Raises `ScheduleError` if illegal."""
    machine = workload.target.machine
    builder = ir.Builder(workload.target.intrinsics)
    schedule.build(builder, workload, **config)
    kernels = [fit_to_sizes(kernel, workload) for kernel in builder.finish()]
    for kernel in kernels:
        ir.verify(kernel, machine)
    buffers = list(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.params))
    if workload.output not in buffers:
        raise ScheduleError("it never writes its result; call workload.store()")
    repeats = Counter(buffer.name for buffer in buffers)
    for number, buffer in enumerate(buffers):
        if repeats[buffer.name] > 1:
            buffer.name = f"{buffer.name.partition('_')[0]}_{number}"
    return fit(kernels, workload)


def dispatch(
    workload: Workload, preferred: Choice | None = None, rejected: Iterable[tuple[Choice, str]] = ()
) -> Selection:
    """The first candidate that accepts and is legal.

    A `preferred` choice, such as a tuning record's, is tried first. The `rejected` ones are those
    that a code generator has turned down, with its reasons.
    """
    ranked = candidates(workload)
    if preferred:
        ranked.sort(key=lambda candidate: candidate.name != preferred.name)
    vetoes = {repr(choice): reason for choice, reason in rejected}
    selection, fates = None, []
    for candidate in ranked:
        outcome: Selection | str
        try:
            if reason := candidate.refusal(workload):
                outcome = f"refused: {reason}"
            elif selection:
                outcome = _outranked(candidate, selection, preferred)
            else:
                outcome = _try(candidate, workload, preferred, vetoes)
        except FreeSizeError as error:
            if candidate.schedule is default:
                raise FreeSizeError(error.size, str(workload)) from None
            outcome = f"refused: it needs the value of the free size `{error.size}`"
        except Error:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise PluginError(
                f"{candidate.name} ({candidate.plugin}) failed on {workload}: {problem}"
            ) from error
        if isinstance(outcome, Selection):
            selection, outcome = outcome, "chosen"
        strategy = candidate.strategy
        fates.append(Fate(candidate.name, candidate.plugin, strategy.key, strategy.priority, outcome))
    if selection is None:
        reasons = "; ".join(f"{fate.name} {fate.outcome}" for fate in fates)
        raise ScheduleError(f"{workload} cannot run on {workload.target}: {reasons}")
    selection.fates = fates + list(_unreachable(workload))
    if preferred:
        applied = preferred == (selection.candidate.name, selection.config)
        selection.notes.append(
            f"the record for {preferred.name} " + ("applies" if applied else "does not apply")
        )
    if workload.output.size > 1 and all(kernel.tasks * kernel.threads == 1 for kernel in selection.kernels):
        if workload.target.machine.execution == "grid":
            selection.notes.append("its schedule has no parallel loop, so it runs on a single thread")
    return selection


def _try(
    candidate: Candidate, workload: Workload, preferred: Choice | None, vetoes: Mapping[str, str]
) -> Selection | str:
    def configs() -> Iterator[Config]:
        space = candidate.schedule.space
        if preferred and preferred.name == candidate.name and preferred.config in space(workload):
            yield preferred.config
        yield from islice(space(workload), _TRIES)

    problems = []
    for config in configs():
        if reason := vetoes.get(repr(Choice(candidate.name, config))):
            problems.append(f"rejected by the toolchain: {reason}")
            continue
        try:
            return Selection(workload, candidate, config, build_kernels(workload, candidate.schedule, config))
        except ScheduleError as error:
            problems.append(f"illegal: {error}")
    return problems[0] if problems else "refused: it has no configuration for this workload"


def _outranked(loser: Candidate, selection: Selection, preferred: Choice | None) -> str:
    ours, theirs = loser.strategy, selection.candidate.strategy
    if preferred and preferred.name == theirs.name:
        return "lost: a record names another"
    if loser.schedule is default:
        return "lost: the default schedule is the last resort"
    if ours.key != theirs.key:
        return f"lost: the key {theirs.key} comes before {ours.key}"
    if ours.priority != theirs.priority:
        return f"lost: priority {ours.priority} is below {theirs.priority}"
    return "lost: equal in key and priority, and later by name"


def _unreachable(workload: Workload) -> Iterator[Fate]:
    """Strategies for this very op that belong to keys which the target lacks."""
    for plugin, strategy in workload.target.registry.collect("strategies"):
        if strategy.op == workload.op and strategy.key not in workload.target.keys:
            outcome = f"unreachable: the target has no key {strategy.key}"
            yield Fate(strategy.name, plugin.name, strategy.key, strategy.priority, outcome)
