"""Models and arrays that are wrong get one clear error."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from frontend.models import assert_close, check, model_of, real

import core_compiler as cc

X = {"x": real(2, 3)}


def linear(seed=0, **options):
    return model_of("y = MatMul(x, w)", X, w=real(3, 400, seed=seed), **options)


def test_a_file_that_is_missing_truncated_or_foreign(tmp_path):
    path, whole = tmp_path / "m.onnx", linear().SerializeToString()
    with pytest.raises(cc.FileError, match="no such file"):
        cc.compile(path, "llvm")
    for content in (b"", whole[: len(whole) // 2], b"PK\3\4" * 9):
        path.write_bytes(content)
        with pytest.raises(cc.ModelError, match="truncated, or is not an ONNX model"):
            cc.compile(path, "llvm")


def test_damaged_models_never_give_a_raw_exception(tmp_path):
    text = """c = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w) p = MaxPool<kernel_shape=[2,2]>(c)
        r = Reshape(p, shape) t = Transpose<perm=[1,0]>(r) y, i = TopK<axis=0>(t, k)"""
    model = model_of(text, {"x": real(1, 1, 4, 4)}, w=real(1, 1, 1, 1), shape=[2, -1], k=[2])
    whole, rng, refused = model.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice([0, 1, 2, 3, 8, 0x7F, 0xFF, rng.integers(256)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            cc.read(tmp_path / "m.onnx")
        except cc.Error:
            refused += 1
    assert refused > 300


def test_everything_unsupported_is_listed_at_once():
    text = "a = MaxRoiPool(x) b = local.Mystery(a) c = Cast<to=14>(b) y = local.Mystery(c)"
    with pytest.raises(cc.ModelError) as caught:
        cc.compile(model_of(text, X), "llvm")
    assert sorted(str(caught.value).splitlines()[1:]) == [
        "  the operator 'MaxRoiPool', in 'a'",
        "  the operator 'local.Mystery', in 'b', 'y'",
        "  the type complex64, in 'c'",
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y = Add(x, x)", {"opset": 6}, "opset 6.*version_converter"),
        ("y = Relu(x)", {"opset": 999}, "opset 999.*upgrade"),
        ("y = Relu(z)", {}, "node 'y'.*'z' is read before"),
        ("y = Relu<bend=1>(x)", {}, "node 'y'.*bend"),
        ("y = MatMul(x, x)", {}, r"node 'y'.*float32\[2, 3\]"),
        ("y = Softmax<axis=2>(x)", {}, "node 'y'.*no axis 2"),
        ("y = Gather(x, i)", {"i": [2]}, "node 'y'.*out of range"),
        (
            "y = local.f(x)",
            {"functions": '<domain: "local"> f (a) => (b) { b = local.f(a) }'},
            "call themselves",
        ),
    ],
)
def test_a_malformed_node_is_named(text, options, message):
    with pytest.raises(cc.ModelError, match=message):
        cc.compile(model_of(text, X, **options), "llvm")


@pytest.mark.parametrize("free", [None, {"x": ("n", 3)}], ids=["static", "dynamic"])
def test_wrong_arrays(free):
    module = cc.compile(linear(free=free), "llvm")
    for inputs, message in [
        ({"X1": X["x"]}, "no input 'X1'"),
        ({}, "no array was given for 'x'"),
        ([X["x"]], "takes a dict"),
        ({"x": real(2, 4)}, r"must have shape .*3\), not \(2, 4\)"),
        ({"x": X["x"].astype(float)}, "must be float32, not float64"),
        ({"x": "text"}, "must be float32"),
    ]:
        with pytest.raises(cc.InputError, match=message):
            module.run(inputs)


@pytest.mark.parametrize("free", [None, {"x": ("n", 3)}], ids=["static", "dynamic"])
def test_any_layout_is_read_and_no_result_is_overwritten(free):
    module = cc.compile(model_of("y = Identity(x) z = Neg(x)", X, "y z", free=free), "llvm")
    x = real(3, 4).T[::2]
    first = module.run({"x": x})
    module.run({"x": x * 2})
    assert_close(first, [x, -x], 0)
    assert not np.shares_memory(first[0], x)


def test_wrong_shapes():
    model = linear(free={"x": ("n", 3)})
    for shapes, message in [({"z": (1, 3)}, "no input 'z'"), ({"x": (2, 4)}, r"shape \(n, 3\)")]:
        with pytest.raises(cc.InputError, match=message):
            cc.compile(model, "llvm", shapes=shapes)


def external(folder, seed=0):
    (folder / "weights.bin").unlink(missing_ok=True)
    onnx.save(linear(seed), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "m.onnx"


def test_new_external_weights_are_not_served_from_the_cache(tmp_path):
    for seed in (0, 1):
        module = cc.compile(external(tmp_path, seed), "llvm")
        assert_close(module.run(X), [X["x"] @ real(3, 400, seed=seed)])


def test_external_weights_that_are_short_missing_or_elsewhere(tmp_path):
    path, weights = external(tmp_path), tmp_path / "weights.bin"
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(cc.ModelError, match="give its path"):
        cc.compile(model, "llvm")
    (tmp_path / "inner").mkdir()
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(cc.ModelError, match="outside its folder"):
        cc.compile(tmp_path / "inner/m.onnx", "llvm")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(cc.FileError, match="truncated"):
        cc.compile(path, "llvm")
    weights.unlink()
    with pytest.raises(cc.FileError, match="put that file beside it"):
        cc.compile(path, "llvm")


def test_a_cache_hit_does_not_import_onnx(tmp_path):
    path = external(tmp_path)
    cc.compile(path, "llvm")
    script = f"import sys, core_compiler as c; c.compile('{path}', 'llvm'); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_local_functions_take_attributes_and_defaults():
    functions = """<domain: "local", opset_import: ["": 21]>
        leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    check("h = local.leaky(x) y = local.leaky<slope=0.1>(h)", X, functions=functions)
