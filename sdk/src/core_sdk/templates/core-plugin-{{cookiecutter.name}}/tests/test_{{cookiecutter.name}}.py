import numpy as np

import core_compiler as cc
from core_sdk import conformance


def test_conformance():
    outcome = conformance.check("{{ cookiecutter.name }}")
    assert "matmul.{% if cookiecutter.shape == "gpu" %}gpu{% else %}{{ cookiecutter.name }}{% endif %}" in outcome.schedules


{% if cookiecutter.shape == "accelerator" -%}
def test_it_takes_a_quantised_layer():
    weights = np.arange(64 * 64).reshape(64, 64).astype(np.int8)
    graph = cc.Graph()
    sums = cc.ops.cast(graph.input("x", (64, 64), "int8") @ weights, dtype="float32")
    steps = cc.ops.minimum(cc.ops.maximum(cc.ops.rint(sums * 0.5), 0.0), 127.0)
    graph.output("y", cc.ops.cast(steps, dtype="int8"))
    module = cc.compile(graph, "{{ cookiecutter.name }}")
    assert "100.0% of the multiply-accumulates are offloaded" in module.explain()
    np.testing.assert_array_equal(module.run({"x": 2 * np.eye(64, dtype=np.int8)})[0], weights.clip(0))
{%- elif cookiecutter.shape == "gpu" -%}
def test_a_sum_of_more_inputs_than_a_kernel_takes():
    graph = cc.Graph()
    graph.output("y", sum(graph.input(f"x{n}", (3,)) for n in range(100)))
    module = cc.compile(graph, "{{ cookiecutter.name }}")
    np.testing.assert_array_equal(module.run(dict.fromkeys(graph.inputs, [1, 2, 3]))[0], [100, 200, 300])
{%- else -%}
def test_its_own_matmul_wins_dispatch():
    weights = np.arange(48, dtype=np.float32).reshape(3, 16)
    graph = cc.Graph()
    graph.output("y", graph.input("x", (3, 3)) @ weights)
    module = cc.compile(graph, "{{ cookiecutter.name }}")
    assert "runs matmul.{{ cookiecutter.name }}(" in module.explain()
    np.testing.assert_array_equal(module.run({"x": np.eye(3, dtype=np.float32)})[0], weights)
{%- endif %}
