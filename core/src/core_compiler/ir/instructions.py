"""Instructions that work on whole tiles of memory: DMA, a matrix unit, and a machine's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..dtypes import Array, Shape
from ..errors import ScheduleError
from .nodes import Address, Expr, IndexLike
from .statements import Stmt
from .tensors import Buffer


@dataclass(frozen=True, eq=False)
class View:
    """Elements of a buffer: `shape` of them from `start`, with `strides` counted in elements."""

    start: Address
    shape: Shape
    strides: Shape

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides) or min((1, *self.shape)) < 1 or min((0, *self.strides)) < 0:
            raise ScheduleError(f"`{self}` needs a positive size, and a stride of 0 or more, for each axis")

    @classmethod
    def of(cls, buffer: Buffer, corner: IndexLike | None = None, shape: Shape | None = None) -> View:
        """A box within a buffer, by default the whole of it."""
        strides = tuple(math.prod(buffer.shape[axis + 1 :]) for axis in range(buffer.rank))
        return cls(buffer.address(corner), buffer.shape if shape is None else shape, strides)

    @property
    def buffer(self) -> Buffer:
        return self.start.buffer

    @property
    def reach(self) -> int:
        """How far its last element lies from its first."""
        return sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def moved(self, offset: Expr | int) -> View:
        return replace(self, start=self.buffer.flat_address(self.start.index + offset))

    def __repr__(self) -> str:
        return f"{self.start}{list(self.shape)} by {list(self.strides)}"


@dataclass(frozen=True, eq=False)
class Instruction:
    """It writes its first view, and reads the others; one that `updates` reads the first as well.

    `meaning(*arrays, **settings)` is given the contents of each view, and returns the first one's.
    """

    name: str
    meaning: Callable[..., Array]
    updates: bool = False


@dataclass(eq=False)
class Issue(Stmt):
    """Runs an instruction. Its effect is complete for the statements after it."""

    instruction: Instruction
    views: tuple[View, ...]
    settings: Mapping[str, float] = field(default_factory=dict)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(view.start for view in self.views)

    def __str__(self) -> str:
        operands = [*map(repr, self.views), *(f"{name}={x}" for name, x in self.settings.items())]
        return f"{self.instruction.name}({', '.join(operands)})"


def _multiply(sums: Array, left: Array, right: Array) -> Array:
    loops = list(range(3, sums.ndim + 1))
    kept = [axis for axis, n in zip(loops, sums.shape, strict=False) if n > 1]
    wide: list[Any] = [left.astype(np.float64), [*loops, 0, 2], right.astype(np.float64), [*loops, 1, 2]]
    added = np.einsum(*wide, [*kept, 0, 1], optimize=True).reshape(sums.shape)
    return np.asarray(sums + (added.astype(np.int64) if sums.dtype.kind == "i" else added), sums.dtype)


COPY = Instruction("copy", lambda _, source: source)
"""(to, source), of one shape and type, within the limits of the machine's `Dma`."""

FILL = Instruction("fill", lambda to, value: np.full_like(to, value))
"""(to, value=), in a scratchpad."""

MULTIPLY = Instruction("multiply", _multiply, updates=True)
"""(sums, left, right): `sums[..., m, n] += left[..., m, k] * right[..., n, k]` on the `MatrixUnit`.

The leading axes repeat it, and broadcast. Where `sums` has size 1, every turn adds to the same tile.
"""
