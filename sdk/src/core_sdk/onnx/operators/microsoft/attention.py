"""The attention family. Within, a tensor is [batch, heads, tokens, features]."""

import math
from collections.abc import Sequence
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from ... import tensors as t
from ...scope import Call
from ...standard import standard
from ...table import exactly, microsoft


def _heads(x: Value, count: int) -> Value:
    """Of [batch, tokens, heads * features]."""
    t.expect(x.rank == 3 and count > 0 and x.shape[2] % count == 0, f"{x} does not hold {count} heads")
    return t.move(t.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def _parts(x: Value, widths: Sequence[int]) -> list[Value]:
    t.expect(sum(widths) == x.shape[-1], f"parts of {widths} do not make {x.shape[-1]}")
    return [t.narrow(x, -1, sum(widths[:n]), sum(widths[: n + 1])) for n in range(len(widths))]


def _hidden(visible: Value, fill: float) -> Value:
    return ops.where(visible, 0.0, fill)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    biases: Sequence[Value | None],
    scale: float,
    softcap: float = 0.0,
    sink: Value | None = None,
) -> tuple[Value, Value, Value]:
    """[batch, tokens, heads * features], then the scores and the weights, which are computed only if read.

    Consecutive heads of `q` share a head of `k` and `v`. A head's `sink` is the score of one more
    key, whose value is zero.
    """
    heads, shared = q.shape[1], k.shape[1]
    t.expect(heads % shared == 0, f"{heads} heads of queries cannot share {shared} of keys")

    def grouped(x: Value) -> Value:
        if heads == shared:
            return x
        split = (shared, heads // shared) if x.shape[1] == heads else (x.shape[1], 1)
        return t.reshape(x, (x.shape[0], *split, *x.shape[2:]))

    def ungrouped(x: Value) -> Value:
        return t.cast(t.merge(x, 1, x.rank - 2), q.dtype)

    terms = [t.widen(x) for x in biases if x]
    bias = [grouped(sum(terms[1:], terms[0]))] if terms else []
    q, k, v = map(grouped, (q, k, v))
    scale = scale or 1 / math.sqrt(q.shape[-1])
    scores = ops.matmul(q, t.move(k, -1, -2)) * scale
    scores = sum(bias, ops.tanh(scores / softcap) * softcap if softcap else scores)
    if sink:
        sink = grouped(t.reshape(t.broadcast(t.widen(sink), [heads]), (1, heads, 1, 1)))
        peak = ops.maximum(t.reduce(scores, "max", -1), sink)
        powers = ops.exp(scores - peak)
        weights = powers / (t.reduce(powers, "sum", -1) + ops.exp(sink - peak))
    else:
        weights = ops.softmax(scores, axis=scores.rank - 1)
    y = weights @ t.widen(v) if sink or softcap else ops.attention(q, k, v, *bias, scale=scale)
    return t.merge(t.move(ungrouped(y), 1, 2), 2, 4), ungrouped(scores), ungrouped(weights)


def _unmasked(n: Call, mask: Value, batch: int, first: int, queries: int, keys: int) -> Value:
    """The keys that are not padding, by any of the forms of mask."""
    if mask.rank == 4:
        return ops.less(0, t.narrow(t.narrow(mask, 2, first, first + queries), 3, 0, keys))
    if mask.rank > 1:
        return ops.less(0, t.unsqueeze(mask, *range(1, 5 - mask.rank)))
    column = t.iota((1, 1, 1, keys), 3, mask.dtype)
    if mask.size not in (2 * batch, 3 * batch + 2):
        n.agree(mask.size, batch, "its mask does not fit the batch")
    visible = ops.less(column, t.per_channel(t.narrow(mask, 0, 0, batch), 4, 0))
    if mask.size == 2 * batch:
        starts = t.per_channel(t.narrow(mask, 0, batch, 2 * batch), 4, 0)
        visible = ops.bit_and(visible, ops.less_equal(starts, column))
    return visible


def _written(n: Call, cache: Value, new: Value, starts: Value) -> Any:
    """A cache with each batch entry's new tokens, from that entry's start."""
    return standard(n, "TensorScatter", cache, new, t.cast(starts, DType.INT64), opset=24, axis=2)


def _masked_attention(
    n: Call,
    q: Value,
    new: Sequence[Value],
    past: Sequence[Value],
    used: Value | None,
    mask: Value | None,
    bias: Value | None,
    *,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> tuple[Value, ...]:
    """The result, the present keys and values, and the scores. `used` rows of the past count."""
    (batch, _, queries, _), first = q.shape, past[0].shape[2] if past else 0
    present = seen = [t.concat(pair, 2) for pair in zip(past, new, strict=True)] if past else list(new)
    if past and used:
        (first,) = n.sizes(used)
        present = [
            _written(n, *pair, t.full([batch], first, DType.INT64)) for pair in zip(past, new, strict=True)
        ]
        seen = [t.narrow(x, 2, 0, first + new[0].shape[2]) for x in present]
    k, v = seen
    plane = (1, 1, queries, k.shape[2])
    masked = mask and _hidden(_unmasked(n, mask, batch, first, *plane[2:]), mask_filter_value)
    future = None
    if unidirectional:
        row = t.iota(plane, 2)
        if first + queries != plane[3]:  # ONNX Runtime hides nothing from the last query
            row = ops.where(ops.less(row, queries - 1), row, plane[3])
        future = _hidden(ops.less_equal(t.iota(plane, 3), row + first), -math.inf)
    y, scores, _ = _attend(q, k, v, [masked, bias, future], scale)
    return y, *present, scores


def projected_attention(
    n: Call,
    qkv: Value | Sequence[Value],
    mask: Value | None = None,
    past: Value | None = None,
    bias: Value | None = None,
    used: Value | None = None,
    *,
    num_heads: int,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    **attrs: Any,
) -> tuple[Value, Value]:
    t.expect(not do_rotary, "do_rotary is not supported; export RotaryEmbedding as a node of its own")
    q, *new = (_heads(x, num_heads) for x in (t.chunks(qkv, 2, 3) if isinstance(qkv, Value) else qkv))
    kept = [t.at(past, 0, side) for side in range(2)] if past else []
    used = used if past_present_share_buffer else None
    y, k, v, _ = _masked_attention(n, q, new, kept, used, mask, bias, **attrs)
    return y, t.stack([k, v], 0) if any(n.node.outputs[1:]) else y


@microsoft("Attention")
def attention(
    n: Call,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *optional: Any,
    qkv_hidden_sizes: Sequence[int] = (),
    **attrs: Any,
) -> tuple[Value, Value]:
    """Three products, as the model had before it was optimised. A GPU joins them again."""
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    qkv = [x @ part for part in _parts(weights, widths)]
    if bias:
        qkv = [y + part for y, part in zip(qkv, _parts(t.widen(bias), widths), strict=True)]
    return projected_attention(n, [t.cast(y, x.dtype) for y in qkv], *optional, **attrs)


@microsoft("MultiHeadAttention")
def multi_head_attention(n: Call, *inputs: Any, num_heads: int, **attrs: Any) -> tuple[Value, ...]:
    q, k, v, shift, mask, bias, past_k, past_v, used, beams = exactly(10, inputs)
    t.expect(not beams, "cache_indirection is not supported; export the model without beam search")
    if not k:
        q, k, v = (t.merge(t.at(q, 3, part), 2, 4) for part in range(3))
    elif not v:
        k, v = (t.merge(t.at(k, 3, part), 2, 4) for part in range(2))
    if shift:  # keys and values that are already in heads come from a cache, and have had theirs
        shifts = _parts(shift, [q.shape[2], q.shape[2], shift.size - 2 * q.shape[2]])
        q, k, v = (x + part if x.rank == 3 else x for x, part in zip((q, k, v), shifts, strict=True))
    q, *new = (_heads(x, num_heads) if x.rank == 3 else x for x in (q, k, v))
    return _masked_attention(n, q, new, [past_k, past_v] if past_k else [], used, mask, bias, **attrs)


def _rotated(n: Call, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns pairs of each head's leading features, by the tables' rows at [batch, tokens] `positions`."""
    n.require(t.between(positions, 0, cos.shape[0] - 1), "a position is beyond the rotary tables")
    half, outer = cos.shape[1], x.shape[:3]
    t.expect(2 * half <= x.shape[3], "the rotary tables are wider than half a head")
    axis = 4 if interleaved else 3
    cos, sin = (t.unsqueeze(t.widen(ops.gather(table, positions, axis=0)), 1, axis) for table in (cos, sin))
    pairs = t.reshape(t.narrow(x, 3, 0, 2 * half), (*outer, *((half, 2) if interleaved else (2, half))))
    y = t.widen(pairs) * cos + t.widen(t.flip(pairs, axis)) * (sin * t.along([-1, 1], axis, 5, sin.dtype))
    y = t.cast(t.merge(y, 3, 5), x.dtype)
    return t.concat([y, t.narrow(x, 3, 2 * half, x.shape[3])], 3) if 2 * half < x.shape[3] else y


@microsoft("RotaryEmbedding")
def rotary_embedding(
    n: Call,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """ONNX Runtime takes `scale`, and does nothing with it."""
    if rotary_embedding_dim:
        cos, sin = (t.narrow(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    count = num_heads if rotary_embedding_dim else x.shape[2] // (2 * cos.shape[1])
    heads = x if x.rank == 4 else _heads(x, count)
    if positions.rank < 2:
        positions = t.reshape(positions, ()) + t.iota((1, heads.shape[2]), 1, positions.dtype)
    y = _rotated(n, heads, positions, cos, sin, interleaved)
    return y if x.rank == 4 else t.merge(t.move(y, 1, 2), 2, 4)


@microsoft("GroupQueryAttention")
def group_query_attention(
    n: Call,
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    sliding_window_cache: int = 0,
    **quantization: Any,
) -> tuple[Value, ...]:
    """Each batch entry has its own length, and its new tokens go straight after its old ones."""
    q, k, v, past_k, past_v, last, total, cos, sin, *optional = exactly(17, inputs)
    positions, bias, sink, k_scale, v_scale, q_norm, k_norm, counts = optional
    t.expect(
        not (sliding_window_cache or k_scale or v_scale), "a sliding or quantised cache is not supported"
    )
    if not k:
        width = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = _parts(q, [width * count for count in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    (batch, _, queries, _), (length,) = q.shape, n.sizes(total)
    ends = t.reshape(last, [batch]) + 1
    n.require(t.between(ends, 1, length), "seqlens_k must lie between 0 and total_sequence_length - 1")
    starts = ends - counts if counts else ops.maximum(ends - queries, 0)
    rows = t.unsqueeze(starts, 1) + t.iota((1, queries), 1, DType.INT32)

    if q_norm:
        q = standard(n, "RMSNormalization", q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = standard(n, "RMSNormalization", k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        q, k = (_rotated(n, x, positions or rows, cos, sin, rotary_interleaved) for x in (q, k))

    # A cache is the caller's buffer, with room to spare, or it grows by the new tokens.
    old = past_k.shape[2] if past_k else 0
    if not (roomy := (old >= length) is True) and cc.is_free(old, length):
        n.agree(length, old + queries, "total_sequence_length must count the old tokens and the new")
        length = old + queries

    def extended(past: Value | None, new: Value) -> Any:
        return (
            _written(n, past if roomy else t.pad(past, {2: (0, length - old)}), new, starts) if past else new
        )

    present = extended(past_k, k), extended(past_v, v)
    k, v = (t.narrow(x, 2, 0, length) for x in present)
    column, row = t.iota((1, 1, 1, length), 3, DType.INT32), t.unsqueeze(rows, 1, 3)
    filled = ops.less(column, t.per_channel(ends, 4, 0))
    if roomy:  # the spare rows may hold anything
        k, v = (ops.where(t.move(filled, 3, 2), x, 0) for x in (k, v))
    visible = ops.less_equal(column, row) if causal else filled
    if local_window_size > 0:
        visible = ops.bit_and(visible, ops.less(row - local_window_size, column))
    sink = sink or (t.full((), 0, q.dtype) if smooth_softmax == 1 else None)
    biases = [_hidden(visible, -math.inf), bias and t.narrow(bias, 3, 0, length)]
    y, scores, weights = _attend(q, k, v, biases, scale, softcap, sink)
    if qk_output == 1:
        scores = ops.where(visible, scores, 0)
    return y, *present, weights if qk_output == 2 else scores
