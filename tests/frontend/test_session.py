"""`InferenceSession`, beside ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import pytest
from frontend.models import assert_close, model_of, real

import core_compiler as cc
from core_sdk.onnx import InferenceSession, SessionOptions

FEED = {"x": real(2, 3), "n": np.int64([4])}


@pytest.fixture
def model():
    model = model_of(
        "y = Add(x, w) m = Neg(n)", {**FEED, "w": real(3)}, "y m", free={"x": ["batch", None]}, w=real(3)
    )
    model = onnx.shape_inference.infer_shapes(model)
    model.producer_name, model.model_version, model.doc_string = "us", 3, "adds"
    onnx.helper.set_model_props(model, {"labels": "a\nb"})
    return model.SerializeToString()


def test_it_describes_a_model_as_onnx_runtime_does(model):
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, expected = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs))
        assert found == expected
    for field, value in vars(ours.get_modelmeta()).items():
        assert getattr(theirs.get_modelmeta(), field) == value
    for names in (None, [], ["m"], ["m", "y"]):
        assert_close(ours.run(names, FEED), theirs.run(names, FEED))
    with pytest.raises(cc.InputError, match="no output 'z'"):
        ours.run(["z"], FEED)


@pytest.mark.parametrize("kind", [SessionOptions, onnxruntime.SessionOptions])
def test_threads_and_providers(model, kind, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model)
    options = kind()
    options.intra_op_num_threads = 1
    session = InferenceSession(
        str(path), options, [("OpenVINOExecutionProvider", {}), "CPUExecutionProvider"]
    )
    assert (session.module.target.machine.cores, session.get_providers()) == (1, ["CPUExecutionProvider"])
    assert InferenceSession(path, options, target="opencl").module.target.kind.name == "opencl"


def test_an_initialiser_that_is_an_input_can_be_given(model):
    assert list(cc.read(model, shapes={"x": (2, 3)}).inputs) == ["x", "n"]
    feed = FEED | {"w": np.float32([1, 2, 3])}
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    assert_close(cc.compile(model, shapes={"w": (3,)}).run(feed), expected)
    for shapes in ({}, {"x": (2, 3)}):
        module = cc.compile(model, shapes=shapes)
        assert_close(module.run(feed), expected)
        assert_close(module.run(FEED), onnxruntime.InferenceSession(model).run(None, FEED))
        with pytest.raises(cc.InputError, match="no input 'v'"):
            module.run(FEED | {"v": feed["w"]})


def test_a_model_that_has_changed_is_not_compiled_again(model, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model)
    module = cc.compile(path)
    path.write_bytes(model.replace(b"Add", b"Sub"))
    with pytest.raises(cc.InputError, match="has changed"):
        module.run(FEED | {"w": real(3)})
