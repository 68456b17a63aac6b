"""Which of attention's scores a bias hides, and which it leaves as they are.

The compiler surveys a constant bias, and four small kernels any other. A kernel then skips the blocks
of scores that are hidden, and loads the bias only for those that it does more to than hide some.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Builder, Expr, Index, Tensor
from core_sdk.gpu.reductions import fill_stages

_GAP = 6e4
"""A bias so far under its row's greatest hides a key. The least of any float type is, under 0."""
_WORTH = 1 << 17
"""The scores, for each multiprocessor, that repay a survey at run time."""
_BITS = 16
PLAIN, HIDING, BIASED = 0.0, 1.0, 2.0


class Block(NamedTuple):
    """Whether it only `hides` some scores, or `is_biased`; and which and how, for a thread's row and pair."""

    hides: Expr
    is_biased: Expr
    hidden: Callable[[int, int], Expr]
    biased: Callable[[int, int, Expr, float], Expr]
    """It takes the pair's scores and their scale too."""


def _without_repeats(x: Tensor) -> Tensor:
    """`x` with one element along each axis but the last on which it does not depend."""
    index = ir.counters(x.shape)
    used = set(ir.walk(x[index]))
    shape = [n if i in used else 1 for i, n in zip(index[:-1], x.shape, strict=False)]
    return cc.Compute((*shape, *x.shape[-1:]), lambda *i: x[i].cast(DType.FLOAT32))


class Mask:
    """A workload's bias, for tiles of `rows` queries that take steps of `keys` keys.

    Of each 8 keys, a thread has the pair that its place among four gives it.
    """

    def __init__(self, k: Builder, w: cc.Workload, rows: int, keys: int, runs: int) -> None:
        operands, self.queries = w.live.inputs, w.shape[-2]
        self.k, self.keys, self.length = k, keys, operands[1].shape[-2]
        self.steps, self.live_steps = ceil_div(cc.bound(self.length), keys), ceil_div(self.length, keys)
        self.bias = bias = _without_repeats(operands[3]) if operands[3:] else None
        self.is_surveyed = self.is_uneven = False
        """The second says whether one head's tiles may take different numbers of steps."""
        scores = math.prod(w.shape[:-1]) * cc.bound(self.length)
        if bias and self.steps > 1:
            if cc.is_constant(bias) or scores >= max(
                4 * cc.bound(bias.size), _WORTH * w.target.machine.cores
            ):
                self._survey((1, 1, *bias.shape)[:-1], rows)
                fill_stages(k, self.ends, w.target.machine, runs)

    def _survey(self, shape: cc.Shape, rows: int) -> None:
        (*leading, queries), rows, steps = shape, min(rows, cc.bound(shape[-1])), self.live_steps
        peaks = cc.Compute(shape, lambda *i: self._at(i), cc.Reduction("max", (self.length,)))
        words = (ceil_div(self.keys, 4 * _BITS), 4)

        def bit(*index: Expr) -> Expr:
            """A thread's word has a bit for each hidden score, and above those, for each biased one."""
            *row, step, word, member, n = index
            own = (word * _BITS + n) // 2 * 8 + member * 2 + n % 2
            key = step * self.keys + own
            bias = ir.masked(key < self.length, self._at((*row, key)))
            hidden = (key >= self.length) | (bias < peaks[row] - _GAP)
            found = ir.where(hidden, ir.const(1, DType.UINT32), bias.ne(0).cast(DType.UINT32) << _BITS)
            return ir.where(own < self.keys, found << n.cast(DType.UINT32), 0)

        def kind(*index: Expr) -> Expr:
            """A block's kind, and whether it shows anything."""
            *head, tile, step, shows, i, word, member = index
            bits = self.bits[
                (*head, ir.minimum(tile * rows + i, cc.greatest(queries - 1, 0)), step, word, member)
            ]
            count = ir.minimum(self.keys // 4 - word * _BITS, _BITS).cast(DType.UINT32)
            found = ir.where((bits >> _BITS).ne(0), BIASED, ir.where(bits.ne(0), HIDING, PLAIN))
            return ir.where(
                shows.eq(1), (bits + 1).ne(ir.const(1, DType.UINT32) << count).cast("float32"), found
            )

        def end(*index: Expr) -> Expr:
            *tile, last, step = index
            found = ir.where(last.eq(1), step + 1, self.steps - step)
            return ir.where(self.kinds[(*tile, step, 1)] > 0, found, 0).cast(DType.FLOAT32)

        tiles = (*leading, ceil_div(queries, rows))
        self.bits = cc.Compute((*shape, steps, *words), bit, cc.Reduction("sum", (_BITS,)))
        self.kinds = cc.Compute((*tiles, steps, 2), kind, cc.Reduction("max", (rows, *words)))
        self.ends = cc.Compute((*tiles, 2), end, cc.Reduction("max", (steps,)))
        self.is_surveyed, self.is_uneven = True, cc.bound(tiles[-1]) > 1

    def _at(self, index: Index) -> Expr:
        assert self.bias
        return self.bias[ops.broadcast_index(index, self.bias.shape)]

    def _read(self, table: Tensor, *index: Expr | int, when: Expr | bool = True) -> Expr:
        value = table[ops.broadcast_index(ir.as_index((0, 0, *index)), table.shape)]
        return self.k.let(ir.masked(ir.as_expr(when), value))

    def span(self, head: Index, tile: Expr) -> Index:
        """A tile's first step, and the one after its last. It has at least one."""
        if not self.is_surveyed:
            return ir.as_index((0, cc.greatest(self.live_steps, 1)))
        left, stop = (self._read(self.ends, *head, tile, n).cast(DType.INT32) for n in range(2))
        first, stop = (x.cast(DType.INDEX) for x in (self.steps - left, stop))
        return self.k.let(ir.clamp(first, 0, self.steps - 1)), self.k.let(ir.clamp(stop, 1, self.steps))

    def block(self, head: Index, tile: Expr, step: Expr, queries: Sequence[Expr], member: Expr) -> Block:
        """What a thread with some `queries` needs to know of a step."""
        first = step * self.keys + member * 2 + ir.lane(2)
        keys = [first + start for start in range(0, self.keys, 8)]
        rows = [(*head, ir.minimum(query, self.queries - 1)) for query in queries]

        def biased(row: int, pair: int, scores: Expr, scale: float) -> Expr:
            bias = self._at((*rows[row], keys[pair])) if self.bias else 0.0
            return ir.guard(keys[pair] < self.length, ir.fma(scores, scale, bias), -math.inf)

        if not self.is_surveyed:
            cut = ir.as_expr(False) if self.bias else (step + 1) * self.keys > self.length
            return Block(cut, ir.as_expr(bool(self.bias)), lambda _, pair: keys[pair] >= self.length, biased)
        kind = self._read(self.kinds, *head, tile, step, 0)
        words = [
            [
                self._read(self.bits, *row, step, n, member, when=kind.eq(HIDING))
                for n in range(self.bits.shape[-2])
            ]
            for row in rows
        ]

        def hidden(row: int, pair: int) -> Expr:
            word, bit = divmod(2 * pair, _BITS)
            return ir.join([(words[row][word] & 1 << bit + n).ne(0) for n in range(2)])

        return Block(kind.eq(HIDING), kind.eq(BIASED), hidden, biased)
