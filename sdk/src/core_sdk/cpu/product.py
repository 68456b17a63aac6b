"""Matmul and convolution: register tiles over packed panels of the right operand.

A panel is as wide as a tile. It is packed in the order in which it is read, and cut along the sum
into chunks that stay in the second-level cache while a block of tiles passes over them. Meanwhile
the next chunk is prefetched, which after the last is the next kernel's weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product as combinations

import core_compiler as cc
from core_compiler import ir, ops
from core_compiler.ir import Expr, Index, Tensor

from ..contraction import Contraction, is_depthwise
from .tile import Dot, Tile, cover_cycles, prefetch_share, tile_shapes
from .vectors import balanced, stage

_UNROLLED = 4
"""An innermost sum of at most this many steps is unrolled."""


@dataclass(frozen=True)
class Problem:
    """A contraction whose left operand needs no mask, given that `copy`, if any, is made first."""

    contraction: Contraction
    dot: Dot
    copy: cc.Compute | None

    @classmethod
    def of(cls, w: cc.Workload) -> Problem:
        left, right = w.inputs
        dot, attrs = Dot.of(w.target, left.dtype, right.dtype), dict(w.attrs)
        groups = attrs.get("groups", 1)
        pads = [(0, 0)] * left.rank
        if w.op == "conv":
            pads[1:-1] = attrs["window"].pads
            attrs["window"] = replace(attrs["window"], pads=((0, 0),) * (left.rank - 2))
        if groups > 1 and right.shape[-2] % dot.group:
            dot = Dot.plain(w.target.machine, w.dtype)
        if spare := -right.shape[-2] % dot.group:
            pads[-1] = (0, spare)
            right = _padded(
                right, [(0, spare * (axis == right.rank - 2)) for axis in range(right.rank)], 0
            )

        copy = None
        strides = cc.strides_of(left) or tuple(range(left.rank, 0, -1))
        if any(map(any, pads)) or (dot.group > 1 and strides[-1] != 1):
            # The copy keeps the source's order of axes, unless a dot needs channels side by side.
            order = sorted(range(left.rank), key=lambda axis: -strides[axis] * (dot.group == 1))
            padded = _padded(left, pads, attrs.get("fill", 0))
            copy = _formula(ops.transpose, padded, axes=order)
            left = _formula(
                ops.transpose, copy.stage, axes=[order.index(a) for a in range(left.rank)]
            )
        whole = (
            Contraction.conv(left, right, **attrs)
            if w.op == "conv"
            else Contraction.matmul(left, right)
        )
        return cls(_merged(whole), dot, copy)

    @property
    def vectors(self) -> int:
        return -(-self.contraction.columns // self.dot.lanes)

    @property
    def steps(self) -> int:
        """The steps of the innermost sum."""
        return self.contraction.depth[-1] // self.dot.group


def _formula(op: cc.Op, *operands: Tensor, **attrs: object) -> cc.Compute:
    definition = op.define(*operands, **attrs)
    assert isinstance(definition, cc.Compute)
    return definition


def _padded(x: Tensor, pads: list[tuple[int, int]], fill: float) -> Tensor:
    return _formula(ops.pad, x, cc.Compute((), lambda: ir.const(fill, x.dtype)), pads=pads)


def _merged(c: Contraction) -> Contraction:
    """Joins the innermost factors of the depth for as long as that takes no division."""
    while len(c.depth) > 1:
        merged = c.refactored((*c.depth[:-2], c.depth[-2] * c.depth[-1]))
        r = ir.counters(merged.depth)
        element = merged.left(ir.as_expr(0), ir.as_expr(0), r)
        if not isinstance(element, ir.Load) or not ir.terms_of(element.index)[0].keys() <= set(r):
            break
        c = merged
    return c


def check(w: cc.Workload) -> str | None:
    if is_depthwise(w):
        return "each channel has one filter, so there is no panel to share"
    if w.op == "matmul" and w.shape[-1] < 4 and w.inputs[0].shape[-1] >= 32:
        return "so few columns would leave the lanes empty"
    return None


def space(w: cc.Workload) -> Iterator[cc.Config]:
    problem, machine = Problem.of(w), w.target.machine
    c, size = problem.contraction, w.inputs[1].dtype.size

    def cycles(shape: tuple[int, int]) -> float:
        # Rows that are not evenly spaced each need a pointer, of which few fit in registers.
        crowded = shape[0] > 8 and (
            w.op == "conv" and c.total_depth > c.depth[-1] and w.shape[-2] % shape[0]
        )
        return cover_cycles(c.rows, problem.vectors, shape) * (1.2 if crowded else 1)

    def loops(rows: int, vectors: int) -> Iterator[cc.Config]:
        tiles, panels = -(-c.rows // rows), c.batch * -(-problem.vectors // vectors)
        panel_bytes = c.total_depth * vectors * problem.dot.lanes * size
        cuts = [n for n in range(1, 65) if problem.steps % n == 0]
        enough = next((n for n in cuts if panel_bytes / n <= machine.l2_bytes / 4), 1)
        by_rows = c.rows * c.depth[-1] > c.columns * c.total_depth
        most = max(machine.l2_bytes // 2 // (rows * c.depth[-1] * size), 48 // rows)

        def finish_time(block: int) -> float:
            """In tiles. Each task costs a little more for bringing in its panel."""
            blocks = -(-tiles // block)
            rounds = -(-blocks * panels // machine.cores)
            return rounds * (tiles / blocks + 0.25) + 0.05 * block

        blocks = sorted(
            {balanced(tiles, n) for n in range(1, min(most, tiles, 64) + 1)}, key=finish_time
        )
        others = [n for n in cuts if n in (enough // 2, enough * 2, enough * 4)]
        sizes = dict.fromkeys([blocks[0], *(balanced(tiles, n) for n in (1, 4, 12, 40))])
        for block, chunks, order in combinations(sizes, [enough, *others], (by_rows, not by_rows)):
            yield {
                "rows": rows,
                "vectors": vectors,
                "block": block,
                "chunks": chunks,
                "by_rows": order,
            }

    for shape in sorted(tile_shapes(machine, c.rows, problem.vectors), key=cycles)[:10]:
        yield from loops(*shape)


def _panels(problem: Problem, width: int, chunks: int) -> cc.Compute:
    """The right operand as [batch, panel, chunk, *taps, step, column, element of a dot]."""
    c, group, steps = problem.contraction, problem.dot.group, problem.steps // chunks

    def element(batch: Expr, panel: Expr, chunk: Expr, *rest: Expr) -> Expr:
        *taps, step, column, part = rest
        n = panel * width + column
        return ir.guard(
            n < c.columns, c.right(batch, (*taps, (chunk * steps + step) * group + part), n)
        )

    return cc.Compute(
        (c.batch, -(-c.columns // width), chunks, *c.depth[:-1], steps, width, group), element
    )


def build(
    k: ir.Builder,
    w: cc.Workload,
    *,
    rows: int,
    vectors: int,
    block: int,
    chunks: int,
    by_rows: bool,
) -> None:
    """A task is `block` tiles of one panel. `by_rows`: neighbouring tasks share rows, not a panel."""
    problem, machine = Problem.of(w), w.target.machine
    c, dot = problem.contraction, problem.dot
    if problem.copy:
        stage(k, machine, problem.copy)
    width, steps = vectors * dot.lanes, problem.steps // chunks
    packed = stage(k, machine, _panels(problem, width, chunks))
    tiles, panels, walk = -(-c.rows // rows), packed.shape[1], (*c.depth[:-1], steps)
    blocks, stride = -(-tiles // block), width * dot.group

    def accumulate(tile: Tile, batch: Expr, m: Expr, panel: Expr, chunk: Expr, turn: Expr) -> None:
        start = ir.ravel((batch, panel, chunk), packed.shape[:3]) * (math.prod(walk) * stride)
        for *taps, step in _sum_loops(k, walk):
            position = ir.ravel((*taps, step), walk)
            r = (*taps, (chunk * steps + step) * dot.group + ir.lane(dot.group))
            here = start + position * stride + ir.lane(dot.lanes * dot.group)
            tile.multiply(
                lambda i: c.left(batch, m + i, r), lambda j: packed.flat(here + j * here.lanes)
            )
            if packed.scope == "constant":
                prefetch_share(k, packed, start, math.prod(walk), stride, turn, block, position)

    for batch, major, minor in k.parallel(
        c.batch, *((blocks, panels) if by_rows else (panels, blocks))
    ):
        part, panel = (major, minor) if by_rows else (minor, major)
        partial = k.local((block, rows, width), dot.total) if chunks > 1 else None
        for n, columns in k.tile(panel, c.columns, width):
            for chunk in k.range(chunks):
                for turn in k.range(ir.minimum(tiles - part * block, block)):
                    number = k.assume(part * block + turn, 0, tiles - 1)
                    for m, height in k.tile(number, c.rows, rows):
                        tile = Tile(k, dot, height, -(-columns // dot.lanes))
                        if partial:
                            with k.when(chunk > 0):
                                for i, j, total in tile:
                                    k.set(
                                        total, partial[turn, i, j * dot.lanes + ir.lane(dot.lanes)]
                                    )
                        accumulate(tile, batch, m, n // width, chunk, turn)
                        with k.when(chunk.eq(chunks - 1)):
                            for i, j, total in tile:
                                live = min(dot.lanes, columns - j * dot.lanes)
                                place = c.place(batch, m + i, n + j * dot.lanes + ir.lane(live))
                                w.store(k, place, ir.lanes_of(total, 0, live))
                        if partial:
                            with k.otherwise():
                                for i, j, total in tile:
                                    k.store(
                                        partial,
                                        (turn, i, j * dot.lanes + ir.lane(dot.lanes)),
                                        total,
                                    )


def _sum_loops(k: ir.Builder, extents: cc.Shape) -> Iterator[Index]:
    if extents[-1] > _UNROLLED:
        yield from k.nest(*extents)
    else:
        for outer in k.nest(*extents[:-1]):
            yield from (ir.as_index((*outer, step)) for step in range(extents[-1]))


matmul = cc.Schedule("matmul.cpu", build, space)
conv = cc.Schedule("conv.cpu", build, space)
