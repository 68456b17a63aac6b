"""The ways for a block to multiply two tiles in shared memory: by FMA, `mma` and `wgmma`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from core_compiler import DType, ir
from core_compiler.ir import Buffer, Builder, Expr

from . import tensorcores as tc
from .epilogue import Part
from .intrinsics import shuffle_xor, uniform
from .tiles import Layout, Swizzled, Transposed, pointer
from .tiling import Tiling


class Stage(NamedTuple):
    """Where one step's tile is."""

    memory: Buffer
    start: Expr


class Multiplier(ABC):
    """One thread's share of the product. `left` and `right` are how it wants the tiles laid out."""

    left: Layout
    right: Layout
    lag = 0
    """How many earlier steps may still be reading their tiles when a step ends."""

    def __init__(
        self, k: Builder, thread: Expr, tiling: Tiling, dtypes: tuple[DType, DType], run: int
    ) -> None:
        """`run` is how many neighbouring columns a thread should end up with."""
        self.k, self.tiling, self.dtypes, self.lane = k, tiling, dtypes, thread % 32
        self.rows, self.columns = tiling.warp_rows, tiling.warp_columns
        warps = (tiling.slices, tiling.columns // self.columns, tiling.rows // self.rows)
        self.slice, across, self.down = ir.unravel(self.warp(thread), warps)
        self.row, self.column = self.down * self.rows, across * self.columns
        self.depth = tiling.depth // tiling.slices
        self.run = math.gcd(run, self.columns // 4)
        self.zero = ir.const(0, dtypes[0].accumulator)
        self.prepare()

    def warp(self, thread: Expr) -> Expr:
        return thread // 32

    @abstractmethod
    def prepare(self) -> None:
        """Chooses the layouts and clears the sums."""

    @abstractmethod
    def operand(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The depth and the result's column that belong at a place in the right tile."""

    @abstractmethod
    def step(self, left: Stage, right: Stage, refill: Callable[[], None]) -> None:
        """Adds the tiles' product to the sums, and calls `refill` where that costs least."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last step."""

    @abstractmethod
    def parts(self) -> list[Part]: ...


class Fma(Multiplier):
    """Each thread has a register tile, and reads four steps of depth from each of its rows at once."""

    together = 1
    """How many of a thread's rows are neighbours."""
    unrolled = 512
    """Multiply-adds in the innermost loop."""

    def prepare(self) -> None:
        t, lane = self.tiling, self.lane
        self.left = Layout(t.rows, t.depth, self.dtypes[0], padding=4)
        self.right = Layout(t.depth, t.columns, self.dtypes[1])
        across = 8 if self.columns % 32 == 0 and self.columns >= self.rows else 4
        # Lanes go in squares of four, which lets a 16-byte load serve half a warp at once.
        row = self.row + (lane % 2 + lane // (2 * across) * 2) * self.together
        column = self.column + lane // 2 % across * 4
        starts = range(0, self.rows, 32 // across * self.together)
        self.own_rows = [row + i + n for i in starts for n in range(self.together)]
        self.own_columns = [column + j for j in range(0, self.columns, 4 * across)]
        self.sums = [[self.k.register(self.zero, 4) for _ in self.own_columns] for _ in self.own_rows]

    def operand(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return row, column

    def read(self, stage: Stage, offset: Expr) -> Expr:
        return self.k.let(stage.memory.flat(stage.start + offset + ir.lane(4)))

    def factors(self, left: Stage, depth: Expr) -> Iterator[list[Expr]]:
        """For each of four steps of depth, the value in each of the thread's rows."""
        quads = [self.read(left, self.left.offset(row, depth)) for row in self.own_rows]
        return ([ir.lanes_of(quad, r) for quad in quads] for r in range(4))

    def step(self, left: Stage, right: Stage, refill: Callable[[], None]) -> None:
        k, quads = self.k, self.depth // 4
        refill()
        inner = math.gcd(quads, max(self.unrolled * 8 // (self.rows * self.columns), 1))
        for outer in k.range(quads // inner):
            for quad in k.range(inner, unroll=True):
                depth = self.slice * self.depth + (outer * inner + quad) * 4
                for r, a in enumerate(self.factors(left, depth)):
                    b = [self.read(right, self.right.offset(depth + r, j)) for j in self.own_columns]
                    for x, sums in zip(a, self.sums, strict=True):
                        for y, total in zip(b, sums, strict=True):
                            k.set(total, ir.fma(x, y, total))

    def parts(self) -> list[Part]:
        return [
            Part(row, column, total)
            for row, sums in zip(self.own_rows, self.sums, strict=True)
            for column, total in zip(self.own_columns, sums, strict=True)
        ]


class Outer(Fma):
    """The left tile is transposed as it is copied, so each step of depth is an outer product.

    That takes four times the copies, but fewer registers, in banks that clash less.
    """

    together = 4
    unrolled = 1024

    def prepare(self) -> None:
        super().prepare()
        self.left = Transposed(self.tiling.rows, self.tiling.depth, self.dtypes[0], padding=4)

    def factors(self, left: Stage, depth: Expr) -> Iterator[list[Expr]]:
        for r in range(4):
            quads = [self.read(left, self.left.offset(row, depth + r)) for row in self.own_rows[::4]]
            yield [ir.lanes_of(quad, n) for quad in quads for n in range(4)]


class _TensorCores(Multiplier):
    """The right tile's columns are shuffled so that each thread's sums are runs of neighbours."""

    left: Swizzled
    right: Swizzled

    def prepare(self) -> None:
        t = self.tiling
        self.left = Swizzled(t.rows, t.depth, self.dtypes[0])
        self.right = Swizzled(t.columns, t.depth, self.dtypes[1])
        self.stride = tc.DEPTH_BYTES // self.dtypes[0].size

    def operand(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        group, block, lane, pair = ir.unravel(row, (0, self.run // 2, 4, 2))
        return column, (group * 4 + lane) * self.run + block * 2 + pair

    def depths(self) -> list[Expr]:
        return [self.slice * self.depth + r for r in range(0, self.depth, self.stride)]

    def runs(self, row: Expr, sums: list[ir.Register]) -> list[Part]:
        """The parts in the sums of 16 rows."""
        return [
            Part(
                row + self.lane // 4 + 8 * half,
                self.column + 4 * at + self.lane % 4 * self.run,
                ir.join([self._pair(sums, 2 * (at + n) + 2 * half) for n in range(0, self.run, 2)]),
            )
            for half in range(2)
            for at in range(0, self.columns // 4, self.run)
        ]

    @staticmethod
    def _pair(sums: list[ir.Register], position: int) -> Expr:
        return ir.lanes_of(sums[position // sums[0].lanes], position % sums[0].lanes, 2)


class Mma(_TensorCores):
    def prepare(self) -> None:
        super().prepare()
        self.sums = [
            [self.k.register(self.zero, 4) for _ in range(self.columns // 8)] for _ in range(self.rows // 16)
        ]

    def step(self, left: Stage, right: Stage, refill: Callable[[], None]) -> None:
        k, lane, chunk = self.k, self.lane, self.left.lanes
        refill()

        def read(stage: Stage, offset: Expr) -> Expr:
            load = tc.load_matrices(stage.memory.dtype)
            return k.call(load, pointer(stage.memory, stage.start + offset))

        for depth in self.depths():
            a = [
                read(left, self.left.offset(self.row + i + lane % 16, depth + lane // 16 * chunk))
                for i in range(0, self.rows, 16)
            ]
            for j in range(0, self.columns, 16):
                column = self.column + j + lane % 8 + lane // 16 * 8
                b = read(right, self.right.offset(column, depth + lane // 8 % 2 * chunk))
                for x, sums in zip(a, self.sums, strict=True):
                    for half, total in enumerate(sums[j // 8 : j // 8 + 2]):
                        y = ir.lanes_of(b, 2 * half, 2)
                        k.set(total, k.call(tc.mma(*self.dtypes), total, x, y))

    def parts(self) -> list[Part]:
        return [p for i, sums in enumerate(self.sums) for p in self.runs(self.row + 16 * i, sums)]


def warpgroup(k: Builder, thread: Expr) -> Expr:
    """The number of a thread's four warps, in a form that the compiler knows them to agree on."""
    group = thread // 128
    if not group.hi:
        return group
    return ir.clamp(k.call(uniform, group.cast(DType.INT32)), 0, group.hi).cast(DType.INDEX)


class Wgmma(_TensorCores):
    """Four warps multiply straight from shared memory, while their threads fetch the next tiles."""

    panel = 0
    """The bytes in a panel of the right tile, if its rows are steps of depth."""

    def prepare(self) -> None:
        super().prepare()
        self.lag = int(self.tiling.stages > 3)
        self.sums = [self.k.register(self.zero, self.columns // 2) for _ in range(self.rows // 16)]
        self.row = self.down // 4 * 4 * self.rows

    def warp(self, thread: Expr) -> Expr:
        return warpgroup(self.k, thread) * 4 + thread // 32 % 4

    def step(self, left: Stage, right: Stage, refill: Callable[[], None]) -> None:
        k, product = self.k, tc.wgmma(*self.dtypes, self.columns, self.left.span, panel=self.panel)
        first = self.slice * self.depth
        a = pointer(left.memory, left.start + self.left.panel(self.row, first))
        b = pointer(right.memory, right.start + self.right.panel(self.column, first))

        def offset(layout: Swizzled, row: Expr | int, depth: Expr) -> Expr:
            elements = layout.panel(ir.as_expr(row), depth) + depth % layout.width
            return ((elements - layout.panel(ir.as_expr(0), first)) * layout.dtype.size).cast("int32")

        k.call(tc.begin_products)
        for depth in self.depths():
            to = offset(self.right, depth, first) if self.panel else offset(self.right, 0, depth)
            for i, total in enumerate(self.sums):
                k.set(total, k.call(product, total, a, offset(self.left, 64 * i, depth), b, to))
        k.call(tc.commit_products)
        refill()
        k.call(tc.await_products(self.lag))

    def finish(self) -> None:
        self.k.call(tc.await_products(0))
        for total in self.sums:
            self.k.set(total, self.k.call(tc.settle(total.dtype, total.lanes), total))

    def parts(self) -> list[Part]:
        row = self.row + self.down % 4 * 16
        return [p for i, total in enumerate(self.sums) for p in self.runs(row + 64 * i, [total])]

    def result(self, part: Part) -> Expr:
        """The sums that belong at a part's place."""
        return part.value


class WgmmaAsStored(Wgmma):
    """For a right operand that is copied as it lies in memory, so that its columns are not shuffled."""

    def __init__(
        self, k: Builder, thread: Expr, tiling: Tiling, dtypes: tuple[DType, DType], run: int, deep: bool
    ) -> None:
        """If it is `deep`, the right operand's rows are steps of depth."""
        super().__init__(k, thread, tiling, dtypes, run)
        if deep:
            self.right = Swizzled(tiling.depth, tiling.columns, dtypes[1])
            self.panel = tiling.depth * self.right.span

    def runs(self, row: Expr, sums: list[ir.Register]) -> list[Part]:
        return unshuffled(self.lane, row, sums[0], traded=self.run > 4 and self.dtypes[0].is_float)

    def result(self, part: Part) -> Expr:
        return traded(self.k, self.lane, part.value)


def unshuffled(lane: Expr, row: Expr, sums: Expr, traded: bool) -> list[Part]:
    """The parts in a warp's sums, as they come: pairs, or two pairs of which one is to be `traded`."""
    blocks, column = (2, lane % 2 * 8 + lane // 2 % 2 * 4) if traded else (1, lane % 4 * 2)
    return [
        Part(
            row + lane // 4 + 8 * half,
            8 * block + column,
            ir.join([ir.lanes_of(sums, 4 * (block + n) + 2 * half, 2) for n in range(blocks)]),
        )
        for block in range(0, sums.lanes // 4, blocks)
        for half in range(2)
    ]


def traded(k: Builder, lane: Expr, value: Expr) -> Expr:
    """Two lanes swap a pair to have four neighbours each, so that a row of halves fills a sector."""
    if value.lanes < 4:
        return value
    even, low, high = (lane % 2).eq(0), ir.lanes_of(value, 0, 2), ir.lanes_of(value, 2, 2)
    given = k.let(ir.where(even, high, low))
    taken = ir.join([k.call(shuffle_xor, ir.lanes_of(given, n), 1) for n in range(2)])
    return ir.join([ir.where(even, low, taken), ir.where(even, taken, high)])


MULTIPLIERS: dict[str, type[Multiplier]] = {"fma": Fma, "outer": Outer, "mma": Mma, "wgmma": Wgmma}
