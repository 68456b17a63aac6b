"""Vector loops for any compute definition: elementwise code, copies, pooling and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import core_compiler as cc
from core_compiler import ceil_div, default_schedule, ir
from core_compiler.ir import Expr, Index

Store = Callable[[Index, Expr], None]

_TASK = 2048
"""Elements, times the length of their reductions, that make a task worth its set-up."""


def lanes_for(machine: cc.Machine, dtype: cc.DType) -> int:
    """The lanes of one register, in the type that arithmetic on `dtype` is done in."""
    return max(machine.vector_bytes // dtype.accumulator.size, 1)


def lanes_to_reduce(machine: cc.Machine, dtype: cc.DType) -> int:
    """Four registers of totals hide the latency of adding to each. A scalar core gets no vectors."""
    lanes = lanes_for(machine, dtype)
    return 4 * lanes if lanes > 1 else 1


def scattered(*exprs: Expr) -> int:
    """How many of the loads in `exprs` read lanes that are not neighbours."""
    return sum(not _contiguous(x.index) for x in ir.walk(*exprs) if isinstance(x, ir.Load))


def _contiguous(index: Expr) -> bool:
    split = ir.lane_stride(index)
    return split is not None and split[1] in (0, 1)


def _sample(shape: cc.Shape, split: int, lanes: int) -> Index:
    """A typical index into `shape` when the axes from `split` on are walked as one, in vectors."""
    length = math.prod(shape[split:])
    lanes = min(lanes, length)
    *outer, vector = ir.counters((*shape[:split], length // lanes))
    return (*outer, *ir.unravel(vector * lanes + ir.lane(lanes), shape[split:]))


def fill(
    k: ir.Builder,
    machine: cc.Machine,
    tensor: cc.Compute,
    store: Store,
    finish: Callable[[Index, Expr], tuple[Expr, Expr]] | None = None,
) -> None:
    """One kernel that computes `tensor` in vectors, along whichever axes keep memory contiguous.

    `finish` is `Workload.finish`, if `store` is the workload's.
    """
    sizes, tensor = tensor.live.shape, tensor.bounded
    shape, lanes = tensor.shape, (lanes_to_reduce if tensor.reduction else lanes_for)(machine, tensor.dtype)

    def cost(split: int) -> float:
        """For each element: one for a vector's worth of work, and one for each stray access."""
        index = _sample(shape, split, lanes)
        term = tensor.term(index + ir.counters(tensor.extents))
        strays = scattered(term)
        if finish:
            position, final = finish(
                index, ir.Var("result", tensor.dtype, max(i.lanes for i in index or [term]))
            )
            strays += (scattered(final) + (not _contiguous(position))) / math.prod(tensor.extents)  # type: ignore[assignment]
        masks = sum(
            x.lanes > 1 and x.dtype is cc.DType.INDEX and isinstance(x, ir.Apply) for x in ir.walk(term)
        )
        return (1 + masks) / min(math.prod(shape[split:]), lanes) + strays

    last_free = max((axis for axis, size in enumerate(sizes) if cc.is_free(size)), default=0)
    split = min(range(last_free, len(shape) + 1), key=cost)
    if tensor.extents and not scattered(_sample_term(tensor, lanes)):
        if cost(split) > 1 / min(tensor.extents[-1], lanes) + 4 / math.prod(tensor.extents):
            for index in k.parallel(*sizes):
                store(index, reduce_along(k, tensor, index, lanes))
            return
    if not tensor.reduction and cost(split) >= 1 and (axis := _reading_axis(tensor, lanes)) is not None:
        _fill_transposing(k, tensor, store, axis, lanes)
        return
    budget = max(_TASK // max(math.prod(tensor.extents), 1), lanes)
    for index in _vector_tasks(k, sizes, split, lanes, budget):
        store(index, default_schedule.element(k, tensor, index))


def _vector_tasks(k: ir.Builder, shape: cc.Shape, split: int, lanes: int, budget: int) -> Iterator[Index]:
    """Vector indices that cover `shape`, in parallel tasks of about `budget` elements."""
    outer, inner = shape[:split], cc.bounds(shape[split:])
    length, size = math.prod(shape[split:]), budget // lanes * lanes
    if cc.is_free(length):
        for *index, number in k.parallel(*outer, ceil_div(length, size)):
            first = number * (size // lanes)
            for vector in k.range(first, ir.minimum(first + size // lanes, ceil_div(length, lanes))):
                for start, count in k.tile(vector, length, lanes):
                    yield (*index, *ir.unravel(start + ir.lane(count), inner))
    elif length > budget or not outer:
        for *index, number in k.parallel(*outer, ceil_div(length, size)):
            for start, count in k.tile(number, length, size):
                for vector in k.vectors(count, lanes):
                    yield (*index, *ir.unravel(start + vector, inner))
    else:
        size = balanced(cc.bound(outer[-1]), budget // length)
        for *index, number in k.parallel(*outer[:-1], ceil_div(outer[-1], size)):
            for last in k.range(number * size, ir.minimum(number * size + size, outer[-1])):
                for vector in k.vectors(length, lanes):
                    yield (*index, last, *ir.unravel(vector, inner))


def balanced(extent: int, most: int) -> int:
    """The size, at most `most`, that cuts `extent` into the fewest and most equal parts."""
    return ceil_div(extent, ceil_div(extent, max(most, 1)))


def _sample_term(tensor: cc.Compute, lanes: int) -> Expr:
    return tensor.term(ir.counters(tensor.shape) + _sample(tensor.extents, len(tensor.extents) - 1, lanes))


def reduce_along(
    k: ir.Builder, tensor: cc.Compute, index: Index, lanes: int, adapt: Callable[[Expr], Expr] = lambda x: x
) -> Expr:
    """One element of a reduction, with the vectors along the last reduced axis."""
    assert tensor.reduction
    reduction, (*outer, length) = tensor.reduction, tensor.live.extents

    def part(start: int, count: int, width: int) -> Expr:
        def term(r: Index) -> Expr:
            at = start + r[-1] * width + ir.lane(width)
            value = adapt(tensor.term((*index, *r[:-1], at)))
            return ir.masked(at < length, value) if cc.is_free(start) else value

        totals = default_schedule.accumulate(
            k, replace(reduction, extents=(*outer, count)), tensor.dtype, term, width
        )
        return k.let(ir.fold_lanes(reduction.combine, k.let(totals)))

    whole, tail = divmod(length, lanes)
    parts = [part(0, whole, lanes)] if whole else []
    parts += (
        [part(whole * lanes, 1, min(lanes, cc.bound(length)) if cc.is_free(tail) else tail)] if tail else []
    )
    return parts[0] if len(parts) == 1 else reduction.combine(*parts)


def stage(k: ir.Builder, machine: cc.Machine, tensor: cc.Compute) -> ir.Buffer:
    """`tensor` in memory: packed at compile time if it is constant, and else by a kernel here."""
    if tensor.stage.scope != "constant":
        fill(k, machine, tensor, partial(k.store, tensor.stage))
    return tensor.stage


def transposed(k: ir.Builder, rows: Sequence[Expr], side: int) -> list[Expr]:
    """The columns of some vectors, by log2(side) rounds of zips; `side` covers both dimensions."""
    tall, wide = len(rows), rows[0].lanes
    padded = [k.let(ir.shuffle([row], [min(n, wide - 1) for n in range(side)])) for row in rows]
    padded += padded[-1:] * (side - tall)
    zips = [[start + n // 2 + n % 2 * side for n in range(side)] for start in (0, side // 2)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(padded, padded[side // 2 :], strict=False)
        padded = [k.let(ir.shuffle(pair, picks)) for pair in pairs for picks in zips]
    return [ir.lanes_of(column, 0, tall) for column in padded[:wide]]


def _reading_axis(tensor: cc.Compute, lanes: int) -> int | None:
    """An axis other than the last along which every load is contiguous, as in a transpose."""
    for axis in reversed(range(tensor.rank - 1)):
        index = list(ir.counters(tensor.shape))
        index[axis] = _sample(tensor.shape[axis : axis + 1], 0, lanes)[0]
        wide_enough = 2 * tensor.shape[-1] >= lanes or axis == tensor.rank - 2
        if wide_enough and 2 * tensor.shape[axis] >= lanes > 1 and not scattered(tensor[index]):
            return axis
    return None


def _fill_transposing(k: ir.Builder, tensor: cc.Compute, store: Store, axis: int, lanes: int) -> None:
    """Reads squares in vectors along `axis`, and writes them in vectors along the last axis."""
    *leading, length = tensor.live.shape
    leading[axis] = ceil_div(leading[axis], lanes)
    for index in k.parallel(*leading):
        before, after = index[:axis], index[axis + 1 :]
        for row, tall in k.tile(index[axis], tensor.shape[axis], lanes):
            for start, wide in k.tiles(length, lanes):
                rows = row + ir.lane(tall)
                reads = [ir.splat(tensor[(*before, rows, *after, start + n)], tall) for n in range(wide)]
                if 2 * tensor.shape[-1] < lanes:  # a few channels: the square is one run of memory
                    picks = [n % wide * tall + n // wide for n in range(tall * wide)]
                    run = ir.unravel(row * wide + ir.lane(tall * wide), tensor.shape[-2:])
                    store((*before, *run), ir.shuffle(reads, picks))
                    continue
                for n, line in enumerate(transposed(k, reads, lanes)):
                    store((*before, row + n, *after, start + ir.lane(wide)), line)


def has_formula(w: cc.Workload) -> str | None:
    return None if isinstance(w.definition, cc.Compute) else "the op has no formula to vectorise"


@cc.schedule("vectors.cpu")
def vectors(k: ir.Builder, w: cc.Workload) -> None:
    assert isinstance(w.definition, cc.Compute)
    for step in w.definition.stages:
        stage(k, w.target.machine, step.definition)
    fill(k, w.target.machine, w.definition, partial(w.store, k), w.finish)


@cc.schedule("concat.cpu")
def concat(k: ir.Builder, w: cc.Workload) -> None:
    """A plain copy for each part, where the definition would try every part at every element."""
    w = w.live
    axis, start = w.attrs["axis"], 0
    for part in w.inputs:

        def placed(index: Index) -> Index:
            return (*index[:axis], index[axis] + start, *index[axis + 1 :])

        def store(index: Index, value: Expr) -> None:
            own = index[axis] < part.shape[axis] if cc.is_free(part.shape[axis]) else None
            w.store(k, placed(index), value, own)

        copy = cc.Compute((*w.shape[:axis], part.shape[axis], *w.shape[axis + 1 :]), lambda *i: part[i])
        fill(
            k,
            w.target.machine,
            copy,
            store,
            lambda i, x: w.finish(placed(i), x),
        )
        start += part.shape[axis]
