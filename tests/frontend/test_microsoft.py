"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from frontend.models import assert_close, model_of, onnx_runtime, real
from frontend.nodes import Constant, agree, codes, f32, i32, rng, single, u8, weights
from onnx import helper

import core_compiler as cc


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


@pytest.mark.parametrize("target", ["llvm", pytest.param("opencl", marks=pytest.mark.slow)])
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


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (
            "swiglu",
            dict(
                normalize_routing_weights=1,
                swiglu_fusion=1,
                swiglu_limit=1.0,
                activation_alpha=1.7,
                activation_beta=1.0,
            ),
        ),
        ("gelu", {}),
        ("silu", {}),
    ],
)
def test_experts(activation, options):
    wide = 12 if activation == "swiglu" else 6
    inputs = [X, real(10, 4), weights(4, wide, 8), weights(4, wide), weights(4, 8, 6), weights(4, 8)]
    agree("MoE", *inputs, k=2, activation_type=activation, **options)


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 0, False), (8, 0, False), (4, 16, True)])
def test_quantised_experts(bits, block, zeros):
    def layer(rows, depth):
        scales = real(3, rows, *[depth // 16] * bool(block)) / 2**bits
        return Constant(codes(3, rows, depth * bits // 8)), Constant(scales), weights(3, rows)

    points = [None] * 3 + [Constant(codes(3, rows, 1)) for rows in (64, 32)] if zeros else []
    options = dict(activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1, k=2)
    options |= dict(block_size=block) if block else {}
    agree(
        "QMoE",
        real(5, 32),
        real(5, 3),
        *layer(64, 32),
        *layer(32, 32),
        *points,
        expert_weight_bits=bits,
        **options,
    )


@pytest.mark.parametrize(
    "case",
    [
        (
            "CausalConvWithState",
            [X, weights(5, 1, 3), weights(5), real(2, 5, 2)],
            dict(activation="silu", outputs="y s"),
        ),
        ("CausalConvWithState", [X, weights(8, 1, 3)], dict(channels_last=1, dilation=2, outputs="y s")),
        (
            "LinearAttention",
            [X, SKIP / 3, X * 2, real(2, 2, 4, 4), -abs(real(2, 5, 2)), abs(real(2, 5, 2)) / 3],
            dict(q_num_heads=2, kv_num_heads=2, outputs="y s"),
        ),
        ("LinearAttentionGate", [X, weights(8), real(8), SKIP], dict(outputs="y b")),
        ("GatedRMSNorm", [X, weights(4), SKIP], {}),
        ("GatedAdd", [X, SKIP, real(2, 5, 1)], {}),
    ],
    ids=short,
)
def test_layers_with_a_state(case):
    agree(case[0], *case[1], **case[2])


CACHE, ANGLES = real(2, 1, 0, 4), real(9, 2)
HALVES = [
    ("Attention", [X, weights(8, 24), weights(24), i32([5, 2])], dict(num_heads=2, unidirectional=1)),
    ("MultiHeadAttention", [X, SKIP, X, weights(24), None, real(1, 2, 5, 5)], dict(num_heads=2)),
    ("RotaryEmbedding", [X, np.int64([2]), ANGLES, ANGLES], {}),
    (
        "GroupQueryAttention",
        [X, X[..., :4], X[..., 4:], CACHE, CACHE, i32([4, 4]), Constant(i32(5)), ANGLES, ANGLES],
        dict(num_heads=2, kv_num_heads=1, do_rotary=1, softcap=9.0, outputs="y k v"),
    ),
    ("MatMulNBits", [X, Constant(codes(3, 1, 8)), weights(3, 1)], dict(K=8, N=3, block_size=16)),
    ("GatherBlockQuantized", [Constant(codes(3, 8)), np.int64([2]), weights(3, 1)], dict(block_size=16)),
    ("EmbedLayerNormalization", [i32([[1, 0]]), None, *X[:, :2], None, *SKIP[:, 0]], {}),
    ("MoE", [X[0], real(5, 4), weights(4, 6, 8), weights(4, 6), weights(4, 8, 6)], dict(k=4)),
]


@pytest.mark.parametrize("case", FLOATS + HALVES, ids=short)
def test_half_precision_follows_single(case):
    def halved(x):
        if isinstance(x, Constant):
            return Constant(halved(x.array))
        return x.astype("float16") if x is not None and x.dtype == f32 else x

    op, inputs, options = case
    models = (single(op, *given, **options) for given in (inputs, map(halved, inputs)))
    (expected, *_), (result, *_) = (cc.read(model).evaluate(feed) for model, feed in models)
    assert result.dtype == np.float16
    assert_close([result.astype(f32)], [expected], 0.02)
