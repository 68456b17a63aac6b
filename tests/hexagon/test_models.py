"""ONNX models under the emulator, against ONNX Runtime."""

import copy
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import relative_error

import core_compiler as cc
from core_sdk import cli, samples
from core_sdk.checking.verify import expected_outputs
from core_sdk.export import Compiler, export, zig
from core_sdk.remote import Emulator

PAGE = Path(__file__).parents[2] / "docs" / "hexagon.md"
SMALL = {"size": 32, "width": 0.25, "classes": 10}
SIZES = [pytest.param(SMALL, id="small"), pytest.param({}, id="full", marks=pytest.mark.slow)]


def branches():
    """Two convolutions, pooled in two ways, added, and concatenated."""
    rng, node = np.random.default_rng(0), helper.make_node
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    nodes = [
        node("Conv", ["x", "w1"], ["a"], pads=[1] * 4),
        node("Conv", ["a", "w2"], ["b"], pads=[1] * 4),
        node("MaxPool", ["a"], ["max"], **window),
        node("AveragePool", ["b"], ["mean"], **window),
        node("Add", ["max", "mean"], ["sum"]),
        node("Concat", ["sum", "b"], ["both"], axis=1),
        node("Conv", ["both", "w3"], ["mixed"]),
        node("GlobalAveragePool", ["mixed"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("MatMul", ["flat", "w4"], ["y"]),
    ]
    shapes = {"w1": (40, 3, 3, 3), "w2": (40, 40, 3, 3), "w3": (8, 80, 1, 1), "w4": (8, 10)}
    weights = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name)
        for name, shape in shapes.items()
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 3, 9, 35))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 10))
    graph = helper.make_graph(nodes, "branches", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def steps_off(model, inputs, target="hexagon"):
    """How far each quantised tensor is from what ONNX Runtime makes of the same layer's inputs."""
    whole = onnx.shape_inference.infer_shapes(model)
    names = [node.output[0] for node in whole.graph.node if node.op_type == "QuantizeLinear"]
    known = {value.name: value for value in whole.graph.value_info}
    del whole.graph.output[:]
    whole.graph.output.extend(known[name] for name in names)
    ours = dict(zip(names, cc.compile(whole, target).run(inputs), strict=True))

    cut = copy.deepcopy(whole)
    for node in cut.graph.node:
        node.input[:] = [f"given {name}" if name in ours else name for name in node.input]
    for name in names:
        cut.graph.input.append(known[name])
        cut.graph.input[-1].name = f"given {name}"
    given = inputs | {f"given {name}": array for name, array in ours.items()}
    theirs = expected_outputs(cut, given, "onnxruntime")
    return [np.abs(a.astype(int) - b) for a, b in zip(ours.values(), theirs, strict=True)]


def packets(module, inputs):
    """For each group."""
    steps = module.executable.profile(module.arguments(inputs), 1)
    return [sum(steps[n] for n in group.steps) for group in module.program.report.groups]


def test_a_concatenate_needs_no_schedule_from_the_target(image):
    model = branches()
    module = cc.compile(model, "hexagon")
    (expected,) = expected_outputs(model, image(model), "onnxruntime")
    assert relative_error(module.run(image(model))[0], expected) < 1e-4
    assert any("concat" in group.ops for group in module.program.report.groups)
    assert module.device.emulated


@pytest.mark.parametrize("size", SIZES)
def test_mobilenet_v2_agrees_with_onnx_runtime(size, image):
    model = samples.mobilenet_v2(**size)
    (found,) = cc.compile(model, "hexagon").run(image(model))
    assert relative_error(found, expected_outputs(model, image(model), "onnxruntime")[0]) < 1e-4


@pytest.mark.parametrize("size", SIZES)
def test_each_layer_of_int8_mobilenet_v2_is_within_one_step(size, image, quantized):
    model = quantized(samples.mobilenet_v2(**size))
    layers = steps_off(model, image(model))
    assert len(layers) > 60 and max(layer.max() for layer in layers) <= 1
    assert np.concatenate([layer.ravel() for layer in layers]).mean() < 1e-3


@pytest.mark.parametrize(
    ("target", "activations"),
    [
        ("hexagon -mattr=-hvx", "QUInt8"),
        ("hexagon -mcpu=hexagonv66 -mattr=+hvxv66,+hvx-length128b", "QInt8"),
        *((f"hexagon -mcpu=hexagonv{n}", "QUInt8") for n in (67, 68, 69, 71, 73)),
    ],
)
def test_every_cpu_runs_quantised_layers(target, activations, image, quantized):
    model = quantized(branches(), activations)
    assert max(layer.max() for layer in steps_off(model, image(model), target)) <= 1


def test_quantised_layers_run_on_hvx_in_integers(quantized):
    *layers, last = cc.compile(quantized(branches()), "hexagon").program.report.groups
    assert all(".hexagon" in group.implementation for group in layers)
    assert {"conv", "pool", "add", "concat", "reduce"} <= {op for group in layers for op in group.ops}
    assert last.implementation == "matmul.hexagon"
    assert not any("rint" in group.ops for group in (*layers, last))


@pytest.mark.slow
def test_hvx_meets_its_packet_budget_on_mobilenet_v2(image, quantized):
    model = quantized(samples.mobilenet_v2())
    fast, slow = (cc.compile(model, target) for target in ("hexagon", "hexagon -mattr=-hvx"))
    np.testing.assert_array_equal(fast.run(image(model)), slow.run(image(model)))
    counts = packets(fast, image(model))
    assert sum(packets(slow, image(model))) >= 20 * sum(counts)

    def is_pointwise(group):
        return re.match(r"conv\(\S+ \d+, \d+, \d+\], u?int8\[1, 1, ", group.workload)

    work = sum(group.flops // 2 for group in slow.program.report.groups if is_pointwise(group))
    groups = zip(fast.program.report.groups, counts, strict=True)
    assert work >= 64 * sum(count for group, count in groups if is_pointwise(group)) > 0


def test_bench_counts_packets_and_repeats_itself(tmp_path, capsys, quantized):
    onnx.save(quantized(branches()), tmp_path / "model.onnx")

    def bench(target):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["bench", str(tmp_path / "model.onnx"), "-t", target, "--profile"])
        return capsys.readouterr().out

    report = bench("hexagon")
    assert "packets" in report and "emulated" in report and "conv.hexagon" in report
    assert bench("hexagon") == report


def test_packets_grow_with_the_work_and_fall_with_hvx(image, quantized):
    model = quantized(branches())
    fast, slow = (cc.compile(model, target) for target in ("hexagon", "hexagon -mattr=-hvx"))
    work = 9 * 35 * 3 * 3 * 40 * 40
    # A packet holds at most two vrmpy, or two scalar multiplications.
    assert work / 256 < sum(packets(fast, image(model))) < work / 8
    assert work / 2 < sum(packets(slow, image(model)))


@pytest.mark.parametrize("narrow", [False, True], ids=["fp32", "int8"])
def test_mobilenet_v2_exports_and_runs_from_c(narrow, tmp_path, image, quantized):
    model = samples.mobilenet_v2(**SMALL)
    model = quantized(model) if narrow else model
    export(model, "hexagon", tmp_path, name="model")

    table = subprocess.check_output(["readelf", "-sW", tmp_path / "model.o"], text=True)
    needed = set(re.findall(r"UND (\S+)", table))
    assert "calloc" in needed and needed <= set(re.findall(r"`(\w+)`", PAGE.read_text()))
    # The linker refuses this for code that is not position-independent.
    subprocess.run(zig("ld.lld", "-shared", "-ztext", "model.o"), cwd=tmp_path, check=True)

    parts = {name: (tmp_path / name).read_bytes() for name in ("main.c", "model.h", "model.o")}
    (tmp_path / "main").write_bytes(Compiler.bundled("hexagon-linux-musl").build(parts))
    (tmp_path / "main").chmod(0o755)
    image(model)["x"].tofile(tmp_path / "x")
    qemu = Emulator(cc.Target.parse("hexagon"), "hexagon", "v67").command()
    subprocess.run([*qemu, "main", "model.weights", "x", "y"], cwd=tmp_path, check=True)
    (expected,) = expected_outputs(model, image(model), "onnxruntime")
    found = np.fromfile(tmp_path / "y", np.float32)
    assert relative_error(found, expected[0]) < (0.05 if narrow else 1e-4)
