"""Which blocks of attention's scores a bias hides, and which it leaves as they are.

The compiler surveys a constant bias, and three small kernels any other.
"""

from __future__ import annotations

import math

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Builder, Expr, Index, Tensor
from core_sdk.gpu.reductions import fill_stages

_GAP = 6e4
"""A bias so far under its row's greatest hides a key. The least of any float type is, under 0."""


def _without_repeats(x: Tensor) -> Tensor:
    """`x` with one element along each axis but the last on which it does not depend."""
    index = ir.counters(x.shape)
    used = set(ir.walk(x[index]))
    shape = [n if i in used else 1 for i, n in zip(index[:-1], x.shape, strict=False)]
    return cc.Compute((*shape, *x.shape[-1:]), lambda *i: x[i].cast(DType.FLOAT32))


class Mask:
    """A workload's bias, for tiles of `rows` queries that take steps of `keys` keys."""

    def __init__(self, k: Builder, w: cc.Workload, rows: int, keys: int) -> None:
        self.k, self.keys, self.length = k, keys, w.inputs[1].shape[-2]
        self.steps, self.queries = ceil_div(self.length, keys), w.shape[-2]
        self.bias = _without_repeats(w.inputs[3]) if w.inputs[3:] else None
        self.shares: Tensor | None = None
        self.ends: cc.Compute | None = None
        if self.bias and self.steps > 1:
            if cc.is_constant(self.bias) or 4 * self.bias.size <= math.prod(w.shape[:-1]) * self.length:
                self._survey((1, 1, *self.bias.shape)[:-1], rows)
                assert self.ends
                fill_stages(k, self.ends, w.target.machine)

    def _survey(self, shape: cc.Shape, rows: int) -> None:
        """A block's `shares` add 0 for a hidden score, 1 for one with no bias, and a half for any other."""
        (*leading, queries), rows, steps = shape, min(rows, shape[-1]), self.steps
        peaks = cc.Compute(shape, lambda *i: self._at(i), cc.Reduction("max", (self.length,)))

        def share(*index: Expr) -> Expr:
            *head, tile, step, i, j = index
            row, key = (*head, ir.minimum(tile * rows + i, queries - 1)), step * self.keys + j
            bias = ir.masked(key < self.length, self._at((*row, key)))
            hidden = (key >= self.length) | (bias < peaks[row] - _GAP)
            return ir.where(hidden, 0.0, ir.where(bias.eq(0), 1.0, 0.5))

        def end(*index: Expr) -> Expr:
            *tile, last, step = index
            found = ir.where(last.eq(1), step + 1, steps - step)
            return ir.where(shares[(*tile, step)] > 0, found, 0).cast(DType.FLOAT32)

        tiles = (*leading, ceil_div(queries, rows))
        self.shares = shares = cc.Compute((*tiles, steps), share, cc.Reduction("sum", (rows, self.keys)))
        self.ends, self.whole = cc.Compute((*tiles, 2), end, cc.Reduction("max", (steps,))), rows * self.keys

    def _at(self, index: Index) -> Expr:
        assert self.bias
        return self.bias[ops.broadcast_index(index, self.bias.shape)]

    @staticmethod
    def _of(table: Tensor, head: Index, tile: Expr, last: Expr | int) -> Expr:
        return table[(*ops.broadcast_index((*ir.as_index((0, 0)), *head, tile), table.shape[:-1]), last)]

    @property
    def is_uneven(self) -> bool:
        """Whether one head's tiles may take different numbers of steps."""
        return self.ends is not None and self.ends.shape[-2] > 1

    def span(self, head: Index, tile: Expr) -> Index:
        """A tile's first step, and the one after its last. It has at least one."""
        if not self.ends:
            return ir.as_index((0, self.steps))
        left, stop = (self._of(self.ends, head, tile, n).cast(DType.INT32) for n in range(2))
        return self.k.assume(self.steps - left, 0, self.steps - 1), self.k.assume(stop, 1, self.steps)

    def is_plain(self, head: Index, tile: Expr, step: Expr) -> Expr:
        """Whether all of a step's keys exist, and have no bias."""
        if self.shares:
            return self.k.let(self._of(self.shares, head, tile, step)).eq(self.whole)
        return ir.as_expr(False) if self.bias else (step + 1) * self.keys <= self.length

    def applied(self, score: Expr, scale: float, head: Index, query: Expr, key: Expr) -> Expr:
        index = (*head, ir.minimum(query, self.queries - 1), key)
        bias = ir.masked(key < self.length, self._at(index)) if self.bias else 0.0
        return ir.where(key < self.length, ir.fma(score, scale, bias), -math.inf)
