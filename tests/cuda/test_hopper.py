"""The persistent kernels. With few multiprocessors, each block of a small workload takes many tiles."""

import pytest
from cuda_cases import assert_right, lower
from hopper_cases import CASES, configurations

import core_compiler as cc
from core_plugin_cuda import costs
from core_sdk import interpreter

TARGET = "cuda -arch=sm_90 -multiprocessors=2"


@pytest.fixture(autouse=True)
def every_tiling(monkeypatch):
    monkeypatch.setattr(costs, "_SPACE", None)


@pytest.mark.parametrize("count", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_right_in_the_interpreter(name, count):
    graph, inputs = CASES[name]()
    for choice in configurations(graph, TARGET, count, seed=name):
        assert_right(graph, inputs, *interpreter.run(lower(graph, TARGET, choice), inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda", "cuda -multiprocessors=2"])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_right_on_the_gpu(name, target):
    graph, inputs = CASES[name]()
    for choice in configurations(graph, target, 3, seed=name + target):
        module = cc.compile(graph, target, choose=lambda _, choice=choice: choice)
        assert module.program.report.groups[-1].config == choice.config
        assert_right(graph, inputs, *module.run(inputs))
