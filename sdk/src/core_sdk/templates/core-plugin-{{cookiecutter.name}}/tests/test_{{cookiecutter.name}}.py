import numpy as np

import core_compiler as cc
from core_sdk import conformance


def test_conformance():
    outcome = conformance.check("{{ cookiecutter.name }}")
    assert "matmul.{{ cookiecutter.name }}" in outcome.schedules


def test_its_own_matmul_wins_dispatch():
    weights = np.arange(48, dtype=np.float32).reshape(3, 16)
    graph = cc.Graph()
    graph.output("y", graph.input("x", (3, 3)) @ weights)
    module = cc.compile(graph, "{{ cookiecutter.name }}")
    assert "runs matmul.{{ cookiecutter.name }}(" in module.explain()
    np.testing.assert_array_equal(module.run({"x": np.eye(3, dtype=np.float32)})[0], weights)
