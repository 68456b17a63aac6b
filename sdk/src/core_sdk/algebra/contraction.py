"""One description of matmul and convolution, so that one schedule serves both."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import core_compiler as cc
from core_compiler import ir, ops
from core_compiler.ir import Expr, Index, Tensor


@dataclass(frozen=True)
class Contraction:
    """For each batch: `result[m, n] = sum(left(batch, m, r) * right(batch, r, n) for r in depth)`.

    `depth` stays factored, as (*taps, channels) for a convolution, so that walking it takes no
    division. `place(batch, m, n)` is the index to give to `Workload.store`. Any index may be a
    vector. `left` reads the padding of a convolution through a mask.
    """

    batch: int
    rows: int
    columns: int
    depth: cc.Shape
    left: Callable[[Expr, Expr, Index], Expr]
    right: Callable[[Expr, Index, Expr], Expr]
    place: Callable[[Expr, Expr, Expr], Index]

    @classmethod
    def of(cls, w: cc.Workload) -> Contraction:
        """The contraction of a "matmul" or "conv" workload."""
        return cls.matmul(*w.inputs) if w.op == "matmul" else cls.conv(*w.inputs, **w.attrs)

    @classmethod
    def matmul(cls, a: Tensor, b: Tensor) -> Contraction:
        """Batch axes along which `b` does not vary are counted as rows."""
        *shape, columns = ops.matmul.define(a, b).shape
        varying = [axis for axis, n in enumerate(b.shape[:-2], len(shape) + 1 - b.rank) if n != 1]
        split = max(varying, default=-1) + 1

        def leading(batch: Expr, m: Expr | int) -> Index:
            return (*ir.unravel(batch, shape[:split]), *ir.unravel(m, shape[split:]))

        def left(batch: Expr, m: Expr, r: Index) -> Expr:
            return a[(*ops.broadcast_index(leading(batch, m), a.shape[:-1]), *r)]

        def right(batch: Expr, r: Index, n: Expr) -> Expr:
            return b[(*ops.broadcast_index(leading(batch, 0)[:-1], b.shape[:-2]), *r, n)]

        batches, rows = math.prod(shape[:split]), math.prod(shape[split:])
        return cls(batches, rows, columns, a.shape[-1:], left, right, lambda i, m, n: (*leading(i, m), n))

    @classmethod
    def conv(
        cls, x: Tensor, weights: Tensor, *, window: ops.Window, groups: int = 1, fill: float = 0
    ) -> Contraction:
        """The batches are the groups, and the rows the output pixels."""
        pixels = (x.shape[0], *window.output(x.shape[1:-1]))
        channels, columns = weights.shape[-2], weights.shape[-1] // groups

        def left(group: Expr, m: Expr, r: Index) -> Expr:
            return window.read(x, ir.unravel(m, pixels), r[:-1], group * channels + r[-1], fill)

        def right(group: Expr, r: Index, n: Expr) -> Expr:
            return weights[(*r, group * columns + n)]

        def place(group: Expr, m: Expr, n: Expr) -> Index:
            return (*ir.unravel(m, pixels), group * columns + n)

        return cls(groups, math.prod(pixels), columns, (*window.size, channels), left, right, place)

    @property
    def total_depth(self) -> int:
        return math.prod(self.depth)

    def refactored(self, depth: Sequence[int]) -> Contraction:
        """The same sum, in the same order, walked with other factors of the depth."""

        def original(r: Index) -> Index:
            return ir.unravel(ir.ravel(r, depth), self.depth)

        return replace(
            self,
            depth=tuple(depth),
            left=lambda batch, m, r: self.left(batch, m, original(r)),
            right=lambda batch, r, n: self.right(batch, original(r), n),
        )


def is_depthwise(w: cc.Workload) -> bool:
    """Whether this is a convolution in which each channel has one filter of its own."""
    return w.op == "conv" and 1 < w.attrs["groups"] == w.inputs[0].shape[-1] == w.shape[-1]
