"""For a driver that silently ends a thread's loops after so many turns in all: kernels that notice."""

from collections.abc import Iterable
from dataclasses import replace

from core_compiler import ir

WATCHED = "_watched"
"""Ends the name of a kernel's twin, whose last argument is a word that it sets if its loops were cut."""


def turns(block: Iterable[ir.Stmt]) -> int:
    """The most turns that a thread can take in these statements, counting each loop's last test."""
    total = 0
    for stmt in block:
        inner = max(map(turns, stmt.blocks), default=0)
        total += max((stmt.stop - stmt.start).hi, 0) * (inner + 1) + 1 if isinstance(stmt, ir.For) else inner
    return total


def watched(kernel: ir.Kernel) -> ir.Kernel:
    """It ends in a loop of two turns, which takes fewer only if the thread has run out of them."""
    k, word = ir.Builder(), ir.Buffer("cut", [1], "int32", "global")
    taken = k.register(0)
    for _ in k.range(ir.clamp(word[0], 0, 1).cast("index") + 2):  # No compiler can unroll this.
        k.set(taken, taken + 1)
    with k.when(taken < 2):
        k.store(word, 0, 1)
    twin = replace(kernel, name=kernel.name + WATCHED, body=[*kernel.body, *k.finish()[0].body])
    twin.params = (*kernel.params, word)
    return twin
