"""The portable schedule for a matrix unit: it tiles a convolution into the machine's scratchpads.

A tile of the result stays in the scratchpad of sums while its channels pass, in chunks. Each chunk
copies the patch of the image under the tile, once, and the matrix unit slides the window over it.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product as combinations
from operator import mul
from typing import NamedTuple, TypeAlias

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Buffer, Expr, Tensor, View

Drain: TypeAlias = Callable[[ir.Builder, cc.Workload, View, View, Expr], None]
"""`drain(k, w, to, sums, first)` writes out a finished tile: [rows, columns, filters from `first`]."""

_ISSUE_BYTES = 256
"""What one more chunk costs, as bytes copied."""


@dataclass(frozen=True)
class Product:
    """The geometry of an op on the matrix unit, whose first inputs are the image and the weights."""

    image: cc.Shape
    window: ops.Window
    filters: int
    fill: int = 0

    @property
    def result(self) -> cc.Shape:
        return (self.image[0], *self.window.output(self.image[1:3]), self.filters)

    def sums(self, x: Tensor, weights: Tensor) -> cc.Compute:
        image = ops.reshape.define(x, shape=self.image)
        sums = ops.conv.define(image, weights, window=self.window, fill=self.fill)
        assert isinstance(sums, cc.Compute)
        return sums

    def extent(self, axis: int, count: int) -> int:
        """The input's pixels under so many of the result's."""
        return (count - 1) * self.window.strides[axis] + self.window.spans[axis]


def tiled(name: str, drain: Drain) -> cc.Schedule:
    """A schedule for an op that has a `Product` as its attribute "product"."""

    def space(w: cc.Workload) -> list[cc.Config]:
        return tilings(w.attrs["product"], w.target.machine, w.inputs[0].dtype, w.inputs[1].dtype)

    return cc.Schedule(name, partial(_build, drain), space)


def tilings(product: Product, machine: cc.Machine, left: cc.DType, right: cc.DType) -> list[cc.Config]:
    """The tiles that copy least. They fill half of each scratchpad if they can, to be double-buffered."""
    unit = machine.matrix_unit
    assert unit
    (batch, height, width, filters), channels = product.result, product.image[3]
    taps = math.prod(product.window.size)

    def fits(share: int, rows: int, columns: int, wide: int, deep: int) -> bool:
        sizes = _sizes(product, unit, rows, columns, wide, deep)
        needs: Counter[str] = Counter()
        for name, size, dtype in zip(unit.scratchpads, sizes, (left.accumulator, left, right), strict=True):
            needs[name] += cc.aligned(size * dtype.size)
        return all(used * share <= machine.scratchpads[name] for name, used in needs.items())

    def cost(rows: int, columns: int, wide: int, deep: int) -> int:
        places, chunks = batch * ceil_div(height, rows) * ceil_div(width, columns), ceil_div(channels, deep)
        patch = product.extent(0, rows) * product.extent(1, columns) * channels * left.size
        weights = taps * channels * filters * right.size * (places if chunks > 1 else 1)
        return ceil_div(filters, wide) * places * (patch + chunks * _ISSUE_BYTES) + weights

    heights = _even(height, 1)
    others = _even(width, unit.rows), _even(filters, unit.columns), _even(channels, unit.depth)
    for share in (2, 1):
        tiles = [
            (heights[count - 1], *rest)
            for rest in combinations(*others)
            if fits(share, 1, *rest)
            and (count := bisect_left(heights, True, key=lambda rows: not fits(share, rows, *rest)))
        ]
        if best := sorted(tiles, key=lambda tile: cost(*tile))[:4]:
            return [dict(zip(("rows", "columns", "filters", "channels"), tile, strict=True)) for tile in best]
    return []


def _even(extent: int, step: int) -> list[int]:
    """Multiples of `step` that cut an extent into nearly equal pieces, ascending."""
    steps = ceil_div(extent, step)
    pieces = {*range(1, 9), *(2**n for n in range(steps.bit_length() + 1))}
    return sorted({ceil_div(steps, n) * step for n in pieces})


def _sizes(
    product: Product, unit: cc.MatrixUnit, rows: int, columns: int, filters: int, channels: int
) -> tuple[int, int, int]:
    """The elements of the sums, the patch and the weights. Idle rows of the unit read past the patch."""
    whole = cc.aligned(columns, unit.rows)
    pixels = (product.extent(0, rows) - 1) * product.extent(1, columns) + product.extent(1, whole)
    return rows * whole * filters, pixels * channels, math.prod(product.window.size) * filters * channels


class _Stretch(NamedTuple):
    """`size` pixels of the result along one axis. Their patch has `inside` ones after some padding."""

    start: Expr
    size: int
    padding: int
    inside: int


def _stretches(k: ir.Builder, product: Product, axis: int, size: int) -> Iterator[_Stretch]:
    """A loop over each run of tiles that meet the image's edge alike."""
    window, total = product.window, product.result[1 + axis]

    def form(start: int) -> tuple[int, int, int]:
        count, first = min(size, total - start), start * window.strides[axis] - window.pads[axis][0]
        stop = min(first + product.extent(axis, count), product.image[1 + axis])
        return count, max(-first, 0), max(stop - max(first, 0), 0)

    for alike, run in groupby(range(0, total, size), form):
        starts = list(run)
        for turn in k.range(len(starts)):
            yield _Stretch(starts[0] + turn * size, *alike)


def _build(
    drain: Drain, k: ir.Builder, w: cc.Workload, rows: int, columns: int, filters: int, channels: int
) -> None:
    tiler = _Tiler(k, w)
    product, depth = tiler.product, tiler.product.image[3]
    for first, wide in k.tiles(product.filters, filters):
        with _scope(k):
            resident = tiler.weights(first, wide, 0, depth) if channels >= depth else None
            for image, down, across in tiler.places(rows, columns):
                sums = tiler.sums(down, across, wide)
                for channel, deep in k.tiles(depth, channels):
                    with _scope(k):
                        patch = tiler.patch(image, down, across, channel, deep)
                        tiler.multiply(sums, patch, resident or tiler.weights(first, wide, channel, deep))
                corner, shape = (image, down.start, across.start, first), (down.size, across.size, wide)
                to = _box(w.output, product.result, corner, shape)
                drain(k, w, to, View(sums.start, shape, sums.strides), first)


class _Tiler:
    """The steps of the schedule. Each tile is a view, of whole tiles of the matrix unit."""

    def __init__(self, k: ir.Builder, w: cc.Workload) -> None:
        x, weights = w.inputs[:2]
        self.k, self.machine = k, w.target.machine
        assert isinstance(x, Buffer) and self.machine.matrix_unit
        self.x, self.unit = x, self.machine.matrix_unit
        self.product: Product = w.attrs["product"]
        (*taps, channels, filters), wide, deep = weights.shape, self.unit.columns, self.unit.depth

        def packed(f: Expr, i: Expr, j: Expr, c: Expr, n: Expr, r: Expr) -> Expr:
            index = (i, j, c * deep + r, f * wide + n)
            return ir.guard(ir.inside(index, weights.shape), weights[index])

        shape = (ceil_div(filters, wide), *taps, ceil_div(channels, deep), wide, deep)
        self.packed = cc.Compute(shape, packed).stage

    def places(self, rows: int, columns: int) -> Iterator[tuple[Expr, _Stretch, _Stretch]]:
        for image in self.k.range(self.product.image[0]):
            for down in _stretches(self.k, self.product, 0, rows):
                for across in _stretches(self.k, self.product, 1, columns):
                    with _scope(self.k):
                        yield image, down, across

    def sums(self, down: _Stretch, across: _Stretch, filters: int) -> View:
        shape = (down.size, cc.aligned(across.size, self.unit.rows), cc.aligned(filters, self.unit.columns))
        sums = View.of(self.k.allocate(Buffer("", shape, self.x.dtype.accumulator, self.unit.scratchpads[0])))
        self.k.issue(ir.FILL, sums, value=0)
        return sums

    def patch(self, image: Expr, down: _Stretch, across: _Stretch, channel: Expr, channels: int) -> View:
        product, window, deep = self.product, self.product.window, cc.aligned(channels, self.unit.depth)
        shape = (product.extent(0, down.size), product.extent(1, across.size), deep)
        size = _sizes(product, self.unit, down.size, across.size, 0, deep)[1]
        buffer = self.k.allocate(Buffer("", (size,), self.x.dtype, self.unit.scratchpads[1]))
        inside = (down.inside, across.inside, channels)
        if inside != shape:
            self.k.issue(ir.FILL, View.of(buffer), value=product.fill)
        if all(inside):
            top, left = window.source((down.start, across.start), (0, 0))
            corner = (image, top + down.padding, left + across.padding, channel)
            to = _box(buffer, shape, (down.padding, across.padding, 0), inside)
            transfer(self.k, self.machine, to, _box(self.x, product.image, corner, inside))
        return _box(buffer, shape, (0, 0, 0), shape)

    def weights(self, first: Expr, filters: int, channel: Expr | int, channels: int) -> View:
        wide, deep = self.unit.columns, self.unit.depth
        shape = (ceil_div(filters, wide), *self.product.window.size, ceil_div(channels, deep), wide, deep)
        tiles = View.of(self.k.allocate(Buffer("", shape, self.packed.dtype, self.unit.scratchpads[2])))
        source = View.of(self.packed, (first // wide, 0, 0, channel // deep, 0, 0), shape)
        transfer(self.k, self.machine, tiles, source)
        return tiles

    def multiply(self, sums: View, patch: View, weights: View) -> None:
        """It repeats over rows, groups of columns, groups of filters, taps and groups of channels."""
        unit, window = self.unit, self.product.window
        places, (groups, *depth) = (sums.shape[0], sums.shape[1] // unit.rows), weights.shape[:4]
        line, pixel, _ = sums.strides
        strides = (line, pixel * unit.rows, unit.columns, 0, 0, 0, pixel, 1)
        totals = View(sums.start, (*places, groups, 1, 1, 1, unit.rows, unit.columns), strides)
        (down, across), taps = (
            [n * step for n, step in zip(steps, patch.strides, strict=False)]
            for steps in (window.strides, window.dilations)
        )
        slides = (down, across * unit.rows, 0, *taps, unit.depth, across, 1)
        left = View(patch.start, (*places, 1, *depth, unit.rows, unit.depth), slides)
        right = View(weights.start, (1, 1, *weights.shape), (0, 0, *weights.strides))
        self.k.issue(ir.MULTIPLY, totals, left, right)


def _scope(k: ir.Builder) -> AbstractContextManager[None]:
    """Ends the life of what is allocated within it, which a loop of one turn would not."""
    return k.when(True)


def _box(buffer: Buffer, layout: cc.Shape, corner: tuple[Expr | int, ...], shape: cc.Shape) -> View:
    """A box along the last axes of a buffer, which is read as if it had the shape `layout`."""
    strides = tuple(math.prod(layout[axis + 1 :]) for axis in range(len(layout) - len(shape), len(layout)))
    return View(buffer.flat_address(ir.ravel(ir.as_index(corner), layout)), shape, strides)


def transfer(
    k: ir.Builder, machine: cc.Machine, to: View, source: View, instruction: ir.Instruction = ir.COPY
) -> None:
    """Copies between views of one shape, in as few instructions as the machine's DMA allows."""
    assert machine.dma
    axes = [(1, 1, 1)]
    for count, *strides in reversed(list(zip(to.shape, to.strides, source.strides, strict=True))):
        inner, *steps = axes[0]
        if strides == [inner * step for step in steps]:
            axes[0] = (count * inner, steps[0], steps[1])
        elif count > 1:
            axes.insert(0, (count, strides[0], strides[1]))
    looped = max(len(axes) - machine.dma.axes, 0)
    longest = machine.dma.max_stride // to.buffer.dtype.size
    while any(max(strides) > longest for _, *strides in axes[looped:]):
        looped += 1
    shape, *sides = zip(*axes, strict=True)
    for turn in k.nest(*shape[:looped]):
        views = (
            View(view.start, shape[looped:], own[looped:]).moved(sum(map(mul, turn, own)))
            for view, own in zip((to, source), sides, strict=True)
        )
        k.issue(instruction, *views)
