"""Hands the library every layer that it accepts. The rest of the graph is left as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import core_compiler as cc
from core_compiler import Value

from .matching import Match, RefusedError, match
from .validation import objection


def _offer(value: Value, sole_reader: Mapping[Value, Value], target: cc.Target) -> Match | str:
    try:
        found = match(value, sole_reader)
    except RefusedError as refusal:
        return str(refusal)
    return objection(found.layer, target) or found


def _sole_readers(values: Iterable[Value], readers: Mapping[Value, int]) -> dict[Value, Value]:
    return {x: value for value in values for x in value.inputs if readers[x] == 1}


def partition(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    computed = [value for value in graph.values() if value.inputs and not value.is_constant]
    sole_reader = _sole_readers(computed, graph.readers())
    offers = (_offer(value, sole_reader, target) for value in computed)
    ends = {found.members[-1]: found for found in offers if isinstance(found, Match)}
    new: dict[Value, Value] = {}
    for old in computed:
        if found := ends.get(old):
            x = found.members[0].inputs[0]
            new[old] = found.op(new.get(x, x), *found.constants, layer=found.layer, shape=old.shape)
            new[old].origin = tuple(dict.fromkeys(n for member in found.members for n in member.origin))
        else:
            new[old] = old.with_inputs(*(new.get(x, x) for x in old.inputs))
    return cc.Graph(
        graph.inputs,
        {name: new.get(value, value) for name, value in graph.outputs.items()},
        [(new.get(holds, holds), message) for holds, message in graph.checks],
    )


def reason(workload: cc.Workload) -> str:
    """Why `partition` left a workload's op in the graph."""
    members = workload.group.members
    readers = Counter(x for member in members for x in member.inputs)
    offer = _offer(workload.group.anchor, _sole_readers(members, readers), workload.target)
    return offer if isinstance(offer, str) else "it took this form only after the partitioning"
