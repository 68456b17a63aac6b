"""Groups without a reduction: vectors along the last axis, or tiles where that would stride."""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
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
    vector = w.definition[_vector_index(position, w.live.shape, lanes)]
    return w.shape[-1] == lanes or is_contiguous(vector)


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    """An H100 starts only one block in 1.2 ns, so once they fill the machine each takes more."""
    machine, size, shape = w.target.machine, w.definition.size, w.live.shape
    fixed = math.prod(takewhile(lambda n: not cc.is_free(n), reversed(shape)))
    most, choices = widest(fixed, w.dtype), [1]
    for lanes in (2, 4, 8):
        if lanes <= most and _is_coalesced(w, lanes):
            choices.insert(0 if fills(machine, 4 * size // lanes) else len(choices), lanes)
    usual, largest = block_sizes(machine)[0], max(block_sizes(machine))
    counts = (1,) if cc.is_free(*shape) else (1, 2, 4, 8)
    for lanes in choices:
        growing = [(usual, 1), *((largest, turns) for turns in counts if lanes * turns <= 16)]
        enough = (x for x in growing if size <= 4 * machine.cores * lanes * math.prod(x))
        blocks = [next(enough, growing[-1]), *growing, *((n, 1) for n in block_sizes(machine))]
        for threads, turns in dict.fromkeys(blocks):
            yield {"lanes": lanes, "threads": threads} | ({"turns": turns} if turns > 1 else {})


@cc.schedule("elementwise.gpu", _space)
def elementwise(
    k: ir.Builder, w: cc.Workload, lanes: int, threads: int, turns: int = 1, runs: int = 1
) -> None:
    """A thread has a vector in each of `turns` parts of the result, and reads all before it writes any."""
    shape, count = w.live.shape, math.prod(w.live.shape) // lanes
    part = ceil_div(count, turns * threads) * threads if turns > 1 else count
    for (first,) in spread(k, [part], threads, runs):
        positions = [first + start for start in range(0, count, part)] if turns > 1 else [first]
        indices = [_vector_index(ir.minimum(at, cc.bound(count) - 1), shape, lanes) for at in positions]
        values = [k.let(w.definition[index]) for index in indices]
        for position, index, value in zip(positions, indices, values, strict=True):
            w.store(k, index, value, position < cc.bound(count))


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


_Store = Callable[[ir.Index, ir.Expr, ir.Expr], None]


class _Formula:
    """What these schedules ask of a workload."""

    def __init__(self, x: cc.Compute, store: _Store, target: cc.Target) -> None:
        self.definition, self.live, self.dtype, self.target = x.bounded, x, x.dtype, target
        self.shape, self.store = self.definition.shape, lambda _, *args: store(*args)


def write(k: ir.Builder, x: cc.Compute, store: _Store, target: cc.Target, runs: int = 1) -> None:
    """Writes a kernel that gives `store` each index of a formula, with its value and a mask."""
    w = cast(cc.Workload, _Formula(x, store, target))
    if not cc.is_free(runs, *x.shape) and _split(w):
        transpose(k, w, **next(_transpose_space(w)))
    else:
        elementwise(k, w, **next(_space(w)), runs=runs)


def staged(k: ir.Builder, x: cc.Compute, target: cc.Target, runs: int = 1) -> ir.Buffer:
    """Writes a kernel that copies a formula to a new workspace."""
    out = k.workspace(cc.bounds(x.shape), x.dtype)
    write(k, x, lambda index, value, mask: k.store(out, index, value, mask), target, runs)
    return out


@cc.schedule("compact.gpu")
def compact(k: ir.Builder, w: cc.Workload) -> None:
    (x,) = w.live.inputs

    def store(index: ir.Index, value: ir.Expr, mask: ir.Expr) -> None:
        k.store_flat(w.output, ir.ravel(index, x.shape), value, mask)

    write(k, cc.Compute(x.shape, lambda *i: x[i]), store, w.target)
