"""Loops and branches that stay within a program. A body that must ask or count cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Protocol, TypeAlias

from ..dtypes import DType
from ..errors import ModelError
from ..sizes import FreeSizeError, Size, bound, free_in, greatest
from . import ops
from .graph import Graph
from .loops import Slots, size_value
from .measures import sizes_in
from .ops.memory import carried
from .values import Value, constant, topological

Turn: TypeAlias = Callable[[Value, list[Value]], tuple[Value | None, Sequence[Value], Sequence[Value]]]
"""From the turn's number and the state: whether to go on, if that can change; the next state; and rows."""
Branch: TypeAlias = Callable[[Callable[[Value], Value]], Sequence[Value]]
"""Gives its results. It passes each value that it takes from outside through the function."""

_MOST_ROWS = 1 << 16
"""A loop that may stop early has room for all its rows, if they are no more than this."""


class NotNative(BaseException):
    """Ends the tracing of a body that cannot stay within the program."""


class Tracing(Protocol):
    """What this needs of a `Trace`."""

    pending: Graph
    inside: Slots | None

    def slots(self, go: Value) -> Slots: ...
    def room(self, name: str) -> int: ...
    def count(self, value: Value, name: str, *, limit: int | None = None) -> int: ...


def repeat(
    trace: Tracing, name: str, count: Value | None, go: Value, state: Sequence[Value], body: Turn
) -> list[Value]:
    """The last state, then each of the rows stacked. A size of the state may grow from turn to turn."""
    growing: set[tuple[int, int]] = set()
    while True:
        known = len(growing)
        results = _repeat(trace, name, count, go, state, body, growing)
        if len(growing) == known:
            return results


def _repeat(
    trace: Tracing,
    name: str,
    count: Value | None,
    go: Value,
    state: Sequence[Value],
    body: Turn,
    growing: set[tuple[int, int]],
) -> list[Value]:
    """One attempt. If it finds more axes of the state that grow, it adds them and gives nothing."""
    zero = constant(0, DType.INT64)
    slots = trace.slots(ops.bit_and(go, ops.less(zero, count)) if count else go)
    index, sizes = slots.carry(zero), {}
    for n, axis in sorted(growing):
        own, first = f"{name}[{n}][{axis}]", state[n].shape[axis]
        sizes[n, axis] = slots.carry_size(f"{own} so far", first, max(trace.room(own), bound(first)))
    shapes = [[sizes.get((n, a), size) for a, size in enumerate(x.shape)] for n, x in enumerate(state)]
    now = [slots.carry(x, shape) if 0 not in shape else x for x, shape in zip(state, shapes, strict=True)]
    with _body(trace, slots) as inner:
        again, following, rows = body(index, now)
    if [(x.rank, x.dtype) for x in following] != [(x.rank, x.dtype) for x in now]:
        raise NotNative
    changed = {
        (n, a) for n, x in enumerate(following) for a, size in enumerate(x.shape) if size != shapes[n][a]
    }
    if changed - growing:
        growing |= changed
        return []

    more = [x for x in (again, count and ops.less(index + 1, count)) if x] or [go]
    for (n, axis), size in sizes.items():
        if (following[n].shape[axis] >= size) is not True:
            raise NotNative
        slots.set(slots.sizes[size], after := size_value(following[n].shape[axis]))
        more.append(ops.less_equal(after, bound(size)))
    assumed = _assumed([*more, *following, *rows], inner)
    if slots.sizes.keys() & free_in((*assumed, *(x.shape for x in rows))):
        raise NotNative
    for slot, value in zip(now, following, strict=True):
        if slot.op is carried:
            slots.set(slot, value)
    slots.set(index, index + 1)
    slots.set(slots.flag, reduce(ops.bit_and, more))

    (most,) = sizes_in(count) if count else [None]
    exact = most is not None and not again and go.is_constant and bool(go.array())
    roomy = most is not None and (exact or bound(most) <= _MOST_ROWS)
    room = max(bound(most or 0) if roomy else trace.room(name), 1)
    stacks = [slots.collect(row, index, room) if row.size else row for row in rows]
    final = _closed(trace, slots, inner, endless=not roomy)
    ends = {
        size.name: trace.count(final(slot), size.name.removesuffix(" so far"), limit=bound(size))
        for size, slot in slots.sizes.items()
    }
    results = [final(x, ends) if x.op is carried else x for x in now]
    if rows:
        turns = greatest(most or 0, 0) if exact else trace.count(final(index), name, limit=room)
        results += [
            _first(final(x), turns) if row.size else _none(row, turns)
            for x, row in zip(stacks, rows, strict=True)
        ]
    return results


def choose(trace: Tracing, condition: Value, branches: Sequence[Branch]) -> list[Value]:
    """The results of the first branch if the condition holds, and otherwise of the second.

    Each is a loop that turns once or not at all, and the second carries on in the first one's slots.
    """
    results: list[Value] = []
    for go, branch in zip((condition, ops.invert(condition)), branches, strict=True):
        slots = trace.slots(go)
        with _body(trace, slots) as inner:
            found = branch(lambda x: x if x.is_constant or x.op is ops.measure else slots.within(x))
        kinds = [[(x.shape, x.dtype) for x in values] for values in (found, results or found)]
        if kinds[0] != kinds[1] or _assumed(found, inner) or not all(x.size for x in found):
            raise NotNative
        own = [slots.adopt(x) for x in results] or [slots.reserve(x.shape, x.dtype) for x in found]
        for slot, value in zip(own, found, strict=True):
            slots.set(slot, value)
        slots.set(slots.flag, constant(False))
        results = list(map(_closed(trace, slots, inner), own))
    return results


@contextmanager
def _body(trace: Tracing, slots: Slots) -> Iterator[Graph]:
    """Gives the graph that takes the body's checks and conditions."""
    outer = trace.inside, trace.pending
    trace.inside, trace.pending = slots, (inner := Graph())
    try:
        yield inner
    except (ModelError, FreeSizeError):  # it may never run, or may do with fixed sizes
        raise NotNative from None
    finally:
        trace.inside, trace.pending = outer


def _closed(trace: Tracing, slots: Slots, inner: Graph, *, endless: bool = False) -> Callable[..., Value]:
    """Closes the loop. A check in its body is a slot that stays true while every turn passes."""
    checks = [(slots.carry(constant(True)), holds, message) for holds, message in inner.checks]
    for slot, holds, _ in checks:
        slots.set(slot, ops.bit_and(slot, ops.reshape(holds, shape=())))
    final = slots.close(endless=endless)
    trace.pending.checks += [(final(slot), message) for slot, _, message in checks]
    trace.pending.conditions |= inner.conditions
    return final


def _assumed(roots: Sequence[Value], inner: Graph) -> list[Size]:
    """What a body assumes of free sizes."""
    body = topological([*roots, *inner.results], lambda x: x.is_constant or x.op is carried)
    own = (x for x in body if x.inputs and any(x.free))
    return [*inner.conditions, *(margin for x in own for margin in x.inferred.margins)]


def _first(x: Value, count: int) -> Value:
    return ops.strided_slice(x, starts=[0] * x.rank, steps=[1] * x.rank, shape=(count, *x.shape[1:]))


def _none(row: Value, count: int) -> Value:
    return ops.broadcast(constant(0, row.dtype), shape=(count, *row.shape))
