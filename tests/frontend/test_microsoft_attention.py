"""ONNX Runtime's attention operators, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from frontend.models import assert_close, check, fused_ops, onnx_runtime, real
from frontend.nodes import Constant, agree, codes, f32, i32, rng, single, u8, weights

import core_compiler as cc

X, SKIP = real(2, 5, 8), real(2, 5, 8, seed=2)


def masks(keys, queries=5):
    flags = np.arange(keys) < i32([[keys], [keys - 2]])
    planes = rng.random((2, queries, keys)) < 0.7
    planes[..., 0] = True
    return [None, i32([keys, 2]), i32([keys, 4, 0, 1]), i32(flags), i32(planes)]


@pytest.mark.parametrize(("mask", "past"), list(itertools.product(range(5), [0, 3])))
def test_attention(mask, past):
    bias = real(1 + mask % 2, 2, 5, 5 + past) if mask > 2 and not past else None
    inputs = [X, weights(8, 36), weights(36), masks(5 + past)[mask], real(2, 2, 2, past, 6) if past else None]
    options = (
        dict(outputs="y p", unidirectional=int(mask != 2))
        if past
        else dict(scale=0.3, mask_filter_value=-3.0)
    )
    assert "attention" in fused_ops(agree("Attention", *inputs, bias, num_heads=2, **options))


def test_attention_with_wider_values():
    agree("Attention", X, weights(8, 20), weights(20), num_heads=2, qkv_hidden_sizes=[4, 4, 12])


@pytest.mark.parametrize("past", [0, 3])
def test_quantised_attention(past):
    scales = [f32(0.01), Constant(np.linspace(0.001, 0.003, 24, dtype="f"))]
    inputs = [
        codes(2, 5, 8),
        Constant(codes(8, 24, dtype="int8") // 2),
        weights(24),
        *scales,
        masks(5 + past)[3],
    ]
    inputs += [u8(128), None, real(2, 2, 2, past, 4) if past else None]
    agree("QAttention", *inputs, num_heads=2, unidirectional=1, outputs="y p" if past else "y")


K, V, PAST = real(2, 7, 8), real(2, 7, 12), [real(2, 2, 3, 4), real(2, 2, 3, 4, seed=1)]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        *(([X, K, V, weights(28), mask], {}) for mask in masks(7)[:2] + masks(7)[3:]),
        ([X, K, V, None, i32([7, 3, 0, 5, 10, 0, 7, 14])], {}),
        ([X, K, V, None, None, real(2, 1, 5, 7)], dict(scale=0.2)),
        ([X, *PAST, weights(24)], {}),
        ([X, SKIP, X], dict(unidirectional=1, outputs="y k v")),
        ([X, K, K], dict(unidirectional=1)),
        ([X, SKIP, X, weights(24), masks(8)[3], None, *PAST], dict(unidirectional=1, outputs="y k v")),
        ([X, SKIP, X, None, None, None, *PAST], dict(outputs="y k v")),
    ],
)
def test_multi_head_attention(inputs, options):
    agree("MultiHeadAttention", *inputs, num_heads=2, **options)


def test_packed_heads_mean_what_separate_ones_do():
    model, feed = single("MultiHeadAttention", X, SKIP, X * 2, num_heads=2)
    packed = np.stack([x.reshape(2, 5, 2, 4) for x in feed.values()], 3)
    for inputs in ([packed], [X, packed[:, :, :, 1:]]):
        other, given = single("MultiHeadAttention", *inputs, num_heads=2)
        assert_close(cc.compile(other, "llvm").run(given), onnx_runtime(model)(feed))


def tables(width):
    angles = np.outer(np.arange(16), 0.7 ** np.arange(width)).astype("f")
    return Constant(np.cos(angles)), Constant(np.sin(angles))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "positions", "options"),
    [
        (real(2, 3, 16), [[0, 1, 2], [5, 9, 7]], {}),
        (real(2, 2, 3, 8), [4], {}),
        (real(2, 3, 24), [4], dict(num_heads=2, rotary_embedding_dim=8)),
    ],
)
def test_rotary_embedding(x, positions, options, interleaved):
    agree("RotaryEmbedding", x, np.int64(positions), *tables(4), interleaved=interleaved, **options)


@pytest.mark.parametrize(
    ("queries", "past", "ends", "extra", "options"),
    [
        (5, 0, [5, 5], {}, {}),
        (5, 0, [5], {}, dict(do_rotary=1, packed=True)),
        (1, 6, [7, 4], {}, dict(do_rotary=1, rotary_interleaved=1)),
        (3, 4, [7], {}, dict(do_rotary=1, local_window_size=2, scale=0.5)),
        (1, 12, [7, 4], {}, {}),
        (3, 4, [7], {}, dict(softcap=1.5, smooth_softmax=1)),
        (3, 4, [7], {11: real(4), 10: real(1, 4, 3, 7)}, {}),
        (3, 4, [7], {9: np.int64([[8, 2, 3]])}, dict(do_rotary=1)),
        (3, 4, [7], {}, dict(causal=0)),
        (3, 4, [7], {}, dict(qk_output=2)),
    ],
)
def test_group_query_attention(queries, past, ends, extra, options):
    batch, options = len(ends), dict(options)
    qkv = [real(batch, queries, 16 * heads, seed=n) for n, heads in enumerate([4, 2, 2])]
    qkv = [np.concatenate(qkv, 2), None, None] if options.pop("packed", False) else qkv
    caches = [real(batch, 2, past, 16, seed=n) for n in range(2)]
    for cache, (row, end) in itertools.product(caches, enumerate(ends)):
        cache[row, :, end:] = np.nan if past > max(ends) else 0
    inputs = [*qkv, *caches, i32(ends) - 1, Constant(i32(max(ends))), *tables(8)]
    inputs += [extra.get(n) for n in range(9, 12)]
    inputs[7:9] = inputs[7:9] if "do_rotary" in options else [None, None]
    outputs = "y k v s" if "qk_output" in options else "y k v"
    model, feed = single(
        "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=outputs, **options
    )
    both = cc.compile(model, "llvm").run(feed), onnx_runtime(model)(feed)
    for results, (row, end) in itertools.product(both, enumerate(ends)):
        results[1][row, :, end:] = results[2][row, :, end:] = 0  # these rows are unspecified
    assert_close(*both)


@pytest.mark.parametrize("layout", [0, 1])
def test_rotation_by_three_positions(layout):
    options = dict(mrope_section=[3, 2, 1], mrope_layout=layout, num_heads=2, scale=1.5)
    agree("MRotaryEmbedding", real(2, 3, 24), rng.integers(0, 16, (3, 2, 3)), *tables(6), **options)


def decoder(queries, cache, ends, *optional, **options):
    qkv = [real(len(ends), queries, 16 * heads, seed=n) for n, heads in enumerate([4, 2, 2])]
    inputs = [*qkv, cache, cache[:, ::-1], i32(ends) - 1, Constant(i32(max(ends))), *optional]
    model, feed = single(
        "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs="y k v", **options
    )
    return cc.compile(model, "llvm").run(feed), onnx_runtime(model)(feed)


@pytest.mark.parametrize(("queries", "ends", "held"), [(9, [9], [6]), (1, [7, 13], [4, 4]), (4, [11], [5])])
def test_a_sliding_cache(queries, ends, held):
    bias = real(1, 4, queries, max(ends))
    both = decoder(
        queries,
        real(len(ends), 2, 6, 16),
        ends,
        *tables(8),
        None,
        bias,
        sliding_window_cache=1,
        local_window_size=4,
        do_rotary=1,
    )
    for results, (row, count) in itertools.product(both, enumerate(held)):
        results[1][row, :, count:] = results[2][row, :, count:] = 0
    assert_close(*both)


@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_TENSOR"), (4, "PER_CHANNEL")])
def test_a_quantised_cache(bits, kind):
    scale = Constant(rng.uniform(4, 6, (1, 2, 1, 16) if "CHANNEL" in kind else 1).astype("f") / 2**bits)
    cache = codes(1, 2, 4, 2 * bits, dtype="int8" if bits == 8 else "uint8")
    options = dict(kv_cache_bit_width=bits, k_quant_type=kind, v_quant_type=kind)
    assert_close(*decoder(3, cache, [7], *[None] * 5, scale, scale, **options), 1e-3)


def test_beams_share_their_past():
    caches, beams = [real(4, 2, 6, 4, seed=n) for n in range(2)], i32(rng.integers(0, 2, (2, 2, 6)))
    inputs = [*(real(4, 1, 8, seed=n) for n in range(3)), None, None, None, *caches, i32([3]), beams]
    model, feed = single("MultiHeadAttention", *inputs, num_heads=2, outputs="y k v")
    assert_close(cc.compile(model, "llvm").run(feed)[:1], onnx_runtime(model)(feed)[:1])


def test_a_decoder_layer_is_one_program_for_every_batch_and_length():
    text = """n = SimplifiedLayerNormalization(x, g)
        qkv = com.microsoft.MatMulNBits<K=32, N=128, block_size=16>(n, w, s)
        shape = Shape(mask) length = Gather(shape, one) total = Cast<to=6>(length)
        sums = ReduceSum(mask, axes) less = Sub(sums, one) last = Cast<to=6>(less)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            qkv, "", "", pk, pv, last, total, cos, sin)"""
    feeds = [
        {"x": real(b, new, 32), "mask": np.ones((b, old + new), "int64")}
        | {"pk": real(b, 2, old, 16), "pv": real(b, 2, old, 16, seed=1)}
        for b, old, new in [(2, 0, 9), (2, 9, 1), (1, 4, 3), (1, 7, 1)]
    ]
    cache = ["batch", 2, "past", 16]
    free = {"x": ["batch", "new", 32], "mask": ["batch", "total"], "pk": cache, "pv": cache}
    cos, sin = (x.array for x in tables(8))
    constants = dict(g=real(32), w=codes(128, 2, 8), s=real(128, 2) / 20, cos=cos, sin=sin, one=1, axes=[1])
    assert len(check(text, feeds, "y k v", free=free, **constants).modules) == 1


def test_an_encoder_layer_is_one_program_for_every_batch_and_length():
    text = """e, m = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, b, mask)
        a = com.microsoft.Attention<num_heads=2>(e, w, bias, m)
        c = com.microsoft.Attention<num_heads=2, unidirectional=1>(a, w, bias, mask)
        y = com.microsoft.SkipLayerNormalization(c, e, g, b)"""
    feeds = [
        {
            "ids": i32(rng.integers(0, 6, shape)),
            "mask": i32(np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]),
        }
        for shape in [(3, 7), (1, 2), (2, 9)]
    ]
    constants = dict(words=real(6, 8), places=real(9, 8), g=real(8), b=real(8), w=real(8, 24), bias=real(24))
    free = dict.fromkeys(feeds[0], ("batch", "length"))
    assert len(check(text, feeds, free=free, **constants).modules) == 1


@pytest.mark.parametrize("target", ["llvm", "opencl"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_activations_round_as_in_onnx_runtime(target, dtype):
    """Unrounded, they would differ by half a per cent."""
    inputs = [real(1, 9, 128).astype(dtype), Constant(codes(48, 4, 16)), Constant(real(48, 4).astype(dtype))]
    agree(
        "MatMulNBits", *inputs, K=128, N=48, block_size=32, accuracy_level=4, target=target, tolerance=1.5e-3
    )
