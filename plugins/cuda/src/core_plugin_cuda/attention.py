"""Attention on the tensor cores. Each warp takes 16 queries, whose scores stay in its registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import add

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Buffer, Builder, Expr, Index, Tensor
from core_sdk.gpu.attention import greater
from core_sdk.gpu.launches import between

from . import flash, intrinsics as cu, tensorcores as tc
from .epilogue import Epilogue
from .tiles import Swizzled, Team, only, pointer

_WIDEST = 128
"""Of a head: its queries and its results are kept in registers."""
_FEW = 32
_MANY = 1 << 16
"""Keys; and scores for each multiprocessor."""


def refusal(w: cc.Workload) -> str | None:
    q, keys, values = w.inputs[:3]
    if not (q.dtype.is_half and q.dtype is keys.dtype is values.dtype):
        return "the operands are not of one half type"
    return None if next(space(w), None) else f"a head is wider than {_WIDEST}"


def space(w: cc.Workload) -> Iterator[cc.Config]:
    if max(w.inputs[0].shape[-1], w.shape[-1]) > _WIDEST:
        return flash.space(w)
    sizes = w.shape[-2], w.inputs[1].shape[-2]
    return chain(*[flash.space(w), _by_warp(w, *sizes)][:: 1 if flash.is_large(w, *sizes) else -1])


def _by_warp(w: cc.Workload, queries: int, length: int) -> Iterator[cc.Config]:
    """Few, even steps over the keys, and as many warps to a block as leave no multiprocessor idle."""

    def cost(warps: int) -> tuple[bool, int, int]:
        blocks = ceil_div(queries, 16 * warps)
        return math.prod(w.shape[:-2]) * blocks < w.target.machine.cores // 2, abs(warps - 4), blocks

    sizes = dict.fromkeys(16 * ceil_div(length, 16 * ceil_div(length, most)) for most in (128, 64, 32, 208))
    for keys in sizes:
        yield from ({"warps": warps, "keys": keys} for warps in sorted((1, 2, 4, 8), key=cost))


@cc.schedule("attention.cuda", space)
def attention(k: Builder, w: cc.Workload, **config: int) -> None:
    """Where sizes are free, few keys get a kernel for short steps, and few scores one that starts quickly."""
    live, length = w.live, w.live.inputs[1].shape[-2]
    if max(w.inputs[0].shape[-1], w.shape[-1]) > _WIDEST:
        flash.attend(k, w, **config)
        return
    rest = 1
    if "groups" in config:
        scores = math.prod(live.shape[:-1]) * length
        runs = between(scores, _MANY * w.target.machine.cores) * between(live.shape[-2], 127)
        runs = runs if cc.is_free(runs) else 1
        flash.attend(k, w, **config, runs=runs)
        rest, config = 1 - runs, dict(next(_by_warp(w, w.shape[-2], cc.bound(length))))
    if cc.is_free(length) and cc.bound(length) > 2 * _FEW:
        _attend(k, w, 2, _FEW, rest * (1 - between(length, 2 * _FEW)))
        rest *= between(length, 2 * _FEW)
    _attend(k, w, config["warps"], config["keys"], rest)


def _attend(k: Builder, w: cc.Workload, warps: int, keys: int, runs: int) -> None:
    operands = w.inputs if cc.is_free(*(x.shape[-1] for x in w.live.inputs[:3])) else w.live.inputs
    grid = (*w.live.shape[:-2], ceil_div(w.live.shape[-2], 16 * warps))
    for block, thread in k.grid(math.prod(grid) * runs, 32 * warps):
        *head, tile = ir.unravel(block, grid)
        _Block(Team(k, thread, 32 * warps), w, operands, tuple(head), tile * 16 * warps, keys).write()


class _Block:
    def __init__(
        self, team: Team, w: cc.Workload, operands: Sequence[Tensor], head: Index, first: Expr, keys: int
    ) -> None:
        self.k, self.team, self.w, self.head, self.first = team.k, team, w, head, first
        self.lane, self.warp = team.thread % 32, team.thread // 32
        self.dtype, self.keys, self.length = w.inputs[0].dtype, keys, operands[1].shape[-2]
        self.operands, self.steps = operands, cc.greatest(ceil_div(self.length, keys), 1)
        self.stages = min(cc.bound(self.steps), 2)
        self.layouts = [
            Swizzled(rows, 16 * ceil_div(x.shape[-1], 16), self.dtype)
            for rows, x in zip((team.size // 2, keys, keys), w.inputs, strict=False)
        ]
        self.tiles: list[Buffer] = [
            self.k.shared((stages * layout.size,), self.dtype)
            for stages, layout in zip((1, self.stages, self.stages), self.layouts, strict=True)
        ]
        self.rows = [first + self.warp * 16 + self.lane // 4 + half for half in (0, 8)]

    def write(self) -> None:
        k, lane = self.k, self.lane
        self._fetch(0, 0, self.first)
        self._fetch_step(ir.as_expr(0))
        sums = [k.register(0.0, 4) for _ in range(self.layouts[2].columns // 8)]
        peaks = [k.register(-math.inf) for _ in self.rows]
        totals = [k.register(0.0) for _ in self.rows]
        for step in k.range(self.steps):
            columns = [step * self.keys + j + lane % 4 * 2 + ir.lane(2) for j in range(0, self.keys, 8)]
            biases = self._biases(columns)
            k.call(cu.await_copies(0))
            k.barrier()
            if self.stages > 1:
                with k.when(step + 1 < self.steps):
                    self._fetch_step(step + 1)
            products = self._products(step % self.stages)
            weights = []
            for half, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                scores = []
                for product, bias, j in zip(products, biases[half], columns, strict=True):
                    score = ir.fma(ir.lanes_of(product, 2 * half, 2), self.w.attrs["scale"], bias)
                    score = k.let(ir.where(j < self.length, score, -math.inf))
                    scores += [ir.lanes_of(score, n) for n in range(2)]
                highest = flash.across(k, greater, reduce(greater, [peak, *scores]))
                shift = k.let(ir.where(highest.eq(-math.inf), 0, highest))
                fade, *row = (k.call(cu.exp2, (x - shift) * math.log2(math.e)) for x in (peak, *scores))
                k.set(peak, highest)
                k.set(total, ir.fma(total, fade, reduce(lambda a, b: a + b, row)))
                weights.append((fade, row))
            if self.stages > 1:
                for total in sums:
                    k.set(total, total * ir.join([fade for fade, _ in weights for _ in range(2)]))
            self._gather(step % self.stages, [row for _, row in weights], sums)
        self._store(sums, [k.let(1 / flash.across(k, add, total)) for total in totals])

    def _at(self, x: Tensor, row: Expr, column: Expr) -> Expr:
        return x[(*ops.broadcast_index(self.head, x.shape[:-2]), row, column)]

    def _fetch(self, operand: int, slot: Expr | int, first: Expr) -> None:
        x, layout = self.operands[operand], self.layouts[operand]

        def element(row: Expr, column: Expr) -> Expr:
            inside = (first + row < x.shape[-2]) & (column < x.shape[-1])
            return only(inside, self._at(x, first + row, column))

        self.team.fill(self.tiles[operand], slot * layout.size, layout, element)

    def _fetch_step(self, step: Expr) -> None:
        for operand in (1, 2):
            self._fetch(operand, step % self.stages, step * self.keys)
        self.k.call(cu.commit_copies)

    def _biases(self, columns: list[Expr]) -> list[list[Expr]]:
        """For each of the thread's two rows. One that both share is loaded ahead of the wait."""
        if len(self.operands) < 4:
            return [[ir.as_expr(0.0)] * len(columns)] * 2
        bias, found = self.operands[3], []
        for row in self.rows:
            i = ir.minimum(row, self.w.shape[-2] - 1)
            places = [(j < self.length, ops.broadcast_index((*self.head, i, j), bias.shape)) for j in columns]
            found.append([ir.masked(inside, bias[at]).cast(DType.FLOAT32) for inside, at in places])
        shared = all(a is b for a, b in zip(*found, strict=True))
        return [[self.k.let(x) for x in found[0]]] * 2 if shared else found

    def _read(self, operand: int, slot: Expr | int, row: Expr, column: Expr) -> Expr:
        layout = self.layouts[operand]
        place = pointer(self.tiles[operand], slot * layout.size + layout.offset(row, column))
        return self.k.call(tc.load_matrices(self.dtype, transposed=operand == 2), place)

    def _multiply(self, sums: list[ir.Register], a: Expr, b: Expr) -> None:
        """Adds the product of two 16 x 16 matrices."""
        product = tc.mma(self.dtype, self.dtype)
        for half, total in enumerate(sums):
            self.k.set(total, self.k.call(product, total, a, ir.lanes_of(b, 2 * half, 2)))

    def _products(self, slot: Expr) -> list[ir.Register]:
        lane = self.lane
        products = [self.k.register(0.0, 4) for _ in range(self.keys // 8)]
        for d in range(0, self.layouts[0].columns, 16):
            a = self._read(0, 0, self.warp * 16 + lane % 16, d + lane // 16 * 8)
            for j in range(0, self.keys, 16):
                b = self._read(1, slot, j + lane % 8 + lane // 16 * 8, d + lane // 8 % 2 * 8)
                self._multiply(products[j // 8 : j // 8 + 2], a, b)
        return products

    def _gather(self, slot: Expr, weights: list[list[Expr]], sums: list[ir.Register]) -> None:
        """Adds the values by their weights, which lie among the lanes as `mma` wants them."""
        lane = self.lane
        for j in range(0, self.keys, 16):
            pairs = [ir.join(row[n : n + 2]) for n in (j // 4, j // 4 + 2) for row in weights]
            a = ir.join([self.k.call(tc.pack(self.dtype), pair) for pair in pairs])
            for e in range(0, self.layouts[2].columns, 16):
                b = self._read(2, slot, j + lane % 16, e + lane // 16 * 8)
                self._multiply(sums[e // 8 : e // 8 + 2], a, b)

    def _store(self, sums: list[ir.Register], scales: list[Expr]) -> None:
        (queries, width), places, values = self.w.shape[-2:], [], []
        for half, (row, scale) in enumerate(zip(self.rows, scales, strict=True)):
            for n, total in enumerate(sums):
                e = 8 * n + self.lane % 4 * 2 + ir.lane(2)
                index = (*self.head, ir.minimum(row, queries - 1), ir.minimum(e, width - 1))
                places.append((index, (row < queries) & (e < width)))
                values.append(ir.lanes_of(total, 2 * half, 2) * scale)
        Epilogue(self.k, self.w, places).store(values)


STRATEGIES = [cc.Strategy("attention", "cuda", attention, check=refusal)]
