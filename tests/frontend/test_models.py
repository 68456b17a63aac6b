"""Whole models against ONNX Runtime. Exporting needs PyTorch and transformers: see EXPORT_PYTHON."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontend.models import fused_ops, model_of, onnx_runtime, real
from onnx import numpy_helper
from support import relative_error

import core_compiler as cc

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
EXPORT_PYTHON = os.environ.get("EXPORT_PYTHON", sys.executable)


def with_random_weights(model):
    """The light graphs make each weight with ConstantOfShape. This stops before a last softmax."""
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        weights = rng.random(shape, np.float32)
        if np.prod(shape[1:]) > 1:
            weights = (weights - 0.5) * np.float32((18 / np.prod(shape[1:])) ** 0.5)
        else:
            weights = weights * 0.5 + 0.5
        graph.initializer.append(numpy_helper.from_array(weights, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
        del graph.node[-1].attribute[:]
    model.ir_version = 7
    return model


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * ("squeezenet" not in path.stem))
        for path in sorted(LIGHT.glob("*.onnx"))
    ],
)
def test_light_graph(path):
    model = with_random_weights(onnx.load(path))
    module = cc.compile(model, "llvm")
    inputs = {x.name: real(*x.shape) for x in module.inputs}
    assert relative_error(module.run(inputs)[0], onnx_runtime(model)(inputs)[0]) < 1e-4


@pytest.mark.slow
def test_architectures_from_transformers(tmp_path):
    script = Path(__file__).with_name("export_architectures.py")
    subprocess.run([EXPORT_PYTHON, script, tmp_path], check=True)
    paths = sorted(tmp_path.glob("*.onnx"))
    assert len(paths) == 16
    for path in paths:
        module, oracle = cc.compile(path, "llvm"), onnx_runtime(path)
        for arrays in tmp_path.glob(f"{path.stem}.*.npz"):
            inputs = dict(np.load(arrays))
            for result, expected in zip(module.run(inputs), oracle(inputs), strict=True):
                assert relative_error(result, expected) < 1e-4, arrays.name
        if path.stem.startswith(("bert", "vit")):
            for part in module.modules.values():
                assert {"attention", "gelu", "normalize"} <= set(fused_ops(part)), path.name


@pytest.mark.slow
def test_a_model_of_over_two_gigabytes(tmp_path):
    rows, width = 2**19 + 8, 1024
    model = model_of("y = Gather(table, i)", {"i": np.int64([0, 0])})
    table = model.graph.initializer.add(name="table", dims=[rows, width], data_type=1, data_location=1)
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(real(width).tobytes())
    (y,) = cc.compile(tmp_path / "m.onnx", "llvm").run({"i": [-1, 5]})
    np.testing.assert_array_equal(y, [real(width), np.zeros(width)])
