"""3x3 convolution by Winograd's method.

A task takes a block of image tiles through one product for each position of a tile, and transforms
the results while they are in its cache. With many tiles it is `fused`: it transforms its own inputs
too, and goes through every panel of filters. With few, the weights are what is large, so a first
kernel transforms all the inputs and each task takes one panel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Buffer, Expr

from .. import winograd as algebra
from .tile import BYTES_PER_CYCLE, Dot, Tile, cover_cycles, prefetch_share, tile_shapes
from .vectors import balanced

_SIZES = ((2, 2), (2, 4), (4, 2), (4, 4), (4, 6), (6, 6))


def _counts(w: cc.Workload, height: int, width: int) -> cc.Shape:
    return w.shape[0], -(-w.shape[1] // height), -(-w.shape[2] // width)


def _estimates(w: cc.Workload) -> list[tuple[float, int, int, int, int]]:
    """(cycles, height, width, rows, vectors) for the likely ways, best first."""
    machine, (channels, filters) = w.target.machine, w.inputs[1].shape[2:]
    lanes = Dot.plain(machine, w.dtype).lanes
    vectors, found = -(-filters // lanes), []
    for height, width in _SIZES:
        tiles, positions = math.prod(_counts(w, height, width)), (height + 2) * (width + 2)
        fetching = positions * channels * filters * 4 / BYTES_PER_CYCLE
        transforms = tiles * positions * (-(-channels // lanes) + vectors) * (1.5 + positions / 24)
        shapes = sorted(
            tile_shapes(machine, tiles, vectors),
            key=lambda shape: cover_cycles(tiles, vectors, shape),
        )
        for shape in shapes[:4]:
            products = positions * (channels + 4) * cover_cycles(tiles, vectors, shape)
            found.append(
                (
                    max(products, fetching) + 0.2 * min(products, fetching) + transforms,
                    height,
                    width,
                    *shape,
                )
            )
    return sorted(found)


def check(w: cc.Workload) -> str | None:
    if reason := algebra.refusal(w):
        return reason
    machine, (channels, filters) = w.target.machine, w.inputs[1].shape[2:]
    lanes = Dot.plain(machine, w.dtype).lanes
    if lanes < 4 or channels < lanes:
        return "the channels do not fill a vector"
    pixels, vectors = math.prod(w.shape[:3]), -(-filters // lanes)
    products = (
        9
        * channels
        * min(cover_cycles(pixels, vectors, s) for s in tile_shapes(machine, pixels, vectors))
    )
    direct = max(products, w.inputs[1].nbytes / BYTES_PER_CYCLE)
    return (
        None
        if _estimates(w)[0][0] < direct
        else "the transforms and larger weights would cost more than they save"
    )


def space(w: cc.Workload) -> Iterator[cc.Config]:
    machine, (channels, filters) = w.target.machine, w.inputs[1].shape[2:]
    lanes = Dot.plain(machine, w.dtype).lanes
    for _, height, width, rows, vectors in _estimates(w):
        tiles = math.prod(_counts(w, height, width))
        groups, panels = -(-tiles // rows), -(-filters // (vectors * lanes))
        row_bytes = rows * (height + 2) * (width + 2) * 4
        prefer_fused = tiles >= max(filters // 2, 12 * machine.cores)
        for fused in (prefer_fused, not prefer_fused):
            held = row_bytes * (vectors * lanes + channels * fused)
            most = max(machine.l2_bytes // 3 // held, -(-24 // rows))

            def finish_time(block: int) -> float:
                rounds = -(-groups // block) * (1 if fused else panels)
                return -(-rounds // machine.cores) * (block + 0.3)

            blocks = sorted({balanced(groups, n) for n in range(1, most + 1)}, key=finish_time)
            for block in dict.fromkeys([*blocks[:3], balanced(groups, 2 * most)]):
                yield {
                    "height": height,
                    "width": width,
                    "rows": rows,
                    "vectors": vectors,
                    "block": block,
                    "fused": fused,
                }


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
    x, weights = w.inputs
    dot, (channels, filters) = Dot.plain(w.target.machine, w.dtype), weights.shape[2:]
    lanes, span, positions = dot.lanes, vectors * dot.lanes, (height + 2) * (width + 2)
    counts = _counts(w, height, width)
    tiles = math.prod(counts)
    groups, panels = -(-tiles // rows), -(-filters // span)
    spectrum = algebra.transformed_weights(weights, height, width)
    packed = cc.Compute(
        (panels, positions, channels, span),
        lambda panel, p, c, f: ir.guard(
            panel * span + f < filters, spectrum[p, c, panel * span + f]
        ),
    ).stage

    def inputs_shape(count: int) -> cc.Shape:
        """An odd number of cache lines to a position, so that positions do not share cache sets."""
        return positions, (-(-count * channels // 16) | 1) * 16

    def transform_input(tile: Expr, into: Buffer, slot: Expr) -> None:
        image, row, column = ir.unravel(tile, counts)
        corner, window = (image, row * height, column * width), w.attrs["window"]
        for c in k.vectors(channels, lanes):
            patch = [
                [window.read(x, corner, (i, j), c, w.attrs["fill"]) for j in range(width + 2)]
                for i in range(height + 2)
            ]
            for p, value in enumerate(chain(*algebra.input_transform(patch, k.let))):
                k.store(into, (p, slot * channels + c), value)

    def multiply(
        part: Expr, panel: Expr, count: int, inputs: Buffer, origin: Expr | int, products: Buffer
    ) -> None:
        for p in k.range(positions):
            start = (panel * positions + p) * (channels * span)
            for turn in k.range(ir.minimum(groups - part * block, block)):
                for first, tall in k.tile(
                    k.assume(part * block + turn, 0, groups - 1), tiles, rows
                ):
                    tile = Tile(k, dot, tall, -(-count // lanes))
                    for c in k.range(channels):
                        tile.multiply(
                            lambda i: inputs[p, (first - origin + i) * channels + c],
                            lambda j: packed[panel, p, c, j * lanes + ir.lane(lanes)],
                        )
                        prefetch_share(k, packed, start, channels, span, turn, block, c)
                    for i, j, total in tile:
                        k.store(products, (turn * rows + i, p, j * lanes + ir.lane(lanes)), total)

    def transform_output(tile: Expr, products: Buffer, slot: Expr, first: Expr, count: int) -> None:
        image, row, column = ir.unravel(tile, counts)
        for f in k.vectors(count, lanes):
            grid = [
                [products[slot, i * (width + 2) + j, f] for j in range(width + 2)]
                for i in range(height + 2)
            ]
            for i, line in enumerate(algebra.output_transform(grid, k.let)):
                for j, value in enumerate(line):
                    place = (row * height + i, column * width + j)
                    w.store(k, (image, *place, first + f), value, ir.inside(place, w.shape[1:3]))

    def tiles_of(part: Expr) -> Iterator[tuple[Expr, Expr]]:
        for slot in k.range(ir.minimum(tiles - part * (block * rows), block * rows)):
            yield k.assume(part * (block * rows) + slot, 0, tiles - 1), slot

    def one_panel(part: Expr, panel: Expr, inputs: Buffer, origin: Expr | int) -> None:
        products = k.local((block * rows, positions, span), w.dtype)
        for first, count in k.tile(panel, filters, span):
            multiply(part, first // span, count, inputs, origin, products)
            for tile, slot in tiles_of(part):
                transform_output(tile, products, slot, first, count)

    if fused:
        for (part,) in k.parallel(-(-groups // block)):
            inputs = k.local(inputs_shape(block * rows), w.dtype)
            for tile, slot in tiles_of(part):
                transform_input(tile, inputs, slot)
            for panel in k.range(panels):
                one_panel(part, panel, inputs, part * (block * rows))
    else:
        inputs = k.workspace(inputs_shape(tiles), w.dtype)
        for (tile,) in k.parallel(tiles):
            transform_input(tile, inputs, tile)
        for panel, part in k.parallel(panels, -(-groups // block)):
            one_panel(part, panel, inputs, 0)
