"""The parallel scan, sort, scatter and suppression, against NumPy. On a GPU, at sizes that need them."""

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import ops
from core_sdk import interpreter

INTERPRETED = "cuda -arch=sm_80"
RNG = np.random.default_rng(0)


def computed(op, arrays, target, config=None, **attrs):
    graph, inputs = cc.Graph(), {f"x{n}": x for n, x in enumerate(arrays)}
    graph.output("y", op(*(graph.input(name, x.shape, x.dtype.name) for name, x in inputs.items()), **attrs))
    name = f"{op.name}.gpu"
    lowering = cc.lower(graph, target, choose=lambda _: config and cc.Choice(name, config))
    (selection,) = lowering.selections
    assert selection.candidate.name == name and selection.config == (config or selection.config)
    (result,) = (
        interpreter.run(lowering, inputs) if target == INTERPRETED else cc.compile(graph, target).run(inputs)
    )
    return result, graph.evaluate(inputs)[0]


def sized(small, large):
    on_a_gpu = [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in (*small, *large)]
    return [*((INTERPRETED, *case) for case in small), *on_a_gpu]


@pytest.mark.parametrize(
    ("target", "shape", "axis", "kind", "dtype"),
    sized(
        [
            ((2, 17000), 1, "sum", "int64"),
            ((3, 301), 1, "sum", "float32"),
            ((2, 70, 37), 1, "max", "float32"),
            ((130, 3), 0, "prod", "int8"),
            ((41, 5), 1, "min", "float64"),
            ((3, 1, 2), 1, "sum", "float32"),
            ((300,), 0, "max", "bool"),
        ],
        [
            ((8, 128_000), 1, "sum", "float32"),
            ((5_000_001,), 0, "sum", "int32"),
            ((2000, 512), 0, "sum", "float32"),
        ],
    ),
)
def test_running_totals(target, shape, axis, kind, dtype):
    x = RNG.uniform(0, 9, shape).astype(dtype) if dtype != "bool" else RNG.random(shape) < 0.01
    if dtype == "float32":
        x.flat[x.size - 100 :: 1000] = np.nan
    config = {"threads": 32, "run": 4} if target == INTERPRETED else None
    result, expected = computed(ops.scan, [x], target, config, kind=kind, axis=axis)
    np.testing.assert_allclose(result, expected, rtol=1e-6 * (dtype == "float32"))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("target", "shape", "count", "dtype"),
    sized(
        [
            ((2, 3001), 5, "float32"),
            ((2, 1500), 40, "float16"),
            ((2, 300), 300, "float64"),
            ((3, 270), 131, "uint64"),
            ((37, 6), 2, "int8"),
            ((2, 700), 3, "bool"),
            ((3, 1), 1, "int32"),
        ],
        [((8, 128_000), 50, "float32"), ((3, 50_257), 50_257, "float32"), ((1, 2_000_003), 1000, "int64")],
    ),
)
def test_a_sort_is_stable_and_puts_nan_last(target, shape, count, dtype, descending):
    dtype = cc.DType(dtype)
    x = np.round(RNG.normal(0, shape[1] ** 0.5, shape)).astype(np.int64).astype(dtype.numpy)
    odd = [*dtype.limits, *[np.nan, -np.nan, -0.0] * dtype.is_float]
    x[0, RNG.integers(shape[1], size=2 * len(odd))] = np.array(odd * 2, dtype.numpy)
    config = {"tile": 128} if target == INTERPRETED else None
    np.testing.assert_array_equal(
        *computed(ops.argsort, [x], target, config, count=count, descending=descending)
    )


@pytest.mark.parametrize(
    ("target", "kind", "count", "width"),
    sized([("set", 300, 1), ("set", 64, 3), ("sum", 200, 3), ("max", 129, 1)], [("sum", 100_000, 3)]),
)
def test_updates_of_one_place_are_made_in_their_order(target, kind, count, width):
    x, updates = (RNG.standard_normal((2, n, 3), np.float32) for n in (count // 3, count))
    indices = RNG.integers(-count // 2, count // 2, (2, count, width))
    config = {"tile": 128} if target == INTERPRETED else None
    np.testing.assert_array_equal(*computed(ops.scatter, [x, indices, updates], target, config, kind=kind))


@pytest.mark.parametrize(("target", "count", "limit"), sized([(100, 100), (150, 37)], [(5000, 1000)]))
def test_suppression_is_greedy(target, count, limit):
    corner, extent = RNG.integers(0, 2 * count**0.5, (3, count, 2)), RNG.integers(2, 9, (3, count, 2))
    boxes = np.concatenate([corner, corner + extent], 2).astype(np.float32)
    arrays = [boxes, np.array([count + 1, 41, 0]), np.array(0.3137, np.float32)]
    np.testing.assert_array_equal(*computed(ops.suppress, arrays, target, limit=limit))


@pytest.mark.parametrize(
    ("target", "shape", "center"),
    sized([((2, 96, 8, 10), True), ((1, 170, 33, 3), False)], [((8, 4096, 32, 10), True)]),
)
def test_a_large_group_norm_reads_whole_pixels(target, shape, center):
    x, graph = RNG.normal(30, 1, shape).astype(np.float32), cc.Graph()
    graph.output("y", ops.normalize(graph.input("x", shape), axes=(1, 3), epsilon=1e-5, center=center))
    lowering = cc.lower(graph, machine := f"{target} -multiprocessors=1")
    assert "pixels" in lowering.selections[0].config
    (result,) = (
        interpreter.run(lowering, {"x": x})
        if target == INTERPRETED
        else cc.compile(graph, machine).run({"x": x})
    )
    np.testing.assert_allclose(result, graph.evaluate({"x": x}, wide=True)[0], atol=2e-5)
