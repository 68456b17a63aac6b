"""Packed weights that the programs of one model have in common."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from .. import ir
from ..dtypes import Array, aligned_empty
from ..graph.compute import Stage, Table
from ..graph.values import CONSTANT, Value, topological
from ..runtime.program import Program
from .planning import Weight


class WeightPool:
    """Packs each weight once, and holds it once, for as long as some program uses it."""

    def __init__(self) -> None:
        self._by_recipe: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
        self._by_content: WeakValueDictionary[bytes, Array] = WeakValueDictionary()

    def pack(self, weights: Sequence[Weight]) -> tuple[Array, ...]:
        return tuple(map(self._packed, weights))

    def adopt(self, program: Program) -> Program:
        """A program that was packed elsewhere, using the pool's copies of its weights."""
        constants = []
        for constant in program.constants:
            memory = aligned_empty(constant.size)
            memory[...] = constant
            constants.append(self._by_content.setdefault(_content(memory), memory))
        return replace(program, constants=tuple(constants))

    def _packed(self, weight: Weight) -> Array:
        recipe = _recipe(weight.buffer, dict(weight.sources))
        if (memory := self._by_recipe.get(recipe)) is None:
            weight.write(memory := aligned_empty(weight.buffer.nbytes))
            memory = self._by_content.setdefault(_content(memory), memory)
            self._by_recipe[recipe] = memory
        return memory


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _content(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _derivation(value: Value) -> bytes:
    """Equal for constants that are computed alike from equal data."""
    hashes: dict[Value, bytes] = {}
    for x in topological([value]):
        made = _content(x.array()) if x.op is CONSTANT else [hashes[y] for y in x.inputs]
        hashes[x] = _hash(x.op.name, x.attrs, x.shape, x.dtype, made)
    return hashes[value]


def _recipe(buffer: ir.Buffer, sources: dict[ir.Buffer, Value]) -> bytes:
    """Equal for buffers that are filled alike from equal constants."""
    if not isinstance(buffer, Stage):
        data = _content(buffer.data) if isinstance(buffer, Table) else _derivation(sources[buffer])
        return _hash(buffer.dtype, data)
    definition = buffer.definition
    index, element = definition.formula
    reads = {read: _recipe(read, sources) for read in definition.reads}
    numbers = {x: n for n, x in enumerate(dict.fromkeys([*index, *ir.walk(element)]))}
    nodes = [
        (
            type(x).__name__,
            x.dtype,
            [numbers[arg] for arg in x.args],
            [getattr(x, name, None) for name in ("op", "value", "factors", "offset")],
            reads[x.buffer] if isinstance(x, ir.Load) else None,
        )
        for x in numbers
    ]
    return _hash(buffer.shape, buffer.dtype, definition.reduction, numbers[element], nodes)
