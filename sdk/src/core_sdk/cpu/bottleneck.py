"""Depth-first fusion of expand, depthwise and project, the block that mobile networks are made of.

The tensors between the three are several times wider than the block's own, and would otherwise
travel through the last-level cache. Here a task goes down a band of the image, and holds only the
few expanded rows that the window covers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import core_compiler as cc
from core_compiler import ceil_div, ir, ops
from core_compiler.ir import Expr, Index, Tensor

from .depthwise import filter_row, run_length
from .panels import Operands, Panels
from .tile import Tile, cover_cycles, tile_shapes
from .vectors import balanced


class Layer(NamedTuple):
    """One op of a block. Its operands are numbered through the block's inputs and then its layers."""

    op: cc.Op
    operands: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]

    def define(self, tensors: Sequence[Tensor]) -> cc.Compute | cc.Procedure:
        return self.op.define(*(tensors[n] for n in self.operands), **dict(self.attrs))


@cc.op
def bottleneck(*inputs: Tensor, layers: tuple[Layer, ...]) -> cc.Compute | cc.Procedure:
    """A dense and a depthwise convolution, perhaps a pointwise one, and the elementwise ops between."""
    tensors = list(inputs)
    for layer in layers[:-1]:
        tensors.append(layer.define(tensors))
    return layers[-1].define(tensors)


def fuse_bottlenecks(graph: cc.Graph, target: cc.Target, _: cc.Precision | None = None) -> cc.Graph:
    """Fuses the blocks whose wide tensor would not stay in the cores' own caches."""
    machine, nearer = target.machine, set(takewhile(lambda key: key != "cpu", target.keys))
    rivals = (x for _, x in target.registry.collect("strategies") if x.key in nearer)
    if machine.vector_bytes < 16 or any(x.op in ("conv", cc.ANY_OP) for x in rivals):
        return graph  # a more specific key must still see each convolution

    def widen(value: cc.Value, readers: Mapping[cc.Value, int]) -> cc.Value | None:
        if value.op is not ops.conv or value.rank != 4 or value.dtype is not cc.DType.FLOAT32:
            return None
        (x, weights), window = value.inputs, value.attrs["window"]
        if x.dtype is not value.dtype or not weights.is_constant or value.attrs["fill"]:
            return None
        source, between = _source(x, readers)
        if source is None:
            return None
        if _is_depthwise(value) and source.op is ops.conv and source.attrs["groups"] == 1:
            is_light = source.inputs[1].is_constant and source.inputs[1].nbytes < machine.l2_bytes / 8
            images = 1 if cc.is_free(x.shape[0]) else x.shape[0]
            is_wide = images * math.prod(x.shape[1:]) * x.dtype.size / machine.cores > machine.l2_bytes / 2
            if (
                is_light
                and is_wide
                and source.inputs[0].dtype is value.dtype
                and source.inputs[1].shape[-2] < 128
            ):
                return _block([source, *between, value])
        elif source.op is bottleneck and window == ops.Window.square(1) and value.attrs["groups"] == 1:
            if len(_convolutions(source.attrs["layers"])) == 2 and weights.nbytes < machine.l2_bytes / 8:
                return _block([*_members(source), *between, value], source)
        return None

    return graph.rewrite(widen)


def _is_depthwise(conv: cc.Value) -> bool:
    return bool(1 < conv.attrs["groups"] == conv.inputs[0].shape[-1] == conv.shape[-1])


def _source(x: cc.Value, readers: Mapping[cc.Value, int]) -> tuple[cc.Value | None, list[cc.Value]]:
    """The one value from which `x` follows elementwise, and the ops between, if none is read elsewhere."""
    order = cc.topological([x], lambda v: v.is_constant or v.op.role is not cc.Role.ELEMENTWISE)
    computed = [value for value in order if not value.is_constant]
    sources = [value for value in computed if value.op.role is not cc.Role.ELEMENTWISE]
    uses = [x, *(y for value in computed if value not in sources for y in value.inputs)]
    private = all(value.shape == x.shape and readers.get(value, 0) <= uses.count(value) for value in computed)
    return (sources[0], computed[1:]) if len(sources) == 1 and private and len(computed) < 16 else (None, [])


def _members(block: cc.Value) -> list[cc.Value]:
    values = list(block.inputs)
    for layer in block.attrs["layers"]:
        values.append(layer.op(*(values[n] for n in layer.operands), **dict(layer.attrs)))
        values[-1].origin = block.origin
    return values[len(block.inputs) :]


def _block(members: list[cc.Value], replaced: cc.Value | None = None) -> cc.Value:
    """One value for the members. Those that read `replaced` read the depthwise convolution."""
    depthwise = [value for value in members if value.op is ops.conv][1]
    operands = {value: [depthwise if x is replaced else x for x in value.inputs] for value in members}
    inputs = list(dict.fromkeys(x for value in members for x in operands[value] if x not in operands))
    numbers = {value: n for n, value in enumerate([*inputs, *members])}
    layers = [Layer(x.op, tuple(numbers[y] for y in operands[x]), tuple(x.attrs.items())) for x in members]
    block = bottleneck(*inputs, layers=layers)
    block.origin = tuple(dict.fromkeys(name for value in members for name in value.origin))
    return block


def _convolutions(layers: Sequence[Layer]) -> list[int]:
    return [n for n, layer in enumerate(layers) if layer.op.name == "conv"]


def space(w: cc.Workload) -> Iterator[cc.Config]:
    images = 1 if cc.is_free(w.live.shape[0]) else w.shape[0]
    tasks = (ceil_div(w.target.machine.cores * n, images) for n in (1, 2, 4))
    bands = dict.fromkeys(balanced(w.shape[1], ceil_div(w.shape[1], n)) for n in tasks)
    return ({"band": band, "pixels": pixels} for band in bands for pixels in (8, 14))


@cc.schedule("bottleneck.cpu", space)
def schedule(k: ir.Builder, w: cc.Workload, *, band: int, pixels: int) -> None:
    """A task makes `band` rows of the result."""
    machine, layers = w.target.machine, w.attrs["layers"]
    first, middle, *last = _convolutions(layers)
    tensors = list(w.inputs)
    for layer in layers:
        tensors.append(layer.define(tensors))

    def finished(start: int, stop: int, index: Index, total: Expr) -> Expr:
        """What the layers between two convolutions make of the first one's result."""
        known = [
            *tensors[: len(w.inputs) + start],
            cc.Compute(tensors[len(w.inputs) + start].shape, lambda *_: total),
        ]
        for layer in layers[start + 1 : stop]:
            known.append(layer.define(known))
        return known[-1][index]

    def dense(
        product: Operands, width: int
    ) -> Callable[[Expr | int, Callable[[Expr, Expr, Expr], None]], None]:
        """A function that computes `width` rows of a product, from a given one, for a writer."""
        shape = min(
            tile_shapes(machine, width, product.vectors),
            key=lambda x: cover_cycles(width, product.vectors, x),
        )
        panels, zero = Panels(k, machine, product, shape[1]), ir.as_expr(0)

        def run(origin: Expr | int, write: Callable[[Expr, Expr, Expr], None]) -> None:
            for n, columns in k.tiles(product.contraction.columns, panels.width):
                for m, height in k.tiles(width, shape[0]):
                    tile = Tile(k, product.dot, height, ceil_div(columns, product.dot.lanes))
                    panels.accumulate(tile, zero, origin + m, n, zero)
                    for column, channel, total in panels.results(tile, m, n, columns):
                        write(column, channel, total)

        return run

    def operands(number: int) -> list[Tensor]:
        return [tensors[n] for n in layers[number].operands]

    (wide, filters), window = operands(middle), dict(layers[middle].attrs)["window"]
    (_, height, width, channels), (_, rows, columns, _) = wide.shape, w.shape
    stride, span = window.strides[0], window.spans[0]
    product = Operands.of(w.target, *operands(first), **dict(layers[first].attrs))
    expand, lanes = dense(product, width), product.dot.lanes
    padded = ceil_div(channels, lanes) * lanes
    line = ir.Buffer("line", (columns, padded), w.dtype, "local")
    if last:
        matrix = operands(last[0])[1]
        left = cc.Compute((columns, channels), lambda *i: line[i])
        project = dense(
            Operands.of(w.target, left, cc.Compute(matrix.shape[2:], lambda *i: matrix[(0, 0, *i)])), columns
        )

    for image, part in k.parallel(w.live.shape[0], ceil_div(rows, band)):
        ring = k.local((span, width, padded), w.dtype)
        k.allocate(line)
        for turn in k.range(ir.minimum(rows - part * band, band)):
            row = k.assume(part * band + turn, 0, rows - 1)
            top = row * stride - window.pads[0][0]
            fresh = ir.where(turn > 0, top + max(span - stride, 0), top)
            for y in k.range(ir.maximum(fresh, 0), ir.minimum(top + span, height)):

                def keep(x: Expr, c: Expr, total: Expr) -> None:
                    k.store(ring, (y % span, x, c), finished(first, middle, (image, y, x, c), total))

                expand((image * height + y) * width, keep)

            def store(x: Expr, c: Expr, total: Expr) -> None:
                w.store(k, (image, row, x, c), total)

            def pass_on(x: Expr, c: Expr, total: Expr) -> None:
                k.store(line, (x, c), finished(middle, last[0], (image, row, x, c), total))

            filter_row(
                k,
                window,
                wide.shape[1:],
                row,
                lambda y, x, c: ring[y % span, x, c],
                filters,
                pass_on if last else store,
                pixels=run_length(machine, window, columns, pixels),
                lanes=lanes,
            )
            if last:
                project(0, store)
