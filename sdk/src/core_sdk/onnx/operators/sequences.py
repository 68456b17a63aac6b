"""Sequences are Python lists of values, and an optional that is absent is None: neither costs a kernel."""

from typing import Any

import core_compiler as cc
from core_compiler import DType, Value

from .. import tensors as t
from ..scope import Call
from ..table import OPERATORS, operator
from .shapes import pieces

OPERATORS.update(
    Identity=lambda n, x: (x,),
    Optional=lambda n, x=None, type=None: (x,),
    OptionalHasElement=lambda n, x=None: cc.constant(x is not None),
    SequenceEmpty=lambda n, dtype=0: [],
    SequenceConstruct=lambda n, *items: list(items),
    SequenceLength=lambda n, items: cc.constant(len(items), DType.INT64),
)


@operator("OptionalGetElement")
def optional_element(n: Call, x: Any) -> Any:
    t.expect(x is not None, "the optional is empty")
    return x


def _position(n: Call, position: Value | int, length: int, spare: int = 0) -> int:
    place = n.number(position)
    t.expect(-length <= place < length + spare, f"there is no position {place} among {length}")
    return int(place + length if place < 0 else place)


@operator("SequenceAt")
def sequence_at(n: Call, items: list[Value], position: Value) -> Value:
    return items[_position(n, position, len(items))]


@operator("SequenceInsert")
def insert(n: Call, items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    place = _position(n, position or len(items), len(items), 1)
    return [*items[:place], item, *items[place:]]


@operator("SequenceErase")
def erase(n: Call, items: list[Value], position: Value | None = None) -> list[Value]:
    place = _position(n, position or -1, len(items))
    return items[:place] + items[place + 1 :]


@operator("ConcatFromSequence")
def concat_from_sequence(n: Call, items: list[Value], *, axis: int, new_axis: int) -> Value:
    return (t.stack if new_axis else t.concat)(items, axis)


@operator("SplitToSequence")
def split_to_sequence(
    n: Call, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> list[Value]:
    if split and split.rank:
        return pieces(n, x, axis, n.numbers(split))
    size, extent = n.number(split or 1), x.shape[axis]
    parts = pieces(n, x, axis, [min(size, extent - start) for start in range(0, extent, size)])
    return parts if split or keepdims else [t.squeeze(part, axis) for part in parts]
