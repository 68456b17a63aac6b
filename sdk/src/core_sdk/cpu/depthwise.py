"""Depthwise convolution: channels in the lanes, and a run of pixels in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Expr, Tensor

from ..algebra.contraction import is_depthwise
from .vectors import balanced, lanes_for, stage


def check(w: cc.Workload) -> str | None:
    if not is_depthwise(w):
        return "the convolution is not depthwise"
    if len(w.shape) != 4:
        return "the image is not two-dimensional"
    if max(w.attrs["window"].pads[1]) > 256:
        return "the padding is too wide to write out"
    return None if w.attrs["fill"] == 0 or w.dtype.is_integer else "the padding is not zero"


def run_length(machine: cc.Machine, window: ops.Window, width: int, most: int = 14) -> int:
    """How many pixels' totals to keep in registers, beside a row of weights."""
    return balanced(width, max(min(most, machine.registers - window.size[1] - 4), 1))


def space(w: cc.Workload) -> Iterator[cc.Config]:
    lengths = (run_length(w.target.machine, w.attrs["window"], w.shape[2], most) for most in (8, 14, 4))
    return ({"pixels": pixels} for pixels in dict.fromkeys(lengths))


def _runs(
    k: ir.Builder, window: ops.Window, extent: int, width: int, pixels: int
) -> Iterator[tuple[Expr, int, bool]]:
    """(start, length) of the runs of a row: one loop over those that meet no padding, the rest apart.

    The third is whether the run may meet the padding at a place that only a free size tells.
    """
    stride, before = window.strides[1], window.pads[1][0]
    if cc.is_free(extent):
        for start, length in k.tiles(width, pixels):
            left = start * stride - before
            with k.when((left >= 0) & (left + (length - 1) * stride + window.spans[1] <= extent)):
                yield start, length, False
            with k.otherwise():
                yield start, length, True
        return
    starts = range(0, width, pixels)
    first = ceil_div(before, stride * pixels)
    stop = max(min((extent + before - window.spans[1]) // stride + 1, width) // pixels, first)
    for start in (*starts[:first], *starts[stop:]):
        yield ir.as_expr(start), min(pixels, width - start), False
    if stop > first:
        yield from ((number * pixels + first * pixels, pixels, False) for number in k.range(stop - first))


def filter_row(
    k: ir.Builder,
    window: ops.Window,
    shape: cc.Shape,
    row: Expr,
    read: Callable[[Expr, Expr, Expr], Expr],
    weights: Tensor,
    write: Callable[[Expr, Expr, Expr], None],
    *,
    pixels: int,
    lanes: int,
) -> None:
    """One output row from an image of `shape` (height, width, channels), which is padded with zeros.

    `read(row, column, channel)` gives the image, and `write(column, channel, total)` takes results.
    """
    (tall, wide), (down, across) = window.size, window.dilations
    top = row * window.strides[0] - window.pads[0][0]
    taps = (ir.maximum((down - 1 - top) // down, 0), ir.minimum((shape[0] - 1 - top) // down + 1, tall))
    for start, length, tested in _runs(k, window, shape[1], window.output(shape[:2])[1], pixels):
        for c in k.vectors(shape[2], lanes):
            totals = [k.register(ir.const(0, weights.dtype), c.lanes) for _ in range(length)]
            for i in k.range(*taps):
                y = k.assume(top + i * down, 0, cc.bound(shape[0]) - 1)
                factors = [k.let(weights[i, j, 0, c]) for j in range(wide)]
                uses: dict[int, list[tuple[ir.Register, Expr]]] = {}
                for n, total in enumerate(totals):
                    for j, factor in enumerate(factors):
                        uses.setdefault(n * window.strides[1] + j * across, []).append((total, factor))
                for offset in sorted(uses):
                    column = start * window.strides[1] - window.pads[1][0] + offset
                    if column.hi >= 0 and column.lo < cc.bound(shape[1]):
                        inside = ir.inside([column], shape[1:2]) if tested else ir.as_expr(True)
                        value = k.let(ir.guard(inside, read(y, column, c)))
                        for total, factor in uses[offset]:
                            k.set(total, ir.fma(value, factor, total))
            for n, total in enumerate(totals):
                write(start + n, c, total)


@cc.schedule("conv.cpu.depthwise", space)
def depthwise(k: ir.Builder, w: cc.Workload, *, pixels: int) -> None:
    w = w.live
    (x, narrow), window, machine = w.inputs, w.attrs["window"], w.target.machine
    fill: int = w.attrs["fill"]
    weights = narrow
    if narrow.dtype is not w.dtype or not isinstance(narrow, ir.Buffer):
        weights = stage(k, machine, cc.Compute(narrow.shape, lambda *i: narrow[i].cast(w.dtype)))
    # With `fill` taken from every pixel the padding is zero; this is what puts it back.
    owed = cc.Compute(
        w.shape[3:], lambda c, i, j: weights[i, j, 0, c] * fill, cc.Reduction("sum", window.size)
    )
    if fill:
        stage(k, machine, owed)
    for image, row in k.parallel(*w.shape[:2]):

        def read(y: Expr, column: Expr, c: Expr) -> Expr:
            return x[image, y, column, c].cast(w.dtype) - fill

        def write(column: Expr, c: Expr, total: Expr) -> None:
            w.store(k, (image, row, column, c), total + owed[c] if fill else total)

        filter_row(
            k,
            window,
            x.shape[1:],
            row,
            read,
            weights,
            write,
            pixels=pixels,
            lanes=lanes_for(machine, w.dtype),
        )
