"""The attention family. Within, a tensor is [batch, heads, tokens, features]."""

import math
from collections.abc import Sequence
from typing import Any

from core_compiler import DType, Value, ops

from ... import tensors as t
from ...scope import Call
from ...standard import standard
from ...table import exactly, microsoft


def in_heads(x: Value, count: int) -> Value:
    """Of [batch, tokens, heads * features]."""
    t.expect(x.rank == 3 and count > 0 and x.shape[2] % count == 0, f"{x} does not hold {count} heads")
    return t.move(t.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def parts(x: Value, widths: Sequence[int]) -> list[Value]:
    t.expect(sum(widths) == x.shape[-1], f"parts of {widths} do not make {x.shape[-1]}")
    return [t.narrow(x, -1, sum(widths[:n]), sum(widths[: n + 1])) for n in range(len(widths))]


def hidden(visible: Value, fill: float) -> Value:
    return ops.where(visible, 0.0, fill)


def attend(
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


def written(n: Call, cache: Value, new: Value, starts: Value) -> Any:
    """A cache with each batch entry's new tokens, from that entry's start."""
    return standard(n, "TensorScatter", cache, new, t.cast(starts, DType.INT64), opset=24, axis=2)


def _along_beams(cache: Value, beams: Value, old: int) -> Value:
    """Each of the `old` tokens, from the beam that the [batch, beam, token] table names."""
    entry, token = (t.iota(cache.shape, axis, beams.dtype) for axis in (0, 2))
    named = t.unsqueeze(t.narrow(t.merge(beams, 0, 2), 1, 0, cache.shape[2]), 1, 3)
    source = ops.where(ops.less(token, old), entry - ops.rem(entry, beams.shape[1]) + named, entry)
    return ops.gather_elements(cache, t.broadcast(source, cache.shape), axis=0)


def _masked_attention(
    n: Call,
    q: Value,
    new: Sequence[Value],
    past: Sequence[Value],
    used: Value | None,
    mask: Value | None,
    bias: Value | None,
    beams: Value | None = None,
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
            written(n, *pair, t.full([batch], first, DType.INT64)) for pair in zip(past, new, strict=True)
        ]
        seen = [t.narrow(x, 2, 0, first + new[0].shape[2]) for x in present]
    k, v = (_along_beams(x, beams, first) for x in seen) if beams and past else seen
    plane = (1, 1, queries, k.shape[2])
    masked = mask and hidden(_unmasked(n, mask, batch, first, *plane[2:]), mask_filter_value)
    future = None
    if unidirectional:
        row = t.iota(plane, 2)
        if first + queries != plane[3]:  # ONNX Runtime hides nothing from the last query
            row = ops.where(ops.less(row, queries - 1), row, plane[3])
        future = hidden(ops.less_equal(t.iota(plane, 3), row + first), -math.inf)
    y, scores, _ = attend(q, k, v, [masked, bias, future], scale)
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
    q, *new = (in_heads(x, num_heads) for x in (t.chunks(qkv, 2, 3) if isinstance(qkv, Value) else qkv))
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
    qkv = [x @ part for part in parts(weights, widths)]
    if bias:
        qkv = [y + part for y, part in zip(qkv, parts(t.widen(bias), widths), strict=True)]
    return projected_attention(n, [t.cast(y, x.dtype) for y in qkv], *optional, **attrs)


@microsoft("MultiHeadAttention")
def multi_head_attention(n: Call, *inputs: Any, num_heads: int, **attrs: Any) -> tuple[Value, ...]:
    q, k, v, shift, mask, bias, past_k, past_v, used, beams = exactly(10, inputs)
    if not k:
        q, k, v = (t.merge(t.at(q, 3, part), 2, 4) for part in range(3))
    elif not v:
        k, v = (t.merge(t.at(k, 3, part), 2, 4) for part in range(2))
    if shift:  # keys and values that are already in heads come from a cache, and have had theirs
        shifts = parts(shift, [q.shape[2], q.shape[2], shift.size - 2 * q.shape[2]])
        q, k, v = (x + part if x.rank == 3 else x for x, part in zip((q, k, v), shifts, strict=True))
    q, *new = (in_heads(x, num_heads) if x.rank == 3 else x for x in (q, k, v))
    return _masked_attention(n, q, new, [past_k, past_v] if past_k else [], used, mask, bias, beams, **attrs)
