"""Where in the arena each tensor lies, so that memory is reused after its last reader."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ..dtypes import ALIGNMENT, aligned
from ..machine import Machine


class Life(NamedTuple):
    """A tensor's size, and the first and last steps that use it."""

    nbytes: int
    first: int
    last: int


def arrange(lives: Sequence[Life], machine: Machine) -> tuple[list[int], int]:
    """The offset of each tensor, and the arena's size. The tensors come in the order of their first steps."""
    alignment = max(machine.alignment, ALIGNMENT)
    sizes = [aligned(max(life.nbytes, 1), alignment) for life in lives]
    return (_in_slots if machine.separate_buffers else _first_fit)(sizes, _ended(lives))


def _ended(lives: Sequence[Life]) -> Iterator[list[int]]:
    """For each tensor, those that have died since the one before it was born."""
    dying: defaultdict[int, list[int]] = defaultdict(list)
    step = 0
    for number, life in enumerate(lives):
        yield [dead for past in range(step, life.first) for dead in dying.pop(past, ())]
        step = life.first
        dying[life.last].append(number)


def _first_fit(sizes: Sequence[int], ended: Iterator[list[int]]) -> tuple[list[int], int]:
    offsets: list[int] = []
    holes: list[tuple[int, int]] = []
    total = 0
    for nbytes, dead in zip(sizes, ended, strict=True):
        for number in dead:
            _release(holes, offsets[number], offsets[number] + sizes[number])
        for number, (start, stop) in enumerate(holes):
            if stop - start >= nbytes or stop == total:
                holes[number : number + 1] = [(start + nbytes, stop)] * (start + nbytes < stop)
                break
        else:
            start = total
        offsets.append(start)
        total = max(total, start + nbytes)
    return offsets, total


def _release(holes: list[tuple[int, int]], start: int, stop: int) -> None:
    at = bisect.bisect(holes, (start, stop))
    if at < len(holes) and holes[at][0] == stop:
        stop = holes.pop(at)[1]
    if at and holes[at - 1][1] == start:
        at -= 1
        start = holes.pop(at)[0]
    holes.insert(at, (start, stop))


def _in_slots(sizes: Sequence[int], ended: Iterator[list[int]]) -> tuple[list[int], int]:
    """A slot holds one tensor at a time. Each takes the least free one that fits, or grows the greatest."""
    rooms: list[int] = []
    slots: list[int] = []
    free: list[tuple[int, int]] = []
    for nbytes, dead in zip(sizes, ended, strict=True):
        for number in dead:
            bisect.insort(free, (rooms[slots[number]], slots[number]))
        if not free:
            free.append((0, len(rooms)))
            rooms.append(0)
        room, slot = free.pop(min(bisect.bisect(free, (nbytes, -1)), len(free) - 1))
        rooms[slot] = max(room, nbytes)
        slots.append(slot)
    starts = list(accumulate(rooms, initial=0))
    return [starts[slot] for slot in slots], starts[-1]
