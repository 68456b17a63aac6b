"""Tiles in shared memory: how they are laid out, and how a block fills them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Buffer, Builder, Expr

from .intrinsics import CHUNK, copy_async


@dataclass(frozen=True)
class Layout:
    """A row-major tile. `padding` elements after each row keep a column off one bank."""

    rows: int
    columns: int
    dtype: DType
    padding: int = 0

    @property
    def lanes(self) -> int:
        """How many neighbours in a row can be written at once: a chunk."""
        return CHUNK // self.dtype.size

    @property
    def size(self) -> int:
        return self.rows * (self.columns + self.padding)

    def offset(self, row: Expr, column: Expr) -> Expr:
        return row * (self.columns + self.padding) + column

    def index(self, offset: Expr) -> tuple[Expr, Expr]:
        """The row and column at an offset."""
        return offset // (self.columns + self.padding), offset % (self.columns + self.padding)


class Transposed(Layout):
    """A column-major tile of 4-byte elements, with the padding after each column."""

    @property
    def lanes(self) -> int:
        return 1

    @property
    def size(self) -> int:
        return self.columns * (self.rows + self.padding)

    def offset(self, row: Expr, column: Expr) -> Expr:
        return column * (self.rows + self.padding) + row

    def index(self, offset: Expr) -> tuple[Expr, Expr]:
        return offset % (self.rows + self.padding), offset // (self.rows + self.padding)


class Swizzled(Layout):
    """Panels of up to 128 bytes a row, in which each row has its chunks in another order.

    Any 8 neighbouring rows then have a given chunk in different banks. It is what wgmma expects.
    """

    @property
    def span(self) -> int:
        """The bytes in a row of a panel."""
        return math.gcd(self.columns * self.dtype.size, 128)

    @property
    def width(self) -> int:
        return self.span // self.dtype.size

    def panel(self, row: Expr, column: Expr) -> Expr:
        """Where a row starts in the panel that holds `column`."""
        return (column // self.width * self.rows + row) * self.width

    def _swizzle(self, row: Expr, column: Expr) -> Expr:
        turn = row // (128 // self.span) % (self.span // CHUNK)
        return (column % self.width // self.lanes ^ turn) * self.lanes + column % self.lanes

    def offset(self, row: Expr, column: Expr) -> Expr:
        return self.panel(row, column) + self._swizzle(row, column)

    def index(self, offset: Expr) -> tuple[Expr, Expr]:
        panel, row, column = ir.unravel(offset, (self.columns // self.width, self.rows, self.width))
        return row, panel * self.width + self._swizzle(row, column)


def only(condition: Expr, value: Expr) -> Expr:
    """`value`, or zero and no access. A load stays a load."""
    return ir.masked(condition, value) if isinstance(value, ir.Load) else ir.guard(condition, value)


def _is_copy(value: Expr) -> bool:
    """Whether a value is one aligned piece of memory, or else all zeros."""
    if not isinstance(value, ir.Load) or (value.mask is not None and value.mask.lanes > 1):
        return False
    if value.lanes == 1:
        return True
    split, nbytes = ir.lane_stride(value.index), value.lanes * value.dtype.size
    return bool(split and split[1] == 1 and ir.alignment(value.buffer, value.index) >= nbytes)


def start_of(load: ir.Load) -> Expr:
    """The position of a load's first lane."""
    return ir.rewrite(load.index, lambda x: ir.as_expr(0) if isinstance(x, ir.Lane) else x)


def pointer(buffer: Buffer, offset: Expr | int) -> ir.Address:
    return ir.Address(buffer, ir.as_expr(offset))


@dataclass(frozen=True)
class Team:
    """The threads of a block, as one of them sees it."""

    k: Builder
    thread: Expr
    size: int

    def fill(
        self, memory: Buffer, start: Expr | int, layout: Layout, element: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Writes `element(row, columns)` throughout a tile, by asynchronous copies if it can."""
        k = self.k

        def copies(lanes: int) -> bool:
            row, piece = ir.counters((layout.rows, layout.columns // lanes))
            value = element(row, piece * lanes + ir.lane(lanes))
            return value.lanes == lanes <= layout.lanes and _is_copy(value)

        widths = (nbytes // layout.dtype.size for nbytes in (CHUNK, 8, 4))
        lanes = next(filter(copies, widths), layout.lanes)
        per_row = layout.columns // lanes
        count = layout.rows * per_row
        turns = ceil_div(count, self.size)
        for turn in range(turns) if copies(lanes) else k.range(turns):
            number = turn * self.size + self.thread
            with k.when(number < count):
                row, column = number // per_row, number % per_row * lanes
                value = element(row, column + ir.lane(lanes))
                place = start + layout.offset(row, column)
                if isinstance(value, ir.Load) and value.lanes == lanes and _is_copy(value):
                    source = pointer(value.buffer, start_of(value))
                    present = True if value.mask is None else value.mask
                    k.call(copy_async(layout.dtype, lanes), pointer(memory, place), source, present)
                else:
                    k.store_flat(memory, place + ir.lane(lanes), value)
