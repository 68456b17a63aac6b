"""Products with weights of a few bits, which are unpacked in the register tile and nowhere else.

Each lane of a word holds consecutive codes of one column. So a shift and a mask give a row of a panel, or
the four rows that a dot instruction takes. A tile sums one block, which is then scaled and added in memory.
"""

import math
from collections.abc import Callable, Iterator

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Buffer, Expr, Tensor

from ..algebra.packed import steps_of
from .tile import Dot, Tile
from .vectors import stage

Reader = Callable[[Expr], Expr]

_TILES = 8
"""In a task, whose panel stays in the cache meanwhile."""
_AHEAD = 4096
"""Bytes between the codes that are read and those that are prefetched."""
_LINE = 64
_TWO_TO_23 = 0x4B00_0000
"""The bits of the float32 whose lowest bit counts one."""


def check(w: cc.Workload) -> str | None:
    if cc.is_free(*w.live.inputs[1].shape, w.live.inputs[0].shape[-1]):
        return "the shape of the weights is free"
    return "a block does not fill whole words" if w.attrs["block"] * w.attrs["bits"] % 32 else None


def _dot(w: cc.Workload) -> Dot:
    """`codes.N` is a dot instruction for int8 and uint8, which is right for codes of up to N bits."""
    if w.attrs["rounds"] and w.dtype is DType.FLOAT32 and w.attrs["block"] <= 1 << 16:
        for name in ("codes.8", "codes.4", "dot.int8.int8")[: 1 if w.attrs["bits"] == 8 else 3]:
            if intrinsic := w.target.intrinsics.get(name):
                return Dot(*ir.parse_type(intrinsic.params[0]), 4, intrinsic)
    return Dot.plain(w.target.machine, w.dtype)


def space(w: cc.Workload) -> Iterator[cc.Config]:
    """The width, and so the packing, does not depend on the rows."""
    machine, needed = w.target.machine, ceil_div(w.shape[-1], _dot(w).lanes)
    widths = (3, 4, 2) if machine.registers >= 32 else (2,)
    for vectors in sorted(widths, key=lambda n: ceil_div(needed, n * machine.cores) * (n + 0.1 * (n == 2))):
        yield {"vectors": vectors, "rows": max(min((machine.registers - 2) // vectors - 2, 8), 1)}


class _Rows:
    """The left operand as a matrix of whole blocks, which making this writes a kernel to fill.

    For a dot instruction it holds bytes, in the order in which words give up their codes, and each block has
    a `step` and an `offset`: minus its sum, times the zero point if that is one whole number.
    """

    def __init__(self, k: ir.Builder, w: cc.Workload, dot: Dot) -> None:
        a, _, scales, zeros = w.live.inputs
        (*outer, depth), self.block, self.each = a.shape, w.attrs["block"], 32 // w.attrs["bits"]
        shape, self.k = (math.prod(outer), scales.shape[1]), k
        self.values = k.workspace((*shape, self.block), DType.INT8 if dot.intrinsic else w.dtype)
        self.steps, self.offsets = k.workspace(shape, w.dtype), k.workspace(shape, DType.INT32)
        self.centred = not zeros.rank and zeros.dtype.size == 1
        self.lanes = math.gcd(self.block, max(dot.lanes, self.each))
        for row in k.parallel(*outer):
            for number in k.range(shape[1]):
                place = (ir.ravel(row, outer), number)

                def read(at: Expr) -> Expr:
                    r = number * self.block + at
                    return ir.splat(ir.guard(r < depth, a[(*row, r)]).cast(w.dtype), self.lanes)

                if dot.intrinsic:
                    total = self._round(place, read)
                    k.store(
                        self.offsets, place, -total * (zeros[()].cast(DType.INT32) if self.centred else 1)
                    )
                    continue
                steps = self._steps(read) if w.attrs["rounds"] else None
                for at in k.vectors(self.block, self.lanes):
                    value = ir.unary("rint", read(at) * steps[1]) * steps[0] if steps else read(at)
                    k.store(self.values, (*place, at), value)

    def _steps(self, read: Reader) -> tuple[Expr, Expr]:
        """Magnitudes are compared by their bits, among which a NaN's are the greatest."""
        k, real = self.k, self.steps.dtype
        peak = k.register(ir.const(0, f"int{real.size * 8}"), self.lanes)
        for at in k.vectors(self.block, self.lanes):
            k.set(peak, ir.maximum(peak, ir.bitcast(ir.unary("fabs", read(at)), peak.dtype)))
        step, inverse = steps_of(k.let(ir.bitcast(ir.fold_lanes(ir.maximum, k.let(peak)), real)))
        return k.let(step), k.let(inverse)

    def _round(self, place: ir.Index, read: Reader) -> Expr:
        """Stores a block's bytes and its step, and gives their sum."""
        k, each, (step, inverse) = self.k, self.each, self._steps(read)
        order = [n // each * each + n % 4 * (each // 4) + n % each // 4 for n in range(self.lanes)]
        total = k.register(ir.const(0, DType.INT32), self.lanes)
        for at in k.vectors(self.block, self.lanes):
            whole = k.let(ir.unary("rint", read(at) * inverse).cast(DType.INT32))
            k.set(total, total + whole)
            k.store(self.values, (*place, at), ir.shuffle([whole], order).cast(DType.INT8))
        k.store(self.steps, place, step)
        return ir.fold_lanes(lambda x, y: x + y, k.let(total))


class _Panels:
    """The codes, the scales and the zero points, each in the order in which a panel reads them."""

    def __init__(self, k: ir.Builder, w: cc.Workload, dot: Dot, vectors: int) -> None:
        _, codes, scales, zeros = w.live.inputs
        self.k, self.dot, self.vectors, self.width = k, dot, vectors, vectors * dot.lanes
        self.real, self.bits, self.blocks = w.dtype, w.attrs["bits"], scales.shape[1]
        self.words = w.attrs["block"] * self.bits // 32

        def laid(x: Tensor, steps: int, run: int) -> Buffer:
            def element(panel: Expr, step: Expr, lane: Expr, part: Expr) -> Expr:
                at = (panel * self.width + lane, step * run + part)
                return ir.guard(ir.inside(at, x.shape), x[at])

            shape = (ceil_div(x.shape[0], self.width), steps, self.width, run)
            return stage(k, w.target.machine, cc.Compute(shape, element))

        self.codes, self.scales = laid(codes, self.blocks * self.words, 4), laid(scales, self.blocks, 1)
        self.zeros, self.left = laid(zeros, self.blocks, 1) if zeros.rank else zeros, _Rows(k, w, dot)

    def _vectors(self, x: Tensor, panel: Expr, step: Expr) -> list[Expr]:
        """One step of a panel. It prefetches the step that is as far ahead in each of the three."""
        if not isinstance(x, Buffer) or not x.rank:
            return [x[()]] * self.vectors
        stride, lanes = self.width * x.shape[3], self.dot.lanes * x.shape[3]
        start = ir.ravel((panel, step), x.shape[:2]) * stride
        ahead = ceil_div(_AHEAD * x.shape[1], 4 * self.width * self.codes.shape[1]) * stride
        for line in range(0, stride, _LINE // x.dtype.size):
            self.k.prefetch(x, start + ahead + line)
        return [x.flat(start + j * lanes + ir.lane(lanes)) for j in range(self.vectors)]

    def _codes(self, word: Expr, n: int, zero: Expr) -> Expr:
        """The nth operand in a word: four codes for a dot instruction, or else one less its zero point."""
        mask: int = (1 << self.bits) - 1
        shifted: Expr = word >> n * self.bits
        if self.dot.intrinsic:
            return ir.bitcast(shifted & mask * 0x0101_0101, ir.parse_type(self.dot.intrinsic.params[2])[0])
        if self.real is DType.FLOAT32 and zero.dtype.size == 1:  # which saves a conversion
            return ir.bitcast(shifted & mask | _TWO_TO_23, self.real) - (zero.cast(self.real) + (1 << 23))
        return (shifted & mask).cast(DType.INT32).cast(self.real) - zero.cast(self.real)

    def multiply(self, sums: Buffer, at: Expr, first: Expr, height: int, panel: Expr) -> None:
        """Adds the product of `height` rows, from `first`, and a panel to the rows of `sums` from `at`."""
        k, dot, left = self.k, self.dot, self.left
        for block in k.range(self.blocks):
            tile, zeros = Tile(k, dot, height, self.vectors), self._vectors(self.zeros, panel, block)
            if dot.intrinsic and left.centred:
                tile.load(lambda i, _: left.offsets[first + i, block])
            for step in k.range(self.words):
                octets = self._vectors(self.codes, panel, block * self.words + step)
                words = [k.let(ir.bitcast(x, DType.UINT32)) for x in octets]
                for n in range(left.each // dot.group):
                    r = step * left.each + n * dot.group + ir.lane(dot.group)
                    tile.multiply(
                        lambda i: left.values[first + i, block, r],
                        lambda j: self._codes(words[j], n, zeros[j]),
                    )
            scales = [k.let(x.cast(self.real)) for x in self._vectors(self.scales, panel, block)]
            for i, j, total in tile:
                part, scale, place = total.cast(self.real), scales[j], (at + i, j, ir.lane(dot.lanes))
                if dot.intrinsic:
                    scale *= left.steps[first + i, block]
                if dot.intrinsic and not left.centred:
                    part = ir.fma(
                        zeros[j].cast(self.real), left.offsets[first + i, block].cast(self.real), part
                    )
                k.store(sums, place, ir.fma(part, scale, sums[place]))


@cc.schedule("packed_matmul.cpu", space)
def schedule(k: ir.Builder, w: cc.Workload, *, vectors: int, rows: int) -> None:
    """A task covers its rows with the tallest tiles that fit, so a lone row costs only a row."""
    (*outer, columns), dot = w.live.shape, _dot(w)
    panels, total = _Panels(k, w, dot, vectors), math.prod(outer)
    heights = {rows, ceil_div(rows, 3), 1} if cc.is_free(total) else {min(total, rows), total % rows or rows}
    most = min(rows * _TILES, cc.bound(total))
    for part, panel in k.parallel(ceil_div(total, most), ceil_div(columns, panels.width)):
        count, done = k.assume(ir.minimum(total - part * most, most), 1, most), ir.as_expr(0)
        sums = k.local((most, vectors, dot.lanes), w.dtype)
        for i in k.range(count):
            for j in range(vectors):
                k.store(sums, (i, j, ir.lane(dot.lanes)), 0)
        for height in sorted((n for n in heights if n <= most), reverse=True):
            turns = k.assume((count - done) // height, 0, most // height)
            for turn in k.range(turns):
                at = k.assume(done + turn * height, 0, most - height)
                panels.multiply(
                    sums, at, k.assume(part * most + at, 0, cc.bound(total) - height), height, panel
                )
            done = k.assume(done + turns * height, 0, most)
        for i in k.range(count):
            row = [k.let(x) for x in ir.unravel(k.assume(part * most + i, 0, cc.bound(total) - 1), outer)]
            for n, wide in k.tile(panel, columns, panels.width):
                for start, lanes in k.tiles(wide, dot.lanes):
                    found = sums[i, start // dot.lanes, ir.lane(lanes)]
                    w.store(k, (*row, n + start + ir.lane(lanes)), found)
