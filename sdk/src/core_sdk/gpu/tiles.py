"""Tiles of an operand in shared memory, which a block's threads fetch and then multiply together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from core_compiler import ceil_div, ir
from core_compiler.ir import Expr

LANES = 4
"""Elements that a thread moves at once: 16 bytes of float32."""


def is_contiguous(value: Expr) -> bool:
    """Whether a vector is read from memory in whole runs."""
    loads = (x for x in ir.walk(value) if isinstance(x, ir.Load) and x.lanes > 1)
    return all((split := ir.lane_stride(x.index)) and split[1] in (0, 1) for x in loads)


def zero_unless(condition: Expr, value: Expr) -> Expr:
    """Like `ir.guard`, but nothing has to wait for a load's result in order to discard it."""
    masked = ir.masked(condition, value)
    return masked if isinstance(masked, ir.Load) else ir.where(condition, masked, 0)


@dataclass(frozen=True)
class Matrix:
    """An operand, with zeros past its edges."""

    rows: int
    columns: int
    element: Callable[[Expr, Expr], Expr]

    @cached_property
    def is_row_major(self) -> bool:
        row, group = ir.counters((self.rows, ceil_div(self.columns, LANES)))
        return is_contiguous(self.element(row, group * LANES + ir.lane(LANES)))

    def vector(self, row: Expr, column: Expr) -> Expr:
        """`LANES` elements of a row."""

        def read(at: Expr) -> Expr:
            return zero_unless((row < self.rows) & (at < self.columns), self.element(row, at))

        if self.is_row_major and self.columns % LANES == 0:
            return ir.splat(read(column + ir.lane(LANES)), LANES)
        return ir.join([read(column + n) for n in range(LANES)])


@dataclass(frozen=True)
class Tile:
    """A matrix at `start` in flat shared memory. Its rows are padded, so that their banks differ."""

    memory: ir.Buffer
    start: Expr | int
    rows: int
    columns: int

    @staticmethod
    def size(rows: int, columns: int) -> int:
        return rows * (columns + LANES)

    def offset(self, row: Expr | int, column: Expr | int) -> Expr:
        return ir.as_expr(self.start + row * (self.columns + LANES) + column)

    def vector(self, row: Expr | int, column: Expr | int) -> Expr:
        return self.memory.flat(self.offset(row, column) + ir.lane(LANES))

    def store(self, k: ir.Builder, row: Expr, column: Expr, value: Expr, mask: Expr | None = None) -> None:
        offset = self.offset(row, column) + ir.lane(value.lanes)
        k.store_flat(self.memory, offset, value.cast(self.memory.dtype), mask)


class Fetch:
    """A tile on its way to shared memory. It waits in registers, so that other work hides the wait."""

    def __init__(
        self, k: ir.Builder, matrix: Matrix, shape: tuple[int, int], thread: Expr, threads: int
    ) -> None:
        self.k, self.matrix = k, matrix
        rows, groups = shape[0], shape[1] // LANES
        self.places = []
        for first in range(0, rows * groups, threads):
            position = first + thread
            # Neighbouring threads read neighbouring memory.
            if matrix.is_row_major:
                row, group = ir.unravel(position, (rows, groups))
            else:
                group, row = ir.unravel(position, (groups, rows))
            self.places.append((row, group * LANES, position < rows * groups))
        self.registers: list[ir.Register] = []

    def begin(self, row: Expr | int, column: Expr | int) -> None:
        """Starts to read the tile whose first element is here. The first call declares registers."""
        values = [ir.masked(wanted, self.matrix.vector(row + i, column + j)) for i, j, wanted in self.places]
        if not self.registers:
            self.registers = [self.k.register(value) for value in values]
            return
        for register, value in zip(self.registers, values, strict=True):
            self.k.set(register, value)

    def finish(self, tile: Tile) -> None:
        for register, (i, j, wanted) in zip(self.registers, self.places, strict=True):
            tile.store(self.k, i, j, register, wanted)


def multiply(
    k: ir.Builder,
    totals: Sequence[Sequence[ir.Register]],
    left: Tile,
    right: Tile,
    rows: Sequence[Expr],
    columns: Sequence[Expr],
    depth: Expr,
) -> None:
    """Adds `LANES` terms, from `depth`, to the vector `totals[i][j]` at `rows[i]` and `columns[j]`."""
    lefts = [k.let(left.vector(row, depth)) for row in rows]
    for n in range(LANES):
        rights = [k.let(right.vector(depth + n, column)) for column in columns]
        for a, line in zip(lefts, totals, strict=True):
            for b, total in zip(rights, line, strict=True):
                k.set(total, ir.fma(ir.lanes_of(a, n), b, total))
