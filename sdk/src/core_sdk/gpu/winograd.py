"""3x3 convolution by Winograd's method: transform the input, multiply, transform the products."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from heapq import merge
from itertools import chain, product

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index

from ..algebra import winograd
from ..algebra.contraction import Contraction
from .contraction import contract, problem
from .launches import spread
from .teams import Team
from .tilings import Costs, Extents, Tiling, cycles, tilings

_CONTRAST = 64
"""Twice a CPU's, since tiles are smaller, and one that is summed directly holds up its whole launch."""


def _tiles(w: cc.Workload, size: int) -> cc.Shape:
    return (w.shape[0], ceil_div(w.shape[1], size), ceil_div(w.shape[2], size))


def _timed(w: cc.Workload, size: int) -> Iterator[tuple[float, cc.Config]]:
    """The configurations for one size of tile, each after its cycles by the model."""
    machine, costs = w.target.machine, Costs()
    p = Extents((size + 2) ** 2, math.prod(_tiles(w, size)), w.shape[-1], w.inputs[0].shape[-1])
    moved = 4 * (p.batch * p.rows * (p.depth + p.columns) + w.inputs[0].size + w.output.size)
    transforms = 2.4 * costs.launch + costs.memory_byte * moved / machine.cores
    for config in tilings(p, machine):
        yield transforms + cycles(Tiling(**config), p, machine, costs), {"size": size, **config}


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    return (config for _, config in merge(_timed(w, 4), _timed(w, 2), key=lambda pair: pair[0]))


def wins(w: cc.Workload) -> bool:
    """Whether the model expects this to be faster than a direct convolution."""
    machine, direct = w.target.machine, problem(Contraction.of(w), w.dtype)
    ours = min(next(_timed(w, size), (math.inf,))[0] for size in (4, 2))
    rival = next(tilings(direct, machine), None)
    return rival is not None and bool(ours < cycles(Tiling(**rival), direct, machine, Costs()))


@cc.schedule("conv.gpu.winograd", _space)
def conv(k: ir.Builder, w: cc.Workload, size: int, **tiling: int) -> None:
    def multiply(c: Contraction, products: ir.Buffer) -> None:
        contract(k, c, w.dtype, Tiling(**tiling), lambda k, *args: k.store(products, *args))

    transformed(k, w, size, multiply)


def transformed(
    k: ir.Builder, w: cc.Workload, size: int, multiply: Callable[[Contraction, ir.Buffer], None]
) -> None:
    """The two transforms, around a `multiply` that must write its contraction to the buffer.

    Each tile of `size` x `size` outputs takes (size + 2) ** 2 products for each channel. The last
    kernel sums a tile directly if the first has found its inputs uneven.
    """
    span, tiles = size + 2, _tiles(w.live, size)
    count, channels, filters = math.prod(tiles), w.inputs[0].shape[-1], w.shape[-1]
    most = min(w.target.machine.default_threads, w.target.machine.max_threads)
    threads = 1 << (most.bit_length() - 1)
    team = min(threads, 1 << (channels - 1).bit_length())
    teams, scales = ceil_div(channels, team), winograd.channel_scales(w.inputs[1])
    weights = winograd.transformed_weights(w.inputs[1], size, size).stage
    inputs = k.workspace((span * span, count, channels), w.dtype)
    products = k.workspace((span * span, count, filters), w.dtype)
    levels = k.workspace((count, teams, winograd.Gauge.count(size, size)), w.dtype)

    def corner(tile: Expr) -> Index:
        image, row, column = ir.unravel(tile, tiles)
        return image, row * size, column * size

    for block, thread in k.grid(ceil_div(count * teams * team, threads), threads):
        number = block * (threads // team) + thread // team
        tile, part = ir.unravel(k.let(ir.minimum(number, cc.bound(count) * teams - 1)), levels.shape[:2])
        channel = part * team + thread % team
        gauge = winograd.Gauge(k, w, scales, corner(tile), (size, size))
        with k.when((number < count * teams) & (channel < channels)):
            channel = k.assume(channel, 0, channels - 1)
            for p, value in enumerate(chain(*gauge.transform(channel))):
                k.store(inputs, (p, tile, channel), value)
        found = Team(k, thread, threads, team).combine(winograd.greater, gauge.levels)
        with k.when((number < count * teams) & (thread % team).eq(0)):
            for n, level in enumerate(found):
                k.store(levels, (tile, part, n), level)

    live = cc.Compute((span * span, count, channels), lambda *i: inputs[i]) if cc.is_free(count) else inputs
    multiply(Contraction.matmul(live, weights), products)

    for tile, f in spread(k, (count, filters), threads):
        patch = [[k.let(products[i * span + j, tile, f]) for j in range(span)] for i in range(span)]
        parts = [[levels[tile, part, n] for part in range(teams)] for n in range(levels.shape[-1])]
        even = k.let(winograd.is_even([reduce(winograd.greater, x) for x in parts], _CONTRAST))
        results = [list(map(k.register, row)) for row in winograd.output_transform(patch)]
        with k.when(~even):
            _sum_directly(k, w, corner(tile), f, results)
        image, top, left = corner(tile)
        for i, j in product(range(size), repeat=2):
            pixel = (top + i, left + j)
            w.store(k, (image, *pixel, f), results[i][j], ir.inside(pixel, w.shape[1:3]))


def _sum_directly(
    k: ir.Builder, w: cc.Workload, corner: Index, f: Expr, totals: list[list[ir.Register]]
) -> None:
    """One filter over one tile. A row of taps at a time takes few registers, which every thread must have."""
    (x, weights), size = w.inputs, len(totals)
    for total in chain(*totals):
        k.set(total, 0.0)
    for row, channel in k.nest(3, x.shape[-1]):
        taps = [k.let(weights[row, n, channel, f]) for n in range(3)]
        for i, line in enumerate(totals):
            read = partial(w.attrs["window"].read, x, corner, channel=channel, fill=w.attrs["fill"])
            under = [k.let(read((i + row, j))) for j in range(size + 2)]
            for (j, total), (n, tap) in product(enumerate(line), enumerate(taps)):
                k.set(total, ir.fma(under[j + n], tap, total))
