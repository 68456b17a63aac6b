"""Gives every buffer a place: an input, an output, a packed constant, or part of the arena."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from ..dtypes import Array
from ..graph.compute import Compute, Stage, Table
from ..graph.evaluator import Evaluator
from ..graph.graph import Graph
from ..graph.passes import Group
from ..graph.values import Value, topological
from ..ir import Buffer, Kernel
from ..machine import Machine
from ..runtime.constants import allocate_constants
from ..runtime.program import Loop, Plan, Ref, Step, TensorSpec
from ..sizes import bounds
from .arenas import Life, arrange
from .dispatcher import Selection
from .ordering import Body


@dataclass(frozen=True)
class Weight:
    """A constant buffer of a kernel, and the graph's constants that it is made from."""

    buffer: Buffer
    sources: tuple[tuple[Buffer, Value], ...]

    def write(self, memory: Array) -> None:
        out = memory.view(self.buffer.dtype.numpy).reshape(self.buffer.shape)
        evaluator = Evaluator({buffer: value.array() for buffer, value in self.sources})
        if isinstance(self.buffer, Stage):
            evaluator.compute(self.buffer.definition, out)
        else:
            out[...] = evaluator.read(self.buffer).reshape(out.shape)


Packer: TypeAlias = Callable[[Sequence[Weight]], tuple[Array, ...]]


def pack_weights(weights: Sequence[Weight]) -> tuple[Array, ...]:
    constants = allocate_constants([weight.buffer.nbytes for weight in weights])
    for weight, memory in zip(weights, constants, strict=True):
        weight.write(memory)
    return constants


def pack_and_discard(weights: Sequence[Weight]) -> tuple[Array, ...]:
    """Packs the weights, letting go of each constant of the graph after the last weight made from it.

    The largest go first, so that their temporaries are gone before the packed block has filled.
    """
    constants = allocate_constants([weight.buffer.nbytes for weight in weights])
    jobs = sorted(zip(weights, constants, strict=True), key=lambda job: -job[1].size)
    needs = [topological(value for _, value in weight.sources) for weight, _ in jobs]
    last = {value: number for number, values in enumerate(needs) for value in values}
    for number, (weight, memory) in enumerate(jobs):
        weight.write(memory)
        for value in needs[number]:
            if last[value] == number:
                value.discard()
    return constants


def _leaves(buffer: Buffer) -> list[Buffer]:
    """The workload's own buffers from which a constant buffer derives."""
    if isinstance(buffer, Stage):
        definition: Compute = buffer.definition
        return list(dict.fromkeys(leaf for read in definition.reads for leaf in _leaves(read)))
    return [] if isinstance(buffer, Table) else [buffer]


def plan(
    graph: Graph, scheduled: Sequence[tuple[Group, Selection]], machine: Machine, bodies: Sequence[Body] = ()
) -> tuple[Plan, list[Weight]]:
    """The plan for running the groups in order, and how to make each of its constants."""
    outline = outline_of(graph)
    refs: dict[Hashable, Ref] = {
        x: Ref("input", n, outline.inputs[n].nbytes) for n, x in enumerate(graph.inputs.values())
    }
    refs |= {x: Ref("output", n, outline.outputs[n].nbytes) for n, x in enumerate(graph.results)}
    weights: list[Weight] = []
    launches: list[tuple[Kernel, list[tuple[Hashable, int]]]] = []
    spans: dict[Group, range] = {}
    for group, selection in scheduled:
        content = selection.contents(group)
        spans[group] = range(len(launches), len(launches) + len(selection.kernels))
        for kernel in selection.kernels:
            uses: list[tuple[Hashable, int]] = []
            for buffer in (param.base for param in kernel.params):
                name = content(buffer)
                if buffer.scope == "constant":
                    weight = Weight(buffer, tuple((x, cast(Value, content(x))) for x in _leaves(buffer)))
                    name = name if isinstance(name, Value) else weight
                    if name not in refs:
                        refs[name] = Ref("constant", len(weights), buffer.nbytes)
                        weights.append(weight)
                uses.append((name.home if isinstance(name, Value) else name, buffer.nbytes))
            launches.append((kernel, uses))

    lives: dict[Hashable, Life] = {}
    for number, (_, uses) in enumerate(launches):
        for name, nbytes in uses:
            if name not in refs:
                lives[name] = Life(nbytes, lives[name].first if name in lives else number, number)
    loops = []
    for body in bodies:
        own = [step for group in body.groups for step in spans.get(group, ())]
        loops.append((first := own[0], stop := own[-1] + 1, body.turn))
        made = {group.root for group in body.groups}
        for name in {name for _, uses in launches[first:stop] for name, _ in uses}:
            if isinstance(name, Value) and name in lives and name not in made:  # the next turn needs it too
                nbytes, born, dead = lives[name].nbytes, lives[name].first, lives[name].last
                lives[name] = Life(nbytes, min(born, first), max(dead, stop - 1))
    lives = dict(sorted(lives.items(), key=lambda item: item[1].first))
    offsets, arena_bytes = arrange(list(lives.values()), machine)
    refs |= {name: Ref("arena", at, lives[name].nbytes) for name, at in zip(lives, offsets, strict=True)}
    steps = [Step(k.name, tuple(refs[name] for name, _ in uses), k.tasks, k.threads) for k, uses in launches]

    constants = tuple(weight.buffer.nbytes for weight in weights)
    return replace(
        outline,
        constants=constants,
        arena_bytes=arena_bytes,
        steps=tuple(steps),
        loops=tuple(Loop(first, stop, refs[x.home], x.attrs["endless"]) for first, stop, x in loops),
    ), weights


def outline_of(graph: Graph) -> Plan:
    """A plan with the graph's inputs and outputs, which does nothing."""
    names = [*graph.outputs, *map(str, graph.counts), *(f"check {n}" for n in range(len(graph.checks)))]
    inputs, outputs = (
        tuple(TensorSpec(name, bounds(x.shape), x.dtype) for name, x in pairs)
        for pairs in (graph.inputs.items(), zip(names, graph.results, strict=True))
    )
    return Plan(inputs, outputs, (), 0, (), tuple(message for _, message in graph.checks))
