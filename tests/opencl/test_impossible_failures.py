"""An op with a compute definition runs on OpenCL, and nothing has to be bound by hand."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import check_against_definition, relative_error

import core_compiler as cc

TARGETS = ["opencl", "opencl -schedules=gpu"]


def vector_add(size=1001):
    graph = cc.Graph()
    graph.output("c", graph.input("a", [size]) + graph.input("b", [size]))
    return graph


def offering(build):
    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("add", "opencl", cc.Schedule("add.mine", build))]

    return cc.Registry(Plugin())


@pytest.mark.parametrize("target", TARGETS)
def test_a_vector_add_with_no_schedule_runs(target):
    check_against_definition(vector_add(), target)
    module = check_against_definition(vector_add(), target, choose=lambda _: cc.Choice("default", {}))
    assert module.program.report.groups[0].implementation == "default"


@pytest.mark.parametrize("target", TARGETS)
def test_a_parallel_loop_with_no_binding_runs(target):
    def build(k, w):
        for (i,) in k.parallel(*w.shape):
            w.store(k, i, w.inputs[0][i] + w.inputs[1][i])

    module = check_against_definition(vector_add(), target, registry=offering(build))
    (step,) = module.program.plan.steps
    assert "runs add.mine" in module.explain() and "single thread" not in module.explain()
    assert step.tasks * step.threads >= 1001


@pytest.mark.parametrize("target", TARGETS)
def test_a_schedule_with_no_parallel_loop_runs_and_is_pointed_out(target):
    def build(k, w):
        for i in k.range(*w.shape):
            w.store(k, i, w.inputs[0][i] + w.inputs[1][i])

    module = check_against_definition(vector_add(), target, registry=offering(build))
    assert "no parallel loop, so it runs on a single thread" in module.explain()


@pytest.mark.parametrize(
    ("thinning", "target"),
    [(16, "opencl"), *(pytest.param(1, target, marks=pytest.mark.slow) for target in TARGETS)],
)
def test_a_users_multibox_prior_runs_inside_ssd300(thinning, target):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "multibox_prior.py")
    graph = example["ssd300"](thinning=thinning)
    inputs = {"image": np.random.default_rng(0).random((1, 300, 300, 3), np.float32)}
    module = cc.compile(graph, target)
    ours, theirs = module.run(inputs), cc.compile(graph, "llvm").run(inputs)
    assert sum("multibox_prior" in group.ops for group in module.program.report.groups) == 6
    assert ours[0].shape == (1, 8732, 4)
    np.testing.assert_allclose(ours[0][0, 0], 0.5 / 38 + np.array([-0.05, -0.05, 0.05, 0.05]), 1e-5)
    assert all(relative_error(a, b) < 1e-4 for a, b in zip(ours, theirs, strict=True))


def mobile_face_net():
    rng, nodes, constants = np.random.default_rng(0), [], []

    def node(op, *inputs, **attrs):
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attrs))
        return nodes[-1].output[0]

    def constant(shape, low, high):
        values = rng.uniform(low, high, shape).astype(np.float32)
        constants.append(numpy_helper.from_array(values, f"c{len(constants)}"))
        return constants[-1].name

    def conv(x, channels, filters, size, stride=1, group=1, pad=None, linear=False):
        bound = (6 * group / channels) ** 0.5 / size
        weights = constant((filters, channels // group, size, size), -bound, bound)
        pads = [size // 2 if pad is None else pad] * 4
        y = node("Conv", x, weights, strides=[stride] * 2, pads=pads, group=group)
        y = node("BatchNormalization", y, *(constant([filters], 0.5, 1) for _ in range(4)))
        return y if linear else node("PRelu", y, constant((filters, 1, 1), 0.1, 0.3))

    def bottleneck(x, stride):
        wide = conv(conv(x, 16, 32, 1), 32, 32, 3, stride, group=32)
        return conv(wide, 32, 16, 1, linear=True)

    x = bottleneck(conv(conv("x", 3, 16, 3, 2), 16, 16, 3, group=16), 2)
    x = conv(node("Add", x, bottleneck(x, 1)), 16, 64, 1)
    x = node("Flatten", conv(x, 64, 64, 7, group=64, pad=0, linear=True))
    y = node("Relu", node("MatMul", x, constant((64, 32), -0.3, 0.3)))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", (1, 3, 28, 28)), (y, (1, 32)))
    ]
    graph = helper.make_graph(nodes, "MobileFaceNet", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


@pytest.mark.parametrize("target", [*TARGETS, "opencl -device=intel_graphics"])
def test_mobile_face_net_runs_from_onnx(target, tmp_path):
    onnx.save(mobile_face_net(), path := tmp_path / "face.onnx")
    inputs = {"x": np.random.default_rng(1).standard_normal((1, 3, 28, 28), np.float32)}
    module = cc.compile(path, target)
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    assert expected.any() and relative_error(module.run(inputs)[0], expected) < 1e-5
    groups = module.program.report.groups
    assert {"matmul", "relu"} <= set(groups[-1].ops)
    family = ".cpu" if target == "opencl" else ".gpu"
    assert all(family in group.implementation for group in groups)
