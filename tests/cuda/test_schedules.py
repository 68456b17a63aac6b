import pytest
from cuda_cases import CASES, assert_right, configurations, interpret, lower
from support import random_inputs

import core_compiler as cc


def check(name, target, count):
    graph = CASES[name]()
    inputs = random_inputs(graph)
    for choice in configurations(graph, target, count):
        lowering = lower(graph, target, choice)
        program = lowering.build()
        assert program.report.groups[-1].config == choice.config
        assert all(code.startswith(b"\x7fELF") for code in program.artifact.files.values())
        assert_right(graph, inputs, *interpret(lowering, inputs))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("arch", "count"), [("sm_80", 2), ("sm_90", 7)])
def test_a_schedule_compiles_and_is_right_in_the_interpreter(name, arch, count):
    check(name, f"cuda -arch={arch}", count)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_many_configurations_are_right_in_the_interpreter(name):
    check(name, "cuda -arch=sm_90", 60)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_many_configurations_are_right_on_the_gpu(name):
    graph = CASES[name]()
    inputs = random_inputs(graph)
    for choice in configurations(graph, "cuda", 16):
        module = cc.compile(graph, "cuda", choose=lambda _, choice=choice: choice)
        assert_right(graph, inputs, *module.run(inputs))
