"""Rings of tiles between the copier and the warps that multiply, and the turns that those take.

Each stage of a ring has a signal that says it is full and one that says it is free. Their meanings
count arrivals and bytes as the hardware does, so the interpreter finds a wait that would never end.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from core_compiler import Array, DType, ir
from core_compiler.ir import Expr, Intrinsic

from . import intrinsics as cu
from .copier import GROUP, ahead
from .intrinsics import intrinsic, ordered, shared
from .tiles import Team

_FIELDS = ((0, 1), (1, 15), (16, 16), (32, 31))
"""The (first bit, bits) of a signal's round, arrivals in a round, arrivals awaited and bytes awaited."""


def count(signal: Array, arrivals: int = 0, nbytes: int = 0) -> None:
    """Some arrivals and some bytes have come. When none is awaited, the next round begins."""
    odd, each, awaited, owed = (int(signal[0]) >> first & (1 << bits) - 1 for first, bits in _FIELDS)
    awaited, owed = awaited - arrivals, owed - nbytes
    if min(awaited, owed) < 0:
        raise ValueError("more comes to a signal than it awaits")
    fields = (odd, each, awaited, owed) if awaited or owed else (1 - odd, each, each, 0)
    signal[0] = sum(field << first for field, (first, _) in zip(fields, _FIELDS, strict=True))


@cache
def _open(arrivals: int) -> Intrinsic:
    def meaning(signal: Array) -> None:
        signal[0] = arrivals << _FIELDS[1][0] | arrivals << _FIELDS[2][0]

    template = ordered(f"mbarrier.init.shared::cta.b64 [%0], {arrivals};", shared("$0"))
    return intrinsic(f"open_signal_{arrivals}", ("uint64*",), None, template, meaning, needs="bulk_copy")


@cache
def _await(threads: int) -> Intrinsic:
    def meaning(signal: Array | list[Array], odd: Array) -> None:
        word, odd = (signal[0][0], odd[0]) if threads > 1 else (signal[0], odd)
        if int(word) & 1 == odd:
            raise ValueError("it waits for a round that nothing before it ends")

    template, params = cu.await_signal.emit["cuda"], cu.await_signal.params
    return intrinsic("await_round", params, None, template, meaning, needs="bulk_copy", collective=threads)


_expect = intrinsic(
    "expect",
    cu.expect_bytes.params,
    None,
    cu.expect_bytes.emit["cuda"],
    lambda signal, nbytes: count(signal, 1, -int(nbytes)),
    needs="bulk_copy",
)


@cache
def _arrive(blocks: int) -> Intrinsic:
    """Each of a group's warps arrives at a signal in every block of the cluster, as theirs do here."""
    text = "mbarrier.arrive.shared::cta.b64 _, [%0];"
    if blocks > 1:
        text = "{ .reg .b32 place; mapa.shared::cluster.u32 place, %0, %1; "
        text += "mbarrier.arrive.shared::cluster.b64 _, [place]; }"
    return intrinsic(
        f"arrive_{blocks}",
        ("uint64*",),
        None,
        f"if (threadIdx.x % 32 < {blocks}) " + ordered(text, shared("$0"), '"r"(threadIdx.x % 32)'),
        lambda signals: count(signals[0], blocks * GROUP // 32),
        needs="bulk_copy",
        collective=GROUP,
    )


class Ring:
    """`stages` stages, which a `team` reads. Tiles are numbered from 0, in the order of their copying.

    If the ring is common to the `blocks` of a cluster, a stage is free when it is free in all.
    """

    def __init__(self, team: Team, stages: int, blocks: int = 1) -> None:
        self.k, self.team, self.stages, self.blocks = team.k, team, stages, blocks
        self.full, self.free = (team.k.shared((stages,), DType.UINT64) for _ in range(2))

    def _round(self, number: Expr) -> Expr:
        return (number // self.stages % 2).cast(DType.INT32)

    def claim(self, number: Expr, nbytes: int) -> tuple[Expr, ir.Address]:
        """For the copier: a tile's stage once it is free, and the signal that its copies must name."""
        stage = number % self.stages
        self.k.call(_await(1), self.free.address(stage), self._round(number + self.stages))
        self.k.call(_expect, self.full.address(stage), nbytes)
        return stage, self.full.address(stage)

    def wait(self, number: Expr) -> Expr:
        """A tile's stage, once it is full."""
        self.k.call(_await(GROUP), self.full.address(number % self.stages), self._round(number))
        return number % self.stages

    def release(self, number: Expr) -> None:
        self.k.call(_arrive(self.blocks), self.free.address(number % self.stages))

    def close(self, team: Team, total: Expr) -> None:
        """Keeps the block alive for as long as another may signal to it."""
        if self.blocks > 1:
            with ahead(team):
                for number in self.k.range(total, total + self.stages):
                    free = self.free.address(number % self.stages)
                    self.k.call(_await(1), free, self._round(number + self.stages))


def begin(block: Team, rings: Sequence[Ring]) -> None:
    """Opens the rings, and waits for the kernel before. After this the copier goes its own way."""
    k = block.k
    with k.when(block.thread.eq(0)):
        for ring in rings:
            for stage in k.range(ring.stages):
                k.call(_open(1), ring.full.address(stage))
                k.call(_open(ring.blocks * ring.team.size // 32), ring.free.address(stage))
        k.call(cu.publish_signals)
    if any(ring.blocks > 1 for ring in rings):
        k.call(cu.join_cluster)
        k.call(cu.await_cluster)
    k.call(cu.await_inputs)
    k.barrier()


def _meeting(name: str, verb: str) -> Intrinsic:
    return intrinsic(name, ("int32",), None, ordered(f"bar.{verb} %0, {2 * GROUP};", '"r"($0)'))


_await_turn, _give_turn = _meeting("await_turn", "sync"), _meeting("give_turn", "arrive")


class Turns:
    """Gives the tensor cores to each of a block's `groups` in turn, while the others do other work."""

    def __init__(self, k: ir.Builder, group: Expr, groups: int) -> None:
        self.k, self.own, self.next = k, group + 1, (group + 1) % groups + 1
        with k.when(group.eq(groups - 1)):
            self.give()

    def take(self) -> None:
        self.k.call(_await_turn, self.own.cast(DType.INT32))

    def give(self) -> None:
        self.k.call(_give_turn, self.next.cast(DType.INT32))
