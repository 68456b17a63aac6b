"""The interpreter with free sizes: only what lies within them must be right."""

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import ops
from core_sdk import interpreter


def model():
    graph = cc.Graph()
    x = graph.input("x", (cc.Size.free("n", 40), 8))
    graph.output("y", ops.softmax(x @ ops.transpose(ops.tanh(x), axes=(1, 0)), axis=1))
    return graph


@pytest.mark.parametrize("rows", [0, 3, 40])
def test_what_lies_past_a_size_may_stay_unwritten(rows):
    graph, inputs = model(), {"x": np.random.default_rng(0).random((rows, 8), np.float32)}
    (found,) = interpreter.run(cc.lower(graph, "llvm -num-cores=1"), inputs)
    np.testing.assert_allclose(found, graph.evaluate(inputs)[0], 1e-4, strict=True)


def test_what_lies_within_it_may_not():
    def short(k, w):
        for index in k.parallel(2, w.shape[1]):
            w.store(k, index, cc.default_schedule.element(k, w.definition, index))

    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("matmul", "short", cc.Schedule("matmul.short", short))]

    lowering = cc.lower(model(), "llvm -device=short", registry=cc.Registry(Plugin()))
    interpreter.run(lowering, {"x": np.ones((2, 8), np.float32)})
    with pytest.raises(interpreter.Fault, match=r"out\[2, 0\] is never written"):
        interpreter.run(lowering, {"x": np.ones((3, 8), np.float32)})
