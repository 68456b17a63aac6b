"""Quantised models run on integers, and agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from frontend.models import TARGETS, check, model_of, onnx_runtime, real
from onnxruntime import quantization
from support import random_array

import core_compiler as cc

NETWORK = """c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) p = MaxPool<kernel_shape=[2,2]>(r)
    d = Conv<pads=[1,1,1,1], group=8>(p, depthwise) s = Add(d, p) g = GlobalAveragePool(s)
    f = Flatten(g) y = Gemm<transB=1>(f, dense, bias)"""


@pytest.fixture
def network(tmp_path):
    weights = {"w": real(8, 3, 3, 3), "b": real(8), "depthwise": real(8, 1, 3, 3)}
    model = model_of(NETWORK, {"x": real(2, 3, 9, 9)}, dense=real(5, 8), bias=real(5), **weights)
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


def check_integer(path, target, steps):
    inputs = {"x": real(2, 3, 9, 9)}
    (result,), (expected,) = cc.compile(path, target).run(inputs), onnx_runtime(path)(inputs)
    np.testing.assert_allclose(result, expected, 0, steps * np.ptp(expected) / 255)
    heavy = [x for x in cc.read(path).values() if x.op.name in ("conv", "matmul")]
    assert len(heavy) >= 3
    assert all(operand.dtype.size == 1 for x in heavy if not x.is_constant for operand in x.inputs)


@pytest.mark.parametrize(
    ("activations", "per_channel", "target"),
    [("QUInt8", True, TARGETS[0]), ("QInt8", False, TARGETS[0]), ("QUInt8", True, TARGETS[1])],
)
def test_static_quantisation(network, activations, per_channel, target):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": real(2, 3, 9, 9)}])

        def get_next(self):
            return next(self.batches, None)

    path, kind = network.with_name("int8.onnx"), quantization.QuantType[activations]
    quantization.quantize_static(network, path, Calibration(), activation_type=kind, per_channel=per_channel)
    check_integer(path, target, 1.5)
    assert all(x.dtype.size == 1 for x in cc.read(path).values() if x.op.name == "pool")


def test_dynamic_quantisation(network):
    path = network.with_name("int8.onnx")
    quantization.quantize_dynamic(network, path, weight_type=quantization.QuantType.QUInt8)
    check_integer(path, "llvm", 0.5)


@pytest.mark.parametrize("given", ["", "xz", "w wz", "xz wz"])
@pytest.mark.parametrize("group", [1, 2])
def test_zero_points_are_exact_whether_or_not_they_are_constant(given, group):
    rng = np.random.default_rng(group)
    shapes = {"x": (2, 4, 5, 6), "w": (6, 4 // group, 3, 3), "xz": (), "wz": (), "m": (6, 7)}
    arrays = {name: random_array(rng, shape, "uint8") for name, shape in shapes.items()}
    inputs = {name: np.asarray(arrays.pop(name)) for name in ["x", *given.split()]}
    text = f"""y = ConvInteger<pads=[1,2,0,1], strides=[2,1], group={group}>(x, w, xz, wz)
        z = MatMulInteger(x, m, xz, wz)"""
    check(text, inputs, "y z", **arrays)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("product", ["Conv(X, W, B)", "Gemm<transB=1>(X, W, B)"])
def test_a_saturated_bias_keeps_its_sign(product, target):
    plane = (3, 3) if "Conv" in product else ()
    scales = np.float32([1e-9, 1e-9, 1e-2])
    text = f"""X = DequantizeLinear(x, xs) W = DequantizeLinear<axis=0>(w, ws)
        B = DequantizeLinear<axis=0>(b, bs) y = {product} r = Relu(y) q = QuantizeLinear(r, step)"""
    weights = np.stack([np.full((16, *plane), w, np.int8) for w in (50, -50, 0)])
    constants = {"w": weights, "ws": scales, "b": np.int32([2**31 - 1, -(2**31), 1]), "bs": scales * 0.02}
    inputs = {"x": np.full((1, 16, *plane), 200, np.uint8)}
    check(text, inputs, "y q", target=target, xs=0.02, step=1e-3, **constants)


def test_a_saturated_bias_in_operator_form():
    x, w, zero = np.full((1, 4, 1, 1), 200, np.uint8), np.full((1, 4, 1, 1), 50, np.int8), np.uint8(128)
    text, bias = "y = QLinearConv(x, s, z, w, s, wz, step, z, b)", np.int32([2**31 - 1])
    model = model_of(text, {"x": x}, w=w, s=1.0, z=zero, wz=np.int8(0), step=2.0**25, b=bias)
    assert cc.compile(model, "llvm").run({"x": x})[0].item() == 128 + 64


def test_a_product_too_deep_for_int32_does_not_wrap():
    text = "X = DequantizeLinear(x, s) W = DequantizeLinear(w, s) y = MatMul(X, W)"
    x, w = np.full((1, 70_000), 255, np.uint8), np.full((70_000, 2), 127, np.int8)
    check(text, {"x": x}, w=w, s=0.5, tolerance=1e-3)


def test_quantised_operators_leave_sizes_free():
    text = """q, s, z = DynamicQuantizeLinear(x) c = ConvInteger<pads=[1,1,1,1]>(q, w, z)
        m = MatMulInteger(q, v, z) X = DequantizeLinear(q, s, z) g = GlobalAveragePool(X)"""
    rng, feeds = (
        np.random.default_rng(0),
        [{"x": real(batch, 3, high, 5)} for batch, high in [(2, 4), (1, 7)]],
    )
    constants = {"w": random_array(rng, (2, 3, 3, 3), "uint8"), "v": random_array(rng, (5, 4), "uint8")}
    module = check(text, feeds, "c m g", free={"x": ["batch", 3, "high", 5]}, **constants)
    assert len(module.modules) == 1
