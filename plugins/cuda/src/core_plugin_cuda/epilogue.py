"""Stores results, with the loads of their fused ops moved to where their latency is hidden."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import core_compiler as cc
from core_compiler import DType, ceil_div, ir
from core_compiler.ir import Buffer, Builder, Expr, Index
from core_sdk.algebra.contraction import Contraction

from .intrinsics import exp2, reciprocal
from .tensorcores import pack
from .tiles import start_of

_REGISTERS = 32
"""How many a thread spends on the operands of the stores that come next."""
_LOG_TAIL = (-0.00294415918, 0.0295900469, -0.148665634, -0.918509363, -1.62788901, -1.0)
"""Two to the power of this polynomial is within 3e-7 of erfc(x) / 2, for every x from 0 up."""


class Sink(Protocol):
    """Where results go. A `Workload` is one."""

    dtype: DType
    output: Buffer

    def finish(self, index: Index, value: Expr) -> tuple[Expr, Expr]: ...


class Part(NamedTuple):
    """Some neighbouring sums of one row of the block's tile, if they are `present`."""

    row: Expr
    column: Expr
    value: Expr
    present: Expr = ir.as_expr(True)

    def place(self, top: Expr, left: Expr | int, rows: int, columns: int) -> tuple[Expr, Expr, Expr]:
        """Its row and columns in a matrix, kept in bounds, and whether they were."""
        m, n, lanes = top + self.row, left + self.column, self.value.lanes
        inside = self.present & (m < rows) & (n + ir.lane(lanes) < columns)
        if columns % lanes:
            n = ir.minimum(n + ir.lane(lanes), columns - 1)
        else:
            n = ir.minimum(n // lanes, columns // lanes - 1) * lanes + ir.lane(lanes)
        return ir.minimum(m, cc.greatest(rows - 1, 0)), n, inside


def place(c: Contraction, batch: Expr, top: Expr, left: Expr, part: Part) -> tuple[Index, Expr]:
    """A part's index in a contraction's result, and whether it has one."""
    m, n, inside = part.place(top, left, c.rows, c.columns)
    return c.place(batch, m, n), inside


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

    def __init__(self, k: Builder, sink: Sink, places: Iterable[tuple[Index, Expr]]) -> None:
        self.k, self.sink = k, sink
        self.known: dict[Expr, Expr] = {}
        self.sites = []
        for index, mask in places:
            result = ir.Var("result", sink.dtype, max(i.lanes for i in (*index, mask)))
            position, final = sink.finish(index, result)
            loads = [
                x
                for x in ir.walk(final)
                if isinstance(x, ir.Load)
                and not any(y is result or isinstance(y, ir.Load) for y in ir.walk(*x.args))
            ]
            self.sites.append(_Site(result, ir.splat(position, result.lanes), final, mask, loads))

    def fetch(self, scope: str, spare: int) -> None:
        """Loads the "constant" or the "input" operands: into `spare` registers, or else into L2."""
        loads = [x for x in self._missing(self.sites) if x.buffer.scope == scope]
        if _registers([*self.known, *loads]) <= spare:
            self.known |= {x: self.k.let(x) for x in loads}
        else:
            for x in loads:
                self.k.prefetch(x.buffer, start_of(x))

    def store(self, values: Iterable[Expr]) -> None:
        k = self.k
        for number, (site, value) in enumerate(zip(self.sites, values, strict=True)):
            if self._missing([site]):
                stop = number + 1
                while stop < len(self.sites):
                    if _registers(self._missing(self.sites[number : stop + 1])) > _REGISTERS:
                        break
                    stop += 1
                self.known |= {x: k.let(x) for x in self._missing(self.sites[number:stop])}
            self.known[site.result] = k.let(value.cast(self.sink.dtype))
            final = ir.rewrite(site.final, lambda x: self._paired(self._cheapened(x)))
            k.store_flat(self.sink.output, site.position, final, site.mask)

    def _cheapened(self, x: Expr) -> Expr:
        """Uses what has been loaded. Where a half type is stored, GELU and sigmoid take shorter ways."""
        if self.sink.output.dtype.is_half and x.dtype is DType.FLOAT32:
            match x:
                case ir.Apply(op="fma", args=(ir.Apply(op="erf", args=(y,)), a, b)) if _are(0.5, a, b):
                    return self._distribution(self.k.let(y))
                case ir.Apply(op="div", args=(a, ir.Apply(op="add", args=(b, ir.Apply(op="exp") as power)))):
                    if _are(1, a, b):
                        quick = self._each(exp2, power.args[0] * math.log2(math.e))
                        return self._each(reciprocal, 1 + quick)
        return self.known.get(x, x)

    def _paired(self, x: Expr) -> Expr:
        """Rounds to a half type two lanes at a time.

        Left to pair them itself, CUDA 13.0's assembler may put the instruction ahead of the wait for
        wgmma, where it reads sums that are not finished.
        """
        match x:
            case ir.Apply(op="cast", args=(wide,)) if x.dtype.is_half and wide.dtype is DType.FLOAT32:
                if x.lanes % 2 == 0:
                    wide = self.k.let(wide)
                    words = [
                        self.k.call(pack(x.dtype), ir.lanes_of(wide, n, 2)) for n in range(0, x.lanes, 2)
                    ]
                    return ir.bitcast(ir.join(words), x.dtype)
        return x

    def _each(self, function: ir.Intrinsic, x: Expr) -> Expr:
        x = self.k.let(x)
        return ir.join([self.k.call(function, ir.lanes_of(x, n)) for n in range(x.lanes)])

    def _distribution(self, x: Expr) -> Expr:
        """(1 + erf(x)) / 2."""
        size, power = ir.unary("fabs", x), ir.as_expr(_LOG_TAIL[0])
        for coefficient in _LOG_TAIL[1:]:
            power = ir.fma(power, size, coefficient)
        tail = self._each(exp2, power)
        return ir.where(x < 0, tail, 1 - tail)

    def _missing(self, sites: Sequence[_Site]) -> list[ir.Load]:
        return list(dict.fromkeys(x for site in sites for x in site.loads if x not in self.known))


def _are(number: float, *values: Expr) -> bool:
    return all(ir.is_const(x, number) for x in values)


def _registers(loads: Iterable[Expr]) -> int:
    return sum(ceil_div(x.lanes * x.dtype.size, 4) for x in loads)
