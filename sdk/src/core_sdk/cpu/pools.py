"""Pooling by large windows that overlap: along the rows, and then down the columns of that."""

from collections.abc import Callable
from functools import reduce

import core_compiler as cc
from core_compiler import ceil_div, default_schedule, ir
from core_compiler.ir import Expr

from .vectors import balanced, lanes_for

_UNROLLED = 16
_SIDE = 48
"""The most outputs along each side of a task."""


def check(w: cc.Workload) -> str | None:
    window = w.attrs["window"]
    if window.dilations != (1, 1):
        return "the window is not two-dimensional and dense"
    (tall, wide), (down, across) = window.size, window.strides
    rows, columns = w.shape[1:3]
    # Staging an input takes about two steps, and finishing an output four.
    along = ((rows - 1) * down + tall) * (2 * ((columns - 1) * across + wide) + columns * wide)
    if along + rows * columns * (tall + 4) > rows * columns * tall * wide:
        return "the windows are too small, or overlap too little, to share their rows"
    return None if 4 * w.shape[-1] >= lanes_for(w.target.machine, w.dtype) else "the channels are too few"


def _flipped(bits: Expr) -> Expr:
    """Between a float's bits and an integer that orders as the float does, either way."""
    return ir.binary("xor", bits, bits >> (8 * bits.dtype.size - 1) & bits.dtype.limits[1])


def _space(w: cc.Workload) -> list[cc.Config]:
    sides = (_SIDE, _SIDE // 2, _SIDE // 4, 4, 1)
    return [{"height": balanced(w.shape[1], n), "width": balanced(w.shape[2], n)} for n in sides]


@cc.schedule("pool.cpu.separable", _space)
def separable(k: ir.Builder, w: cc.Workload, *, height: int, width: int) -> None:
    """A task has `height` x `width` outputs of one vector of channels.

    The greatest of floats is found among integers, in one instruction where keeping NaN would take three.
    """
    (x,), window, kind, lanes = (
        w.inputs,
        w.attrs["window"],
        w.attrs["kind"],
        lanes_for(w.target.machine, w.dtype),
    )
    (images, rows, columns, channels), (tall, wide), (down, across) = (
        w.live.shape,
        window.size,
        window.strides,
    )
    as_bits = kind == "max" and w.dtype.is_float
    held = cc.DType(f"int{8 * w.dtype.size}") if as_bits else w.dtype

    def staged(element: Expr) -> Expr:
        if not as_bits:
            return element
        return ir.where(element.ne(element), held.limits[1], _flipped(ir.bitcast(element, held)))

    def pooled(count: int, term: Callable[[Expr | int], Expr]) -> Expr:
        reduction = cc.Reduction(kind, (count,))
        if count <= _UNROLLED:
            return reduce(reduction.combine, map(term, range(count)))
        return default_schedule.accumulate(k, reduction, held, lambda r: term(r[0]), term(0).lanes)

    fill = x.dtype.limits[0] if kind == "max" else 0
    for image, i, j, part in k.parallel(
        images, ceil_div(rows, height), ceil_div(columns, width), ceil_div(channels, lanes)
    ):
        top, left = k.let(i * height), k.let(j * width)
        high, broad = ir.minimum(rows - top, height), ir.minimum(columns - left, width)
        line = k.local(((width - 1) * across + wide, lanes), held)
        lines = k.local(((height - 1) * down + tall, width, lanes), held)
        for first, count in k.tile(part, channels, lanes):
            c = ir.lane(count)
            for row in k.range((high - 1) * down + tall):
                for n in k.range((broad - 1) * across + wide):
                    element = window.read(x, (image, top, left), (row, n), first + c, fill)
                    k.store(line, (n, c), staged(element.cast(w.dtype)))
                for n in k.range(broad):
                    k.store(lines, (row, n, c), pooled(wide, lambda tap: line[n * across + tap, c]))
            for row in k.range(high):
                for n in k.range(broad):
                    result = k.let(pooled(tall, lambda tap: lines[row * down + tap, n, c]))
                    result = ir.bitcast(_flipped(result), w.dtype) if as_bits else result
                    place = k.assume(top + row, 0, w.shape[1] - 1), k.assume(left + n, 0, w.shape[2] - 1)
                    w.store(k, (image, *place, first + c), result)
