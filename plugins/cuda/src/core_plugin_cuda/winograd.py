"""Float32 3x3 convolution by Winograd's method: the portable transforms around CUDA's product."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import merge
from typing import Any

import core_compiler as cc
from core_compiler import ceil_div, ir
from core_compiler.ir import Buffer, Builder, Expr, Index
from core_sdk.algebra import winograd
from core_sdk.algebra.contraction import Contraction
from core_sdk.gpu.winograd import transformed

from .contraction import contract
from .costs import best, ranked
from .tiling import Product, Tiling

_TRANSFORMS = 3.0
"""The microseconds that the two extra kernels take at the least."""
_BANDWIDTH = 20e3
"""Bytes in a microsecond, for each multiprocessor."""


def _timed(w: cc.Workload, size: int) -> Iterator[tuple[float, cc.Config]]:
    (images, height, width, filters), channels = w.shape, w.inputs[0].shape[-1]
    tiles, machine = images * ceil_div(height, size) * ceil_div(width, size), w.target.machine
    p = Product((size + 2) ** 2, tiles, filters, channels, taps=1, size=4, traffic=4)
    moved = p.batch * tiles * (channels + filters) + (p.batch - 9) * channels * filters
    extra = _TRANSFORMS + 4 * moved / (_BANDWIDTH * machine.cores)
    return ((time + extra, {"size": size, **config}) for time, config in ranked(p, machine))


def _ranked(w: cc.Workload) -> Iterator[tuple[float, cc.Config]]:
    return merge(_timed(w, 4), _timed(w, 2), key=lambda pair: pair[0])


def refusal(w: cc.Workload) -> str | None:
    if reason := winograd.refusal(w):
        return reason
    direct, _ = next(ranked(Product.of(w), w.target.machine))
    return None if next(_ranked(w))[0] < direct else "a direct product should be faster"


class _Products:
    def __init__(self, output: Buffer) -> None:
        self.output, self.dtype = output, output.dtype

    def finish(self, index: Index, value: Expr) -> tuple[Expr, Expr]:
        return ir.ravel(index, self.output.shape), value


@cc.schedule("conv.cuda.winograd", lambda w: best(_ranked(w)))
def conv(k: Builder, w: cc.Workload, size: int, **config: Any) -> None:
    def multiply(c: Contraction, products: Buffer) -> None:
        contract(k, w.target.machine, c, _Products(products), Tiling(**config))

    transformed(k, w, size, multiply)


STRATEGIES = [cc.Strategy("conv", "cuda", conv, priority=1, check=refusal)]
