import numpy as np
import pytest
from cuda_cases import CASES, assert_right, configurations, conv, lower, matmul, unbiased
from support import random_inputs, relative_error

import core_compiler as cc
from core_compiler import ir, ops
from core_plugin_cuda import costs, tiling, winograd
from core_sdk import interpreter


@pytest.fixture(autouse=True)
def every_tiling(monkeypatch):
    """Small workloads stand in for large ones, so tilings that would be slow on them count too."""
    monkeypatch.setattr(costs, "_SPACE", None)


def check(name, target, count):
    graph = CASES[name]()
    inputs = random_inputs(graph)
    for choice in configurations(graph, target, count):
        lowering = lower(graph, target, choice)
        program = lowering.build()
        assert program.report.groups[-1].config == choice.config
        assert all(code.startswith(b"\x7fELF") for code in program.artifact.files.values())
        assert_right(graph, inputs, *interpreter.run(lowering, inputs))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("arch", "count"), [("sm_80", 1), ("sm_90", 3), pytest.param("sm_90", 7, marks=pytest.mark.slow)]
)
def test_a_schedule_compiles_and_is_right_in_the_interpreter(name, arch, count):
    check(name, f"cuda -arch={arch}", count)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_many_configurations_are_right_in_the_interpreter(name):
    check(name, "cuda -arch=sm_90", 60)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("size", [2, 4])
def test_winograd_is_right_in_the_interpreter(arch, size, monkeypatch):
    monkeypatch.setattr(winograd, "_TRANSFORMS", -100)
    graph, target = conv((1, 7, 6, 8), 3, 12, "float32"), f"cuda -arch={arch}"
    choice = next(c for c in configurations(graph, target, 40) if c.config["size"] == size)
    lowering, inputs = lower(graph, target, choice), random_inputs(graph)
    assert lowering.build().report.groups[0].implementation == "conv.cuda.winograd"
    assert relative_error(*interpreter.run(lowering, inputs), *graph.evaluate(inputs, wide=True)) < 1e-5


def test_small_groups_are_left_to_the_portable_schedule():
    def chosen(groups):
        graph = conv((1, 8, 8, 64), 3, 64, "float16", groups=groups)
        return cc.lower(graph, "cuda -arch=sm_90").selections[0].candidate.name

    assert [chosen(16), chosen(4)] == ["conv.gpu.depthwise", "conv.cuda"]


def test_a_half_sigmoid_takes_the_short_way_and_keeps_its_limits():
    graph = cc.Graph()
    product = graph.input("a", (8, 1), "float16") @ cc.constant(np.ones((1, 8), np.float16))
    graph.output("y", ops.cast(ops.sigmoid(product), dtype="float16"))
    inputs = {"a": np.float16([[-np.inf, -200, -12, 0, 3, 200, np.inf, np.nan]]).T}
    lowering = cc.lower(graph, "cuda -arch=sm_90")
    assert "reciprocal" in str(lowering.kernels[0])
    np.testing.assert_allclose(*interpreter.run(lowering, inputs), *graph.evaluate(inputs), rtol=1e-3)


def test_a_bulk_copy_reuses_a_stage_only_after_a_fence():
    graph, before = CASES["matmul-fp16"](), set()
    for choice in configurations(graph, "cuda -arch=sm_90", 24):
        kernel = lower(graph, "cuda -arch=sm_90", choice).kernels[0]
        loops = [s for s in ir.statements(kernel.body) if isinstance(s, ir.For)]
        for loop in (s for s in loops if any(isinstance(x, ir.Barrier) for x in s.body)):
            names = [
                s.call.intrinsic.name if isinstance(s, ir.Effect) else type(s).__name__
                for s in ir.statements(loop.body)
            ]
            if "copy_bulk_float16" in names:
                before.add((choice.config["unit"], names[names.index("Barrier") - 1]))
    assert before == {("mma", "fence_engines"), ("wgmma", "fence_engines")}


@pytest.mark.gpu
def test_a_product_with_no_bias_is_whole_when_it_is_rounded():
    graph, choice = unbiased()
    inputs = random_inputs(graph)
    assert_right(graph, inputs, *cc.compile(graph, "cuda", choose=lambda _: choice).run(inputs))


@pytest.mark.gpu
def test_a_crowded_multiprocessor_gives_the_same_result_every_time():
    graph = matmul((100_000, 64), (64, 256), "float16")
    config = tiling.Tiling("mma", 128, 32, 16, 32, 16, stages=3, slices=1, split=1)._asdict()
    module = cc.compile(graph, "cuda", choose=lambda _: cc.Choice("matmul.cuda", config))
    assert module.program.report.groups[0].config == config
    inputs = random_inputs(graph)
    first, *others = (module.run(inputs)[0].view("uint16") for _ in range(8))
    assert all((first == other).all() for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_many_configurations_are_right_on_the_gpu(name):
    graph = CASES[name]()
    inputs = random_inputs(graph)
    for choice in configurations(graph, "cuda", 16):
        module = cc.compile(graph, "cuda", choose=lambda _, choice=choice: choice)
        assert_right(graph, inputs, *module.run(inputs))
