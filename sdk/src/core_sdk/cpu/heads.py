"""What the two ways of doing attention share: its operands."""

import numpy as np

import core_compiler as cc
from core_compiler import DType, ir, ops
from core_compiler.ir import Expr, Index, Tensor

from .tile import Dot


class Heads:
    """The operands of `attention` or `banded_attention`, with their free sizes."""

    def __init__(self, w: cc.Workload) -> None:
        self.w, self.machine, self.dot = w.live, w.target.machine, Dot.plain(w.target.machine, w.dtype)
        self.q, self.keys, self.values, *rest = self.w.inputs
        self.band, self.bias = rest[:2] if len(rest) > 1 else [], rest[-1] if len(rest) % 2 else None
        *self.batches, self.queries, self.features = self.w.shape
        self.length = min(self.keys.shape[-2], self.values.shape[-2], key=cc.bound)
        self.depth = self.keys.shape[-1]
        self.lowest = ir.const(float(np.finfo(w.dtype.numpy).min), w.dtype)
        """Where the greatest score starts. From minus infinity, a part that is all hidden would give NaN."""

    def read(self, x: Tensor, *index: Expr) -> Expr:
        return x[ops.broadcast_index(index, x.shape)].cast(self.w.dtype)

    def edges(self, query: Index) -> tuple[Expr, Expr]:
        """The first key that a query sees, and the one after its last."""
        if not self.band:
            return ir.as_expr(0), ir.as_expr(self.length)
        given = (x[ops.broadcast_index((*query, 0), x.shape)].cast(DType.INDEX) for x in self.band)
        first, stop = (ir.clamp(x, 0, self.length) for x in given)
        return first, stop

    def mean(self, weighed: Expr, total: Expr) -> Expr:
        """Of values, from their weighed sum and that of the weights. With no keys at all it is zero."""
        counts = total > 0 if self.w.attrs.get("zeroes") else ir.as_expr(self.length) > 0
        return ir.where(counts, weighed * (1 / total), 0)


def higher(peak: Expr, score: Expr) -> Expr:
    """A NaN is passed over, since it reaches the sum anyway."""
    return ir.where(peak < score, score, peak)
