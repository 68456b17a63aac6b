"""Combines values across the threads of a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Expr

SHUFFLE = "shuffle_xor"
"""A target may offer this intrinsic: (float32, int32 mask) gives the value of thread `self ^ mask`."""

_FAN_IN = 16
"""The values that a thread reads from shared memory between two barriers."""


@dataclass(frozen=True)
class Team:
    """Each `size` threads, `stride` apart, among the `threads` of a block. All are powers of two."""

    k: ir.Builder
    thread: Expr
    threads: int
    size: int
    stride: int = 1

    def combine(self, combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> list[Expr]:
        """Each value, lane by lane, over the whole team. Every thread of the block must call this."""
        k, stride, stop = self.k, self.stride, self.stride * self.size
        totals = [k.let(value) for value in values]
        shuffle = k.intrinsics.get(SHUFFLE)
        if shuffle and totals[0].dtype is cc.DType.FLOAT32 and self.threads % shuffle.collective == 0:
            while stride < min(stop, shuffle.collective):
                for n, total in enumerate(totals):
                    lanes = [k.call(shuffle, ir.lanes_of(total, i), stride) for i in range(total.lanes)]
                    totals[n] = k.let(combine(total, ir.join(lanes)))
                stride *= 2
        while stride < stop:
            count, lanes_ = min(stop // stride, _FAN_IN), ir.lane(totals[0].lanes)
            memory = k.shared((len(totals), self.threads, totals[0].lanes), totals[0].dtype)
            for n, total in enumerate(totals):
                k.store(memory, (n, self.thread, lanes_), total)
            k.barrier()
            first = self.thread // (stride * count) * (stride * count) + self.thread % stride
            totals = [
                k.let(reduce(combine, (memory[n, first + i * stride, lanes_] for i in range(count))))
                for n in range(len(totals))
            ]
            stride *= count
        return totals
