"""Groups without a reduction: vectors along the last axis, or tiles where that would stride."""

import math
from collections.abc import Iterator
from typing import cast

import core_compiler as cc
from core_compiler import ceil_div, ir

from .launches import block_sizes, fills, spread, widest
from .tiles import is_contiguous


def refusal(w: cc.Workload) -> str | None:
    definition = w.definition
    if not isinstance(definition, cc.Compute) or definition.reduction or definition.stages:
        return "it is not a plain formula"
    return None


def _vector_index(position: ir.Expr, shape: cc.Shape, lanes: int) -> ir.Index:
    return ir.unravel(position * lanes + ir.lane(lanes), shape)


def _is_coalesced(w: cc.Workload, lanes: int) -> bool:
    """Whether vectors read runs of memory, or are so short an axis that neighbouring threads do."""
    position = ir.Var.counter("position", w.definition.size // lanes)
    vector = w.definition[_vector_index(position, w.shape, lanes)]
    return w.shape[-1] == lanes or is_contiguous(vector)


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    """An H100 starts only one block in 1.2 ns, so once they fill the machine each takes more."""
    machine, size = w.target.machine, w.definition.size
    most, choices = widest(size, w.dtype), [1]
    for lanes in (2, 4, 8):
        if lanes <= most and _is_coalesced(w, lanes):
            choices.insert(0 if fills(machine, 4 * size // lanes) else len(choices), lanes)
    usual, largest = block_sizes(machine)[0], max(block_sizes(machine))
    for lanes in choices:
        growing = [(usual, 1), *((largest, turns) for turns in (1, 2, 4, 8) if lanes * turns <= 16)]
        enough = (x for x in growing if size <= 4 * machine.cores * lanes * math.prod(x))
        blocks = [next(enough, growing[-1]), *growing, *((n, 1) for n in block_sizes(machine))]
        for threads, turns in dict.fromkeys(blocks):
            yield {"lanes": lanes, "threads": threads} | ({"turns": turns} if turns > 1 else {})


@cc.schedule("elementwise.gpu", _space)
def elementwise(k: ir.Builder, w: cc.Workload, lanes: int, threads: int, turns: int = 1) -> None:
    """A thread has a vector in each of `turns` parts of the result, and reads all before it writes any."""
    count = w.definition.size // lanes
    part = ceil_div(count, turns * threads) * threads if turns > 1 else count
    for (first,) in spread(k, [part], threads):
        positions = [first + start for start in range(0, count, part)]
        indices = [_vector_index(ir.minimum(position, count - 1), w.shape, lanes) for position in positions]
        values = [k.let(w.definition[index]) for index in indices]
        for position, index, value in zip(positions, indices, values, strict=True):
            w.store(k, index, value, position < count)


def _split(w: cc.Workload) -> int | None:
    """A place in the shape such that reads are contiguous in the axes before it, not those after."""

    def reads_along(split: int) -> bool:
        before, after = w.shape[:split], w.shape[split:]
        along = ir.Var.counter("along", before[-1] - 1) + ir.lane(2)
        return is_contiguous(w.definition[(*ir.counters(before[:-1]), along, *ir.counters(after))])

    splits = [axis + 1 for axis, n in enumerate(w.shape) if n > 1]
    if len(splits) < 2 or reads_along(splits[-1]):
        return None
    wide = (s for s in splits[:-1] if min(w.shape[s - 1], math.prod(w.shape[s:])) >= 8)
    return next(filter(reads_along, wide), None)


def transpose_refusal(w: cc.Workload) -> str | None:
    return refusal(w) or (None if _split(w) else "its reads and writes do not run along different axes")


def _transpose_space(w: cc.Workload) -> Iterator[cc.Config]:
    for side, passes in ((32, 4), (32, 8), (16, 1), (16, 4), (8, 4)):
        yield {"side": side, "passes": passes}


@cc.schedule("transpose.gpu", _transpose_space)
def transpose(k: ir.Builder, w: cc.Workload, side: int, passes: int) -> None:
    """A block reads a square along one side, and writes it along the other."""
    split = _split(w)
    assert split is not None
    outer, rows, inner = w.shape[: split - 1], w.shape[split - 1], w.shape[split:]
    columns, height = math.prod(inner), side // passes
    grid = (*outer, ceil_div(rows, side), ceil_div(columns, side))
    for block, thread in k.grid(math.prod(grid), side * height):
        *place, tile_row, tile_column = ir.unravel(block, grid)
        slow, fast = ir.unravel(thread, (height, side))
        square = k.shared((side, side + 1), w.dtype)
        for n in range(0, side, height):
            i, j = tile_row * side + fast, tile_column * side + slow + n
            value = w.definition[(*place, i, *ir.unravel(j, inner))]
            k.store(square, (fast, slow + n), ir.masked((i < rows) & (j < columns), value))
        k.barrier()
        for n in range(0, side, height):
            i, j = tile_row * side + slow + n, tile_column * side + fast
            index = (*place, i, *ir.unravel(j, inner))
            w.store(k, index, square[slow + n, fast], (i < rows) & (j < columns))


class _Copy:
    """What these schedules ask of a workload, for a tensor that goes to a buffer as it is."""

    def __init__(self, x: ir.Tensor, out: ir.Buffer, target: cc.Target) -> None:
        self.definition, self.shape, self.dtype, self.out, self.target = x, x.shape, x.dtype, out, target

    def store(self, k: ir.Builder, index: ir.Index, value: ir.Expr, mask: ir.Expr) -> None:
        k.store(self.out, index, ir.masked(mask, value), mask)


def staged(k: ir.Builder, x: ir.Tensor, target: cc.Target) -> ir.Buffer:
    """Writes a kernel that copies a tensor to a new workspace."""
    out = k.workspace(x.shape, x.dtype)
    w = cast(cc.Workload, _Copy(x, out, target))
    schedule = transpose if _split(w) else elementwise
    schedule(k, w, **next(iter(schedule.space(w))))
    return out
