"""Products with weights of a few bits, which are unpacked in the register tile and nowhere else.

Each lane of a word holds consecutive codes of one column, so a shift and a mask give a whole row of a panel.
"""

import math
from collections.abc import Iterator

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Expr, Tensor

from .tile import Dot, Tile
from .vectors import stage

_TILES = 8
"""In a task, whose panel stays in the cache meanwhile."""
_AHEAD = 1024
"""Words between the one that is read and the one that is prefetched."""


def check(w: cc.Workload) -> str | None:
    if cc.is_free(*w.live.inputs[1].shape, w.live.inputs[0].shape[-1]):
        return "the shape of the weights is free"
    return "a block does not fill whole words" if w.attrs["block"] * w.attrs["bits"] % 32 else None


def space(w: cc.Workload) -> Iterator[cc.Config]:
    registers = w.target.machine.registers
    for vectors in (4, 2, 3) if registers >= 32 else (2, 1):
        yield {"vectors": vectors, "rows": max(min((registers - 2) // vectors - 1, 8), 1)}


class _Panels:
    """The codes as words, and the scales and zero points, each in the order in which a panel reads them."""

    def __init__(self, k: ir.Builder, w: cc.Workload, dot: Dot, width: int) -> None:
        _, codes, scales, zeros = w.live.inputs
        self.k, self.dot, self.width, self.depth = k, dot, width, w.live.inputs[0].shape[-1]
        self.bits, self.block = w.attrs["bits"], w.attrs["block"]

        def word(column: Expr, step: Expr) -> Expr:
            places = ((n, (column, step * 4 + n)) for n in range(4))
            parts = [
                ir.guard(ir.inside(at, codes.shape), codes[at]).cast(DType.UINT32) << 8 * n
                for n, at in places
            ]
            return parts[0] | parts[1] | parts[2] | parts[3]

        def laid(x: Tensor) -> ir.Buffer:
            def element(panel: Expr, step: Expr, lane: Expr) -> Expr:
                return ir.guard((column := panel * width + lane) < x.shape[0], x[column, step])

            return stage(
                k, w.target.machine, cc.Compute((ceil_div(x.shape[0], width), x.shape[1], width), element)
            )

        self.words = laid(cc.Compute((codes.shape[0], ceil_div(self.depth * self.bits, 32)), word))
        self.scales, self.zeros = laid(scales), laid(zeros) if zeros.rank else zeros

    def accumulate(self, tile: Tile, a: Tensor, rows: list[ir.Index], panel: Expr) -> None:
        k, real, each = self.k, self.dot.total, 32 // self.bits
        lanes = [j * self.dot.lanes + ir.lane(self.dot.lanes) for j in range(len(tile.totals[0]))]
        for first, length in k.tiles(self.depth, self.block):
            places = [(panel, first // self.block, lane) for lane in lanes]
            scales = [k.let(self.scales[at].cast(real)) for at in places]
            zeros = (self.zeros[ops.broadcast_index(at, self.zeros.shape)].cast(real) for at in places)
            offsets = [k.let(-zero * scale) for zero, scale in zip(zeros, scales, strict=True)]
            for start, count in k.tiles(length, each):
                step = (first + start) // each
                words = [k.let(self.words[panel, step, lane]) for lane in lanes]
                for line in range(0, self.width, 16):
                    k.prefetch(self.words, ir.ravel((panel, step, line), self.words.shape) + _AHEAD)
                for n in range(count):
                    codes = [(x >> n * self.bits & (1 << self.bits) - 1).cast(DType.INT32) for x in words]
                    tile.multiply(
                        lambda i: a[(*rows[i], first + start + n)],
                        lambda j: ir.fma(codes[j].cast(real), scales[j], offsets[j]),
                    )


def _heights(k: ir.Builder, left: Expr, heights: list[int]) -> Iterator[int]:
    """A branch for each of the ascending `heights`, taken by the first that covers the rows `left`."""
    if not heights[1:] or left.hi <= heights[0]:
        yield heights[0]
        return
    with k.when(left <= heights[0]):
        yield heights[0]
    with k.otherwise():
        yield from _heights(k, left, heights[1:])


@cc.schedule("packed_matmul.cpu", space)
def schedule(k: ir.Builder, w: cc.Workload, *, vectors: int, rows: int) -> None:
    a, (*outer, columns), dot = w.live.inputs[0], w.live.shape, Dot.plain(w.target.machine, w.dtype)
    panels, total = _Panels(k, w, dot, vectors * dot.lanes), math.prod(outer)
    heights = {1, ceil_div(rows, 2), rows} if cc.is_free(total) else {total % rows or rows, min(total, rows)}
    tiles = ceil_div(total, rows)
    for part, panel in k.parallel(ceil_div(tiles, _TILES), ceil_div(columns, panels.width)):
        for turn in k.range(ir.minimum(tiles - part * _TILES, _TILES)):
            first = k.let((part * _TILES + turn) * rows)
            for height in _heights(k, total - first, sorted(heights)):
                # Rows past the last repeat it, and are not stored.
                numbers = [ir.maximum(ir.minimum(first + i, total - 1), 0) for i in range(height)]
                places = [tuple(map(k.let, ir.unravel(number, outer))) for number in numbers]
                tile = Tile(k, dot, height, vectors)
                panels.accumulate(tile, a, places, panel)
                for n, wide in k.tile(panel, columns, panels.width):
                    for i, j, sums in tile:
                        if (lanes := min(wide - j * dot.lanes, dot.lanes)) > 0:
                            with k.when(first + i < total):
                                w.store(
                                    k,
                                    (*places[i], n + j * dot.lanes + ir.lane(lanes)),
                                    ir.lanes_of(sums, 0, lanes),
                                )
