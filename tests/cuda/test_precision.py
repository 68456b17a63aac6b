"""The precision pass, judged by the graphs that it makes."""

import numpy as np
import pytest
from support import random_inputs, relative_error

import core_compiler as cc
from core_compiler import ops
from core_sdk import samples
from core_sdk.checking import verify

GRID, TASKS = "cuda -arch=sm_90", "llvm"
MODELS = {
    "resnet": lambda: samples.resnet18(64, width=8, classes=10),
    "mobilenet": lambda: samples.mobilenet_v2(32, width=0.25, classes=10),
    "encoder": samples.encoder,
}


def optimized(model, target, precision):
    return cc.optimize(cc.read(model), cc.Target.parse(target), precision)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", [GRID, TASKS])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 5e-3), ("bf16", 4e-2)])
def test_a_model_stays_close_and_gains_at_most_one_kernel(name, target, precision, tolerance):
    model = MODELS[name]()
    exact, narrow = optimized(model, target, None), optimized(model, target, precision)
    inputs = random_inputs(exact)
    (result,), (expected,) = (narrow.evaluate(inputs), verify.expected_outputs(model, inputs, "onnxruntime"))
    assert result.dtype == np.float32
    assert 1e-6 < relative_error(result, expected) < tolerance
    assert len(cc.fuse(narrow)) <= len(cc.fuse(exact)) + 1
    for value in narrow.values():
        if value.op in (ops.matmul, ops.conv):
            halved = target == GRID or value.attrs.get("groups", 1) == 1
            assert [x.dtype.is_half for x in value.inputs] == [halved] * 2
            assert value.dtype == "float32"
        elif value.op in (ops.softmax, ops.normalize):
            assert value.inputs[0].dtype == "float32"


def test_on_a_grid_what_passes_between_convolutions_is_half():
    groups = cc.fuse(optimized(MODELS["resnet"](), GRID, "fp16"))
    stored = [group.root.dtype for group in groups if group.anchor.op in (ops.conv, ops.pool)]
    assert stored == ["float16"] * (len(stored) - 1) + ["float32"]


def test_values_beyond_the_range_of_half_reach_sensitive_ops_and_outputs():
    graph = cc.Graph()
    x = graph.input("x", (4, 8))
    big = x @ cc.constant(np.eye(8, dtype=np.float32)) * 1024 * 1024
    graph.output("big", big)
    graph.output("normal", ops.normalize(x @ ops.transpose(x, axes=(1, 0)) * 1e6, axes=[1], epsilon=0.0))
    graph.output("same", x)
    inputs = random_inputs(graph)
    results = optimized(graph, GRID, "fp16").evaluate(inputs)
    for result, expected in zip(results, graph.evaluate(inputs), strict=True):
        assert relative_error(result, expected) < 2e-3
    np.testing.assert_array_equal(results[2], inputs["x"])


def test_without_a_precision_nothing_is_narrowed():
    assert not any(x.dtype.is_half for x in optimized(MODELS["encoder"](), GRID, None).values())
