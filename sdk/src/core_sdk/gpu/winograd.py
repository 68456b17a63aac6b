"""3x3 convolution by Winograd's method: transform the input, multiply, transform the products."""

import math
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import product

import core_compiler as cc
from core_compiler import ceil_div, ir

from ..algebra import winograd
from ..algebra.contraction import Contraction
from .contraction import contract, problem
from .launches import spread
from .tilings import Costs, Problem, Tiling, cycles, tilings


def _tiles(w: cc.Workload, size: int) -> cc.Shape:
    return (w.shape[0], ceil_div(w.shape[1], size), ceil_div(w.shape[2], size))


def _timed(w: cc.Workload, size: int) -> Iterator[tuple[float, cc.Config]]:
    """The configurations for one size of tile, each after its cycles by the model."""
    machine, costs = w.target.machine, Costs()
    p = Problem((size + 2) ** 2, math.prod(_tiles(w, size)), w.shape[-1], w.inputs[0].shape[-1])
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

    Each tile of `size` x `size` outputs takes (size + 2) ** 2 products for each channel.
    """
    x, span, tiles = w.inputs[0], size + 2, _tiles(w, size)
    count, channels, filters = math.prod(tiles), x.shape[-1], w.shape[-1]
    threads = min(w.target.machine.default_threads, w.target.machine.max_threads)
    weights = winograd.transformed_weights(w.inputs[1], size, size).stage
    inputs = k.workspace((span * span, count, channels), w.dtype)
    products = k.workspace((span * span, count, filters), w.dtype)

    for tile, channel in spread(k, (count, channels), threads):
        image, row, column = ir.unravel(tile, tiles)
        corner = (image, row * size, column * size)
        patch = [
            [k.let(w.attrs["window"].read(x, corner, (i, j), channel, w.attrs["fill"])) for j in range(span)]
            for i in range(span)
        ]
        transformed = winograd.input_transform(patch)
        for i, j in product(range(span), repeat=2):
            k.store(inputs, (i * span + j, tile, channel), transformed[i][j])

    multiply(Contraction.matmul(inputs, weights), products)

    for tile, channel in spread(k, (count, filters), threads):
        image, row, column = ir.unravel(tile, tiles)
        patch = [[k.let(products[i * span + j, tile, channel]) for j in range(span)] for i in range(span)]
        results = winograd.output_transform(patch)
        for i, j in product(range(size), repeat=2):
            pixel = (row * size + i, column * size + j)
            w.store(k, (image, *pixel, channel), results[i][j], ir.inside(pixel, w.shape[1:3]))
