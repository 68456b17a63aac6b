"""A product's operands, made ready for register tiles: the left unmasked, the right in panels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Expr, Index, Tensor

from ..algebra.contraction import Contraction
from .tile import Dot, Tile, prefetch_share
from .vectors import stage

_UNROLLED = 4
"""An innermost sum of at most this many steps is unrolled."""


@dataclass(frozen=True)
class Operands:
    """A contraction whose innermost sum needs no mask of its own, once `copy`, if any, has been made."""

    contraction: Contraction
    dot: Dot
    copy: cc.Compute | None

    @classmethod
    def of(cls, target: cc.Target, left: Tensor, right: Tensor, **attrs: Any) -> Operands:
        """A convolution, given its attributes, or else a matmul."""
        dot = Dot.of(target, left.dtype, right.dtype)
        groups = attrs.get("groups", 1)
        pads = [(0, 0)] * left.rank
        strides = cc.strides_of(left) or tuple(range(left.rank, 0, -1))
        if attrs and not (strides[-1] == 1 and _can_mask(target.machine, left, right, attrs.get("fill", 0))):
            pads[1:-1] = attrs["window"].pads
            attrs["window"] = replace(attrs["window"], pads=((0, 0),) * (left.rank - 2))
        if groups > 1 and right.shape[-2] % dot.group:
            dot = Dot.plain(target.machine, dot.total)
        if spare := -right.shape[-2] % dot.group:
            pads[-1] = (0, spare)
            right = _padded(right, [(0, spare * (axis == right.rank - 2)) for axis in range(right.rank)], 0)

        copy = None
        if any(map(any, pads)) or (dot.group > 1 and strides[-1] != 1):
            # The copy keeps the source's order of axes, unless a dot needs channels side by side.
            order = sorted(range(left.rank), key=lambda axis: -strides[axis] * (dot.group == 1))
            padded = _padded(left, pads, attrs.get("fill", 0))
            copy = _formula(ops.transpose, padded, axes=order)
            left = _formula(ops.transpose, copy.stage.live, axes=[order.index(a) for a in range(left.rank)])
        whole = Contraction.conv(left, right, **attrs) if attrs else Contraction.matmul(left, right)
        return cls(_merged(whole), dot, copy)

    @property
    def vectors(self) -> int:
        return ceil_div(self.contraction.columns, self.dot.lanes)

    @property
    def steps(self) -> int:
        """The steps of the innermost sum."""
        return self.contraction.depth[-1] // self.dot.group


def _can_mask(machine: cc.Machine, image: Tensor, weights: Tensor, fill: float) -> bool:
    """Whether testing for the padding at each tap costs less than a padded copy of the image."""
    run = weights.shape[-2] * image.dtype.size
    return "hoists_masks" in machine.features and fill == 0 and run >= 64 and run % 4 == 0


def _formula(op: cc.Op, *operands: Tensor, **attrs: object) -> cc.Compute:
    definition = op.define(*operands, **attrs)
    assert isinstance(definition, cc.Compute)
    return definition


def _padded(x: Tensor, pads: list[tuple[int, int]], fill: float) -> Tensor:
    return _formula(ops.pad, x, cc.Compute((), lambda: ir.const(fill, x.dtype)), pads=pads)


def _merged(c: Contraction) -> Contraction:
    """Joins the innermost factors of the depth for as long as that takes no division."""
    while len(c.depth) > 1 and not cc.is_free(*c.depth):
        merged = c.refactored((*c.depth[:-2], c.depth[-2] * c.depth[-1]))
        r = ir.counters(merged.depth)
        element = merged.left(ir.as_expr(0), ir.as_expr(0), r)
        if (
            not isinstance(element, ir.Load)
            or element.mask is not None
            or not ir.terms_of(element.index)[0].keys() <= set(r)
        ):
            break
        c = merged
    return c


class Panels:
    """The right operand, packed in the order in which tiles of `vectors` vectors read it.

    A panel is one tile wide, and is cut along the sum into `chunks`. Making this writes the kernels
    for whatever must be copied at run time, so do that outside any loop.
    """

    def __init__(
        self, k: ir.Builder, machine: cc.Machine, operands: Operands, vectors: int, chunks: int = 1
    ) -> None:
        self.k, self.contraction, self.dot, self.chunks = k, operands.contraction, operands.dot, chunks
        self.width, self.steps = vectors * self.dot.lanes, operands.steps // chunks
        self.count = ceil_div(self.contraction.columns, self.width)
        self.walk = (*self.contraction.depth[:-1], self.steps)
        if operands.copy:
            stage(k, machine, operands.copy)
        shape = (self.contraction.batch, self.count, chunks, *self.walk, self.width, self.dot.group)
        self.packed = stage(k, machine, cc.Compute(shape, self._element))

    def _element(self, batch: Expr, panel: Expr, chunk: Expr, *rest: Expr) -> Expr:
        *taps, step, column, part = rest
        r, n = (chunk * self.steps + step) * self.dot.group + part, panel * self.width + column
        return ir.guard(n < self.contraction.columns, self.contraction.right(batch, (*taps, r), n))

    def accumulate(
        self, tile: Tile, batch: Expr, m: Expr, n: Expr, chunk: Expr, turn: tuple[Expr, int] | None = None
    ) -> None:
        """Adds one chunk of the sum to the tile whose corner is (m, n).

        If this is turn i of the j that pass over the chunk, it prefetches that share of the next.
        """
        k, dot, steps = self.k, self.dot, math.prod(walk := cc.bounds(self.walk))
        stride, lanes = self.width * dot.group, dot.lanes * dot.group
        start = ir.ravel((batch, n // self.width, chunk), self.packed.shape[:3]) * (steps * stride)
        for *taps, step in self._sum_loops():
            position = ir.ravel((*taps, step), walk)
            r = (*taps, (chunk * self.steps + step) * dot.group + ir.lane(dot.group))
            here = start + position * stride + ir.lane(lanes)
            tile.multiply(
                lambda i: self.contraction.left(batch, m + i, r), lambda j: self.packed.flat(here + j * lanes)
            )
            if turn and self.packed.scope == "constant":
                prefetch_share(k, self.packed, start, steps, stride, *turn, position)

    def _sum_loops(self) -> Iterator[Index]:
        if cc.is_free(self.steps) or self.steps > _UNROLLED:
            yield from self.k.nest(*self.walk)
        else:
            for taps in self.k.nest(*self.walk[:-1]):
                yield from (ir.as_index((*taps, step)) for step in range(self.steps))

    def results(self, tile: Tile, m: Expr, n: Expr, columns: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """(row, columns, totals) for each vector of a tile, less the lanes beyond its `columns`."""
        for i, j, total in tile:
            live = min(self.dot.lanes, columns - j * self.dot.lanes)
            yield m + i, n + j * self.dot.lanes + ir.lane(live), ir.lanes_of(total, 0, live)
