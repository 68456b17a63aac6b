"""Long attention on Hopper. A block stays on each multiprocessor, and takes tiles of queries in turn.

Each of its warpgroups has 64 queries. While the tensor cores add one step's values, the group turns
the next step's scores into weights; and the groups take turns, so that one always multiplies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from operator import add

import core_compiler as cc
from core_compiler import DType, ceil_div, ir, ops
from core_compiler.ir import Builder, Expr, Index, Tensor
from core_sdk.gpu.elementwise import staged

from . import copier, intrinsics as cu, rings, tensorcores as tc
from .copier import GROUP
from .epilogue import Epilogue
from .masks import Block, Mask
from .multipliers import traded, unshuffled, warpgroup
from .tensormaps import Source, Strided
from .tiles import Swizzled, Team, pointer

_LOG2E = math.log2(math.e)
_SLACK = 5.0
"""How far a row's scores may rise above their shift before it follows them, and the sums are rescaled."""


def _view(x: Tensor, head: Index) -> Strided | None:
    shape = cc.bounds(x.shape)
    return Strided.of(shape[-2:], lambda *i: x[(*ops.broadcast_index(head, shape[:-2]), *i)])


def _padded(x: Tensor) -> int:
    """A head's width, in whole panels."""
    return 32 if x.shape[-1] <= 32 else 64 * ceil_div(x.shape[-1], 64)


def _spare(w: cc.Workload, groups: int, keys: int) -> int:
    """The registers that are left by the sums, the scores, the weights and what any kernel needs."""
    weights = keys // 4 * (keys < w.inputs[1].shape[-2])
    return copier.registers(groups * GROUP)[0] - _padded(w.inputs[2]) // 2 - keys // 2 - weights - 32


def is_large(w: cc.Workload, queries: int, length: int) -> bool:
    """Whether there is work for most multiprocessors, in tiles that are mostly queries."""
    tiles = math.prod(w.shape[:-2]) * ceil_div(queries, 128)
    return queries >= 128 < length and 2 * tiles >= w.target.machine.cores


def space(w: cc.Workload) -> Iterator[cc.Config]:
    """Ranked by times on an H200: a step waits for the tensor cores, or for its groups' exponentials."""
    machine, head, operands = w.target.machine, ir.counters(w.shape[:-2]), w.live.inputs[:3]
    if "wgmma" not in machine.features or cc.is_free(*(x.shape[-1] for x in operands)):
        return
    if not all(_view(x, head) for x in operands):
        return
    depth, width, length = _padded(w.inputs[0]), _padded(w.inputs[2]), w.inputs[1].shape[-2]
    sizes = {16 * ceil_div(length, 16 * ceil_div(length, most)) for most in (64, 80, 96, 128)}
    ranked = []
    for groups, keys in product((2, 3, 4), sorted(sizes)):
        steps, rows = ceil_div(length, keys), 64 * groups
        stages = min((machine.shared_bytes - 1024 - 2 * rows * depth) // (2 * keys * (depth + width)), 3)
        if _spare(w, groups, keys) >= 0 and stages > 1 and width <= 256:
            turns = ceil_div(math.prod(w.shape[:-2]) * ceil_div(w.shape[-2], rows), machine.cores)
            softmax = (keys + 29) * (groups + 2.6) * (1.1 + (depth + width) / 260)
            step = max(softmax, rows * keys * (depth + width) / 2900)
            config = {"groups": groups, "keys": keys, "stages": stages}
            ranked.append((turns * (steps * step + 600 * groups), config))
    yield from (config for _, config in sorted(ranked, key=lambda pair: pair[0]))


def across(k: Builder, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    """Combines a value over the four lanes that share a row."""
    for distance in (1, 2):
        value = k.let(value)
        value = combine(value, k.call(cu.shuffle_xor, value, distance))
    return k.let(value)


def _folded(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """In four chains, which hide each other's latency."""
    a, b, c, d = values[:4]
    for value in values[4:]:
        a, b, c, d = b, c, d, combine(a, value)
    return combine(combine(a, b), combine(c, d))


def _either(k: Builder, condition: Expr) -> Iterator[bool]:
    """A branch for each value that a condition may have."""
    if isinstance(condition, ir.Const):
        yield bool(condition.value)
        return
    with k.when(condition):
        yield True
    with k.otherwise():
        yield False


def attend(k: Builder, w: cc.Workload, groups: int, keys: int, stages: int, runs: int = 1) -> None:
    """`runs` is 1, or a size that is 1 when the kernel is wanted and 0 when it is not."""
    live, values = w.live, w.live.inputs[2]
    mask = Mask(k, w, 64 * groups, keys, runs)
    if cc.is_free(length := values.shape[-2]):  # A weight of zero would not hide a NaN past the last key.
        whole = cc.least(ceil_div(length, keys) * keys, cc.bound(length))
        padded = cc.Compute((*values.shape[:-2], whole, values.shape[-1]), lambda *i: w.inputs[2][i])
        values = staged(k, padded, w.target, runs)
    total = math.prod(live.shape[:-2]) * ceil_div(live.shape[-2], 64 * groups)
    blocks = min(cc.bound(total), w.target.machine.cores)
    for block, thread in k.grid(blocks * runs, groups * GROUP):
        _Block(Team(k, thread, groups * GROUP), w, values, mask, stages).write(block, blocks, total)


class _Operand:
    """The queries, the keys or the values, and their ring."""

    def __init__(self, team: Team, name: str, x: Tensor, rows: int, stages: int) -> None:
        self.k, self.name, self.x, self.stages = team.k, name, x, stages
        self.layout = Swizzled(rows, _padded(x), x.dtype)
        self.memory = self.k.shared((stages, self.layout.size), x.dtype)
        self.ring: rings.Ring

    def copy(self, number: Expr, head: Index, tile: Expr) -> None:
        stage, signal = self.ring.claim(number, self.layout.size * self.x.dtype.size)
        view, to = _view(self.x, head), self.memory.address((stage, 0))
        assert view
        Source(self.name, view, self.layout).copy(self.k, to, signal, tile * self.layout.rows, 0)

    def wait(self, number: Expr, row: Expr | int = 0) -> ir.Address:
        return pointer(self.memory, self.ring.wait(number) * self.layout.size + row * self.layout.width)

    def offset(self, row: int, column: int) -> Expr:
        """In bytes, and before the swizzle."""
        elements = self.layout.panel(*ir.as_index((row, column))) + column % self.layout.width
        return (elements * self.x.dtype.size).cast(DType.INT32)


class _Block:
    def __init__(self, team: Team, w: cc.Workload, values: Tensor, mask: Mask, stages: int) -> None:
        self.k, self.team, self.w, self.mask = team.k, team, w, mask
        self.rows, self.lane, self.dtype = team.size // 2, team.thread % 32, values.dtype
        queries, keys = w.live.inputs[:2]
        self.keys = _Operand(team, "keys", keys, mask.keys, stages)
        self.values = _Operand(team, "values", values, mask.keys, stages)
        room = w.target.machine.shared_bytes - 1024 - self.keys.memory.nbytes - self.values.memory.nbytes
        fitting = room // (2 * self.rows * _padded(queries))
        self.queries = _Operand(team, "queries", queries, self.rows, min(fitting, 2))
        operands = self.queries, self.keys, self.values
        for operand in operands:  # after all the tiles, whose swizzle needs their alignment
            operand.ring = rings.Ring(team, operand.stages)
        rings.begin(team, [operand.ring for operand in operands])
        self.group = warpgroup(self.k, team.thread)
        self.turns = rings.Turns(self.k, self.group, team.size // GROUP)

    def write(self, block: Expr, blocks: int, total: int) -> None:
        """Tiles are dealt forwards and backwards in turn, which evens out those that shrink."""
        k = self.k

        def dealt(turn: Expr) -> Expr:
            return turn * blocks + ir.where((turn % 2).eq(0), block, blocks - 1 - block)

        whole, done = ir.as_index(total // blocks)[0], k.register(0)
        for turn in k.range(k.let(whole + ir.where(dealt(whole) < total, 1, 0))):
            self.head, self.tile = self._place(k.assume(dealt(turn), 0, cc.bound(total) - 1))
            first, stop = self.mask.span(self.head, self.tile)
            self._attend(turn, k.assume(done, 0, turn.hi * self.mask.steps), first, stop)
            k.set(done, done + stop - first)

    def _place(self, number: Expr) -> tuple[Index, Expr]:
        """A head's tiles run together, to share its keys. Uneven ones go last first, across some heads."""
        *heads, queries, _ = self.w.live.shape
        fixed, tiles = math.prod(n for n in heads if not cc.is_free(n)), ceil_div(queries, self.rows)
        most = self.w.target.machine.cores // 4 if self.mask.is_uneven else 1
        together = max(n for n in range(1, max(most, 1) + 1) if fixed % n == 0)
        section, tile, head = ir.unravel(number, (math.prod(heads) // together, tiles, together))
        last = cc.bound(tiles) - 1
        return ir.unravel(section * together + head, heads), self.k.assume(-1 - tile + tiles, 0, last)

    def _attend(self, turn: Expr, done: Expr, first: Expr, stop: Expr) -> None:
        """`done` is how many steps the block has taken before."""
        k, keys, values = self.k, self.keys, self.values
        self.sums, self.scores = (k.register(0.0, n // 2) for n in (values.layout.columns, keys.layout.rows))
        self.peaks = [k.register(-math.inf) for _ in range(2)]
        self.totals, self.fades = ([k.register(0.0) for _ in range(2)] for _ in range(2))

        def number(step: Expr) -> Expr:
            return k.assume(done + step - first, 0, done.hi + self.mask.steps)

        with copier.ahead(self.team):
            self.queries.copy(turn, self.head, self.tile)
            keys.copy(done, self.head, first)
        block, queries = self._block(first), self._queries(turn)
        self._score(queries, keys.wait(done))
        self._finish(self.scores, 0, keys, done)
        self._weigh(block)
        weights = k.register(self._rounded())
        for step in k.range(first + 1, stop):
            now, before = number(step), number(step - 1)
            with copier.ahead(self.team):
                keys.copy(now, self.head, step)
                values.copy(before, self.head, step - 1)
            block, tile = self._block(step), keys.wait(now)
            self.turns.take()
            self._score(queries, tile)
            self._gather(weights, values.wait(before))
            self.turns.give()
            self._finish(self.scores, 1, keys, now)
            self._weigh(block)
            self._finish(self.sums, 0, values, before)
            k.set(weights, self._rounded())
            with k.when(k.call(cu.any_lane, self.fades[0].ne(1) | self.fades[1].ne(1))):
                k.set(self.sums, self.sums * self._by_row(self.fades))
        self.queries.ring.release(turn)
        last = number(stop - 1)
        with copier.ahead(self.team):
            values.copy(last, self.head, stop - 1)
        self._gather(weights, values.wait(last))
        self._store(partial(self._finish, self.sums, 0, values, last))

    def _queries(self, turn: Expr) -> list[tuple[Expr, ...]]:
        """The left operand for each 16 of a head's width: in registers if there is room, to spare reads."""
        x, start = self.queries, self.queries.wait(turn, 64 * self.group)
        depths, row = range(0, x.x.shape[-1], 16), self.team.thread // 32 % 4 * 16 + self.lane % 16
        if _spare(self.w, self.team.size // GROUP, self.mask.keys) < 4 * len(depths):
            return [(start, x.offset(0, d)) for d in depths]
        places = (start.index + x.layout.offset(row, d + self.lane // 16 * 8) for d in depths)
        return [(self.k.call(tc.load_matrices(self.dtype), pointer(x.memory, at)),) for at in places]

    def _by_row(self, factors: Sequence[Expr]) -> Expr:
        return ir.join([factors[n // 2 % 2] for n in range(self.sums.lanes)])

    def _score(self, queries: list[tuple[Expr, ...]], keys: ir.Address) -> None:
        k, layout = self.k, self.keys.layout
        k.call(tc.begin_products)
        for n, left in enumerate(queries):
            multiply = tc.wgmma(
                self.dtype, self.dtype, layout.rows, layout.span, held=not left[1:], fresh=not n
            )
            k.set(self.scores, k.call(multiply, self.scores, *left, keys, self.keys.offset(0, 16 * n)))
        k.call(tc.commit_products)

    def _gather(self, weights: ir.Register, values: ir.Address) -> None:
        k, layout = self.k, self.values.layout
        panel = layout.rows * layout.span
        multiply = tc.wgmma(self.dtype, self.dtype, layout.columns, layout.span, panel=panel, held=True)
        self._settle(weights)
        self._settle(self.sums)
        k.call(tc.begin_products)
        for j in range(0, layout.rows, 16):
            operands = ir.lanes_of(weights, j // 4, 4), values, self.values.offset(j, 0)
            k.set(self.sums, k.call(multiply, self.sums, *operands))
        k.call(tc.commit_products)

    def _settle(self, register: ir.Register) -> None:
        self.k.set(register, self.k.call(tc.settle(register.dtype, register.lanes), register))

    def _finish(self, register: ir.Register, pending: int, operand: _Operand, number: Expr) -> None:
        """Waits for the product in a register, and frees the tile that it read."""
        self.k.call(tc.await_products(pending))
        self._settle(register)
        operand.ring.release(number)

    def _block(self, step: Expr) -> Block:
        queries = [self._top() + self.lane // 4 + half for half in (0, 8)]
        return self.mask.block(self.head, self.tile, step, queries, self.lane % 4)

    def _pair(self, row: int, pair: int) -> Expr:
        return ir.lanes_of(self.scores, 4 * pair + 2 * row, 2)

    def _weigh(self, block: Block) -> None:
        """Turns the scores into weights."""
        k, scale, pairs = self.k, self.w.attrs["scale"], range(self.scores.lanes // 4)
        for is_biased in _either(k, block.is_biased | (scale <= 0)):
            if is_biased:
                rows = [[k.let(block.biased(i, j, self._pair(i, j), scale)) for j in pairs] for i in (0, 1)]
            else:
                for hides in _either(k, block.hides):
                    if hides:
                        kept = (
                            ir.where(block.hidden(i, j), -math.inf, self._pair(i, j))
                            for j in pairs
                            for i in (0, 1)
                        )
                        k.set(self.scores, ir.join([ir.splat(pair, 2) for pair in kept]))
                rows = [[self._pair(i, j) for j in pairs] for i in (0, 1)]
            weights = [self._softmax(i, row, None if is_biased else scale) for i, row in enumerate(rows)]
            k.set(self.scores, ir.join([x for j in pairs for row in weights for x in row[2 * j : 2 * j + 2]]))
        self._settle(self.scores)

    def _softmax(self, row: int, pairs: list[Expr], scale: float | None) -> list[Expr]:
        """Scores with a `scale` to come take it with their shift. Biased ones may be too large for that."""
        k, (peak, total, fade) = self.k, (x[row] for x in (self.peaks, self.totals, self.fades))
        greatest, scores = partial(k.call, cu.greatest), [ir.lanes_of(x, n) for x in pairs for n in range(2)]
        highest = k.let(across(k, greatest, _folded(greatest, scores)) * (scale or 1))
        highest = k.let(ir.where(highest - peak > _SLACK, highest, peak))
        shift = k.let(ir.where(highest.eq(-math.inf), 0, highest))
        powers = (
            ir.fma(x, scale * _LOG2E, shift * -_LOG2E) if scale else (x - shift) * _LOG2E for x in scores
        )
        weights = [k.call(cu.exp2, power) for power in powers]
        k.set(fade, k.call(cu.exp2, (peak - shift) * _LOG2E))
        k.set(peak, highest)
        k.set(total, ir.fma(total, fade, _folded(add, weights)))
        return weights

    def _rounded(self) -> Expr:
        """The weights, which lie among the lanes as `wgmma` wants its left operand."""
        pairs = (ir.lanes_of(self.scores, n, 2) for n in range(0, self.scores.lanes, 2))
        return ir.join([self.k.call(tc.pack(self.dtype), pair) for pair in pairs])

    def _top(self) -> Expr:
        """The first of the warp's queries."""
        return self.tile * self.rows + self.team.thread // 32 * 16

    def _store(self, finish: Callable[[], None]) -> None:
        """Does what it can before it calls `finish`, which waits for the sums."""
        k, w = self.k, self.w
        parts = unshuffled(self.lane, self._top(), self.sums, traded=w.output.dtype.size < 4)
        parts = [part for part in parts if part.column.lo < w.shape[-1]]
        places = (part.place(ir.as_expr(0), 0, *w.shape[-2:]) for part in parts)
        epilogue = Epilogue(k, w, (((*self.head, m, n), inside) for m, n, inside in places))
        epilogue.fetch("input", self.scores.lanes)
        scales = [k.let(1 / across(k, add, total)) for total in self.totals]
        finish()
        k.set(self.sums, self.sums * self._by_row(scales))
        epilogue.store(traded(k, self.lane, part.value) for part in parts)
