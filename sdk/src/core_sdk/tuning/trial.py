"""What a worker does with one candidate: build it, check its output, and then time it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import records

from ..checking.agreement import tolerance, wrong_elements
from ..checking.probe import Probe
from ..samples import seeded_inputs

_COLD_BYTES = 64 << 20
"""Weights beyond this many bytes fall out of any last-level cache."""
_PERIOD = 262_147
"""A prime: the elements after which a large input repeats, since drawing them is slow."""
_SIZES = "sizes"
"""Begins the name of an input that holds free sizes."""
_SECONDS = 0.03
"""How long to go on repeating one measurement."""


@dataclass(frozen=True)
class Excerpt:
    """One fused group, cut out of its model so that it can travel: inputs, ops, and a target."""

    values: tuple[Any, ...]
    """In order: a `TensorSpec` for an input, an array for a constant, or (op, operands, attrs)."""
    anchor: int
    route: tuple[int, ...]
    target: dict[str, Any]
    registry: cc.Registry
    model_bytes: int
    """The size of the whole model's weights."""
    sizes: tuple[tuple[cc.Size, int, int], ...] = ()
    """Each free size, the number of the input that holds it, and its place there."""
    expected: cc.Array | None = None
    """The definition's result for the seeded inputs, once a trial has worked it out."""

    @classmethod
    def of(cls, group: cc.Group, target: cc.Target, model_bytes: int) -> Excerpt:
        numbers = {value: n for n, value in enumerate([*group.inputs, *group.members])}
        stems = {holder: _SIZES for holder, _ in group.sizes.values()}
        leaves = [
            x.array()
            if x.is_constant
            else cc.TensorSpec(f"{stems.get(x, 'x')}{numbers[x]}", x.shape, x.dtype)
            for x in group.inputs
        ]
        steps = [(x.op, [numbers[y] for y in x.inputs], dict(x.attrs)) for x in group.members]
        sizes = tuple((size, numbers[holder], place) for size, (holder, place) in group.sizes.items())
        route = tuple(numbers[view] for view in group.route)
        return cls(
            (*leaves, *steps),
            numbers[group.anchor],
            route,
            target.to_dict(),
            target.registry,
            model_bytes,
            sizes,
        )

    def lower(self, choice: cc.Choice) -> cc.Lowering:
        graph = cc.Graph()
        values: list[cc.Value] = []
        members = []
        for entry in self.values:
            if isinstance(entry, tuple):
                op, operands, attrs = entry
                operands = [values[n] for n in operands]
                members.append(
                    (replace(op, folds=False) if all(x.is_constant for x in operands) else op)(
                        *operands, **attrs
                    )
                )
                values.append(members[-1])
            elif isinstance(entry, cc.TensorSpec):
                values.append(graph.input(entry.name, entry.shape, entry.dtype))
            else:
                values.append(cc.constant(entry))
        graph.output("y", members[-1])
        group = cc.Group(members[-1], values[self.anchor], members, tuple(values[n] for n in self.route))
        group.sizes = {size: (values[n], place) for size, n, place in self.sizes}
        return cc.Lowering(graph, cc.Target.parse(self.target, self.registry), lambda _: choice, [group])


@dataclass(frozen=True)
class Outcome:
    """With no `status`, the candidate was illegal, and costs no trial."""

    status: records.Status | None
    message: str = ""
    code: str = ""
    device: str = ""
    time: float | None = None
    unit: str = "s"
    program: cc.Program | None = None
    """Once it is checked and until it is timed: the candidate, run `copies` times over."""
    copies: int = 1
    expected: cc.Array | None = None
    """The definition's result, if the excerpt came without it."""


def _repeated(plan: cc.Plan, copies: int) -> cc.Plan:
    """The plan again and again with other copies of its weights, which are then as cold as a model's."""

    def moved(ref: cc.Ref, copy: int) -> cc.Ref:
        return ref._replace(at=ref.at + copy * len(plan.constants)) if ref.space == "constant" else ref

    steps = [
        replace(x, args=tuple(moved(ref, n) for ref in x.args)) for n in range(copies) for x in plan.steps
    ]
    return replace(plan, constants=plan.constants * copies, steps=tuple(steps))


def prepare(excerpt: Excerpt, choice: cc.Choice, remote: str | None) -> Outcome:
    """Builds a candidate, and runs it once between guard bands against the compute definition."""
    lowering = excerpt.lower(choice)
    target, code = lowering.target, records.code_digest(lowering.kernels)
    probe = Probe(lowering)
    (selection,) = lowering.selections
    if (selection.candidate.name, selection.config) != choice:
        return Outcome(None, "it is illegal on this machine")
    device, key = target.registry.device(target, remote), records.device_key(target)
    graph = lowering.graph
    inputs = _inputs(probe.ordinary_plan.inputs)
    if (expected := excerpt.expected) is None:
        expected = _expected(excerpt, graph, inputs)
    news = expected if excerpt.expected is None else None
    probe.run(device, inputs)
    if fault := _fault(probe, expected):
        return Outcome("wrong", fault, code, key, expected=news)
    weights = sum(probe.program.plan.constants)
    wanted = min(excerpt.model_bytes, _COLD_BYTES) // weights if weights > _COLD_BYTES >> 10 else 0
    copies = 1 if device.emulated else min(max(wanted, 3), 64)
    plan = _repeated(probe.ordinary_plan, copies)
    # With the probe's very kernels, a code generator that has a cache need not compile again.
    program = replace(probe.program, plan=plan, artifact=probe.codegen.build(probe.kernels, plan, target))
    return Outcome("ok", "", code, key, program=program, copies=copies, expected=news)


def _inputs(specs: Sequence[cc.TensorSpec]) -> dict[str, cc.Array]:
    short = seeded_inputs([replace(spec, shape=(min(math.prod(spec.shape), _PERIOD),)) for spec in specs])
    short |= {
        name: np.array([2**31 - 1], np.int32) for name in short if name.startswith(_SIZES)
    }  # kernels clamp them
    return {spec.name: np.resize(short[spec.name], spec.shape) for spec in specs}


def _expected(excerpt: Excerpt, graph: cc.Graph, inputs: Mapping[str, cc.Array]) -> cc.Array:
    sizes, result = {size.name: cc.bound(size) for size, *_ in excerpt.sizes}, graph.outputs["y"]
    known = {x: _corner(inputs[name], cc.sizes.resolve(x.shape, sizes)) for name, x in graph.inputs.items()}
    with np.errstate(over="ignore"):
        return cc.evaluate([result], known, wide=True, sizes=sizes)[0].astype(result.dtype.numpy)


def _corner(array: cc.Array, shape: cc.Shape) -> cc.Array:
    return array[tuple(map(slice, shape))] if shape else array


def _fault(probe: Probe, expected: cc.Array) -> str | None:
    for _, overrun in probe.overruns():
        return overrun
    graph = probe.lowering.graph
    result = graph.outputs["y"]
    found = _corner(probe.array(result), expected.shape)
    allowed = tolerance({value.dtype for value in graph.values()})
    if result.dtype.is_float:
        wrong = wrong_elements(found, expected, result.dtype, 10 * allowed)
    else:  # a float that is rounded to an integer may fall either way, now and then
        wrong = found != expected
        if allowed and wrong.mean() < 0.01:
            wrong = np.abs(found.astype(np.float64) - expected) > 1
    return f"{wrong.sum()} of {wrong.size} elements differ from the definition" if wrong.any() else None


def measure(program: cc.Program, registry: cc.Registry, remote: str | None) -> tuple[float, str]:
    """The time of a program that `prepare` has made, and its unit."""
    module = _module(program, registry, remote)
    executable, inputs = module.executable, module.arguments(_inputs(module.inputs))
    start = time.perf_counter()
    executable.time(inputs, 1)
    repeats = 1 if module.device.emulated else min(max(int(_SECONDS / (time.perf_counter() - start)), 3), 25)
    return executable.kernel_time(inputs, repeats), executable.unit


def race(programs: Sequence[cc.Program], registry: cc.Registry, remote: str | None) -> list[float]:
    """The median time of each whole program."""
    rounds = _in_turns(programs, registry, remote, lambda x, inputs, n: x.time(inputs, n)[-3:], repeats=4)
    return [statistics.median(chain(*times)) for times in rounds]


def profiles(
    programs: Sequence[cc.Program], registry: cc.Registry, remote: str | None
) -> list[list[float]] | None:
    """The median time of each step of each program, if the device can tell."""
    try:
        rounds = _in_turns(programs, registry, remote, lambda x, inputs, n: x.profile(inputs, n), repeats=9)
    except cc.TargetError:
        return None
    return [list(map(statistics.median, zip(*steps, strict=True))) for steps in rounds]


def _in_turns(
    programs: Sequence[cc.Program],
    registry: cc.Registry,
    remote: str | None,
    timer: Callable[[cc.Executable, list[cc.Array], int], list[float]],
    repeats: int,
) -> list[list[list[float]]]:
    """For each program, what `timer` gave in each round. They take turns, so that drift hits all alike."""
    modules = [_module(program, registry, remote) for program in programs]
    executables = [module.executable for module in modules]
    inputs = modules[0].arguments(seeded_inputs(modules[0].inputs))
    rounds: list[list[list[float]]] = [[] for _ in modules]
    deadline = time.perf_counter() + 2
    while not rounds[0] or (time.perf_counter() < deadline and len(rounds[0]) < 30):
        for executable, found in zip(executables, rounds, strict=True):
            found.append(timer(executable, inputs, 1 if modules[0].device.emulated else repeats))
    return rounds


def _module(program: cc.Program, registry: cc.Registry, remote: str | None) -> cc.Module:
    """Weights are repeated to fill the plan. A CPU reads them in place, so for it they are laid out."""
    target = cc.Target.parse(program.target, registry)
    constants = tuple(islice(cycle(program.constants), len(program.plan.constants)))
    if target.machine.execution != "grid":
        given, constants = constants, cc.allocate_constants(program.plan.constants)
        for memory, data in zip(constants, given, strict=True):
            memory[...] = data
    return cc.Module(replace(program, constants=constants), target, remote)
