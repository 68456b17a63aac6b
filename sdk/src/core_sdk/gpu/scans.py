"""Running totals. Blocks total their pieces of a line, those totals are scanned, and then the pieces are."""

import math
from collections.abc import Callable, Iterator

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Expr, Index, Tensor

from .launches import power_of_two, widest


def _space(w: cc.Workload) -> Iterator[cc.Config]:
    for threads in dict.fromkeys(min(n, w.target.machine.max_threads) for n in (256, 64, 32)):
        yield from ({"threads": threads, "run": run} for run in (8, 4, 16))


@cc.schedule("scan.gpu", _space)
def scan(k: ir.Builder, w: cc.Workload, threads: int, run: int) -> None:
    (x,), axis = w.inputs, w.attrs["axis"]
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))

    def own(index: Index) -> Index:
        return ir.unravel(ir.ravel(index, shape), x.shape)

    def store(index: Index, value: Expr, mask: Expr) -> None:
        k.store(w.output, own(index), value, mask)

    _scan(k, cc.Compute(shape, lambda *i: x[own(i)]), cc.Reduction(w.attrs["kind"], ()), store, threads, run)


def _scan(
    k: ir.Builder, x: Tensor, reduction: cc.Reduction, store: Callable[[Index, Expr, Expr], None],
    threads: int, run: int,
) -> None:  # fmt: skip
    """Along the second of three axes. A team has a piece of a line, and each of its threads a `run`."""
    (outer, length, inner), identity = x.shape, reduction.identity(x.dtype)
    team = min(power_of_two(ceil_div(length, run)), max(threads // min(power_of_two(inner), 32), 1))
    teams, pieces = threads // team, ceil_div(length, team * run)
    lanes = math.gcd(widest(length, x.dtype), run) if inner == 1 else 1

    def launch(carried: Tensor | None) -> Iterator[tuple[Index, list[tuple[Index, Expr, Expr]], Expr]]:
        """A team's piece; a thread's vectors of prefixes, with indices and masks; and if they end it."""
        for block, thread in k.grid(ceil_div(outer * pieces * inner, teams), threads):
            own, member = (thread // team, thread % team) if inner == 1 else (thread % teams, thread // teams)
            exists = block * teams + own < outer * pieces * inner
            line, piece, column = ir.unravel(block * teams + own, (outer, pieces, inner))
            starts = [(piece * team + member) * run + n for n in range(0, run, lanes)]
            places = [((line, at + ir.lane(lanes), column), exists & (at < length)) for at in starts]
            vectors = [k.let(ir.guard(present, x[index], identity)) for index, present in places]
            prefixes: list[Expr] = []
            for value in (ir.lanes_of(vector, n) for vector in vectors for n in range(lanes)):
                prefixes.append(k.let(reduction.combine(prefixes[-1], value)) if prefixes else value)
            before = _before(k, prefixes[-1], reduction, thread, threads, team, 1 if inner == 1 else teams)
            if carried:
                earlier = ir.guard(exists & (piece > 0), carried[line, piece - 1, column], identity)
                before = k.let(reduction.combine(earlier, before))
            results: list[tuple[Index, Expr, Expr]] = [
                (index, reduction.combine(before, ir.join(prefixes[n * lanes : (n + 1) * lanes])), present)
                for n, (index, present) in enumerate(places)
            ]
            yield (line, piece, column), results, exists & member.eq(team - 1)

    carried = None
    if pieces > 1:
        totals, carried = (k.workspace((outer, pieces, inner), x.dtype) for _ in range(2))
        for place, results, is_last in launch(None):
            k.store(totals, place, ir.lanes_of(results[-1][1], lanes - 1), is_last)
        _scan(k, totals, reduction, lambda *args: k.store(carried, *args), threads, run)
    for _, results, _ in launch(carried):
        for result in results:
            store(*result)


def _before(
    k: ir.Builder, total: Expr, reduction: cc.Reduction, thread: Expr, threads: int, team: int, stride: int
) -> Expr:
    """The totals of the earlier threads of a team, which are `stride` apart: four times as many a round."""
    member, identity = thread // stride % team, reduction.identity(total.dtype)
    before = identity
    for reach in (4**n for n in range(team.bit_length() // 2)):
        memory = k.shared((threads,), total.dtype)
        k.store(memory, thread, total)
        k.barrier()
        for back in range(reach, min(4 * reach, team), reach):
            earlier = k.let(ir.guard(member >= back, memory[thread - back * stride], identity))
            before, total = (k.let(reduction.combine(earlier, x)) for x in (before, total))
    return before
