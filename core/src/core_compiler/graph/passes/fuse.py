"""Fusion: cuts a graph into groups, each of which is dispatched and scheduled as one.

A group computes one `root`. It has at most one op with a reduction, its `anchor`. What lies before
the anchor is evaluated in its loads, and what lies after it in its store.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import Buffer
from ...sizes import Size, bounds
from .. import ops
from ..compute import strides_of, viewed
from ..graph import Graph
from ..values import INPUT, Role, Value
from .simplify import scalar

_MAX_OPS = 48
"""Bounds the size of a kernel's expressions."""

_LEADERS = (Role.REDUCTION, Role.ANCHOR, Role.OPAQUE)


@dataclass(eq=False)
class Group:
    """`members` are in order, `root` last. `route` is the views from the anchor to the root.

    In a group with no reduction, the root stands in as the anchor.
    """

    root: Value
    anchor: Value
    members: list[Value] = field(default_factory=list)
    route: tuple[Value, ...] = ()
    sizes: dict[Size, tuple[Value, int]] = field(default_factory=dict)
    """For each free size that it uses, the tensor that holds it, and where."""

    @property
    def inputs(self) -> list[Value]:
        """What the group reads from memory."""
        inside = set(self.members)
        operands = [x for member in self.members for x in member.inputs if x not in inside]
        return list(dict.fromkeys([*operands, *(holder for holder, _ in self.sizes.values())]))

    @property
    def origin(self) -> list[str]:
        return list(dict.fromkeys(name for member in self.members for name in member.origin))


class _Read(NamedTuple):
    """How a group reads a value: through `route`, the ops on the way that are not elementwise."""

    group: Group
    route: tuple[Value, ...]
    repeatedly: bool

    @property
    def one_to_one(self) -> bool:
        return not self.repeatedly and all(map(_moves_one_to_one, self.route))

    @property
    def leader(self) -> Role | None:
        """The role of the anchor through whose loads the value is read, if any."""
        return next((step.op.role for step in self.route if step.op.role in _LEADERS), None)


def fuse(graph: Graph, most_inputs: int | None = None, stored: Set[Value] = frozenset()) -> list[Group]:
    """The groups, in an order in which they can run.

    None grows to read more than `most_inputs` buffers, and each value of `stored` is the root of one.
    """
    computed = [value for value in graph.values() if not value.is_constant and value.op is not INPUT]
    results = {*graph.results, *graph.kept.values(), *stored}
    riders = _riders(computed, graph)
    reads: defaultdict[Value, set[_Read]] = defaultdict(set)
    groups = []
    for value in reversed(computed):
        wanted = reads.pop(value, set())
        joins = value not in results and _joins(value, wanted, value in riders)
        if not joins or (most_inputs and any(_crowds(value, x.group, most_inputs) for x in wanted)):
            groups.append(Group(value, value))
            wanted = {_Read(groups[-1], (), False)}
        for group in {read.group for read in wanted}:
            group.members.insert(0, value)
        for group, route, repeatedly in wanted:
            if value.op.role in _LEADERS:
                group.anchor, group.route = value, route
            onward = route if value.op.role is Role.ELEMENTWISE else (value, *route)
            for x in value.inputs:
                spread = _is_smaller(x, value) or (onward is route and x.rank < value.rank)
                reads[x].add(_Read(group, onward, repeatedly or spread))
    return groups[::-1]


def _moves_one_to_one(value: Value) -> bool:
    """Where free sizes decide the move, an element past them would land on one that counts."""
    return value.op.forward is not None and not value.reads_sizes


def _is_smaller(x: Value, value: Value) -> bool:
    return math.prod(bounds(x.shape)) < math.prod(bounds(value.shape)) and x.size != value.size


def _joins(value: Value, reads: set[_Read], rides: bool) -> bool:
    """Whether a value is better computed by its readers than written to memory."""
    role = value.op.role
    if any(read.leader is Role.OPAQUE or len(read.group.members) >= _MAX_OPS for read in reads):
        return False
    if role is Role.VIEW:
        feeds_anchor = any(read.route and read.route[0].op.role is Role.ANCHOR for read in reads)
        groups = len({read.group for read in reads})
        if rides and groups > 1 and value.op is ops.transpose and value.attrs["axes"][-1] == value.rank - 1:
            return False  # whole rows move for free in one store, where several readers might have to divide
        return len(reads) <= 16 * groups and (not feeds_anchor or _is_strided(value))
    if value.op is ops.cast and value.size == 1 and not rides:
        return all(read.leader is not Role.ANCHOR for read in reads)
    if len(reads) != 1 or role is Role.OPAQUE:
        return False
    (read,) = reads
    if role in _LEADERS or rides:
        return read.one_to_one and read.group.anchor.op.role not in _LEADERS
    return not read.repeatedly and read.leader is not Role.ANCHOR


def _crowds(value: Value, group: Group, most: int) -> bool:
    """Whether the group would read too many buffers if it computed `value`."""
    if sum(len(member.inputs) for member in (value, *group.members)) <= most:
        return False
    return sum(scalar(x) is None for x in {*group.inputs, *value.inputs} - {value}) > most


def _riders(computed: list[Value], graph: Graph) -> set[Value]:
    """The values that could be computed in the store of an anchor before them."""
    readers: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in computed:
        for x in value.inputs:
            readers[x].append(value)

    def follows(value: Value) -> bool:
        return value.op.role is Role.ELEMENTWISE or _moves_one_to_one(value)

    results = set(graph.results)
    riders: set[Value] = set()
    carriers: set[Value] = set()
    for value in computed:
        # What widens a stored type is left to the reader, so that memory holds the narrow one.
        widens = value.op is ops.cast and value.dtype.size > value.inputs[0].dtype.size
        carried = any(x in carriers and x.size == value.size for x in value.inputs)
        if follows(value) and carried and not widens:
            riders.add(value)
        carries = value in riders or value.op.role in (Role.REDUCTION, Role.ANCHOR)
        if carries and value not in results and all(map(follows, readers[value])):
            carriers.add(value)
    return riders


def _is_strided(view: Value) -> bool:
    """Whether a chain of views needs no division to find an element."""
    chain = [view]
    while (x := chain[-1].inputs[0]).op.role is Role.VIEW and not x.is_constant and len(chain) < _MAX_OPS:
        chain.append(x)
    tensor = viewed(Buffer("x", x.shape, x.dtype, "input"), x.shape)
    for step in reversed(chain):
        tensor = step.define([tensor])
    return strides_of(tensor) is not None
