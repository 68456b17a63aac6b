"""The register tile: the inner loop of every product on a CPU, whatever its vectors are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Expr

BYTES_PER_CYCLE = 7
"""What one core can count on from main memory."""

_LINE = 64


def dot_intrinsic(
    key: str,
    left: str,
    right: str,
    lanes: int,
    *,
    emit: Mapping[str, str],
    declare: Mapping[str, str] | None = None,
    features: Iterable[str] = (),
) -> ir.Intrinsic:
    """Describes an instruction that the tile will use for operands of these types.

    It takes `lanes` 32-bit totals, 32 bits of left elements, and 32 bits of right elements for each
    lane. To each total it adds the products of the left elements with that lane's right ones.
    """
    total, group = DType(left).accumulator, 4 // DType(left).size

    def meaning(totals: cc.Array, a: cc.Array, b: cc.Array) -> cc.Array:
        products = b.reshape(lanes, group).astype(total.numpy) * a.astype(total.numpy)
        return totals + products.sum(axis=1, dtype=total.numpy)  # type: ignore[no-any-return]

    params = (f"{total}x{lanes}", f"{left}x{group}", f"{right}x{lanes * group}")
    return ir.Intrinsic(
        f"dot.{left}.{right}", key, params, params[0], emit, meaning, declare or {}, frozenset(features)
    )


@dataclass(frozen=True)
class Dot:
    """One step of a product: each of `lanes` totals gains `group` consecutive terms of its sum."""

    total: DType
    lanes: int
    group: int = 1
    intrinsic: ir.Intrinsic | None = None

    @classmethod
    def of(cls, target: cc.Target, left: DType, right: DType) -> Dot:
        """The target's dot instruction for these types, or else a multiply-add."""
        if intrinsic := target.intrinsics.get(f"dot.{left}.{right}"):
            total, lanes = ir.parse_type(intrinsic.params[0])
            return cls(total, lanes, 4 // left.size, intrinsic)
        return cls.plain(target.machine, left.accumulator)

    @classmethod
    def plain(cls, machine: cc.Machine, total: DType) -> Dot:
        return cls(total, max(machine.vector_bytes // total.size, 1))

    def __call__(self, k: ir.Builder, total: Expr, left: Expr, right: Expr) -> Expr:
        if self.intrinsic:
            return k.call(self.intrinsic, total, left, right)
        return ir.fma(left.cast(self.total), right.cast(self.total), total)


class Tile:
    """`rows` x `vectors` of totals, held in registers. They start at zero."""

    def __init__(self, k: ir.Builder, dot: Dot, rows: int, vectors: int) -> None:
        self.k, self.dot = k, dot
        zero = ir.const(0, dot.total)
        self.totals = [[k.register(zero, dot.lanes) for _ in range(vectors)] for _ in range(rows)]

    def __iter__(self) -> Iterator[tuple[int, int, ir.Register]]:
        """(row, vector, total)"""
        return ((i, j, total) for i, row in enumerate(self.totals) for j, total in enumerate(row))

    def load(self, total: Callable[[int, int], Expr]) -> None:
        for i, j, register in self:
            self.k.set(register, total(i, j))

    def multiply(self, left: Callable[[int], Expr], right: Callable[[int], Expr]) -> None:
        """Adds the outer product of each row's `left` elements and each `right` vector."""
        k = self.k
        vectors = [k.let(right(j)) for j in range(len(self.totals[0]))]
        for i, row in enumerate(self.totals):
            elements = k.let(left(i))
            for total, vector in zip(row, vectors, strict=True):
                k.set(total, self.dot(k, total, elements, vector))


def prefetch_share(
    k: ir.Builder, packed: ir.Buffer, start: Expr, steps: int, stride: int, turn: Expr, turns: int, step: Expr
) -> None:
    """Prefetches the chunk after the one at `start`, a little at each step of each turn over it.

    A chunk is `steps` steps of `stride` elements. If `turns` is free, a step has prefetches enough for one.
    """
    count = ceil_div(ceil_div(stride, 1 if cc.is_free(turns) else turns), _LINE // packed.dtype.size)
    parts = cc.greatest(turns, 1) * count
    pace = (stride + parts - 1) // parts
    for n in range(count):
        k.prefetch(packed, start + steps * stride + ((turn * steps + step) * count + n) * pace)


def tile_shapes(machine: cc.Machine, rows: int, vectors: int) -> Sequence[tuple[int, int]]:
    """The tiles, no larger than the problem, whose totals and operands fit in the registers."""
    ahead = "loads_ahead" in machine.features  # then each row's left operand needs a register of its own
    return [
        (height, width)
        for width in range(1, min(vectors, 8) + 1)
        for height in range(1, min(rows, 14) + 1)
        if height * width + width + (height if ahead else 1) <= machine.registers
    ]


def step_cycles(rows: int, vectors: int) -> float:
    """The cycles for one step of a tile's sum, on a core like most.

    It starts two multiply-adds and two loads a cycle, each total waits four cycles for its last
    update, and a right vector comes from the second-level cache in about two and a half.
    """
    return max(rows * vectors / 2, (rows + vectors + 1) / 2, 4, vectors * 2.5) + 0.02 * (rows + vectors)


def cover_cycles(rows: int, vectors: int, shape: tuple[int, int]) -> float:
    """The cycles for one step of the sums of a whole problem, cut into tiles and their tails."""

    def cuts(extent: int, size: int) -> list[tuple[int, int]]:
        return [(extent // size, size), (extent % size > 0, extent % size)]

    return sum(m * n * step_cycles(i, j) for m, i in cuts(rows, shape[0]) for n, j in cuts(vectors, shape[1]))
