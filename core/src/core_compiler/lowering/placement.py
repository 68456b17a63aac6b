"""Cuts a graph into regions, which run by turns on an accelerator and on its host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..errors import Error, PluginError, TargetError
from ..graph.graph import Graph
from ..graph.values import Value
from ..history import History, RegionReport
from ..plugins.backend import Codegen, Precision
from ..plugins.offload import AcceleratorOptions, host_of, offload_of
from ..plugins.target import Target
from ..runtime.program import Artifact, Fate, GroupReport, Program, Region, Report
from ..runtime.regions import joined
from ..sizes import bound
from .boundary import Boundary
from .claims import Claim, ask, computed, flops, rewritten, sites
from .pipeline import Chooser, Lowering, finish, optimize
from .planning import Packer, outline_of, pack_weights


def lowered(graph: Graph, target: Target, precision: Precision | None, choose: Chooser | None) -> Lowering:
    """The lowering of an optimised graph, on any target."""
    return (
        Placement(graph, target, choose, precision=precision)
        if host_of(target)
        else Lowering(graph, target, choose)
    )


@dataclass(frozen=True)
class Part:
    """A region's graph, and the numbers of the tensors that it reads and writes, as in `Region`."""

    name: str
    target: Target
    graph: Graph
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    lowering: Lowering | None
    """None for a region that a delegate compiles."""


@dataclass
class Placement(Lowering):
    """The lowering for an accelerator: one for each of its `parts`. `scheduled` has the groups of all."""

    precision: Precision | None = None
    parts: list[Part] = field(init=False)

    def __post_init__(self) -> None:
        host, offload = host_of(self.target), offload_of(self.target)
        if not host or not offload:
            raise PluginError(f"{self.target.kind.name} needs a host, and an Offload for one of its keys")
        self._delegate, self._boundary = offload.delegate, None
        graph, stages = placed(self.graph, self.target)
        self.graph, self.parts = graph, []
        for stage, part, reads, writes in _cut(graph, stages):
            target, lowering = self.target if stage % 2 else host, None
            name = f"region {len(self.parts)} on {target.kind.name}"
            if target is host or not self._delegate:
                part = (optimize if target is host else finish)(part, target, self.precision).copy()
                lowering = Lowering(part, target, self.choose)
            self.parts.append(Part(name, target, part, reads, writes, lowering))
        self.scheduled = [pair for x in self.parts if x.lowering for pair in x.lowering.scheduled]

    def build(self, codegen: Codegen | None = None, pack: Packer = pack_weights) -> Program:
        if codegen:
            raise TargetError(f"this needs one code generator, and {self.target.kind.name} also has a host")
        programs = [self.program_of(part, pack) for part in self.parts]
        regions = [
            Region(x.name, program.target, program.plan, program.report, x.reads, x.writes)
            for x, program in zip(self.parts, programs, strict=True)
        ]
        boundary = Boundary(self.graph)
        plan = replace(boundary.declare(outline_of(boundary.graph)), regions=tuple(regions))
        return joined(self.target.to_dict(), plan, programs, self._summary(programs))

    def report(self) -> Report:
        return self.build().report

    @staticmethod
    def survey(graph: Graph, target: Target) -> History:
        """Where each op of an optimised graph would run, without scheduling any."""
        return placed(graph, target)[0].history

    def program_of(self, part: Part, pack: Packer = pack_weights) -> Program:
        return part.lowering.build(pack=pack) if part.lowering else self._delegated(part)

    def _delegated(self, part: Part) -> Program:
        assert self._delegate
        target, values = self.target, computed(part.graph)
        try:
            artifact = Artifact({"delegate": bytes(memoryview(self._delegate(part.graph, target)))})
        except Exception as error:
            kind = TargetError if isinstance(error, Error) else PluginError
            raise kind(f"the delegate failed on {part.name}: {type(error).__name__}: {error}") from error
        plan, name = outline_of(part.graph), f"delegate.{target.kind.name}"
        sides = (", ".join(f"{x.dtype}{list(x.shape)}" for x in side) for side in (plan.inputs, plan.outputs))
        group = GroupReport(
            workload="region({}) -> {}".format(*sides),
            key="",
            ops=tuple(value.op.name for value in values),
            nodes=tuple(dict.fromkeys(node for value in values for node in value.origin)),
            implementation=name,
            plugin=target.kind.name,
            config={},
            fates=(Fate(name, target.kind.name, target.kind.name, 0, "chosen"),),
            notes=(f"it was compiled to {len(artifact.files['delegate']):,} bytes",),
            steps=(),
            flops=sum(flops(value, target) for value in values),
            nbytes=sum(x.nbytes for x in plan.inputs + plan.outputs),
            dtypes=tuple(x.dtype for x in plan.inputs + plan.outputs),
        )
        report = Report(str(target), target.keys, target.machine.name, (group,))
        return Program(target.to_dict(), plan, artifact, (), report)

    def _summary(self, programs: Sequence[Program]) -> Report:
        groups: list[GroupReport] = []
        regions, passes, steps = [], list(self.graph.history.passes), 0
        for part, program in zip(self.parts, programs, strict=True):
            plan, report = program.plan, program.report
            copies = [sum(x.nbytes for x in side) for side in (plan.inputs, plan.outputs)]
            numbers = tuple(range(len(groups), len(groups) + len(report.groups)))
            copied = copies if part.target is self.target else ()
            regions.append(RegionReport(part.name, numbers, sum(plan.constants), *copied))
            groups += [replace(x, steps=tuple(steps + n for n in x.steps)) for x in report.groups]
            passes += [f"{line}, in {part.name}" for line in report.history.passes]
            steps += len(plan.steps)
        history = replace(self.graph.history, passes=tuple(passes), regions=tuple(regions))
        return Report(str(self.target), self.target.keys, self.target.machine.name, tuple(groups), history)


def placed(graph: Graph, target: Target) -> tuple[Graph, dict[Value, int]]:
    """The graph as the accelerator wants it, and each op's stage. Odd stages are the accelerator's."""
    options, offload, host = target.options, offload_of(target), host_of(target)
    assert isinstance(options, AcceleratorOptions) and offload and host
    claims, reasons = ask(graph, offload, target)
    while True:
        new, taken = rewritten(graph, claims)
        stages = _stages(new, taken)
        unworthy: set[Claim] = set()
        for island, nbytes in _islands(new, stages):
            owners = {taken[value] for value in island}
            work = sum(flops(member, target) for claim in owners for member in claim.members)
            if work < options.min_ops_per_byte * nbytes:
                why = f"{work:,} operations are not worth copying {nbytes:,} bytes (see -min-ops-per-byte)"
                reasons |= {member: why for claim in owners for member in claim.members}
                unworthy |= owners
        if not unworthy:
            found = sites(graph, claims, reasons, target, host.kind.name)
            return replace(new, history=replace(graph.history, sites=found)), stages
        claims = [claim for claim in claims if claim not in unworthy]


def _stages(graph: Graph, taken: Mapping[Value, Claim]) -> dict[Value, int]:
    """Each op goes as early as it can, which makes the fewest regions."""
    values, stages = computed(graph), dict[Value, int]()
    for value in values:
        counts = (graph.counts[size] for size in value.free if size in graph.counts)
        ready = max((stages.get(x, 0) for x in (*value.inputs, *counts)), default=0)
        stages[value] = ready + (ready % 2 != (value in taken))
    # But what the host only widens for later waits until then, so that it fuses with its reader.
    needed = dict.fromkeys(graph.results, 0)
    for value in reversed(values):
        read = sum(bound(x.nbytes) for x in value.inputs if not x.is_constant)
        if value not in taken and bound(value.nbytes) >= read:
            stages[value] = max(stages[value], needed[value] - needed[value] % 2)
        for x in value.inputs:
            needed[x] = min(needed.get(x, stages[value]), stages[value])
    return stages


def _islands(graph: Graph, stages: Mapping[Value, int]) -> list[tuple[set[Value], int]]:
    """The accelerator's ops that feed each other within a stage, with the bytes copied for them."""
    islands = {value: {value} for value, stage in stages.items() if stage % 2}
    for value in islands:
        for x in value.inputs:
            if stages.get(x) == stages[value] and islands[x] is not islands[value]:
                small, large = sorted((islands[x], islands[value]), key=len)
                large |= small
                islands.update(dict.fromkeys(small, large))
    leaving = _leaving(graph, stages)
    found = []
    for island in {id(island): island for island in islands.values()}.values():
        entering = {x for value in island for x in value.inputs if x not in island and not x.is_constant}
        found.append((island, sum(x.nbytes for x in entering | (island & leaving))))
    return found


def _leaving(graph: Graph, stages: Mapping[Value, int]) -> set[Value]:
    """The values that are needed outside their stage."""
    return {x for value in stages for x in value.inputs if stages.get(x) != stages[value]} | {*graph.results}


def _cut(
    graph: Graph, stages: Mapping[Value, int]
) -> list[tuple[int, Graph, tuple[int, ...], tuple[int, ...]]]:
    """Each stage, with its graph and the numbers of the tensors that it reads and writes."""
    numbers = {value: n for n, value in enumerate(graph.inputs.values())}
    members: defaultdict[int, list[Value]] = defaultdict(list)
    written: defaultdict[int, list[tuple[Value, int]]] = defaultdict(list)
    last, counted = (
        max(stages.values(), default=0),
        dict(enumerate(graph.counts, len(numbers) + len(graph.outputs))),
    )
    for number, value in enumerate(graph.results, len(numbers)):
        if value in stages and value not in numbers:
            numbers[value] = number
            written[stages[value]].append((value, number))
        else:  # The host copies a result that is an input, a constant or another result.
            written[stages.get(value, 0) if number in counted else last + last % 2].append((value, number))
    leaving, count = _leaving(graph, stages), len(graph.inputs) + len(graph.results)
    for value, stage in stages.items():
        members[stage].append(value)
        if value in leaving and value not in numbers:
            numbers[value], count = count, count + 1
            written[stage].append((value, numbers[value]))

    parts = []
    for stage, outputs in sorted(written.items()):
        part, new, reads = Graph(), dict[Value, Value](), []

        def local(x: Value) -> Value:
            if x not in new and not x.is_constant:
                new[x] = part.input(f"t{numbers[x]}", x.shape, x.dtype)
                reads.append(numbers[x])
            return new.get(x, x)

        for value in members[stage]:
            new[value] = value.with_inputs(*map(local, value.inputs))
        for value, number in outputs:
            part.output(f"t{number}", local(value))
            if number in counted:
                part.counts[counted[number]] = local(value)
        parts.append((stage, part, tuple(reads), tuple(number for _, number in outputs)))
    return parts
