"""The types that only store, against ml_dtypes and ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from frontend.models import assert_close, check, fused_ops, model_of, onnx_runtime, real
from onnx import helper

import core_compiler as cc
from core_sdk.onnx import backend

FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


@pytest.mark.parametrize("target", ["llvm", pytest.param("opencl", marks=pytest.mark.slow)])
def test_rounding_at_every_value_and_every_tie(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)].astype("f")
    x = np.concatenate([halves, np.nextafter(halves, 0), np.float32([1e-40, 3e38, -1e5])])
    kinds = [np.dtype(getattr(ml_dtypes, name)) for name in FLOATS]
    codes = map(helper.np_dtype_to_tensor_dtype, kinds)
    text = " ".join(f"y{n} = Cast<to={code}, saturate=0>(x)" for n, code in enumerate(codes))
    results = cc.compile(model_of(text, {"x": x}, "y0 y1 y2 y3 y4", 23), target).run({"x": x})
    for result, kind in zip(results, kinds, strict=True):
        np.testing.assert_array_equal(result, x.astype(kind).astype("f"))


def test_the_backend_takes_and_gives_them():
    x = real(5).astype(ml_dtypes.float8_e5m2)
    model = model_of("y = Cast<to=22>(x)", {"x": x})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT4
    (y,) = backend.prepare(model).run([x])
    assert (y.dtype, y.tolist()) == (ml_dtypes.int4, x.astype(int).tolist())


@pytest.mark.parametrize("kind", ["int4", "uint4"])
@pytest.mark.parametrize("zero", ["", ", z"])
def test_blocks_of_four_bits_stay_packed(kind, zero, tmp_path):
    rng, inputs = np.random.default_rng(0), {"x": real(2, 3, 45)}
    w, z = (rng.integers(0, 16, (rows, 7)).astype(getattr(ml_dtypes, kind)) for rows in (45, 3))
    text = f"W = DequantizeLinear<axis=0, block_size=16>(w, s{zero}) y = MatMul(x, W)"
    model = model_of(text, inputs, w=w, s=real(3, 7), z=z)
    expected = onnx_runtime(model)(inputs)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    module = cc.compile(tmp_path / "model.onnx", "llvm")
    assert_close(module.run(inputs), expected)
    assert "packed_matmul" in fused_ops(module)


@pytest.mark.parametrize("kind", [np.int8, np.uint8, ml_dtypes.int4])
@pytest.mark.parametrize(
    "product", ["T = Transpose(W) y = MatMul(x, T)", "y = Gemm<transB=1, alpha=2.0>(x, W, c)"]
)
def test_blocks_along_rows_stay_packed(kind, product):
    rng, inputs = np.random.default_rng(0), {"x": real(3, 45)}
    w, z = (rng.integers(0, 256, (7, count)).astype(kind) for count in (45, 3))
    text = f"W = DequantizeLinear<axis=1, block_size=16>(w, s, z) {product}"
    model = model_of(text, inputs, w=w, s=real(7, 3), z=z, c=real(7))
    module = cc.compile(model, "llvm")
    assert_close(module.run(inputs), onnx_runtime(model)(inputs))
    assert "packed_matmul" in fused_ops(module)


def test_a_network_quantised_to_eight_bit_floats():
    text = """q = QuantizeLinear(x, s, z) X = DequantizeLinear(q, s, z) W = DequantizeLinear(w, s)
        y = MatMul(X, W)"""
    w, z = (x.astype(ml_dtypes.float8_e4m3fn) for x in (real(8, 3) * 50, np.zeros(())))
    check(text, {"x": real(4, 8)}, s=0.004, w=w, z=z)
