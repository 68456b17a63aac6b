"""The persistent kernels. With few multiprocessors, each block of a small workload takes many tiles."""

import numpy as np
import pytest
from cuda_cases import assert_right, lower, matmul
from hopper_cases import CASES, attention, causal, configurations

import core_compiler as cc
from core_plugin_cuda import costs, masks, rings
from core_sdk import interpreter

TARGET = "cuda -arch=sm_90 -multiprocessors=2"


@pytest.fixture(autouse=True)
def every_tiling(monkeypatch):
    monkeypatch.setattr(costs, "_SPACE", None)


QUICK = [
    "matmul-odd",
    "matmul-inputs",
    "conv-uneven",
    "conv-channels-first",
    "attention-odd",
    "attention-causal",
]


@pytest.mark.parametrize(
    ("name", "count"),
    [*((name, 1) for name in QUICK), *(pytest.param(x, 4, marks=pytest.mark.slow) for x in CASES)],
)
def test_a_kernel_is_right_in_the_interpreter(name, count):
    graph, inputs = CASES[name]()
    for choice in configurations(graph, TARGET, count, seed=name):
        assert_right(graph, inputs, *interpreter.run(lower(graph, TARGET, choice), inputs))


def test_the_interpreter_finds_a_stage_that_is_never_freed(monkeypatch):
    monkeypatch.setattr(rings.Ring, "release", lambda *_: None)
    graph, inputs = CASES["conv-uneven"]()
    with pytest.raises(interpreter.Fault, match="waits for a round that nothing before it ends"):
        interpreter.run(lower(graph, TARGET, configurations(graph, TARGET, 1)[0]), inputs)


def test_large_work_stays_and_small_work_and_sm_80_do_not():
    def unit(rows, arch):
        graph = matmul((rows, 512), (512, 512), "float16")
        return cc.lower(graph, f"cuda -arch={arch}").selections[0].config["unit"]

    assert unit(16384, "sm_90") == "persistent" != unit(128, "sm_90") and unit(16384, "sm_80") == "mma"


def test_a_causal_mask_halves_the_steps():
    graph, _ = attention((1, 1), 512, 512, 32, 32, bias=causal(512, 512, np.finfo(np.float16).min))
    w = cc.lower(graph, TARGET).selections[0].workload
    mask = masks.Mask(cc.ir.Builder(), w, 128, 128, 1)
    evaluator = cc.Evaluator(
        {x: w.group.inputs[n].array() for x, n in w.buffers.items() if x.scope == "constant"}
    )
    assert evaluator.read(mask.ends.stage).reshape(4, 2).tolist() == [[4, 1], [4, 2], [4, 3], [4, 4]]
    assert (evaluator.read(mask.kinds.stage).reshape(4, 4, 2)[..., 0] == np.triu(np.ones(4))).all()


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda", "cuda -multiprocessors=2"])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_right_on_the_gpu(name, target):
    graph, inputs = CASES[name]()
    for choice in configurations(graph, target, 3, seed=name + target):
        module = cc.compile(graph, target, choose=lambda _, choice=choice: choice)
        assert module.program.report.groups[-1].config == choice.config
        assert_right(graph, inputs, *module.run(inputs))
