"""The ops that no formula gives, in vectors: scans, the best few of a row, suppression and RoiAlign."""

import math

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr

from ..algebra import regions, suppression
from ..algebra.heaps import Heap, grade, key_of, position_of, sieve
from .vectors import balanced, lanes_for, transposed

_RUN = 512
"""A running total restarts this often, as in the definition, so that its rounding error stays small."""
_STRIP = 4096
"""The most bytes of each row that one task of a scan takes."""


def _lanes(w: cc.Workload) -> int:
    return lanes_for(w.target.machine, w.live.inputs[0].dtype)


def _lines(w: cc.Workload) -> tuple[int, int, int]:
    """The elements before the scanned axis, along it, and after it as far as the last that is live."""
    axis, live = w.attrs["axis"], w.live.shape
    return math.prod(live[:axis]), live[axis], math.prod((*live[axis + 1 : axis + 2], *w.shape[axis + 2 :]))


def check_scan(w: cc.Workload) -> str | None:
    before, length, after = _lines(w)
    few_rows = cc.is_free(before) or 2 * min(before, cc.bound(length)) < _lanes(w)
    if _lanes(w) == 1 or w.dtype is cc.DType.BOOL or (after == 1 and few_rows):
        return "there are not enough lines to put side by side"
    return None


@cc.schedule("scan.cpu")
def scan(k: ir.Builder, w: cc.Workload) -> None:
    """Each lane follows a line of its own, so every line is added up in its order."""
    (_scan_rows if _lines(w)[2] == 1 else _scan_columns)(k, w, cc.Reduction(w.attrs["kind"], ()))


def _scan_columns(k: ir.Builder, w: cc.Workload, reduction: cc.Reduction) -> None:
    (before, length, after), lanes, axis = _lines(w), _lanes(w), w.attrs["axis"]
    vectors, sharers = ceil_div(cc.bound(after), lanes), ceil_div(w.target.machine.cores, cc.bound(before))
    most = 4 if cc.is_free(after) else min(ceil_div(vectors, sharers), _STRIP // (lanes * w.dtype.size))
    width = balanced(vectors, most) * lanes
    for outer, strip in k.parallel(before, ceil_div(after, width)):
        totals, parts = k.local((width,), w.dtype), k.local((width,), w.dtype)
        for first, columns in k.tile(strip, after, width):
            for c in k.vectors(columns, lanes):
                k.store(totals, c, reduction.identity(w.dtype))
                k.store(parts, c, reduction.identity(w.dtype))
            for start, count in k.tiles(length, _RUN):
                for i in k.range(ir.minimum(length - start, count)):
                    for c in k.vectors(columns, lanes):
                        inner = ir.unravel(first + c, w.shape[axis + 1 :])
                        index = (*ir.unravel(outer, w.live.shape[:axis]), start + i, *inner)
                        part = k.let(reduction.combine(parts[c], w.inputs[0][index]))
                        k.store(parts, c, part)
                        w.store(k, index, reduction.combine(totals[c], part))
                for c in k.vectors(columns, lanes):
                    k.store(totals, c, reduction.combine(totals[c], parts[c]))
                    k.store(parts, c, reduction.identity(w.dtype))


def _scan_rows(k: ir.Builder, w: cc.Workload, reduction: cc.Reduction) -> None:
    """Squares are transposed in registers, scanned, and transposed back."""
    (rows, length, _), lanes, axis = _lines(w), _lanes(w), w.attrs["axis"]
    for (task,) in k.parallel(ceil_div(rows, lanes)):
        for top, tall in k.tile(task, rows, lanes):
            total = k.register(reduction.identity(w.dtype), tall)
            for start, count in k.tiles(length, _RUN):
                part = k.register(reduction.identity(w.dtype), tall)
                for offset, wide in k.tiles(count, lanes):
                    along = ir.as_index([start + offset + ir.lane(wide), *(0 for _ in w.shape[axis + 1 :])])
                    places = [(*ir.unravel(top + i, w.shape[:axis]), *along) for i in range(tall)]
                    results = []
                    for column in transposed(k, [ir.splat(w.inputs[0][i], wide) for i in places], lanes):
                        k.set(part, reduction.combine(part, column))
                        results.append(k.let(reduction.combine(total, part)))
                    for place, line in zip(places, transposed(k, results, lanes), strict=True):
                        w.store(k, place, line)
                k.set(total, reduction.combine(total, part))


def check_top(w: cc.Workload) -> str | None:
    if w.inputs[0].dtype.size > 4:
        return "an element and its position would not fit one 64-bit key"
    return None if 2 * w.shape[1] <= w.inputs[0].shape[1] else "most of each row is wanted"


@cc.schedule("argsort.cpu.top")
def top(k: ir.Builder, w: cc.Workload) -> None:
    """A heap holds the best so far. Most vectors have nothing better than its worst, and are passed over."""
    (x,), (rows, count) = w.inputs, w.live.shape
    keys = k.workspace(w.shape, "int64")
    for (row,) in k.parallel(rows):
        heap = Heap(k, keys, row)

        def graded(position: Expr) -> Expr:
            return grade(x[row, position]) if w.attrs["descending"] else ~grade(x[row, position])

        def hopeful(start: Expr, length: int) -> Expr:
            best = ir.fold_lanes(ir.maximum, k.let(graded(start + ir.lane(length))))
            return key_of(best, start) > heap[0]

        for n in k.range(count):
            heap.put(n, -(2**63))
        for i in sieve(k, x.shape[1], max(_lanes(w), 8) if _lanes(w) > 1 else 1, hopeful):
            key = k.let(key_of(graded(i), i))
            with k.when(key > heap[0]):
                heap.sink(0, key, count)
        for n in k.range(count):
            w.store(k, (row, count - 1 - n), position_of(heap.pop(count - n)))


@cc.schedule("select_boxes.cpu")
def select_boxes(k: ir.Builder, w: cc.Workload) -> None:
    suppression.select(k, w.output, w.live.inputs, _lanes(w))


@cc.schedule("roi_align.cpu")
def roi_align(k: ir.Builder, w: cc.Workload) -> None:
    """Half of the registers hold a bin's channels, so that each sample's position serves many."""
    regions.align(
        k, w.output, w.live.inputs, **w.attrs, lanes=_lanes(w) * min(w.target.machine.registers // 2, 8)
    )
