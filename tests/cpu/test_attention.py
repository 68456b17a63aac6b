"""Attention over a cache, for any number of queries and under masks, against NumPy."""

import numpy as np
import pytest
from support import relative_error

import core_compiler as cc
from core_compiler import ops
from core_sdk import interpreter

TARGETS = ["llvm -num-cores=2", "llvm -mcpu=haswell -num-cores=3", "llvm -mcpu=x86-64 -num-cores=1"]
LOWEST = np.finfo(np.float32).min


def expected(q, k, v, bias):
    scores = np.float64(q) @ k.swapaxes(-1, -2) * 0.25 + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def operands(graph, queries, keys, heads, depth):
    shapes = {"q": (*heads, queries, depth), "k": (heads[0], 1, keys, depth), "v": (heads[0], 1, keys, depth)}
    return [graph.input(name, shape) for name, shape in shapes.items()]


def arrays(rng, queries, keys, heads, depth):
    shapes = {"q": (*heads, queries, depth), "k": (heads[0], 1, keys, depth), "v": (heads[0], 1, keys, depth)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("target", "heads", "depth", "window"),
    [(TARGETS[0], (3, 3), 64, 0), (TARGETS[1], (1, 10), 20, 70), (TARGETS[2], (2, 1), 6, 600)],
)
def test_one_program_skips_what_a_causal_mask_hides(target, heads, depth, window):
    graph, rng = cc.Graph(), np.random.default_rng(0)
    queries, keys = cc.Size.free("queries", 150), cc.Size.free("keys", 1300)
    row, column = graph.input("row", (queries, 1), "int32"), ops.arange(cc.constant(0, "int32"), count=keys)
    visible = ops.less_equal(column, row)
    visible = ops.bit_and(visible, ops.less(row - window, column)) if window else visible
    bias = ops.where(visible, 0.0, -np.inf)
    graph.output("y", ops.attention(*operands(graph, queries, keys, heads, depth), bias, scale=0.25))
    module = cc.compile(graph, target)
    assert "banded_attention" in module.explain() and "where(" not in module.explain()
    for count, length in [(1, 1), (1, 65), (1, 1300), (3, 200), (5, 5), (40, 1100), (150, 150)]:
        inputs, rows = arrays(rng, count, length, heads, depth), np.arange(length - count, length)[:, None]
        seen = (np.arange(length) <= rows) & (np.arange(length) > rows - (window or length))
        (y,) = module.run(inputs | {"row": np.int32(rows)})
        assert relative_error(y, expected(*inputs.values(), np.where(seen, 0, -np.inf))) < 1e-5


@pytest.mark.parametrize(("target", "queries"), [(TARGETS[0], 2), (TARGETS[0], 37), (TARGETS[1], 50)])
def test_a_given_mask_keeps_its_holes_and_its_empty_rows(target, queries):
    graph, rng, sizes = cc.Graph(), np.random.default_rng(1), (queries, 700, (2, 2), 16)
    bias = graph.input("bias", (queries, 700))
    graph.output("y", ops.attention(*operands(graph, *sizes), bias, scale=0.25))
    module, inputs = cc.compile(graph, target), arrays(rng, *sizes)
    assert "banded_attention" in module.explain()
    given = rng.standard_normal(bias.shape, np.float32)
    given[:, :130] = given[:, 200:400] = -np.inf
    given[:, 650:] = given[-1] = LOWEST
    (y,) = module.run(inputs | {"bias": given})
    assert relative_error(y, expected(*inputs.values(), given)) < 1e-5


def test_repeated_heads_and_the_guard_against_nan_cost_no_pass_over_the_cache():
    """As PyTorch exports `scaled_dot_product_attention`."""
    graph, rng = cc.Graph(), np.random.default_rng(2)
    queries, keys = cc.Size.free("queries", 20), cc.Size.free("keys", 200)
    q, k, v = operands(graph, queries, keys, (2, 3), 16)
    k, v = (ops.broadcast(ops.reshape(x, shape=(1, *x.shape)), shape=(1, 2, 3, keys, 16)) for x in (k, v))
    q, k, v = (ops.reshape(x, shape=(1, 6, *x.shape[-2:])) for x in (q, k, v))
    scores = q @ ops.transpose(k, axes=(0, 1, 3, 2)) * 0.25 + graph.input("bias", (queries, keys))
    weights = ops.softmax(scores, axis=3)
    graph.output("y", ops.where(ops.invert(ops.equal(weights, weights)), 0, weights) @ v)
    module = cc.compile(graph, TARGETS[0])
    assert "6, keys" not in module.explain() and "reduce(float32" not in module.explain()
    for count in (2, 20):
        inputs, bias = arrays(rng, count, 150, (2, 3), 16), np.zeros((count, 150), np.float32)
        right = expected(*inputs.values(), bias).reshape(1, 6, count, 16)
        bias[0], right[:, :, 0] = -np.inf, 0
        assert relative_error(module.run(inputs | {"bias": bias})[0], right) < 1e-5


@pytest.mark.parametrize("count", [2, 19])
def test_the_interpreter_finds_no_fault(count):
    graph, queries, keys = cc.Graph(), cc.Size.free("queries", 20), cc.Size.free("keys", 140)
    bias = graph.input("bias", (queries, keys))
    graph.output("y", ops.attention(*operands(graph, queries, keys, (1, 2), 5), bias, scale=0.25))
    inputs = arrays(np.random.default_rng(3), count, 70, (1, 2), 5)
    inputs["bias"] = np.float32(np.where(np.tri(count, 70, 50), 0, -np.inf))
    assert (
        relative_error(interpreter.run(cc.lower(graph, TARGETS[0]), inputs)[0], expected(*inputs.values()))
        < 1e-5
    )
