"""Packed weights that programs have in common."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_128_digest

from .. import ir
from ..dtypes import Array
from ..graph.compute import Stage, Table
from ..graph.values import CONSTANT, Value, topological
from ..runtime.constants import copied
from ..runtime.program import Program
from .planning import Weight, pack_weights


class WeightPool:
    """Packs each weight once, and holds it once, for as long as some program uses it."""

    def __init__(self) -> None:
        self._by_recipe: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
        self._by_content: WeakValueDictionary[bytes, Array] = WeakValueDictionary()

    def pack(self, weights: Sequence[Weight]) -> tuple[Array, ...]:
        recipes = [_recipe(weight.buffer, dict(weight.sources)) for weight in weights]
        found = {recipe: x for recipe in recipes if (x := self._by_recipe.get(recipe)) is not None}
        missing = {recipe: x for recipe, x in zip(recipes, weights, strict=True) if recipe not in found}
        found |= zip(missing, self._shared(pack_weights(list(missing.values()))), strict=True)
        self._by_recipe.update(found)
        return tuple(found[recipe] for recipe in recipes)

    def adopt(self, program: Program) -> Program:
        """A program that was packed elsewhere, using the pool's copies of its weights."""
        return replace(program, constants=self._shared(program.constants))

    def _shared(self, block: Sequence[Array]) -> tuple[Array, ...]:
        """The pool's copy of each constant. The new ones stay side by side, which suits prefetching."""
        names = [xxh3_128_digest(constant.data) for constant in block]
        held = [self._by_content.get(name) for name in names]
        known = {n: x for n, x in enumerate(held) if x is not None and np.array_equal(x, block[n])}
        new = {n: constant for n, constant in enumerate(block) if n not in known}
        if 8 * sum(x.size for x in known.values()) > sum(x.size for x in new.values()):
            new = dict(zip(new, copied(list(new.values())), strict=True))  # which frees the rest of the block
        self._by_content.update({names[n]: constant for n, constant in new.items()})
        return tuple(constant for _, constant in sorted((known | new).items()))


POOL = WeightPool()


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
