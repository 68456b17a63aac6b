"""Puts groups in an order in which each loop's body is one run of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..graph.ops.memory import advance, carried, enter, turn
from ..graph.passes import Group
from ..graph.values import Value


@dataclass(frozen=True)
class Body:
    """The groups of a loop, and the value that stands for it, whose memory is its flag."""

    groups: tuple[Group, ...]
    turn: Value


def ordered(groups: Sequence[Group]) -> tuple[list[Group], list[Body]]:
    """`groups` come inputs first. Just before a loop its flag is filled, and last in it, refilled."""
    turns = [x for x in groups if x.root.op is turn]
    if not turns:
        return list(groups), []
    making = {group.root: group for group in groups}
    carrying = {x.root.attrs["size"]: x.root.attrs["loop"] for x in groups if x.root.op is carried}
    within: dict[Group, set[int]] = {}
    for group in groups:
        root = group.root
        loops = {
            n
            for member in group.members
            for x in member.inputs
            if x in making
            for n in within.get(making[x], ())
        }
        if root.op is carried:
            loops.add(root.attrs["loop"])
        elif root.op is not enter:
            loops.update(carrying[size] for size in group.sizes if size in carrying)
        if root.op is turn or root.inputs[-1].op is turn:
            loops.discard((root if root.op is turn else root.inputs[-1]).attrs["loop"])
        within[group] = loops
    order: dict[Group, None] = {}
    bodies, flags = [], {x.root.home for x in turns}

    def place(wanted: Sequence[Group], open_loops: set[int]) -> None:
        for group in wanted:
            if group in order or not within[group] <= open_loops:
                continue
            if group.root.op is turn:
                place_loop(group, open_loops)
            elif group.root.op is not advance and group.root not in flags:
                order[group] = None

    def place_loop(whole: Group, open_loops: set[int]) -> None:
        number, flag = whole.root.attrs["loop"], whole.root.home
        body = [x for x in groups if number in within[x]]
        order[making[flag]] = None
        start = len(order)
        place(body, open_loops | {number})
        # A tensor is refilled by its new size, so sizes go first.
        refills = [making[x] for x in whole.root.inputs[::-1] if x.op is advance]
        order.update(dict.fromkeys(sorted(refills, key=lambda x: not x.root.inputs[0].attrs["size"])))
        bodies.append(Body(tuple(order)[start:], whole.root))
        order[whole] = None

    place(groups, set())
    return list(order), bodies
