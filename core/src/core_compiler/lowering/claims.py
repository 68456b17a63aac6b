"""Offers a graph's ops to a target, and puts what it takes in the form that it asks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import Error, PluginError
from ..graph import ops
from ..graph.graph import Graph
from ..graph.passes import Group
from ..graph.values import INPUT, Value, topological
from ..history import Site
from ..plugins.offload import Offer, Offload, RefusedError, offload_of
from ..plugins.target import Target
from ..sizes import FreeSizeError
from .workload import Workload


@dataclass(frozen=True, eq=False)
class Claim:
    """Ops that a target takes together, and the value that stands for the last of them."""

    members: tuple[Value, ...]
    result: Value

    def cone(self, old: Container[Value]) -> list[Value]:
        """What the result is made of, as far back as constants and the rest of the `old` graph."""
        return topological([self.result], lambda x: x.is_constant or (x in old and x not in self.members))


def computed(graph: Graph) -> list[Value]:
    return [value for value in graph.values() if not value.is_constant and value.op is not INPUT]


def flops(value: Value, target: Target) -> int:
    return Workload(Group(value, value, [value]), target).flops


def with_library(graph: Graph, target: Target) -> Graph:
    """The graph with what a target's library takes. The rest is for the same target's generated code."""
    if not (offload := offload_of(target)):
        return graph
    claims, reasons = ask(graph, offload, target)
    found = sites(graph, claims, reasons, target, "generated code")
    return replace(rewritten(graph, claims)[0], history=replace(graph.history, sites=found))


def ask(graph: Graph, offload: Offload, target: Target) -> tuple[list[Claim], dict[Value, str]]:
    """What the target takes, and its reason for each op that it does not.

    It takes only fixed shapes. If it wants an op with a free size, `FreeSizeError` has the model
    compiled for each value of that size.
    """
    values, readers = computed(graph), graph.readers()
    counting = {x for x in values if x in graph.counts.values() or not graph.counts.keys().isdisjoint(x.free)}
    sole_readers = {x: y for y in values for x in y.inputs if readers[x] == 1 and y not in counting}
    claims, reasons = [], {}
    taken: set[Value] = set()
    for value in values:
        if value in taken:
            continue
        offer = Offer(value, target, sole_readers)
        answer = "its size is counted from data" if value in counting else _answer(offload, offer)
        if isinstance(answer, str):
            reasons[value] = answer
            continue
        claims.append(Claim(tuple(offer.members), answer))
        taken.update(offer.members)
        for x in (x for member in offer.members for x in member.inputs):
            sole_readers.pop(x, None)
    return claims, reasons


def _answer(offload: Offload, offer: Offer) -> Value | str:
    who = f"the offload of {offload.key}"
    try:
        offer.require(all(x.size for x in offer.value.inputs), "an operand is empty")
        answer = offload.take(offer)
    except RefusedError as refusal:
        return str(refusal)
    except FreeSizeError as error:
        raise FreeSizeError(error.size, who) from None
    except Error:
        raise
    except Exception as error:
        raise PluginError(f"{who} failed on `{offer.value}`: {type(error).__name__}: {error}") from error
    last = offer.members[-1]
    if isinstance(answer, str):
        return answer
    for size in (size for member in offer.members for size in member.free):
        raise FreeSizeError(size, who)
    if answer is None:
        return last
    if not isinstance(answer, Value) or (answer.shape, answer.dtype) != (last.shape, last.dtype):
        raise PluginError(f"{who} must give None, a reason or a value like `{last}`, not `{answer!r}`")
    return answer


def rewritten(graph: Graph, claims: Sequence[Claim]) -> tuple[Graph, dict[Value, Claim]]:
    """The graph with each claim's result, and those of its values that the target runs."""
    ends = {claim.members[-1]: claim for claim in claims}
    new: dict[Value, Value] = {value: value for value in graph.inputs.values()}
    taken: dict[Value, Claim] = {}

    def rebuild(old: Value) -> Value:
        new[old] = old.with_inputs(*(new.get(x, x) for x in old.inputs))
        return new[old]

    for old in computed(graph):
        rebuild(old)
        if not (claim := ends.get(old)):
            continue
        made = [x for x in claim.cone(new) if x in claim.members or not (x.is_constant or x in new)]
        own = [x for x in made if x not in claim.members and ops.PRIMITIVES.get(x.op.name) is not x.op]
        origin = tuple(dict.fromkeys(name for member in claim.members for name in member.origin))
        for value in made:
            if value not in claim.members:
                rebuild(value).origin = origin
        taken |= {new[value]: claim for value in own or made}
        new[old] = new.get(claim.result, claim.result)
    return graph.replaced({value: new.get(value, value) for value in graph.values()}), taken


def sites(
    graph: Graph, claims: Sequence[Claim], reasons: Mapping[Value, str], target: Target, rest: str
) -> tuple[Site, ...]:
    """A site for each claim, and for each node's ops that have one reason to run on the `rest`."""
    claimed = {member: claim for claim in claims for member in claim.members}
    old, live = set(graph.values()), {*graph.results, *graph.kept.values()}
    for value in reversed(computed(graph)):  # A result may do without some of what its members read.
        if value in live:
            claim = claimed.get(value)
            live.update((*claim.members, *claim.cone(old)) if claim else value.inputs)
    alike: defaultdict[object, list[Value]] = defaultdict(list)
    for value in filter(live.__contains__, computed(graph)):
        alike[claimed.get(value) or (value.origin, reasons[value])].append(value)
    return tuple(
        Site(
            tuple(dict.fromkeys(name for x in values for name in x.origin)),
            tuple(dict.fromkeys(x.op.name for x in values)),
            target.kind.name if values[0] in claimed else rest,
            None if values[0] in claimed else reasons[values[0]],
            sum(flops(x, target) // 2 for x in values if x.op in (ops.conv, ops.matmul, ops.attention)),
        )
        for values in alike.values()
    )
