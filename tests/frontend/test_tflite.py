"""TFLite files, against LiteRT."""

import random
import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from frontend.litert import Writer, litert, mobilenet
from frontend.models import assert_close, real
from support import random_array

import core_compiler as cc
from core_sdk.tflite import Signature

rng = np.random.default_rng(0)
IMAGE, X, Y = real(2, 6, 7, 4), real(2, 3, 4), real(3, 4, seed=1)
WINDOW = dict(strideH=2, strideW=1)
POOL = dict(options="Pool2D", filterHeight=3, filterWidth=2, **WINDOW)


def agree(w, outputs, steps=1, target="llvm", kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", tolerance=1e-4):
    content = w.finish(*outputs)
    module = cc.compile(content, target)
    for n, pair in enumerate(zip(module.run(w.feed), litert(content, w.feed, kernels), strict=True)):
        result, expected = pair
        if expected.dtype.itemsize <= 2 and expected.dtype.kind in "iu":
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), n
            assert np.abs(result.astype(int) - expected).max() <= steps, n
        else:
            print("output", n)
            assert_close([result], [expected], tolerance)
    return module


def test_elementwise_operators():
    w = Writer()
    x, y, positive = w.input(X * 4), w.input(Y), w.input(abs(X) + 0.1)
    a, b = w.input(np.int32(X * 20)), w.input(np.int32([3, -4, 5, -1]))
    unary = "ABS NEG SIGN CEIL FLOOR ROUND EXP SIN COS TANH RELU ELU HARD_SWISH LOG_SOFTMAX LOGISTIC RELU6"
    outputs = [w.op(kind, x) for kind in f"{unary} RELU_N1_TO_1 RELU_0_TO_1 SQUARE ZEROS_LIKE".split()]
    outputs += [w.op(kind, positive) for kind in ("LOG", "SQRT", "RSQRT")]
    binary = "POW MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD"
    outputs += [w.op(kind, positive if kind == "POW" else x, y) for kind in binary.split()]
    outputs += [w.op(kind, a, b) for kind in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT")]
    for number, kind in enumerate(["Add", "Sub", "Mul", "Div"]):
        outputs += [
            w.op(kind.upper(), *xs, options=kind, fusedActivationFunction=number) for xs in ([x, y], [a, b])
        ]
    comparisons = ["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"]
    flags = [w.op(kind, a, b, to=w.tensor(bool)) for kind in comparisons]
    outputs += [*flags, w.op("LOGICAL_AND", *flags[:2]), w.op("LOGICAL_OR", *flags[1:3])]
    outputs += [
        w.op("LOGICAL_NOT", flags[0]),
        w.op("ADD_N", x, positive, x),
        w.op("CAST", x, to=w.tensor("int32")),
    ]
    outputs += [
        w.op("SELECT_V2", flags[0], x, y, to=w.tensor()),
        w.op("SELECT", np.array([True, False]), x, positive, to=w.tensor()),
        w.op("LEAKY_RELU", x, options="LeakyRelu", alpha=0.3),
        *(w.op("GELU", x, options="Gelu", approximate=flag) for flag in (False, True)),
    ]
    agree(w, outputs)


def layers(w, x, constant, new):
    """Of a [2, 6, 7, 4] image. `constant` gives weights and a bias, and `new` a result."""
    conv = dict(options="Conv2D", **WINDOW)
    deep = dict(options="DepthwiseConv2D", depthMultiplier=2, strideH=1, strideW=1)
    up = dict(options="TransposeConv", strideH=2, strideW=3)
    filters, bias = constant((5, 3, 2, 4), 0)
    return [
        w.op("CONV_2D", x, filters, bias, **conv, fusedActivationFunction=1, to=new()),
        w.op("CONV_2D", x, filters, bias, **conv, padding=1, dilationWFactor=2, to=new()),
        w.op("DEPTHWISE_CONV_2D", x, *constant((1, 3, 3, 8), 3), **deep, fusedActivationFunction=2, to=new()),
        w.op("TRANSPOSE_CONV", [2, 12, 21, 5], filters, x, bias, **up, to=new()),
        w.op("TRANSPOSE_CONV", [2, 13, 21, 5], filters, x, **up, padding=1, to=new()),
        w.op("FULLY_CONNECTED", x, *constant((3, 28), 0), options="FullyConnected", to=new()),
        w.op(
            "FULLY_CONNECTED", x, *constant((3, 4), 0), options="FullyConnected", keepNumDims=True, to=new()
        ),
        w.op("ADD", x, x, options="Add", fusedActivationFunction=3, to=new()),
        w.op("MUL", x, x, options="Mul", to=new()),
        w.op("SUB", x, w.op("RELU", x, to=new()), options="Sub", to=new()),
        w.op("HARD_SWISH", x, to=new()),
        w.op("MEAN", x, [1, 2], options="Reducer", keepDims=True, to=new()),
        w.op("MEAN", x, [-1], options="Reducer", to=new()),
    ]


def moves(w, x, new):
    """Operators whose result has the steps of their input."""
    strided = dict(options="StridedSlice")
    cases = [
        ("MAX_POOL_2D", [], POOL | dict(fusedActivationFunction=3)),
        ("AVERAGE_POOL_2D", [], POOL),
        ("AVERAGE_POOL_2D", [], POOL | dict(padding=1)),
        ("RESHAPE", [[-1, 14]], {}),
        ("RESHAPE", [], dict(options="Reshape", newShape=[12, -1])),
        ("TRANSPOSE", [[2, 0, 3, 1]], {}),
        ("PAD", [[[0, 0], [1, 2], [0, 1], [2, 0]]], {}),
        *(
            ("MIRROR_PAD", [[[0, 0], [1, 2], [0, 3], [0, 0]]], dict(options="MirrorPad", mode=n))
            for n in (0, 1)
        ),
        ("SLICE", [[1, 2, 0, 1], [1, -1, 7, 2]], {}),
        ("STRIDED_SLICE", [[1, 5, 0], [0, 0, -2], [1, -2, 2]], strided | dict(shrinkAxisMask=1, beginMask=4)),
        (
            "STRIDED_SLICE",
            [[0, 0, 2], [0, 0, 0], [1, 1, -1]],
            strided | dict(ellipsisMask=1, newAxisMask=2, endMask=4),
        ),
        ("GATHER", [[[2, 0], [1, 5]]], dict(options="Gather", axis=2)),
        ("GATHER", [[[2, 0, 1], [1, 5, 5]]], dict(options="Gather", axis=2, batchDims=1)),
        ("GATHER_ND", [[[1, 2], [0, 5]]], {}),
        ("TILE", [[1, 2, 1, 2]], {}),
        ("EXPAND_DIMS", [-2], {}),
        ("REVERSE_V2", [[2]], {}),
        ("DEPTH_TO_SPACE", [], dict(options="DepthToSpace", blockSize=2)),
        ("SPACE_TO_BATCH_ND", [[2, 3], [[0, 0], [1, 1]]], {}),
        ("BATCH_TO_SPACE_ND", [[1, 2], [[1, 0], [2, 1]]], {}),
        ("CONCATENATION", [x], dict(options="Concatenation", axis=-2)),
        ("PACK", [x], dict(options="Pack", axis=1, valuesCount=2)),
        ("REDUCE_MAX", [[1, 3]], dict(options="Reducer")),
        *(
            (f"RESIZE_{table.upper().replace('TN', 'T_N')}", [size], dict(options=f"Resize{table}", **mode))
            for table in ("Bilinear", "NearestNeighbor")
            for size, mode in [
                ([9, 5], {}),
                ([11, 3], {"alignCorners": True}),
                ([12, 28], {"halfPixelCenters": True}),
            ]
        ),
    ]
    outputs = [w.op(kind, x, *others, to=new(), **options) for kind, others, options in cases]
    outputs += w.op("SPLIT", 3, x, options="Split", numSplits=2, to=[new(), new()])
    outputs += w.op("SPLIT_V", x, [2, -1], 2, options="SplitV", numSplits=2, to=[new(), new()])
    outputs += w.op("UNPACK", x, options="Unpack", num=2, to=[new(), new()])
    even = w.op("SLICE", x, [0, 0, 0, 0], [1, 6, 6, 4], to=new())
    squeezed = w.op("SQUEEZE", even, options="Squeeze", to=new())
    return [*outputs, squeezed, w.op("SPACE_TO_DEPTH", even, options="SpaceToDepth", blockSize=3, to=new())]


def test_float_layers():
    w = Writer()
    x, index = w.input(IMAGE), w.input(np.int32([1, 2, 1, 0]))
    outputs = layers(w, x, lambda shape, axis: (real(*shape), real(shape[axis])), w.tensor)
    cube = dict(options="Conv3D", strideD=1, strideH=2, strideW=1)
    outputs += [
        *moves(w, x, w.tensor),
        w.op("CONV_2D", x, real(6, 1, 1, 2), real(6), options="Conv2D", **WINDOW),
        w.op("CONV_3D", w.op("EXPAND_DIMS", x, 0), real(2, 3, 1, 4, 3), real(3), **cube),
        w.op("L2_POOL_2D", x, **POOL),
        w.op("BATCH_MATMUL", x, real(2, 1, 5, 7), options="BatchMatMul", adjX=True, adjY=True),
        w.op("SOFTMAX", x, options="Softmax", beta=0.5),
        w.op("L2_NORMALIZATION", x, options="L2Norm"),
        w.op(
            "LOCAL_RESPONSE_NORMALIZATION",
            x,
            options="LocalResponseNormalization",
            radius=1,
            bias=1,
            alpha=2,
            beta=0.5,
        ),
        *(w.op(kind, x, [3, 0], options="Reducer") for kind in ("SUM", "REDUCE_PROD", "REDUCE_MIN")),
        w.op("ARG_MAX", x, 2, options="ArgMax", outputType=2, to=w.tensor("int32")),
        w.op("CUMSUM", x, 1, options="Cumsum", exclusive=True, reverse=True),
        *w.op("TOPK_V2", x, 2, to=[w.tensor(), w.tensor("int32")]),
        w.op("PADV2", x, [[0, 0], [1, 0], [0, 0], [0, 1]], 2.5),
        w.op("SLICE", x, index, [1, 3, 2, 4]),
        w.op("DYNAMIC_UPDATE_SLICE", x, real(2, 5, 2, 4), index),
        w.op("EMBEDDING_LOOKUP", index, Y, to=w.tensor()),
        w.op("ONE_HOT", index, 3, 2.0, -1.0, options="OneHot", axis=0, to=w.tensor()),
        w.op("SCATTER_ND", w.op("EXPAND_DIMS", index, 1), real(4, 2), [3, 2], to=w.tensor()),
        w.op("FILL", w.op("SHAPE", x, options="Shape", outType=2, to=w.tensor("int32")), 1.5, to=w.tensor()),
        w.op("WHERE", x, to=w.tensor("int64")),
    ]
    agree(w, outputs)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("int8", "llvm"), *(pytest.param("uint8", x, marks=pytest.mark.slow) for x in ("llvm", "opencl"))],
)
def test_each_quantised_layer_is_within_one_step(dtype, target):
    w, offset = Writer(), 128 * (dtype == "uint8")
    grid = (0.03, offset - 20)
    x = w.input(random_array(rng, IMAGE.shape, dtype), grid)

    def constant(shape, axis):
        scale = rng.uniform(0.002, 0.004, 1 if offset else shape[axis]).astype("f")
        weights = w.constant(
            (rng.integers(-127, 128, shape) + offset).astype(dtype), (scale, offset and 120, axis)
        )
        return weights, w.constant(
            np.int32(rng.integers(-4000, 4000, shape[axis])), (scale * np.float32(0.03), 0)
        )

    outputs = layers(w, x, constant, lambda: w.tensor(dtype, grid=(0.05, offset + 9)))
    outputs += moves(w, x, lambda: w.tensor(dtype, grid=grid))
    outputs += [
        w.op("SOFTMAX", x, options="Softmax", beta=1.0, to=w.tensor(dtype, grid=(1 / 256, offset - 128))),
        w.op("LOGISTIC", x, to=w.tensor(dtype, grid=(1 / 256, offset - 128))),
        w.op("TANH", x, to=w.tensor(dtype, grid=(1 / 128, offset))),
        w.op("CAST", x, to=w.tensor()),
        w.op("QUANTIZE", x, to=w.tensor("int8" if offset else "uint8", grid=(0.04, 100))),
        w.op("QUANTIZE", w.op("DEQUANTIZE", x, to=w.tensor()), to=w.tensor(dtype, grid=(0.07, 3))),
    ]
    if offset:
        other = w.input(random_array(rng, IMAGE.shape, dtype), (0.01, 7))
        outputs.append(
            w.op("CONCATENATION", x, other, options="Concatenation", to=w.tensor(dtype, grid=grid))
        )
    agree(w, outputs, target=target)


@pytest.mark.parametrize(("dtype", "target"), [("float32", "llvm"), ("uint8", "llvm"), ("int8", "llvm")])
def test_a_mobilenet_stays_channels_last_and_in_its_type(dtype, target):
    content, feed = mobilenet(dtype)
    module = cc.compile(content, target)
    (result,), (expected,) = module.run(feed), litert(content, feed)
    np.testing.assert_allclose(result.astype(float), expected, 0, 1e-4 if dtype == "float32" else 2)
    assert np.ptp(expected.astype(float)) > (1 if dtype == "float32" else 20)
    assert not any("transpose" in group.ops for group in module.program.report.groups)
    flips = [x.ops for x in module.program.report.groups[1:] if set(x.ops) <= {"cast", "sub", "signed"}]
    assert not flips
    products = [x for x in cc.read(content).values() if x.op.name in ("conv", "matmul")]
    assert {x.inputs[0].dtype for x in products} == {dtype}


def test_spectra_and_matrices():
    w = Writer()
    x, axes = w.input(X), w.input(np.float32([0.0, -0.0, -1.0, 2.0]))
    outputs = [w.op("ATAN2", x, X[::-1]), w.op("ATAN2", w.op("REVERSE_V2", axes, [0]), axes)]
    for frames, lengths in ((w.op("RESHAPE", x, [6, 1, 4]), [1, 8]), (x, [4, 4])):
        spectrum = w.op("RESHAPE", w.op("RFFT2D", frames, lengths, to=w.tensor("complex64")), [2, -1])
        outputs += [w.op(kind, spectrum, to=w.tensor()) for kind in ("REAL", "IMAG", "COMPLEX_ABS")]
    outputs += [w.op("MATRIX_DIAG", x), w.op("MATRIX_SET_DIAG", x, real(2, 3))]
    places, options = w.input(np.int32([[0, 1], [2, 0]])), dict(options="SparseToDense", to=w.tensor())
    agree(w, [*outputs, w.op("SPARSE_TO_DENSE", places, [3, 2], [4.0, 5.0], -1.0, **options)])


def test_weights_stored_in_fewer_bits():
    w, dense = Writer(), dict(options="FullyConnected", to=None)
    x, scales = w.input(real(3, 64)), (rng.uniform(0.01, 0.02, 6).astype("f"), 0)
    halves = w.op("DEQUANTIZE", real(6, 64).astype("float16"), to=w.tensor())
    nibbles = w.tensor(
        "int8", (6, 64), scales, random_array(rng, (192,), "uint8"), type=schema.TensorType.INT4
    )
    oldest = w.constant(rng.integers(-127, 128, (6, 64)).astype("uint8"), (0.01, 0))
    kinds = halves, oldest, w.constant(rng.integers(-127, 128, (6, 64)).astype("int8"), scales), nibbles
    # LiteRT rounds the other operand to 8 bits.
    agree(w, [w.op("FULLY_CONNECTED", x, weights, None, **dense) for weights in kinds], tolerance=0.02)


def test_sparse_weights():
    def level(size=0, starts=None, places=None):
        if not starts:
            return schema.DimensionMetadataT(denseSize=size)
        vectors = dict(arraySegments=schema.Uint8VectorT(starts), arrayIndices=schema.Uint8VectorT(places))
        return schema.DimensionMetadataT(format=1, arraySegmentsType=3, arrayIndicesType=3, **vectors)

    w, levels = Writer(), [level(3), level(starts=[0, 2, 2, 3], places=[0, 1, 1]), level(2)]
    sparsity = schema.SparsityParametersT(traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    weights = w.op("DENSIFY", w.tensor(shape=(3, 4), data=real(6), sparsity=sparsity))
    agree(w, [w.op("ADD", w.input(X), weights, options="Add")])


@pytest.mark.parametrize("fancy", [False, True])
def test_lstm(fancy):
    w, width = Writer(), 3 if fancy else 5
    gates = [None if fancy and gate == 0 else gate for gate in range(4)]

    def each(*shape, wanted=True):
        return [real(*shape, seed=gate + 9) if wanted and gate is not None else None for gate in gates]

    peepholes, norms = each(5, wanted=fancy), each(5, wanted=fancy)
    projection = [real(3, 5), real(3)] if fancy else [None, None]
    states = [w.tensor(shape=(2, size), isVariable=True) for size in (width, 5)]
    inputs = [
        *each(5, 4),
        *each(5, width),
        *peepholes[:2],
        peepholes[3],
        *each(5),
        *projection,
        *states,
        *norms,
    ]
    options = dict(fusedActivationFunction=4, cellClip=0.7, projClip=0.9, timeMajor=fancy)
    x = w.input(real(3, 2, 4) if fancy else X)
    agree(
        w, [w.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *inputs, options="UnidirectionalSequenceLSTM", **options)]
    )


def test_control_flow():
    w = Writer()
    cond, body, halve, negate = (Writer(w.model) for _ in range(4))
    count, _ = cond.input(np.int32(0)), cond.input(X)
    cond.finish(cond.op("LESS", count, 3, to=cond.tensor(bool)))
    count, x = body.input(np.int32(0)), body.input(X)
    body.finish(body.op("ADD", count, 1, options="Add"), body.op("SIN", x))
    halve.finish(halve.op("MUL", halve.input(X), 0.5, options="Mul"))
    negate.finish(negate.op("NEG", negate.input(X)))
    loop = dict(options="While", condSubgraphIndex=1, bodySubgraphIndex=2)
    count, x = w.op("WHILE", w.input(np.int32(1)), w.input(X), **loop, to=[w.tensor("int32"), w.tensor()])
    flag = w.op("EQUAL", count, 3, to=w.tensor(bool))
    agree(
        w, [count, w.op("IF", flag, x, options="If", thenSubgraphIndex=3, elseSubgraphIndex=4, to=w.tensor())]
    )


def test_signatures_and_free_batches(tmp_path):
    first = Writer()
    for w, name, kind in ((first, "rise", "EXP"), (Writer(first.model), "fall", "NEG")):
        x = w.input(Y[:1], shapeSignature=[-1, 4] if w is first else None)
        y = w.op(kind, x)
        sides = ([schema.TensorMapT(called, z.number)] for called, z in (("x", x), ("y", y)))
        first.model.signatureDefs.append(schema.SignatureDefT(*sides, name, w.number))
        (path := tmp_path / "model.tflite").write_bytes(w.finish(y))
    module = cc.compile(path, "llvm")
    assert [x.name for x in (*module.inputs, *module.outputs)] == ["x", "y"]
    for x in (Y, Y[:1]):
        assert_close(module.run({"x": x}), [np.exp(x)])
    assert_close(cc.compile(Signature(path, "fall"), "llvm", shapes={"x": Y.shape}).run({"x": Y}), [-Y])
    with pytest.raises(cc.ModelError, match="Did you mean 'fall'"):
        cc.compile(Signature(path, "fal"), "llvm")


@pytest.mark.parametrize(("regular", "floor"), [(False, 0.3), (True, 0.3), (False, 0.97), (True, 0.97)])
def test_detection(regular, floor):
    w, settings = Writer(), dict(y_scale=10.0, x_scale=9.0, h_scale=5.0, w_scale=4.0)
    settings |= dict(num_classes=3, max_detections=8, max_classes_per_detection=1, detections_per_class=4)
    settings |= dict(use_regular_nms=regular, nms_score_threshold=floor, nms_iou_threshold=0.4)
    inputs = (
        w.input(real(1, 60, 4)),
        w.input(rng.random((1, 60, 4), "f")),
        rng.uniform(0.3, 0.6, (60, 4)).astype("f"),
    )
    results = [w.tensor() for _ in range(4)]
    content = w.finish(
        *w.op("TFLite_Detection_PostProcess", *inputs, custom=flexbuffers.Dumps(settings), to=results)
    )
    (*found, count), (*expected, wanted) = cc.compile(content, "llvm").run(w.feed), litert(content, w.feed)
    assert count == wanted > 0
    for x in expected:
        x[:, int(count[0]) :] = 0  # which LiteRT leaves as it found them
    assert_close(found, expected)


def test_suppression():
    w, corners = Writer(), rng.random((30, 2), "f")
    inputs = w.input(np.hstack([corners, corners + 0.5])), w.input(rng.random(30, "f")), 20, 0.3, 0.2
    fourth = w.op("NON_MAX_SUPPRESSION_V4", *inputs, to=[w.tensor("int32"), w.tensor("int32")])
    fifth = w.op(
        "NON_MAX_SUPPRESSION_V5", *inputs, 0.0, to=[w.tensor(x) for x in ("int32", "float32", "int32")]
    )
    agree(w, fourth + fifth)


def test_mediapipes_operators():
    """Only XNNPACK has them, and it reads the results' shapes from the file."""
    w, pool = Writer(), struct.pack("<10i", 2, 2, 2, 2, 2, *[0] * 5)
    x = w.input(real(1, 6, 8, 4))
    small = w.op(
        "MaxPoolingWithArgmax2D", x, custom=pool, to=[w.tensor(shape=(1, 3, 4, 4)) for _ in range(2)]
    )
    y = w.op("MaxUnpooling2D", *small, custom=pool, to=w.tensor(shape=(1, 6, 8, 4)))
    up = dict(custom=struct.pack("<3i", 1, 2, 2), to=w.tensor(shape=(1, 12, 16, 3)))
    agree(w, [w.op("Convolution2DTransposeBias", y, real(3, 4, 4, 4), real(3), **up)], kernels="AUTO")


def test_what_is_unsupported_is_listed():
    w = Writer()
    with pytest.raises(cc.ModelError, match=r"(?s)tflite.FlexErf', in 't1'.*tflite.SVDF', in 't2'"):
        cc.compile(w.finish(w.op("SVDF", w.op("FlexErf", w.input(X)))), "llvm")


def test_a_damaged_file_gives_a_clear_error(tmp_path):
    whole, chance, refused = mobilenet("int8", 8, (2, 2), 2)[0], random.Random(0), 0
    path = tmp_path / "model.tflite"
    for _ in range(200):
        damaged = bytearray(whole[: chance.randrange(len(whole))] if chance.random() < 0.1 else whole)
        for _ in range(chance.randint(1, 4) * bool(damaged)):
            damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
        path.write_bytes(damaged)
        try:
            cc.read(path)
        except cc.Error:
            refused += 1
    assert refused > 60
