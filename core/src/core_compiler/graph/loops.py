"""Builds a loop that runs within one program, from the ops of `ops.memory`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..dtypes import DType
from ..sizes import Size, is_free, resolve, span
from . import ops
from .ops.memory import advance, carried, enter, leave, overwrite, reserve, turn
from .values import Value, constant


def size_value(size: int) -> Value:
    zero = constant(0, DType.INT32)
    return ops.measure(zero, sizes=[size], shape=()) if is_free(size) else constant(size, DType.INT32)


class Slots:
    """The slots of one loop, which turns while the first of them, its flag, is true."""

    def __init__(self, number: int, go: Value, outer: Slots | None) -> None:
        self.number, self._outer = number, [outer.flag] if outer else []
        self._next: dict[Value, Value] = {}
        self.sizes: dict[Size, Value] = {}
        """The free sizes that it carries, each with its slot."""
        self.flag: Value = self.carry(go)

    def carry(self, first: Value, shape: Sequence[int] | None = None, size: int = 0) -> Value:
        after = [*self._outer, *(x.inputs[0] for x in self.sizes.values())]
        slot = enter(first, *after, slot=f"{self.number}.{len(self._next)}", shape=shape or first.shape)
        return self._carried(slot, size)

    def carry_size(self, name: str, first: int, limit: int) -> Size:
        """A size that never shrinks."""
        size = Size.free(name, limit, least=max(span(first)[0], 0))
        self.sizes[size] = self.carry(size_value(first), size=size)
        return size

    def reserve(self, shape: Sequence[int], dtype: DType) -> Value:
        name = f"{self.number}.{len(self._next)}"
        return self._carried(reserve(self.flag.inputs[0], slot=name, shape=shape, dtype=dtype))

    def within(self, value: Value) -> Value:
        """A value from outside, such that whatever reads this is part of the body."""
        return carried(value, self.flag, loop=self.number)

    def adopt(self, slot: Value) -> Value:
        """Carries what an earlier loop has left, in the same memory."""
        return self._slot(self.within(slot))

    def set(self, slot: Value, following: Value) -> None:
        if following is not slot:
            self._next[slot] = advance(slot, following)

    def collect(self, row: Value, index: Value, room: int) -> Value:
        """A slot with room for so many rows, in which each turn puts one."""
        slot = self.reserve((room, *row.shape), row.dtype)
        self._next[slot] = overwrite(slot, ops.reshape(row, shape=(1, *row.shape)), index, axis=0)
        return slot

    def close(self, *, endless: bool) -> Callable[..., Value]:
        """The function that gives what a slot holds at the end, by new sizes for those that were carried."""
        whole = turn(*self._next.values(), loop=self.number, endless=endless)

        def final(slot: Value, sizes: Mapping[str, int] | None = None) -> Value:
            return leave(self._next[slot], whole, shape=resolve(slot.shape, sizes or {}))

        return final

    def _carried(self, slot: Value, size: int = 0) -> Value:
        return self._slot(carried(slot, loop=self.number, size=size))

    def _slot(self, value: Value) -> Value:
        return self._next.setdefault(value, value)
