"""ONNX files as tools really write them."""

import random

import numpy as np
import onnx
import pytest
from frontend.models import assert_close, model_of, onnx_runtime, real

import core_compiler as cc

BRANCHING = """a = Relu(x) b = Neg(a) c, d = Split<num_outputs=2>(b)
    e = If(flag) <then_branch = g () => (float[2] r) { r = Add(s, d) s = Abs(c) },
        else_branch = g () => (float[2] y) { y = Identity(d) }>
    y = Mul(e, c)"""


@pytest.mark.parametrize("seed", range(4))
def test_nodes_in_any_order(seed):
    inputs = {"x": real(4)}
    model = model_of(BRANCHING, inputs, flag=True)
    nodes = random.Random(seed).sample(list(model.graph.node), len(model.graph.node))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    c, d = np.split(-np.maximum(inputs["x"], 0), 2)
    assert_close(cc.compile(model, "llvm").run(inputs), [(abs(c) + d) * c])


def test_a_cycle_is_named():
    with pytest.raises(cc.ModelError, match="'y' is read before"):
        cc.compile(model_of("a = Add(x, y) y = Neg(a)", {"x": real(2)}), "llvm")


def test_a_model_as_bytes():
    model, inputs = model_of("y = Neg(x)", {"x": real(2)}), {"x": real(2)}
    assert_close(cc.compile(model.SerializeToString(), "llvm").run(inputs), onnx_runtime(model)(inputs))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["textproto", "onnxtxt", "json"])
def test_text_is_called_text(tmp_path, form, encoding):
    text = onnx.serialization.registry.get(form).serialize_proto(model_of("y = Neg(x)", {"x": real(2)}))
    (path := tmp_path / "model.onnx").write_text(text.decode(), encoding)
    with pytest.raises(cc.ModelError, match=r"is text.*onnx\.load"):
        cc.compile(path, "llvm")


def test_a_pointer_to_a_model_is_called_one():
    with pytest.raises(cc.ModelError, match="git lfs pull"):
        cc.compile(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "llvm")
