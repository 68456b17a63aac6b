"""CUDA's graph rewrites: each removes the work that it is for, and leaves the result alone."""

import numpy as np
import pytest
from support import random_array, random_inputs, relative_error

import core_compiler as cc
from core_compiler import ops

TARGET = cc.Target.parse("cuda -arch=sm_90")


def groups(graph, precision=None, inputs=None):
    optimized, inputs = cc.optimize(graph, TARGET, precision), inputs or random_inputs(graph)
    assert relative_error(*optimized.evaluate(inputs), *graph.evaluate(inputs, wide=True)) < 2e-3
    return cc.fuse(optimized)


def weights(*shape, dtype="float32"):
    return cc.constant(random_array(np.random.default_rng(1), shape, dtype))


def test_a_half_input_is_read_where_it_is():
    graph = cc.Graph()
    x = ops.cast(graph.input("x", (4, 16), "float16"), dtype="float32")
    graph.output("y", ops.normalize(x, axes=[1], epsilon=1e-5) @ weights(16, 8) + x @ weights(16, 8))
    assert sorted(group.anchor.op.name for group in groups(graph, "fp16")) == [
        "matmul",
        "matmul",
        "normalize",
    ]


def test_a_half_models_group_norm_stays_channels_last():
    def conv(x):
        y = ops.conv(x, weights(1, 1, 8, 8, dtype="float16"), window=ops.Window.square(1))
        return ops.cast(y, dtype="float16")

    graph = cc.Graph()
    x = ops.transpose(conv(graph.input("x", (2, 3, 5, 8), "float16")), axes=(0, 3, 1, 2))
    y = ops.normalize(ops.cast(ops.reshape(x, shape=(2, 4, 30)), dtype="float32"), axes=[2], epsilon=1e-5)
    y = ops.reshape(ops.cast(y * weights(4, 1) + weights(4, 1), dtype="float16"), shape=x.shape)
    graph.output("y", conv(ops.transpose(y, axes=(0, 2, 3, 1))))
    found = groups(graph)
    assert len(found) == 3 and not any(x.op is ops.transpose for group in found for x in group.members)


def test_a_rotary_embedding_is_one_kernel():
    graph = cc.Graph()
    x = graph.input("x", (5, 8))
    low, high = (ops.strided_slice(x, starts=(0, n), steps=(1, 1), shape=(5, 4)) for n in (0, 4))
    graph.output("y", x * weights(5, 8) + ops.concat(ops.negate(high), low, axis=1) * weights(1, 8))
    assert len(groups(graph)) == 1


@pytest.mark.parametrize(
    ("length", "rows", "shape"),
    [
        (6, lambda n: np.ones((n, 1), bool), [(2, 1, 6)]),
        (6, lambda n: np.arange(n)[:, None] > 0, [(2, 6, 6)]),
        (
            n := cc.Size.free("n", 6),
            lambda n: ops.less_equal(0, ops.arange(np.int64(0), count=n)),
            [(2, 1, n)],
        ),
    ],
)
def test_a_mask_of_keys_is_not_spread_over_queries(length, rows, shape):
    graph = cc.Graph()
    x, keys = graph.input("x", (2, length, 4)), graph.input("keys", (2, 1, length))
    shown = ops.bit_and(ops.reshape(rows(length), shape=(length, 1)), ops.less(0.0, keys))
    graph.output("y", ops.attention(x, x, x, ops.where(shown, np.float32(0), np.float32(-9)), scale=1.0))
    inputs = {name: weights(*cc.bounds(x.shape)).array() for name, x in graph.inputs.items()}
    assert [bias.shape for bias in groups(graph, inputs=inputs)[-1].anchor.inputs[3:]] == shape


def test_a_bias_of_zeros_is_dropped():
    graph = cc.Graph()
    x = graph.input("x", (6, 4))
    graph.output("y", ops.attention(x, x, x, np.zeros((6, 6), np.float32), scale=1.0))
    assert len(groups(graph)[0].anchor.inputs) == 3
