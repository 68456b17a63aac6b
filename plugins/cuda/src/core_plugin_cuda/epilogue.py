"""Stores results, with the loads of their fused ops moved to where their latency is hidden."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import core_compiler as cc
from core_compiler import ir
from core_compiler.ir import Builder, Expr, Index

from .tiles import start_of

_REGISTERS = 32
"""How many a thread may spend on values that it has loaded and not yet used."""


class _Site(NamedTuple):
    result: ir.Var
    position: Expr
    final: Expr
    mask: Expr
    loads: list[ir.Load]


class Epilogue:
    """One thread's stores: for each, the index, which must be in bounds, and whether to do it.

    The compiler cannot move a load across a store or a barrier, so a bias or a residual would be
    waited for once for each store. `fetch` issues them early instead.
    """

    def __init__(self, k: Builder, w: cc.Workload, places: Iterable[tuple[Index, Expr]]) -> None:
        self.k, self.w = k, w
        self.known: dict[Expr, Expr] = {}
        self.sites = []
        for index, mask in places:
            result = ir.Var("result", w.dtype, max(i.lanes for i in index))
            position, final = w.finish(index, result)
            loads = [
                x
                for x in ir.walk(final)
                if isinstance(x, ir.Load)
                and not any(y is result or isinstance(y, ir.Load) for y in ir.walk(*x.args))
            ]
            self.sites.append(_Site(result, position, final, mask, loads))

    def fetch(self, scope: str) -> None:
        """Loads the "constant" or the "input" operands: into registers if they fit, or into L2."""
        loads = [x for x in self._missing(self.sites) if x.buffer.scope == scope]
        if _registers(loads) <= _REGISTERS // (2 if scope == "constant" else 1):
            self.known |= {x: self.k.let(x) for x in loads}
        else:
            for x in loads:
                self.k.prefetch(x.buffer, start_of(x))

    def store(self, values: Sequence[Expr]) -> None:
        k = self.k
        for number, (site, value) in enumerate(zip(self.sites, values, strict=True)):
            if self._missing([site]):
                stop = number + 1
                while stop < len(self.sites):
                    if _registers(self._missing(self.sites[number : stop + 1])) > _REGISTERS:
                        break
                    stop += 1
                self.known |= {x: k.let(x) for x in self._missing(self.sites[number:stop])}
            self.known[site.result] = k.let(value.cast(self.w.dtype))
            final = ir.rewrite(site.final, lambda x: self.known.get(x, x))
            k.store_flat(self.w.output, site.position, final, site.mask)

    def _missing(self, sites: Sequence[_Site]) -> list[ir.Load]:
        return list(dict.fromkeys(x for site in sites for x in site.loads if x not in self.known))


def _registers(loads: Iterable[ir.Load]) -> int:
    return sum(-(-x.lanes * x.dtype.size // 4) for x in loads)
