"""ONNX Runtime's own operators, against ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from frontend.models import assert_close, check, fused_ops, model_of, onnx_runtime, real
from onnx import helper
from support import random_array

import core_compiler as cc

rng = np.random.default_rng(0)
f32, i32, u8 = np.float32, np.int32, np.uint8


class Constant:
    def __init__(self, array):
        self.array = np.asarray(array)


def single(op, *inputs, outputs="y", domain="com.microsoft", opset=21, free=None, **attrs):
    """A model of one node, and its inputs. An output "_" is left out."""
    names = [f"x{n}" if x is not None else "" for n, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Constant)}
    constants = {name: x.array for name, x in given.items() if isinstance(x, Constant)}
    model = model_of("", feed, outputs.replace("_", ""), opset, free, **constants)
    results = [name.strip("_") for name in outputs.split()]
    model.graph.node.append(helper.make_node(op, names, results, domain=domain, **attrs))
    return model, feed


def agree(*arguments, tolerance=1e-4, steps=1, target="llvm", **options):
    model, feed = single(*arguments, **options)
    module = cc.compile(model, target)
    for result, expected in zip(module.run(feed), onnx_runtime(model)(feed), strict=True):
        if expected.dtype.itemsize == 1:
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert np.abs(result.astype(int) - expected).max() <= steps
        else:
            assert_close([result], [expected], tolerance)
    return module


def weights(*shape, seed=1):
    return Constant(real(*shape, seed=seed) / 4)


def codes(*shape, dtype="uint8"):
    return random_array(rng, shape, dtype)


def short(case):
    return "-".join([case[0], *map(str, case[2].values())])[:40]


X, IMAGE, SKIP = real(2, 5, 8), real(1, 4, 6, 7), real(2, 5, 8, seed=2)
FLOATS = [
    *((op, [X, weights(8)], {}) for op in ("BiasGelu", "FastGelu")),
    *((op, [X], {}) for op in ("Gelu", "FastGelu", "QuickGelu")),
    ("QuickGelu", [X], dict(alpha=1.0)),
    *(
        ("FusedConv", [IMAGE, weights(4, 2, 3, 3), weights(4), *skip], dict(group=2, pads=[1] * 4, **more))
        for skip, more in [
            ([IMAGE], dict(activation="Relu")),
            ([], dict(activation="Clip", activation_params=[-0.5, 1.0])),
            ([], dict(activation="LeakyRelu", activation_params=[0.2])),
            ([], dict(activation="HardSigmoid", activation_params=[0.3, 0.4])),
            ([], dict(activation="Tanh")),
        ]
    ),
    ("FusedGemm", [X[0], weights(3, 8), weights(3)], dict(transB=1, beta=2.0, activation="Relu")),
    ("FusedGemm", [X[0], weights(5, 3)], dict(transA=1, activation="LeakyRelu", activation_alpha=0.3)),
    ("FusedMatMul", [X, SKIP], dict(transB=1, alpha=0.5)),
    ("FusedMatMul", [real(5, 2, 8), X], dict(transBatchA=1, transB=1)),
    ("FusedMatMul", [real(8, 2, 5), real(8, 2, 3)], dict(transBatchA=1, transA=1, transBatchB=1)),
    ("SkipLayerNormalization", [X, SKIP, weights(8), weights(8, seed=2), real(8)], dict(outputs="y _ _ s")),
    ("SkipLayerNormalization", [X, SKIP[0], weights(8)], dict(epsilon=0.1)),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, weights(8), real(8)], dict(outputs="y _ _ s")),
    ("SimplifiedLayerNormalization", [X, weights(8)], dict(domain="", outputs="y i", epsilon=0.1)),
    ("LayerNormalization", [X, weights(8), real(8)], dict(domain="", opset=11)),
    ("MeanVarianceNormalization", [IMAGE], dict(domain="", opset=8, across_channels=1)),
    ("ThresholdedRelu", [X], dict(domain="", opset=9, alpha=0.3)),
    ("Affine", [X], dict(domain="", opset=9, alpha=0.3, beta=2.0)),
    ("ScaledTanh", [X], dict(domain="", opset=9, alpha=0.3, beta=2.0)),
    ("ParametricSoftplus", [X], dict(domain="", opset=9, alpha=0.3, beta=2.0)),
    ("ImageScaler", [IMAGE], dict(domain="", opset=9, scale=2.0, bias=[1.0, 2.0, 3.0, 4.0])),
    ("Crop", [IMAGE], dict(domain="", opset=9, border=[1, 2, 0, 1])),
    ("DynamicSlice", [X, Constant([1, 2]), Constant([2, -1])], dict(domain="", opset=9)),
    ("Trilu", [X, Constant(1)], dict(upper=0)),
    ("ExpandDims", [X, Constant(i32(-1))], {}),
    ("GridSample", [IMAGE, real(1, 3, 3, 2)], dict(mode="bilinear", padding_mode="border")),
    ("CDist", [X[0], X[1]], dict(metric="euclidean")),
]


@pytest.mark.parametrize("case", FLOATS, ids=short)
def test_fused_and_older_operators(case):
    agree(case[0], *case[1], **case[2])


@pytest.mark.parametrize("full", [False, True])
def test_embeddings(full):
    ids, mask = i32([[3, 1, 4], [1, 5, 0]]), i32([[1, 1, 0], [1, 1, 1]])
    tables = [weights(6, 8), weights(4, 8), weights(2, 8) if full else None, weights(8), weights(8, seed=2)]
    extra = [mask, i32([[2, 0, 3]])] if full else []
    agree("EmbedLayerNormalization", ids, mask if full else None, *tables, *extra, outputs="y m s")
    tables = [x and Constant(codes(*x.array.shape)) for x in tables]
    settings = [x and Constant(value) for value in (f32(0.01), u8(120)) for x in tables]
    segments = mask if full else None
    agree("QEmbedLayerNormalization", ids, segments, *tables, mask, *settings, outputs="y m")


def test_operators_that_onnx_runtime_has_only_on_gpus():
    """Each against the nodes that its optimiser replaces."""
    x, skip, g, b, w = real(2, 3, 3, 8), real(2, 8), real(8), real(8, seed=1), real(4, 2, 2, 8)
    first, last = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
    norm = f"t = {first}(s) n = GroupNormalization<num_groups=2>(t, x1, x2) u = {last}(n)"
    cases = {
        f"r = Unsqueeze(x3, axes) p = Add(x0, r) s = Add(p, x4) {norm} e = Sigmoid(u) y = Mul(u, e)": single(
            "SkipGroupNorm", x, g, b, skip, b, groups=2, activation=1
        ),
        f"s = Identity(x0) {norm} y = Identity(u)": single("GroupNorm", x, g, b, groups=2, activation=0),
        f"a = {first}(x0) w = {first}(x1) c = Conv(a, w) y = {last}(c)": single("NhwcConv", x, w),
        "a = Add(x0, x1) l, r = Split<axis=-1, num_outputs=2>(a) g = Gelu(r) y = Mul(l, g)": single(
            "BiasSplitGelu", X, g
        ),
        "y = Sum(x0, x1, x2)": single("BiasAdd", X, g, SKIP),
        'm = MatMul(x0, x1) a = Add(m, x2) y = Gelu<approximate="tanh">(a)': single(
            "GemmFastGelu", X, real(8, 8), g
        ),
    }
    for text, (model, feed) in cases.items():
        assert_close(
            cc.compile(model, "llvm").run(feed), onnx_runtime(model_of(text, feed, axes=[1, 2]))(feed)
        )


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


def quantised(*shape, dtype="uint8", scale=0.02, zero=100):
    return [codes(*shape, dtype=dtype), *grid(dtype, scale, zero)]


def grid(dtype="uint8", scale=0.03, zero=90):
    return [Constant(f32(scale)), Constant(np.array(zero - 128 * (dtype == "int8"), dtype))]


def integer_cases(dtype):
    a, b = quantised(2, 4, 5, 6, dtype=dtype), quantised(4, 1, 6, dtype=dtype, scale=0.01, zero=140)
    y, unit = grid(dtype), grid(dtype, 1 / 256, 0)
    w = [
        Constant(codes(3, 8, dtype="int8") // 2),
        Constant(f32([0.001, 0.002, 0.003])),
        Constant(np.int8([0] * 3)),
    ]
    rows, bias = quantised(5, 8, dtype=dtype), Constant(i32([900, -20, 0]))
    return [
        *((op, [*a, *b, *y], {}) for op in ("QLinearAdd", "QLinearMul")),
        ("QLinearSigmoid", [*a, *unit], {}),
        ("QLinearLeakyRelu", [*a, *y], dict(alpha=0.2)),
        *(("QLinearSoftmax", [*a, *unit], dict(opset=21, axis=2, version=n)) for n in (11, 13)),
        *(("QLinearGlobalAveragePool", [*a, *y], dict(channels_last=n)) for n in (0, 1)),
        *(
            ("QLinearAveragePool", [*a, *y], dict(kernel_shape=[3, 2], pads=[1, 0, 1, 0], **more))
            for more in (dict(channels_last=1), dict(count_include_pad=1, strides=[2, 2]))
        ),
        ("QLinearConcat", [*y, *a, *quantised(2, 1, 5, 6, dtype=dtype, scale=0.03, zero=90)], dict(axis=1)),
        ("QLinearWhere", [codes(5, 6) > 99, *a, *b, *y], {}),
        ("QGemm", [*rows, *w, bias, *y], dict(transB=1, alpha=0.5)),
        ("QGemm", [*rows, *w, bias], dict(transB=1)),
        ("NhwcMaxPool", a[:1], dict(kernel_shape=[2, 2])),
        (
            "QLinearConv",
            [*a, Constant(codes(3, 6, 1, 1, dtype="int8") // 2), *w[1:], *y, bias],
            dict(channels_last=1),
        ),
        ("DequantizeLinear", a, {}),
        ("QuantizeLinear", [X, *y], {}),
    ]


@pytest.mark.parametrize("case", integer_cases("uint8") + integer_cases("int8")[::2], ids=short)
def test_quantised_operators(case):
    op, inputs, options = case
    if version := (options := dict(options)).pop("version", None):
        model, feed = single(op, *inputs, **options)
        model.graph.node[0].attribute.append(helper.make_attribute("opset", version))
        (result,), (expected,) = cc.compile(model, "llvm").run(feed), onnx_runtime(model)(feed)
        assert np.abs(result.astype(int) - expected).max() <= 1
    else:
        agree(op, *inputs, **options)


@pytest.mark.parametrize("columns", [(), (6,)])
def test_dynamically_quantised_products(columns):
    b, scale = Constant(codes(8, 6) // 2), Constant(rng.uniform(0.01, 0.02, columns).astype("f"))
    zero = Constant(np.full(columns, 60, u8))
    agree("DynamicQuantizeMatMul", X, b, scale, zero, weights(6))
    agree("MatMulIntegerToFloat", codes(2, 5, 8), b, f32(0.1), scale, u8(7), zero, weights(6))


@pytest.mark.parametrize("columns", [(), (16,)])
def test_dynamically_quantised_lstm(columns):
    w, r = (Constant(codes(2, depth, 16, dtype="int8") // 2) for depth in (8, 4))
    scale = Constant(rng.uniform(0.004, 0.008, (2, *columns)).astype("f"))
    grids = [scale, Constant(np.zeros((2, *columns), np.int8))] * 2
    inputs = [X, w, r, weights(2, 32), None, real(2, 5, 4), None, None, *grids]
    agree(
        "DynamicQuantizeLSTM",
        *inputs,
        direction="bidirectional",
        hidden_size=4,
        outputs="y h c",
        tolerance=0.02,
    )


@pytest.mark.parametrize("target", ["llvm", "opencl"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "bits", "block", "zeros"),
    [(1, 96, 70, 4, 32, None), (19, 72, 37, 4, 16, "bytes"), (3, 64, 16, 8, 32, "bytes"),
     (2, 64, 9, 2, 16, None), (40, 48, 100, 4, 16, "floats"), (9, 200, 20, 8, 128, None)],
)  # fmt: skip
def test_products_of_a_few_bits(rows, depth, columns, bits, block, zeros, target):
    blocks = -(-depth // block)
    packed = Constant(codes(columns, blocks, block * bits // 8))
    kinds = {
        "bytes": Constant(codes(columns, -(-blocks * bits // 8))),
        "floats": weights(columns, blocks, seed=3),
    }
    inputs = [
        real(1, rows, depth),
        packed,
        weights(columns, blocks),
        kinds.get(zeros),
        None,
        weights(columns),
    ]
    agree("MatMulNBits", *inputs, K=depth, N=columns, bits=bits, block_size=block, target=target)


def test_blocks_in_any_order():
    inputs = [real(2, 32), Constant(codes(5, 2, 8)), weights(5, 2), None, Constant(i32([0, 1] * 16))]
    agree("MatMulNBits", *inputs, K=32, N=5, block_size=16)


def test_weights_stay_packed(tmp_path):
    inputs = [real(1, 512), Constant(codes(1024, 16, 16)), weights(1024, 16)]
    module = agree("MatMulNBits", *inputs, K=512, N=1024, block_size=32)
    assert "packed_matmul.cpu" in module.explain()
    module.save(tmp_path / "module")
    assert (tmp_path / "module").stat().st_size < 0.8 * 512 * 1024


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes(kind):
    agree("MatMulBnb4", X, Constant(codes(20)), weights(3), K=8, N=5, block_size=16, quant_type=kind)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits", "axis"), [("uint8", 4, 0), ("uint8", 8, 0), ("int4", 4, 0), ("uint4", 4, 1)]
)
def test_gathering_blocks(kind, bits, axis, zeros):
    def stored(rows, count):
        if kind == "uint8":
            return Constant(codes(rows, -(-count * bits // 8)))
        return Constant(codes(rows, count).astype(getattr(ml_dtypes, kind)))

    inputs = [
        stored(6, 64),
        np.int64([[5, -1], [0, 20]]) if axis else np.int64([[5, -1], [0, 2]]),
        weights(6, 4),
    ]
    agree(
        "GatherBlockQuantized",
        *inputs,
        stored(6, 4) if zeros else None,
        bits=bits,
        block_size=16,
        gather_axis=axis,
    )


def test_a_model_saved_for_one_cpu_says_how_to_save_it():
    model, _ = single("ReorderInput", IMAGE, domain="com.microsoft.nchwc")
    with pytest.raises(cc.ModelError, match="ORT_ENABLE_EXTENDED"):
        cc.compile(model, "llvm")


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
