"""A decoder's attention: rotary positions, and grouped queries over a cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import core_compiler as cc
from core_compiler import DType, Value, ops

from ... import tensors as t
from ...narrow import packed, unpacked
from ...scope import Call
from ...standard import standard
from ...table import exactly, microsoft
from .attention import attend, hidden, in_heads, parts, written


def _turns(n: Call, positions: Value, *tables: Value) -> list[Value]:
    n.require(t.between(positions, 0, tables[0].shape[0] - 1), "a position is beyond the rotary tables")
    return [t.widen(ops.gather(table, positions, axis=0)) for table in tables]


def _rotated(x: Value, turns: Sequence[Value], interleaved: int) -> Value:
    """Turns pairs of each head's leading features, by [batch, tokens, pairs] cosines and sines."""
    half, axis = turns[0].shape[2], 4 if interleaved else 3
    t.expect(2 * half <= x.shape[3], "the rotary tables are wider than half a head")
    cos, sin = (t.unsqueeze(table, 1, axis) for table in turns)
    pairs = t.reshape(t.narrow(x, 3, 0, 2 * half), (*x.shape[:3], *((half, 2) if interleaved else (2, half))))
    y = t.widen(pairs) * cos + t.widen(t.flip(pairs, axis)) * (sin * t.along([-1, 1], axis, 5, sin.dtype))
    y = t.cast(t.merge(y, 3, 5), x.dtype)
    return t.concat([y, t.narrow(x, 3, 2 * half, x.shape[3])], 3) if 2 * half < x.shape[3] else y


@microsoft("RotaryEmbedding", "MRotaryEmbedding")
def rotary_embedding(
    n: Call,
    x: Value,
    positions: Value,
    *tables: Value,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    mrope_section: Sequence[int] = (),
    mrope_layout: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """With sections, each pair is turned by one of three positions: in time, height or width."""
    half = rotary_embedding_dim // 2 or tables[0].shape[1]
    heads = x if x.rank == 4 else in_heads(x, num_heads if rotary_embedding_dim else x.shape[2] // (2 * half))
    if positions.rank < 2:
        positions = t.reshape(positions, ()) + t.iota((1, heads.shape[2]), 1, positions.dtype)
    turns = _turns(n, positions, *(t.narrow(table, 1, 0, half) for table in tables))
    if mrope_section:  # only here does ONNX Runtime heed `scale`
        runs = [kind for kind, size in enumerate(mrope_section) for _ in range(min(size, half))]
        kinds = [i % 3 * (i < 3 * mrope_section[i % 3]) for i in range(half)] if mrope_layout else runs
        chosen = t.broadcast(t.along(kinds, 3, 4), (1, *turns[0].shape[1:]))
        turns = [t.squeeze(ops.gather_elements(table, chosen, axis=0), 0) * scale for table in turns]
    y = _rotated(heads, turns, interleaved)
    return y if x.rank == 4 else t.merge(t.move(y, 1, 2), 2, 4)


class _Step(NamedTuple):
    """For each batch entry, the position of the first new token, and the count of tokens after the step."""

    starts: Value
    ends: Value
    length: int
    """The greatest of the counts."""


class _Cache(NamedTuple):
    """What is handed on, what is attended to, and the [batch, rows] positions of the latter."""

    present: Value
    seen: Value
    positions: Value
    spare: bool
    """Whether it is the caller's buffer, whose rows past the count may hold anything."""


def _whole(n: Call, past: Value | None, new: Value, step: _Step) -> _Cache:
    """A cache of every token. It has room to spare, or it grows by the new ones."""
    old, length = past.shape[2] if past else 0, step.length
    if not (spare := (old >= length) is True) and cc.is_free(old, length):
        n.agree(length, old + new.shape[2], "total_sequence_length must count the old tokens and the new")
        length = old + new.shape[2]
    present = (
        written(n, past if spare else t.pad(past, {2: (0, length - old)}), new, step.starts) if past else new
    )
    return _Cache(present, t.narrow(present, 2, 0, length), t.iota((1, length), 1, DType.INT32), spare)


def _sliding(n: Call, past: Value, new: Value, step: _Step, window: int) -> _Cache:
    """A cache of the latest tokens. When it is full, it drops all that the window has left behind."""
    room = past.shape[2]
    n.assume(room >= window, "a sliding cache must have room for the whole window")

    def first(count: Value) -> Value:
        """The position of the earliest token that is held, after `count`."""
        return ops.maximum(count - window, 0) / (room - window + 1) * (room - window + 1)

    seen = written(n, t.pad(past, {2: (0, new.shape[2])}), new, step.starts - first(step.starts))
    kept = t.iota(past.shape, 2, DType.INT32) + t.per_channel(first(step.ends) - first(step.starts), 4, 0)
    positions = t.iota((1, seen.shape[2]), 1, DType.INT32) + t.unsqueeze(first(step.starts), 1)
    return _Cache(ops.gather_elements(seen, t.broadcast(kept, past.shape), axis=2), seen, positions, True)


def _encoded(x: Value, scale: Value, bits: int) -> Value:
    """For a quantised cache: int8, or bytes of two codes that each count from -8."""
    steps = t.clip(ops.rint(t.widen(x) / scale), -(1 << bits - 1), (1 << bits - 1) - 1)
    return t.cast(steps, DType.INT8) if bits == 8 else packed(steps + 8, 4)


def _decoded(x: Value, scale: Value, bits: int) -> Value:
    return (t.cast(x, scale.dtype) if bits == 8 else t.cast(unpacked(x, 4), scale.dtype) - 8) * scale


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
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    kv_cache_bit_width: int = 8,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Value, ...]:
    """Each batch entry has its own length, and its new tokens go straight after its old ones."""
    q, k, v, past_k, past_v, last, total, cos, sin, *optional = exactly(17, inputs)
    positions, bias, sink, k_scale, v_scale, q_norm, k_norm, counts = optional
    if not k:
        width = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = parts(q, [width * count for count in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = in_heads(q, num_heads), in_heads(k, kv_num_heads), in_heads(v, kv_num_heads)
    (batch, _, queries, _), (length,) = q.shape, n.sizes(total)
    n.agree(last.size, batch, "seqlens_k needs a length for each of the batch")
    ends = t.reshape(last, [batch]) + 1
    n.require(t.between(ends, 1, length), "seqlens_k must lie between 0 and total_sequence_length - 1")
    step = _Step(ends - counts if counts else ops.maximum(ends - queries, 0), ends, length)
    rows = t.unsqueeze(step.starts, 1) + t.iota((1, queries), 1, DType.INT32)
    if q_norm:
        q = standard(n, "RMSNormalization", q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = standard(n, "RMSNormalization", k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        turns = _turns(n, positions or rows, cos, sin)
        q, k = (_rotated(x, turns, rotary_interleaved) for x in (q, k))

    def cached(past: Any, new: Value, unit: Value | None) -> _Cache:
        if unit:
            t.expect(not past or past.dtype.is_integer, "a cache of 8-bit floats is not supported")
            unit = t.widen(t.reshape(unit, () if unit.size == 1 else (kv_num_heads, 1, new.shape[3])))
            new = _encoded(new, unit, kv_cache_bit_width)
        cache = (
            _sliding(n, past, new, step, local_window_size)
            if sliding_window_cache
            else _whole(n, past, new, step)
        )
        seen = t.cast(_decoded(cache.seen, unit, kv_cache_bit_width), q.dtype) if unit else cache.seen
        filled = t.unsqueeze(ops.less(cache.positions, t.unsqueeze(ends, 1)), 1, 3)
        return cache._replace(seen=ops.where(filled, seen, 0) if cache.spare else seen)

    keys, values = cached(past_k, k, k_scale), cached(past_v, v, v_scale)
    column, row = t.unsqueeze(keys.positions, 1, 2), t.unsqueeze(rows, 1, 3)
    visible = ops.less_equal(column, row) if causal else ops.less(column, t.per_channel(ends, 4, 0))
    if local_window_size > 0:
        visible = ops.bit_and(visible, ops.less(row - local_window_size, column))
    if bias and sliding_window_cache:
        bias = t.broadcast(bias, (batch, *bias.shape[1:]))
        bias = ops.gather_elements(bias, t.broadcast(column, (*bias.shape[:3], column.shape[3])), axis=3)
    sink = sink or (t.full((), 0, q.dtype) if smooth_softmax == 1 else None)
    biases = [hidden(visible, -math.inf), bias and t.narrow(bias, 3, 0, column.shape[3])]
    y, scores, weights = attend(q, keys.seen, values.seen, biases, scale, softcap, sink)
    return y, keys.present, values.present, weights if qk_output == 2 else ops.where(visible, scores, 0)
