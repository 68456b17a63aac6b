"""The cpu schedules, on seeded random workloads under sampled configurations."""

import itertools

import numpy as np
import pytest
from support import check_against_definition, random_array

import core_compiler as cc
from core_compiler import ops

TARGETS = ["llvm", "llvm -mcpu=haswell -num-cores=3", "llvm -mcpu=x86-64"]
TYPES = [("float32", "float32")] * 3 + [
    ("uint8", "int8"),
    ("int8", "int8"),
    ("uint8", "uint8"),
    ("bfloat16", "bfloat16"),
]


def sampled(name, rng):
    """Makes dispatch take the named schedule, with one of its configurations at random."""

    def choose(workload):
        for candidate in cc.candidates(workload):
            if candidate.name == name and not candidate.refusal(workload):
                configs = list(itertools.islice(candidate.schedule.space(workload), 500))
                return cc.Choice(name, configs[rng.integers(len(configs))])
        return None

    return choose


def run(name, seed, graph, result, tolerance=2e-5):
    """Checks `result` with a bias and a residual fused after it."""
    rng = np.random.default_rng(seed)
    bias = random_array(rng, result.shape[-1:], result.dtype)
    graph.output("y", ops.relu(result + bias) + graph.input("residual", result.shape, result.dtype))
    module = check_against_definition(graph, TARGETS[seed % 3], tolerance, choose=sampled(name, rng))
    assert name in [group.implementation for group in module.program.report.groups]
    return module


def picker(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda *options: options[rng.integers(len(options))]


@pytest.mark.parametrize("seed", range(24))
def test_matmul(seed):
    rng, pick = picker(seed)
    (left, right), graph = pick(*TYPES), cc.Graph()
    m, depth, n = pick(1, 7, 50), pick(1, 3, 30, 1536), pick(5, 16, 67, 200)
    a = graph.input("a", (*pick((), (3,), (2, 1)), depth, m), left)
    a = ops.transpose(a, axes=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    shape = (*pick((), (3,)), depth, n)
    b = pick(lambda: graph.input("b", shape, right), lambda: cc.constant(random_array(rng, shape, right)))()
    run("matmul.cpu", seed, graph, a @ b)


def random_window(pick, rank):
    size = tuple(pick(1, 2, 3, 5) for _ in range(rank))
    pads = tuple((pick(0, 1, 2), pick(0, 1, 3)) for _ in size)
    return ops.Window(size, tuple(pick(1, 2) for _ in size), pads, tuple(pick(1, 1, 2) for _ in size))


@pytest.mark.parametrize("seed", range(24))
def test_convolution(seed):
    rng, pick = picker(seed)
    (left, right), graph, rank = pick(*TYPES), cc.Graph(), pick(1, 2, 2, 3)
    window, groups, channels = random_window(pick, rank), pick(1, 1, 3), pick(3, 8, 17)
    x = graph.input("x", (pick(1, 2), channels * groups, *(pick(9, 12) for _ in range(rank))), left)
    weights = random_array(rng, (*window.size, channels, groups * pick(2, 16, 35)), right)
    x = ops.transpose(x, axes=(0, *range(2, rank + 2), 1))
    run("conv.cpu", seed, graph, ops.conv(x, weights, window=window, groups=groups, fill=pick(0, 3)))


@pytest.mark.parametrize("seed", range(18))
def test_winograd(seed):
    rng, pick = picker(seed)
    graph, channels, dtype = cc.Graph(), pick(64, 69), pick("float32", "float32", "bfloat16")
    pads = tuple((pick(0, 1), pick(1, 2)) for _ in range(2))
    window = ops.Window((3, 3), (1, 1), pads, (pick(1, 1, 2), pick(1, 1, 3)))
    x = graph.input("x", (pick(1, 2), pick(20, 27), pick(24, 29), channels), dtype)
    weights = random_array(rng, (3, 3, channels, pick(96, 107)), dtype)
    tolerance = 2e-5 if dtype == "float32" else 1e-2
    run("conv.cpu.winograd", seed, graph, ops.conv(x, weights, window=window), tolerance)


@pytest.mark.parametrize("seed", range(18))
def test_depthwise(seed):
    rng, pick = picker(seed)
    (left, right), graph, channels = pick(*TYPES), cc.Graph(), pick(2, 16, 37)
    window, fill = random_window(pick, 2), pick(0, 5) * ("int" in left)
    x = graph.input("x", (pick(1, 2), 9, pick(9, 41), channels), left)
    weights = random_array(rng, (*window.size, 1, channels), right)
    run("conv.cpu.depthwise", seed, graph, ops.conv(x, weights, window=window, groups=channels, fill=fill))


@pytest.mark.parametrize("seed", range(9))
def test_attention(seed):
    _, pick = picker(seed)
    graph, queries, keys, depth = cc.Graph(), pick(5, 16, 70), pick(1, 13, 32), pick(3, 32)
    shapes = [(2, 3, queries, depth), (2, pick(1, 3), keys, depth), (2, 1, keys, pick(7, 32))]
    shapes += pick([], [(keys,)], [(2, 1, queries, keys)], [(queries, 1)])
    operands = [graph.input(f"x{n}", shape) for n, shape in enumerate(shapes)]
    run("attention.cpu", seed, graph, ops.attention(*operands, scale=0.3))


@pytest.mark.parametrize("seed", range(6))
def test_rows(seed):
    _, pick = picker(seed)
    graph = cc.Graph()
    x = graph.input("x", (3, 5, pick(8, 129, 700)))
    if seed % 2:
        run("softmax.cpu", seed, graph, ops.softmax(x, axis=2, log=pick(False, True)))
    else:
        run("normalize.cpu", seed, graph, ops.normalize(x, axes=pick([2], [1, 2]), epsilon=1e-5))


@pytest.mark.parametrize("seed", range(12))
def test_bottleneck(seed):
    rng, pick = picker(seed)
    graph, channels, wide = cc.Graph(), pick(3, 16), pick(96, 107)
    x = graph.input("x", (pick(1, 2), pick(70, 81), pick(70, 77), channels))
    window = pick(ops.Window.square(1), ops.Window.square(3, 1, 1))
    x = ops.conv(x, random_array(rng, (*window.size, channels, wide)), window=window)
    x = x + random_array(rng, (wide,))
    window = random_window(pick, 2)
    x = ops.conv(x * ops.sigmoid(x), random_array(rng, (*window.size, 1, wide)), window=window, groups=wide)
    if pick(True, True, False):
        x = ops.conv(ops.relu(x), random_array(rng, (1, 1, wide, pick(16, 24))), window=ops.Window.square(1))
    graph.output("y", x + graph.input("residual", x.shape))
    target = f"llvm -mcpu={pick('haswell', 'x86-64')} -num-cores=2"
    module = check_against_definition(graph, target, choose=sampled("bottleneck.cpu", rng))
    assert [group.implementation for group in module.program.report.groups] == ["bottleneck.cpu"]


@pytest.mark.parametrize("seed", range(24))
def test_transposes_and_concatenation(seed):
    rng, pick = picker(seed)
    graph, dtype = cc.Graph(), pick("float32", "int8", "float64", "bool")
    shape, axes = [pick(1, 3, 9, 16, 37) for _ in range(3)], tuple(rng.permutation(3))
    x = ops.transpose(graph.input("x", shape, dtype), axes=axes)
    graph.output("moved", x)
    graph.output("joined", ops.concat(x, graph.input("y", x.shape, dtype), x, axis=pick(0, 1, 2)))
    check_against_definition(graph, TARGETS[seed % 3])


@pytest.mark.parametrize("seed", range(12))
def test_wide_channels_are_masked_in_place_of_a_padded_copy(seed):
    rng, pick = picker(seed)
    (left, right), graph, groups = pick(*TYPES), cc.Graph(), pick(1, 1, 2)
    window, channels = random_window(pick, 2), pick(64, 68, 200)
    x = graph.input("x", (pick(1, 2), 9, pick(9, 12), channels * groups), left)
    weights = random_array(rng, (*window.size, channels, groups * pick(16, 35)), right)
    module = run("conv.cpu", seed, graph, ops.conv(x, weights, window=window, groups=groups))
    assert all(len(x.steps) == 1 for x in module.program.report.groups if x.implementation == "conv.cpu")


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 77), ("int8", -3), ("int8", 126)])
def test_requantising_rounds_ties_to_even_and_saturates(dtype, zero):
    low, high = cc.DType(dtype).limits

    def quantised(x):
        return ops.cast(ops.minimum(ops.maximum(ops.rint(x) + float(zero), low), high), dtype=dtype)

    graph, steps = cc.Graph(), np.float32([*np.arange(-300, 300, 0.25), 1e30, -1e30, np.inf, -np.inf])
    graph.output("once", quantised(graph.input("x", steps.shape)))
    again = ops.cast(quantised(graph.input("y", steps.shape)), dtype="int32") + -zero
    graph.output("twice", quantised(ops.cast(again, dtype="float32") * 0.5))
    once = np.clip(np.rint(steps) + zero, low, high)
    twice = np.clip(np.rint((once - zero) / 2) + zero, low, high)
    np.testing.assert_array_equal(cc.compile(graph, "llvm").run({"x": steps, "y": steps}), [once, twice])


def test_a_large_transpose_gets_a_kernel_of_its_own():
    graph = cc.Graph()
    y = graph.input("x", (1000, 9)) @ random_array(np.random.default_rng(0), (9, 70))
    graph.output("y", ops.transpose(y, axes=(1, 0)))
    groups = check_against_definition(graph, "llvm").program.report.groups
    assert [group.ops for group in groups] == [("matmul",), ("transpose",)]
