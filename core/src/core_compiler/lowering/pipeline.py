"""From a graph to a program: rewrite, fuse, dispatch, plan, generate code, pack weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar

from numpy.typing import ArrayLike

from ..dtypes import Array
from ..errors import KernelRejectedError, ModelError, ScheduleError, TargetError
from ..graph import ops
from ..graph.graph import Graph
from ..graph.ops.memory import IDLE, advance
from ..graph.passes import Group, fuse, lay_out, simplify
from ..graph.values import INPUT, Value
from ..ir import Kernel
from ..plugins.backend import Codegen, Device, Executable, Precision
from ..plugins.offload import host_of
from ..plugins.target import Target
from ..runtime.module import Module
from ..runtime.program import Artifact, GroupReport, Plan, Program, Report
from ..sizes import bound, bounds
from .boundary import Boundary
from .claims import with_library
from .dispatcher import Choice, Selection, dispatch
from .limits import cut_weights, most_inputs, nest_concats
from .ordering import Body, ordered
from .planning import Packer, outline_of, pack_weights, plan
from .rewriting import run_passes
from .workload import Workload

_T = TypeVar("_T")
_copy = replace(ops.copy, folds=False)
Chooser: TypeAlias = Callable[[Workload], Choice | str | None]
"""Gives the implementation that dispatch should try first for a workload, or a note on why none."""


def optimize(graph: Graph, target: Target, precision: Precision | None = None) -> Graph:
    """The graph after the core's and the plugins' passes, ready to be fused or, with a host, placed."""
    if strays := [v for v in graph.values() if v.op is INPUT and v not in graph.inputs.values()]:
        raise ModelError(f"the graph reads `{strays[0]}`, which belongs to another graph")
    graph = simplify(replace(graph, conditions=graph.assumed()))
    graph = simplify(lay_out(simplify(run_passes("match", graph, target, precision))))
    return graph if host_of(target) else finish(with_library(graph, target), target, precision)


def finish(graph: Graph, target: Target, precision: Precision | None) -> Graph:
    """The passes that follow placement."""
    graph = simplify(run_passes("partition", graph, target, precision))
    graph = simplify(run_passes("lower", graph, target, precision))
    return nest_concats(cut_weights(graph, target.machine), target.machine)


def _own_results(graph: Graph) -> Graph:
    """Copies each result that is also an input, a constant or another result."""
    taken: set[Value] = set()

    def own(value: Value) -> Value:
        if value.op is INPUT or value.op.in_place or value.is_constant or value in taken:
            value = _copy(value)
        taken.add(value)
        return value

    outputs = {name: own(value) for name, value in graph.outputs.items()}
    counts = {size: own(value) for size, value in graph.counts.items()}
    checks = [(own(holds), text) for holds, text in graph.checks]
    return replace(graph, outputs=outputs, counts=counts, checks=checks)


def _own_refills(graph: Graph) -> Graph:
    """Copies what a loop's slot takes from another, which may be refilled first."""

    def own(value: Value, _: Mapping[Value, int]) -> Value | None:
        shared = value.op is advance and value.inputs[1].op.in_place
        return value.with_inputs(value.inputs[0], _copy(value.inputs[1])) if shared else None

    return graph.rewrite(own) if any(value.op is advance for value in graph.values()) else graph


def _begun(work: Callable[[], _T]) -> Callable[[], _T]:
    """Starts the work on another thread, and gives the function that waits for its result."""
    thread = ThreadPoolExecutor(1)
    future = thread.submit(work)
    thread.shutdown(wait=False)
    return future.result


@dataclass
class Lowering:
    """An optimised graph, cut into groups, with the loop IR for each. `build` finishes it."""

    graph: Graph
    target: Target
    choose: Chooser | None = None
    groups: Sequence[Group] | None = None
    """By default, those that fusion makes."""
    scheduled: list[tuple[Group, Selection]] = field(init=False)
    """Every group, in order. Groups with equal workloads share a selection, so compile once."""
    bodies: Sequence[Body] = field(default=(), init=False)
    """Of its loops."""
    _boundary: Boundary | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._boundary = None if self.groups else Boundary(self.graph)
        self.graph = _own_results(_own_refills(self._boundary.graph) if self._boundary else self.graph)
        self._rejected: defaultdict[str, list[tuple[Choice, str]]] = defaultdict(list)
        self._names = 0
        self._selected: dict[Hashable, Selection] = {}
        self._schedule()

    def _schedule(self) -> None:
        """Selects kernels for each group. One that no schedule can build is cut in two, and so on."""
        stored: set[Value] = set()
        while True:
            self.scheduled, cuts = [], set()
            groups = self.groups or fuse(self.graph, most_inputs(self.target.machine), stored)
            if self._boundary:
                for group in groups:
                    self._boundary.supply(group, self.graph)
                groups, self.bodies = ordered(groups)
            for group in (x for x in groups if bound(x.root.size) and x.root.op not in IDLE):
                try:
                    self.scheduled.append((group, self._selection(group)))
                except ScheduleError:
                    if self.groups or len(group.members) == 1:
                        raise
                    cuts.add(group.members[len(group.members) // 2 - 1])
            if not cuts:
                return
            stored |= cuts

    def _selection(self, group: Group) -> Selection:
        workload = Workload(group, self.target)
        identity = (workload.key, *(member.op for member in group.members))
        if identity not in self._selected:
            self._selected[identity] = self._select(workload)
        return self._selected[identity]

    @property
    def selections(self) -> list[Selection]:
        """One for each distinct workload."""
        return list({id(selection): selection for _, selection in self.scheduled}.values())

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for selection in self.selections for kernel in selection.kernels]

    def _select(self, workload: Workload) -> Selection:
        preferred = self.choose(workload) if self.choose else None
        choice = preferred if isinstance(preferred, Choice) else None
        selection = dispatch(workload, choice, self._rejected[workload.key])
        if isinstance(preferred, str):
            selection.notes.append(preferred)
        for kernel in selection.kernels:
            kernel.name = f"{re.sub('[^a-z0-9]+', '_', f'k_{workload.op}'.lower())[:40]}_{self._names}"
            self._names += 1
        return selection

    def build(self, codegen: Codegen | None = None, pack: Packer = pack_weights) -> Program:
        """The program, through the target's code generator or another."""
        target = self.target
        if target.machine.scratchpads and not target.registry.codegen(target).knows_scratchpads:
            raise TargetError(f"{target} has scratchpads, and its code generator lacks `knows_scratchpads`")
        codegen = codegen or target.registry.codegen(target)
        while True:
            layout, weights = plan(self.graph, self.scheduled, self.target.machine, self.bodies)
            layout = self._boundary.declare(layout) if self._boundary else layout
            self._check_size(layout)
            report = self.report()
            packed = partial(pack, weights) if codegen.may_reject else _begun(partial(pack, weights))
            try:
                artifact = codegen.build(self.kernels, layout, self.target)
            except KernelRejectedError as rejection:
                if not codegen.may_reject:
                    raise
                self._reschedule(rejection)
            else:
                return Program(self.target.to_dict(), layout, artifact, packed(), report)

    def run_by(
        self, run: Callable[[list[Array]], list[Array]], inputs: Mapping[str, ArrayLike]
    ) -> list[Array]:
        """The model's outputs, where `run` takes arrays for the inputs of `graph` and gives its results."""
        if self.bodies:
            raise ModelError("only a device can run a program that has loops")
        shapes, outline = [bounds(x.shape) for x in self.graph.inputs.values()], outline_of(self.graph)

        class Runner(Device, Executable):
            def load(self, program: Program) -> Executable:
                return self

            def run(self, inputs: Sequence[Array]) -> list[Array]:
                return list(run([x.reshape(shape) for x, shape in zip(inputs, shapes, strict=True)]))

        layout = self._boundary.declare(outline) if self._boundary else outline
        program = Program({}, layout, Artifact({}), (), Report("", (), "", ()))
        return Module(program, self.target, device=Runner).run(inputs)

    def again(self, choose: Chooser) -> Lowering:
        """The same graph, with other choices."""
        return replace(self, graph=self._boundary.outer if self._boundary else self.graph, choose=choose)

    def _reschedule(self, rejection: KernelRejectedError) -> None:
        (old,) = (s for s in self.selections if any(kernel.name == rejection.kernel for kernel in s.kernels))
        self._rejected[old.workload.key].append((Choice(old.candidate.name, old.config), rejection.reason))
        self._selected = {identity: x for identity, x in self._selected.items() if x is not old}
        self._schedule()

    def _check_size(self, layout: Plan) -> None:
        machine = self.target.machine
        arena = map(len, layout.allocations) if machine.separate_buffers else [layout.arena_bytes]
        sizes = [0, *arena, *layout.constants, *(x.nbytes for x in layout.inputs + layout.outputs)]
        for what, used, limit in (
            ("in one buffer", max(sizes), machine.max_buffer_bytes),
            ("in all", sum(sizes), machine.max_total_bytes),
        ):
            if used > limit:
                raise TargetError(
                    f"the model needs {used:,} bytes {what}, and {self.target} has room for {limit:,}; "
                    "use smaller inputs or a narrower precision"
                )

    def report(self) -> Report:
        reports, step = [], 0
        for group, selection in self.scheduled:
            workload, count = selection.workload, len(selection.kernels)
            reports.append(
                GroupReport(
                    workload=str(workload),
                    key=workload.key,
                    ops=tuple(member.op.name for member in group.members),
                    nodes=tuple(group.origin),
                    implementation=selection.candidate.name,
                    plugin=selection.candidate.plugin,
                    config=dict(selection.config),
                    fates=tuple(selection.fates),
                    notes=tuple(selection.notes),
                    steps=tuple(range(step, step + count)),
                    flops=workload.flops,
                    nbytes=sum(bound(value.nbytes) for value in (*group.inputs, group.root)),
                    dtypes=tuple(value.dtype for value in (*group.anchor.inputs, group.root)),
                )
            )
            step += count
        target = self.target
        return Report(str(target), target.keys, target.machine.name, tuple(reports), self.graph.history)
