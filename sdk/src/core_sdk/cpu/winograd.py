"""3x3 convolution by Winograd's method.

A task takes a block of image tiles through one product for each position of a tile, and transforms
the results while they are in its cache. With many tiles it is `fused`: it transforms its own inputs
too, and goes through every panel of filters. With few, the weights are what is large, so a first
kernel transforms all the inputs and each task takes one panel.

A dilated convolution is as many plain ones, interleaved, so its tiles are spread out likewise.

A tile whose inputs are uneven keeps them as they are, in place of their transform, and is summed directly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index

from ..algebra import winograd as algebra
from ..algebra.contraction import Contraction
from .panels import Operands, Panels
from .tile import BYTES_PER_CYCLE, Dot, Tile, cover_cycles, tile_shapes
from .vectors import balanced

_SIZES = ((2, 2), (2, 4), (4, 2), (4, 4), (4, 6), (6, 6))
_CONTRAST = 32
"""Trained networks stay below about 12 on photographs. At this, errors are within 4e-4 of a usual result."""


def _dot(w: cc.Workload) -> tuple[Dot, cc.DType]:
    """The multiplier, and the type in which it wants the transformed operands."""
    x, weights = w.inputs
    dot = Dot.of(w.target, x.dtype, weights.dtype)
    if dot.intrinsic and weights.shape[2] % dot.group == 0:
        return dot, x.dtype
    return Dot.plain(w.target.machine, w.dtype), w.dtype


def _likely(w: cc.Workload) -> cc.Shape:
    """The shape to plan for. A free size's bound is up to several times what it has been given."""
    return tuple(ceil_div(2 * cc.bound(n), 5) if cc.is_free(n) else n for n in w.live.shape)


def _counts(w: cc.Workload, shape: cc.Shape, *size: int) -> cc.Shape:
    """How many tiles there are along the batch, the height and the width."""
    axes = zip(shape[1:3], w.attrs["window"].dilations, size, strict=True)
    return shape[0], *(min(d, cc.bound(n)) * ceil_div(n, d * side) for n, d, side in axes)


def _estimates(w: cc.Workload) -> list[tuple[float, int, int, int, int]]:
    """(cycles, height, width, rows, vectors) for the likely ways, best first."""
    (dot, operand), (channels, filters) = _dot(w), w.inputs[1].shape[2:]
    vectors, found = ceil_div(filters, dot.lanes), []
    free = cc.is_free(*w.live.shape)  # then the last tile is whole, so a tall one wastes more
    # Larger tiles magnify the rounding of their operands more than a half type can bear.
    for height, width in _SIZES[:1] if operand.is_half else _SIZES:
        tiles, positions = math.prod(_counts(w, _likely(w), height, width)), (height + 2) * (width + 2)
        fetching = positions * channels * filters * operand.size / BYTES_PER_CYCLE
        transforms = tiles * positions * (channels / dot.lanes + vectors) * (1.5 + positions / 24)
        shapes = tile_shapes(w.target.machine, min(tiles, 8) if free else tiles, vectors)
        for step, shape in sorted((cover_cycles(tiles, vectors, x), x) for x in shapes)[:4]:
            products = positions * (channels / dot.group + 4) * step
            cycles = max(products, fetching) + 0.2 * min(products, fetching) + transforms
            found.append((cycles, height, width, *shape))
    return sorted(found)


def check(w: cc.Workload) -> str | None:
    window, weights = w.attrs["window"], w.inputs[1]
    if (window.size, window.strides, w.attrs["groups"]) != ((3, 3), (1, 1), 1):
        return "it is not a dense 3x3 convolution of stride 1"
    if w.dtype is not cc.DType.FLOAT32 or not cc.is_constant(weights):
        return "it needs float32 sums and constant weights"
    if harm := algebra.harm(w):
        return harm
    (dot, _), (channels, filters) = _dot(w), weights.shape[2:]
    if dot.lanes < 4 or channels < dot.lanes:
        return "the channels do not fill a vector"
    pixels, vectors = math.prod(_likely(w)[:3]), ceil_div(filters, dot.lanes)
    step = min(cover_cycles(pixels, vectors, x) for x in tile_shapes(w.target.machine, pixels, vectors))
    if _estimates(w)[0][0] > max(9 * channels / dot.group * step, weights.nbytes / BYTES_PER_CYCLE):
        return "the transforms and larger weights would cost more than they save"
    return None


def space(w: cc.Workload) -> Iterator[cc.Config]:
    machine, (channels, filters), lanes = w.target.machine, w.inputs[1].shape[2:], _dot(w)[0].lanes
    for _, height, width, rows, vectors in _estimates(w):
        tiles = math.prod(_counts(w, _likely(w), height, width))
        groups, panels = ceil_div(tiles, rows), ceil_div(filters, vectors * lanes)
        row_bytes = rows * (height + 2) * (width + 2) * 4
        prefer_fused = tiles >= max(filters // 2, 12 * machine.cores)
        for fused in (prefer_fused, not prefer_fused):
            held = row_bytes * (vectors * lanes + channels * fused)
            most = max(machine.l2_bytes // 3 // held, ceil_div(24, rows))

            def finish_time(block: int) -> float:
                tasks = ceil_div(groups, block) * (1 if fused else panels)
                return ceil_div(tasks, machine.cores) * (block + 0.3)

            blocks = sorted({balanced(groups, n) for n in range(1, most + 1)}, key=finish_time)
            for block in dict.fromkeys([*blocks[:3], balanced(groups, 2 * most)]):
                yield dict(height=height, width=width, rows=rows, vectors=vectors, block=block, fused=fused)


@cc.schedule("conv.cpu.winograd", space)
def winograd(
    k: ir.Builder,
    w: cc.Workload,
    *,
    height: int,
    width: int,
    rows: int,
    vectors: int,
    block: int,
    fused: bool,
) -> None:
    """Image tiles are `height` x `width`. A block is `block` register tiles of `rows` image tiles."""
    weights, window, (dot, operand) = w.inputs[1], w.attrs["window"], _dot(w)
    (channels, filters), lanes, counts = weights.shape[2:], dot.lanes, _counts(w, w.live.shape, height, width)
    positions, tiles, held = (height + 2) * (width + 2), math.prod(counts), block * rows
    groups, zero, room = ceil_div(tiles, rows), ir.as_expr(0), cc.bound(tiles)

    # An odd number of cache lines to a position keeps the positions out of each other's cache sets.
    line = 64 // operand.size
    shape = (positions, (ceil_div((held if fused else room) * channels, line) | 1) * line)
    inputs = ir.Buffer("inputs", shape, operand, "local" if fused else "global")
    even = ir.Buffer("even", (held if fused else room,), "uint8", inputs.scope)
    scales = algebra.channel_scales(weights)
    spectrum = algebra.transformed_weights(weights, height, width)
    product = Contraction(  # the positions are the chunks of one long sum, each finished by itself
        batch=1,
        rows=room,
        columns=filters,
        depth=(positions * channels,),
        left=lambda _, slot, r: inputs[r[0] // channels, slot * channels + r[0] % channels],
        right=lambda _, r, f: spectrum[r[0] // channels, r[0] % channels, f].cast(operand),
        place=lambda _, tile, f: (tile, f),
    )
    panels = Panels(k, w.target.machine, Operands(product, dot, None), vectors, positions)

    def under_tap(_: Expr, pixel: Expr, r: Index) -> Expr:
        slot, i, j = ir.unravel(pixel, (room, height, width))
        return inputs[(i + r[0]) * (width + 2) + j + r[1], slot * channels + r[2]]

    plain = replace(
        product, depth=(3, 3, channels), left=under_tap, right=lambda _, r, f: weights[(*r, f)].cast(operand)
    )
    taps = Panels(k, w.target.machine, Operands(plain, dot, None), vectors)

    def corner(tile: Expr) -> tuple[Expr, ...]:
        image, *place = ir.unravel(tile, counts)
        phases = map(min, window.dilations, w.shape[1:3])
        axes = zip(place, phases, window.dilations, (height, width), strict=True)
        return image, *(n % phase + n // phase * (d * side) for n, phase, d, side in axes)

    def transform_input(tile: Expr, slot: Expr) -> None:
        gauge = algebra.Gauge(k, w, scales, corner(tile), (height, width), lanes)
        for c in k.vectors(channels, lanes):
            for p, value in enumerate(chain(*gauge.transform(c))):
                k.store(inputs, (p, slot * channels + c), value.cast(operand))
        levels = [k.let(ir.fold_lanes(algebra.greater, level)) for level in gauge.levels]
        k.store(even, slot, algebra.is_even(levels, _CONTRAST).cast(even.dtype))
        with k.when(even[slot].eq(0)):
            for i, j in k.nest(height + 2, width + 2):
                for c in k.vectors(channels, lanes):
                    value = gauge.read((i, j), c)
                    k.store(inputs, (i * (width + 2) + j, slot * channels + c), value.cast(operand))

    def store(tile: Expr, i: Expr | int, j: Expr | int, f: Expr, value: Expr) -> None:
        (image, top, left), (down, across) = corner(tile), window.dilations
        place = (top + i * down, left + j * across)
        w.store(k, (image, *place, f), value, ir.inside(place, w.shape[1:3]))

    def transform_output(tile: Expr, products: list[Expr], f: Expr) -> None:
        grid = [products[i : i + width + 2] for i in range(0, positions, width + 2)]
        for i, values in enumerate(algebra.output_transform(grid, k.let)):
            for j, value in enumerate(values):
                store(tile, i, j, f, value)

    def sum_directly(number: Expr, slot: Expr, n: Expr, columns: int) -> None:
        run = max(count for count in range(1, rows + 1) if width % count == 0)
        for row, start in k.nest(height, width // run):
            tile, sums = Tile(k, dot, run, ceil_div(columns, lanes)), k.local((run, taps.width), w.dtype)
            taps.accumulate(tile, zero, (slot * height + row) * width + start * run, n, zero)
            for j, vector, total in tile:
                k.store(sums, (j, vector * lanes + ir.lane(lanes)), total)
            for step in k.range(run):
                for f in k.vectors(columns, lanes):
                    store(number, row, start * run + step, n + f, sums[step, f])

    def tiles_of(part: Expr) -> Iterator[tuple[Expr, Expr]]:
        for slot in k.range(ir.minimum(tiles - part * held, held)):
            yield k.assume(part * held + slot, 0, room - 1), slot

    def one_panel(part: Expr, panel: Expr) -> None:
        products = k.local((held, positions, panels.width), w.dtype)
        for n, columns in k.tile(panel, filters, panels.width):
            for p in k.range(positions):
                for turn in k.range(ir.minimum(groups - part * block, block)):
                    for m, tall in k.tile(
                        k.assume(part * block + turn, 0, cc.bound(groups) - 1), tiles, rows
                    ):
                        tile = Tile(k, dot, tall, ceil_div(columns, lanes))
                        panels.accumulate(tile, zero, turn * rows if fused else m, n, p, (turn, block))
                        for i, j, total in tile:
                            k.store(products, (turn * rows + i, p, j * lanes + ir.lane(lanes)), total)
            for number, slot in tiles_of(part):
                with k.when(even[slot if fused else number].ne(0)):
                    for f in k.vectors(columns, lanes):
                        transform_output(number, [products[slot, p, f] for p in range(positions)], n + f)
                with k.otherwise():
                    sum_directly(number, slot if fused else number, n, columns)

    if fused:
        for (part,) in k.parallel(ceil_div(groups, block)):
            k.allocate(inputs)
            k.allocate(even)
            for number, slot in tiles_of(part):
                transform_input(number, slot)
            for panel in k.range(panels.count):
                one_panel(part, panel)
    else:
        for (number,) in k.parallel(tiles):
            transform_input(number, number)
        for panel, part in k.parallel(panels.count, ceil_div(groups, block)):
            one_panel(part, panel)
