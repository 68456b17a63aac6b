"""Matmul and convolution: a ring of tiles in shared memory, filled ahead of a multiplier.

A small problem is bound by latency, so all that does not depend on the kernel before is done while
that one runs: constant weights are packed as the very image of the tiles, and are on their way to
shared memory before `await_inputs`. Its depth is split among warps (`slices`) and among the blocks
of a cluster (`split`), which add up their sums through shared memory, in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce
from heapq import merge
from itertools import chain
from operator import itemgetter
from typing import Any

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Buffer, Builder, Expr, Index
from core_sdk.algebra.contraction import Contraction, is_depthwise
from core_sdk.gpu import windows
from core_sdk.gpu.launches import between, tiers

from . import costs, intrinsics as cu, layouts, persistent, tensorcores, tiling
from .epilogue import Epilogue, Part, Sink, place
from .multipliers import MULTIPLIERS, Multiplier, Stage
from .tiles import Layout, Team, only, pointer
from .tiling import Tiling

_BRIEF = 6.0
"""A kernel of fewer microseconds gains more by starting beside the one before than by staying."""


def refusal(w: cc.Workload) -> str | None:
    a, b = (x.dtype for x in w.inputs)
    if is_depthwise(w):
        return "the convolution is depthwise"
    if w.attrs.get("groups", 1) > 1 and not windows.refusal(w):
        return "its groups are too small to fill a tile"
    if tensorcores.multiplies(a, b):
        return None
    if not a is b is DType.FLOAT32:
        return f"it does not multiply {a} by {b}"
    if w.op == "matmul" and (cc.strides_of(w.inputs[0]) or (1,))[-1] > 1:
        return "the left operand is transposed"
    return None


def _ranked(w: cc.Workload, rows: int | None = None) -> Iterator[tuple[float, cc.Config]]:
    """Both families by their models, for all the rows or for some."""
    p, staying = tiling.Product.of(w), layouts.ranked(w, rows)
    passing = costs.ranked(p._replace(rows=rows or p.rows), w.target.machine)
    first = next(passing)
    operands = layouts.Operands.in_place(w) if staying else None
    if first[0] < _BRIEF:
        return chain([first], merge(passing, staying, key=itemgetter(0)))
    gain = 0.9 if operands and not operands.deep else 0.5  # The others' threads would load single elements.
    staying = [(time * gain, config) for time, config in staying]
    return merge([first], passing, staying, key=itemgetter(0))


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    return costs.best(_ranked(w))


def _build(k: Builder, w: cc.Workload, **config: Any) -> None:
    """Free rows get a kernel for each tier. The configuration is that of the highest."""
    machine, right, tiered = w.target.machine, layouts.shared_weights(w), layouts.has_free_rows(w)
    c = layouts.contraction(w, w.live.inputs[0], right) if tiered else Contraction.of(w)
    for most, runs in tiers(c.rows):
        chosen = dict(config if most == cc.bound(c.rows) else next(_ranked(w, most))[1])
        if chosen["unit"] == layouts.UNIT:
            layout = layouts.Layout(*(chosen[name] for name in layouts.Layout._fields))
            (outer, inner), height = persistent.row_runs(w), layout.rows * layout.cluster
            is_dense = (
                between(4 * inner - 3 * height * ceil_div(inner, height), -1) if math.prod(outer) != 1 else 1
            )
            persistent.contract(k, w, layout, right, runs * is_dense)
            if not (runs := runs * (1 - is_dense)):
                continue
            chosen = dict(next(costs.ranked(tiling.Product.of(w)._replace(rows=most), machine))[1])
        contract(k, machine, c, w, Tiling(**chosen), most, runs, packs=not tiered)


def contract(
    k: Builder, machine: cc.Machine, c: Contraction, sink: Sink, t: Tiling,
    most: int | None = None, runs: int = 1, packs: bool = True,
) -> None:  # fmt: skip
    """Writes the kernel that computes a contraction, for a tier of its rows or for all.

    If it `packs`, constant weights become the image of its own tiles.
    """
    grid = (
        c.batch,
        ceil_div(cc.least(c.rows, most or c.rows), t.rows),
        ceil_div(c.columns, t.columns),
        t.split,
    )
    blocks = math.prod(grid)
    share = int(tiling.share(cc.bound(blocks), t.split, machine))
    resident = min(int(t.resident), 2 * share)
    spare = min(65536 // (t.threads * resident), 255) - int(t.registers) + (40 if "mma" in t.unit else 8)
    for block, thread in k.grid(blocks * runs, t.threads, cluster=t.split, resident=resident, share=share):
        _Block(Team(k, thread, t.threads), machine, c, sink, t, ir.unravel(block, grid), packs).write(spare)


class _Block:
    def __init__(
        self,
        team: Team,
        machine: cc.Machine,
        c: Contraction,
        sink: Sink,
        t: Tiling,
        place: Index,
        packs: bool,
    ) -> None:
        self.k, self.team, self.sink, self.c, self.t = team.k, team, sink, c, t
        self.batch, self.down, self.across, self.rank = place
        self.steps = ceil_div(c.total_depth, t.depth * t.split)
        k, (batch, m, n, *r) = self.k, ir.counters((c.batch, c.rows, c.columns, *c.depth))
        a, b = c.left(batch, m, tuple(r)), c.right(batch, tuple(r), n)
        run = 4 if t.slices * t.split > 1 else min(max(cu.CHUNK // sink.output.dtype.size, 2), 8)
        self.unit: Multiplier = MULTIPLIERS[t.unit](k, team.thread, t, (a.dtype, b.dtype), run)
        self.stages = min(t.stages, self.steps)
        self.ahead = self.steps if self.steps <= t.stages else t.stages - 1 - self.unit.lag
        """How many steps' tiles are on their way when a step begins."""
        # The tiles come first, where they have the alignment that their swizzle needs.
        self.lefts = k.shared((self.stages * self.unit.left.size,), a.dtype)
        self.rights = k.shared((self.stages * self.unit.right.size,), b.dtype)
        self.constant = cc.is_constant(cc.Compute((), lambda: b))
        self.packed = self._pack() if self.constant and packs else None
        self.bulk = self.packed is not None and "bulk_copy" in machine.features
        self.signals = k.shared((self.stages + 1,), DType.UINT64)
        """One for each stage's bulk copy, and the last for the cluster's sums."""

    def write(self, spare: int) -> None:
        """`spare` is how many registers the main loop leaves for the epilogue's operands."""
        k, t, unit = self.k, self.t, self.unit
        self._begin()
        parts, sums = unit.parts(), []
        if t.slices > 1:
            sums.append(_Sum(self, t.slices, t.rows))
        if t.split > 1:
            sums.append(_Sum(self, t.split, t.rows // t.split))
        epilogue = Epilogue(k, self.sink, map(self._place, sums[-1].parts() if sums else parts))
        epilogue.fetch("constant", min(spare // 2, 16))
        if t.split > 1:
            k.call(cu.await_cluster)

        k.call(cu.await_inputs)
        for step in ir.as_index(range(self.ahead)):
            self._fetch_inputs(step)
            k.call(cu.commit_copies)
        epilogue.fetch("input", min(spare, 48))
        for step in k.range(self.steps):
            k.call(cu.await_copies(self.ahead - 1))
            if t.unit == "wgmma" or (self.bulk and self.steps > self.stages):
                k.call(cu.fence_engines)
            k.barrier()
            slot = step % self.stages
            if self.bulk:
                turn = (step // self.stages % 2).cast(DType.INT32)
                k.call(cu.await_signal, self.signals.address(slot), turn)
            left = Stage(self.lefts, slot * unit.left.size)
            right = Stage(self.rights, slot * unit.right.size)
            unit.step(left, right, partial(self._refill, step + self.ahead))
        unit.finish()

        if t.slices > 1:
            parts = sums[0].among_warps(parts, unit.slice)
        if t.split > 1:
            parts = sums[-1].among_blocks(parts)
        epilogue.store([part.value for part in parts])

    def _begin(self) -> None:
        """What needs nothing of the kernel before: signals, and the first weights."""
        k, t = self.k, self.t
        if self.bulk or t.split > 1:
            with k.when(self.team.thread.eq(0)):
                for number in k.range(self.stages + 1):
                    k.call(cu.init_signal, self.signals.address(number))
                k.call(cu.publish_signals)
                if t.split > 1:
                    nbytes = t.rows * t.columns * self.sink.dtype.size
                    k.call(cu.expect_bytes, self.signals.address(self.stages), nbytes)
        if t.split > 1:
            k.call(cu.join_cluster)
        if not self.constant:
            return
        for step in k.range(self.ahead):
            self._fetch_weights(step)
        if self.packed and self.bulk and self.steps > self.ahead:
            with k.when(self.team.thread.eq(0) & self.down.eq(0)):
                nbytes = (self.steps - self.ahead) * self.unit.right.size * self.packed.dtype.size
                rest = pointer(self.packed, self._weights(self.ahead))
                k.call(cu.prefetch_bulk(self.packed.dtype), rest, nbytes)

    def _refill(self, step: Expr) -> None:
        if self.steps > self.ahead:
            with self.k.when(step < self.steps):
                step = self.k.assume(step, self.ahead, self.steps - 1)
                self._fetch_inputs(step)
                if self.constant:
                    self._fetch_weights(step)
        self.k.call(cu.commit_copies)

    def _fetch_inputs(self, step: Expr) -> None:
        c, t, unit = self.c, self.t, self.unit

        def left(row: Expr, column: Expr) -> Expr:
            m, r = self.down * t.rows + row, (self.rank * self.steps + step) * t.depth + column
            value = c.left(self.batch, m, ir.unravel(r, c.depth))
            return only((m < c.rows) & (r < c.total_depth), value)

        self.team.fill(self.lefts, step % self.stages * unit.left.size, unit.left, left)
        if not self.constant:
            self._fetch_weights(step)

    def _right(self, batch: Expr, across: Expr, step: Expr, row: Expr, column: Expr) -> Expr:
        c, (r, n) = self.c, self.unit.operand(row, column)
        r, n = step * self.t.depth + r, across * self.t.columns + n
        return only((r < c.total_depth) & (n < c.columns), c.right(batch, ir.unravel(r, c.depth), n))

    def _pack(self) -> Buffer:
        c, t, layout = self.c, self.t, self.unit.right
        shape = (c.batch, ceil_div(c.columns, t.columns), t.split * self.steps, layout.size)
        return cc.Compute(shape, lambda *i: self._right(i[0], i[1], i[2], *layout.index(i[3]))).stage

    def _weights(self, step: Expr | int) -> Expr:
        """Where the packed tile for a step starts."""
        assert self.packed is not None
        return ir.ravel((self.batch, self.across, self.rank * self.steps + step, 0), self.packed.shape)

    def _fetch_weights(self, step: Expr) -> None:
        k, packed, size, slot = self.k, self.packed, self.unit.right.size, step % self.stages
        if packed is None:
            right = partial(self._right, self.batch, self.across, self.rank * self.steps + step)
            self.team.fill(self.rights, slot * size, self.unit.right, right)
            return
        if not self.bulk:
            whole, start = Layout(1, size, packed.dtype), self._weights(step)
            self.team.fill(self.rights, slot * size, whole, lambda _, i: packed.flat(start + i))
            return
        with k.when(self.team.thread.eq(0)):
            signal, nbytes = self.signals.address(slot), size * packed.dtype.size
            ends = pointer(self.rights, slot * size), pointer(packed, self._weights(step))
            k.call(cu.expect_bytes, signal, nbytes)
            k.call(cu.copy_bulk(packed.dtype), *ends, nbytes, signal)

    def _place(self, part: Part) -> tuple[Index, Expr]:
        top = self.down * self.t.rows + self.rank * (self.t.rows // self.t.split)
        return place(self.c, self.batch, top, self.across * self.t.columns, part)


class _Sum:
    """Shared memory in which several versions of some `rows` of the tile meet."""

    def __init__(self, block: _Block, versions: int, rows: int) -> None:
        self.block, self.k, self.versions, self.rows = block, block.k, versions, rows
        self.columns = block.t.columns
        pitch = tiling.sum_pitch(block.t)
        self.memory = self.k.shared((versions, rows, pitch), block.sink.dtype)

    def parts(self) -> list[Part]:
        """This thread's share of the totals."""
        team, count, parts = self.block.team, self.rows * self.columns // 4, []
        for start in range(0, count, team.size):
            number = start + team.thread
            row, quad = ir.unravel(ir.minimum(number, count - 1), (self.rows, self.columns // 4))
            terms = [self.memory[n, row, quad * 4 + ir.lane(4)] for n in range(self.versions)]
            parts.append(Part(row, quad * 4, reduce(lambda x, y: x + y, terms), number < count))
        return parts

    def among_warps(self, parts: list[Part], version: Expr) -> list[Part]:
        for part in parts:
            self.k.store(self.memory, (version, part.row, part.column + ir.lane(4)), part.value)
        self.k.barrier()
        return self.parts()

    def among_blocks(self, parts: list[Part]) -> list[Part]:
        """Each block of the cluster gets its own rows from all."""
        k, block = self.k, self.block
        signal = block.signals.address(block.stages)
        send = cu.send(self.memory.dtype, self.versions, block.team.size)
        for part in parts:
            at = ir.ravel((block.rank, part.row % self.rows, part.column), self.memory.shape)
            at, owner = at.cast(DType.INT32), (part.row // self.rows).cast(DType.INT32)
            k.call(send, self.memory.address(), at, part.value, owner, signal, part.present)
        k.call(cu.await_sent, signal, 0)
        k.barrier()
        return self.parts()


def _strategy(op: str) -> cc.Strategy:
    return cc.Strategy(op, "cuda", cc.Schedule(f"{op}.cuda", _build, _space), check=refusal)


STRATEGIES = [_strategy("matmul"), _strategy("conv")]
