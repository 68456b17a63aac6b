"""Runs the plugins' passes, and notes in the graph's history what each one did."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..errors import TargetError, suggest
from ..graph.graph import Graph
from ..plugins.backend import Pass, Phase, Precision
from ..plugins.target import Target


def run_passes(phase: Phase, graph: Graph, target: Target, precision: Precision | None) -> Graph:
    offered: list[Pass] = [x for _, x in target.registry.collect("passes")]
    names = {x.name for x in offered}
    for name in set(target.options.decline) - names:
        raise TargetError(f"there is no pass {name!r} to decline. {suggest(name, names)}")
    history, notes = graph.history, []
    for rewrite in sorted(offered, key=lambda x: (-x.priority, x.name)):
        if rewrite.phase != phase or rewrite.key not in (None, *target.keys):
            continue
        if rewrite.name in (*target.kind.declines, *target.options.decline):
            notes.append(f"{rewrite.name} is declined")
            continue
        before, graph = graph, rewrite.run(graph, target, precision)
        if graph.results != before.results:
            notes.append(f"{rewrite.name} changed the graph: {_difference(before, graph)}")
    return replace(graph, history=replace(history, passes=(*history.passes, *notes)))


def _difference(before: Graph, after: Graph) -> str:
    old, new = (Counter(x.op.name for x in g.values() if not x.is_constant) for g in (before, after))
    new.subtract(old)
    return ", ".join(f"{n:+} {name}" for name, n in sorted(new.items()) if n) or "the same ops, rearranged"
