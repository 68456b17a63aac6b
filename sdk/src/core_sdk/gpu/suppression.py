"""Non-maximum suppression. A block has a row, and decides on 32 of its boxes at a time."""

from collections.abc import Iterator
from operator import or_

import core_compiler as cc
from core_compiler import DType, ir, ops
from core_compiler.ir import Expr

from .teams import Team

_WORD = 32


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    return ({"team": team} for team in (8, 16, 2, 1) if team * _WORD <= w.target.machine.max_threads)


def _bit(n: Expr) -> Expr:
    return ir.const(1, DType.UINT32) << n.cast(DType.UINT32)


@cc.schedule("suppress.gpu", _space)
def suppress(k: ir.Builder, w: cc.Workload, team: int) -> None:
    """A box's team sets a bit for each earlier one of the 32 that is too close, and its own if it is out."""
    (boxes, counts, overlap), out, threads = w.inputs, w.output, team * _WORD
    (rows, extent, _), limit = boxes.shape, w.shape[1]
    for row, thread in k.grid(rows, threads):
        member, own = ir.unravel(thread, (team, _WORD))
        count, kept = k.let(ir.clamp(counts[row], 0, extent).cast(DType.INDEX)), k.register(0)
        words = k.shared((_WORD,), DType.UINT32)

        def box(i: Expr) -> list[Expr]:
            return [k.let(boxes[row, ir.clamp(i, 0, extent - 1), n]) for n in range(4)]

        for turn in k.range((count + _WORD - 1) // _WORD):
            first, earlier = turn * _WORD, k.assume(kept, 0, limit)
            clashes = k.register(ir.where(first + own < count, 0, _bit(own)))
            with k.when(earlier < limit):
                mine = box(first + own)

                def compare(other: Expr, bit: Expr) -> None:
                    k.set(clashes, clashes | ir.where(ops.too_close(mine, box(other), overlap[()]), bit, 0))

                for n in k.range((earlier + team - 1 - member) // team):
                    compare(k.let(out[row, n * team + member].cast(DType.INDEX)), _bit(own))
                for n in k.range((own + team - 1 - member) // team):
                    compare(first + n * team + member, _bit(n * team + member))
            (word,) = Team(k, thread, threads, team, _WORD).combine(or_, [clashes])
            k.store(words, own, word, member.eq(0))
            k.barrier()
            taken = k.register(ir.const(0, DType.UINT32))
            for n in k.range(ir.where(earlier < limit, _WORD, 0)):
                with k.when((words[n] & (taken | _bit(n))).eq(0) & (kept < limit)):
                    k.store(out, (row, kept), (first + n).cast(DType.INT64), thread.eq(n))
                    k.set(taken, taken | _bit(n))
                    k.set(kept, kept + 1)
            k.barrier()
        found = k.assume(kept, 0, limit)
        for n in k.range((limit - found + threads - 1 - thread) // threads):
            k.store(out, (row, found + n * threads + thread), -1)
