"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from core_compiler import DType, Value, ops

from ...onnx import tensors as t
from ...onnx.operators import linear as onnx
from ..table import operator
from .elementwise import typed

if TYPE_CHECKING:
    from ..scope import Site


def _unmerged(x: Value, kept: int) -> Value:
    """`x` before PyTorch made one axis of all but its last `kept`, for a product of a fixed rank."""
    source = x.inputs[0] if x.op is ops.reshape else x
    return source if source.rank > x.rank and source.shape[-kept:] == x.shape[-kept:] else x


@operator("mm.default", "_int_mm", "mv", "dot", "vdot")
def product(n: Site, a: Value, b: Value) -> Value:
    return scaled_product(n, None, a, b, beta=0, alpha=1)


@operator("bmm.default")
def batched_product(n: Site, a: Value, b: Value) -> Value:
    left, right = _unmerged(a, 2), _unmerged(b, 2)
    y = ops.matmul(*((left, right) if left.shape[:-2] == right.shape[:-2] else (a, b)))
    return t.reshape(t.cast(y, n.dtype), n.shape)


@operator("addmm.default", "addmv", "baddbmm.default", "addbmm")
def scaled_product(n: Site, bias: Value | None, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    t.expect(a.dtype is b.dtype is not DType.BOOL, "it takes numbers of one type")
    y = t.matmul(_unmerged(a, 1) if a.rank == b.rank == 2 and not (bias and bias.rank > 1) else a, b)
    y = t.squeeze(t.reduce(y, "sum", 0), 0) if n.op == "addbmm" else y
    if alpha != 1:
        y = y * typed(alpha, y.dtype) if alpha != 0 else t.full(y.shape, 0, y.dtype)
    if bias and beta != 0:
        y += t.cast(bias, y.dtype) if beta == 1 else t.cast(bias, y.dtype) * typed(beta, y.dtype)
    return t.reshape(t.cast(y, n.dtype), n.shape)


@operator("_cdist_forward", wide=True)
def distances(n: Site, a: Value, b: Value, p: float, _mode: int | None) -> Value:
    gaps = ops.absolute(t.unsqueeze(a, -2) - t.unsqueeze(b, -3))
    if p == math.inf:
        return t.reduce(t.pad(gaps, {-1: (0, 1)}), "max", -1)
    if p == 0:
        return t.reduce(ops.minimum(ops.ceil(gaps), 1), "sum", -1)
    return ops.power(t.reduce(ops.power(gaps, p), "sum", -1), 1 / p)


@operator("_trilinear")
def bilinear(n: Site, a: Value, weights: Value, b: Value, *axes: Any) -> Value:
    t.expect(list(axes[:4]) == [[1, 3], [0], [1, 2], [2, 3]], "only `bilinear` is supported")
    return onnx.einsum(n, a, weights, b, equation="bi,oij,bj->bo")


def _unrepeated(x: Value) -> Value:
    """Keys or values before each head was repeated for a group of queries."""
    if x.op is ops.reshape and (spread := x.inputs[0]).op is ops.broadcast and spread.rank == 5:
        batch, heads, _, *rest = spread.shape
        if spread.inputs[0].shape == (batch, heads, 1, *rest) and (x.shape[0], *x.shape[2:]) == (
            batch,
            *rest,
        ):
            source = spread.inputs[0]
            return t.reshape(source.inputs[0] if source.op is ops.reshape else source, (batch, heads, *rest))
    return x


def _attend(
    q: Value, k: Value, v: Value, bias: Value | None, dropout: float, causal: bool, scale: Any
) -> Any:
    """Of [batch, head, position, feature]. A query that may see no key gives zeros."""
    t.expect(not dropout, "dropout draws from PyTorch's generator")
    if _unrepeated(k).shape[1] == _unrepeated(v).shape[1]:
        k, v = _unrepeated(k), _unrepeated(v)
    masked, scores, real = bias is not None, (q.shape[-2], k.shape[-2]), q.dtype.accumulator
    if causal:
        seen = ops.less_equal(t.iota(scores, 1), t.iota(scores, 0))
        bias = ops.where(seen, t.cast(bias, real) if bias else t.full((), 0, real), -math.inf)
    operands = [q, k, v, *([t.unsqueeze(bias, *range(4 - bias.rank))] if bias else [])]
    if grouped := (groups := k.shape[1]) != q.shape[1]:  # several heads of queries share each of keys
        splits = [(1, 1) if x.shape[1] == 1 else (groups, x.shape[1] // groups) for x in operands]
        operands = [
            t.reshape(x, (x.shape[0], *s, *x.shape[2:])) for x, s in zip(operands, splits, strict=True)
        ]
    y = ops.attention(*operands, scale=q.shape[-1] ** -0.5 if scale is None else scale)
    if masked:
        y = ops.where(ops.equal(t.reduce(operands[3], "max", -1), -math.inf), 0, y)
    return t.merge(y, 1, 3) if grouped else y, *[None] * 8


@operator("_scaled_dot_product_flash_attention_for_cpu")
def attention(n: Site, q: Value, k: Value, v: Value, *options: Any, attn_mask: Any, scale: Any) -> Any:
    dropout, causal = options
    return _attend(q, k, v, attn_mask, dropout, causal, scale)


@operator("_scaled_dot_product_flash_attention.default")
def flash_attention(n: Site, q: Value, k: Value, v: Value, *options: Any, scale: Any) -> Any:
    dropout, causal, _debug = options
    t.expect(not causal or q.shape[-2] == k.shape[-2], "its causal mask ends at the last key")
    return _attend(q, k, v, None, dropout, causal, scale)


@operator("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(n: Site, q: Value, k: Value, v: Value, bias: Any, *options: Any, scale: Any) -> Any:
    _for_gradients, dropout, causal, *_debug = options
    return _attend(q, k, v, bias, dropout, causal, scale)
