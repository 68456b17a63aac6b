"""Folding, layout, fusion and planning, seen through what they compile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from support import check_against_definition, random_array, relative_error

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import samples


def channels_first_block(x, filters, rng):
    """Convolution, batch norm and relu, as a front end writes them."""
    weights = random_array(rng, (3, 3, x.shape[1], filters))
    y = ops.conv(ops.transpose(x, axes=(0, 2, 3, 1)), weights, window=ops.Window.square(3, 1, 1))
    scale, shift = (random_array(rng, (filters, 1, 1)) for _ in range(2))
    return ops.relu(ops.transpose(y, axes=(0, 3, 1, 2)) * scale + shift)


def test_batch_norms_fold_and_transposes_remain_only_at_the_edges():
    rng, graph = np.random.default_rng(0), cc.Graph()
    first = channels_first_block(graph.input("x", (1, 3, 9, 9)), 8, rng)
    graph.output("y", channels_first_block(first, 8, rng) + first)
    groups = check_against_definition(graph, "llvm").program.report.groups
    assert [group.ops for group in groups] == [
        ("transpose", "conv", "add", "relu"),
        ("conv", "add", "relu", "add", "transpose"),
    ]


def test_equal_kernels_compile_once_and_the_arena_reuses_memory():
    rng, graph = np.random.default_rng(0), cc.Graph()
    x = graph.input("x", (64, 64))
    for _ in range(20):
        x = ops.tanh(x @ (random_array(rng, (64, 64)) / 8))
    graph.output("y", x)
    plan = check_against_definition(graph, "llvm").program.plan
    assert (len(plan.steps), len({step.kernel for step in plan.steps})) == (20, 1)
    assert plan.arena_bytes == 2 * x.nbytes


def test_outputs_that_are_inputs_constants_repeats_or_empty():
    graph = cc.Graph()
    x = graph.input("x", (3,))
    doubled = x * 2
    nothing = ops.strided_slice(x, starts=[0], steps=[1], shape=[0])
    for name, value in zip("abcde", [x, cc.constant([1, 2]), doubled, doubled, nothing], strict=True):
        graph.output(name, value)
    results = cc.compile(graph, "llvm").run({"x": [1, 2, 3]})
    assert [y.tolist() for y in results] == [[1, 2, 3], [1, 2], [2, 4, 6], [2, 4, 6], []]


def test_a_user_defined_op_needs_only_its_definition():
    @cc.op
    def distances(a, b, *, power=2.0):
        def term(i, j, r):
            return ir.binary("pow", ir.unary("fabs", a[i, r] - b[j, r]), power)

        return cc.Compute((a.shape[0], b.shape[0]), term, cc.Reduction("sum", a.shape[1:]))

    graph, rng = cc.Graph(), np.random.default_rng(0)
    a, b = random_array(rng, (5, 33)), random_array(rng, (19, 33))
    graph.output("y", ops.sqrt(distances(graph.input("a", a.shape), b)))
    (result,) = cc.compile(graph, "llvm").run({"a": a})
    assert relative_error(result, np.linalg.norm(a[:, None] - b, axis=2)) < 1e-6


@pytest.mark.parametrize("name", ["vectors.cpu", "default"])
def test_a_long_sum_keeps_its_precision(name):
    graph, x = cc.Graph(), np.full(3_000_017, 1.1, np.float32)
    graph.output("y", ops.reduce(graph.input("x", x.shape), kind="sum", axes=[0]))
    (total,) = cc.compile(graph, "llvm", choose=lambda _: cc.Choice(name, {})).run({"x": x})
    assert relative_error(total, x.sum(dtype=np.float64, keepdims=True)) < 1e-5


@pytest.mark.parametrize(
    "target",
    ["llvm", "llvm -mcpu=haswell", pytest.param("llvm -mcpu=x86-64 -num-cores=1", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("build", [samples.resnet18, samples.mobilenet_v2])
def test_whole_models_agree_with_onnx_runtime(build, target):
    model = build(64)
    module = cc.compile(model, target)
    inputs = samples.seeded_inputs(module.inputs)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert relative_error(module.run(inputs)[0], expected[0]) < 1e-4
    assert module.explain().endswith("on the default schedule: none")


def test_two_threads_can_be_inside_definitions_at_once():
    both = threading.Barrier(2, timeout=20)

    def element(i):
        both.wait()
        return i

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: cc.Compute((4,), element).stage.dtype, range(2))) == ["int64"] * 2
