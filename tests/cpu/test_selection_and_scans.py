"""The cpu schedules for scans, top-k, suppression, RoiAlign and large pools."""

import random

import numpy as np
import pytest
from frontend.models import assert_close, check, model_of, onnx_runtime, real
from support import random_array

import core_compiler as cc
from core_compiler import ops
from core_sdk import interpreter

TARGETS = ["llvm", "llvm -mcpu=haswell -num-cores=3", "llvm -mcpu=x86-64"]
EVERYWHERE = [
    *TARGETS[:2],
    pytest.param("opencl", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def used(module):
    return {group.implementation for group in module.program.report.groups}


def run(name, seed, build, x):
    """The result of a schedule, which the interpreter must agree with, and the definition's."""
    graph = cc.Graph()
    graph.output("y", build(graph.input("x", x.shape, x.dtype.name)))
    module = cc.compile(graph, TARGETS[seed % 3])
    assert name in used(module)
    (result,) = module.run({"x": x})
    if x.size < 3000:
        np.testing.assert_allclose(
            interpreter.run(cc.lower(graph, TARGETS[seed % 3]), {"x": x})[0], result, 1e-6
        )
    return result, graph.evaluate({"x": x})[0]


@pytest.mark.parametrize(
    ("seed", "shape", "axis", "kind", "dtype"),
    [
        (0, (1100, 37), 0, "sum", "float32"),
        (1, (3, 9, 5, 7), 1, "prod", "float64"),
        (2, (2, 5, 2100), 1, "max", "int8"),
        (0, (3, 11, 1043), 2, "sum", "float32"),
        (1, (17, 9, 1), 1, "sum", "int64"),
        (2, (9, 21), 1, "min", "float32"),
    ],
)
def test_scans(seed, shape, axis, kind, dtype):
    x = random_array(np.random.default_rng(seed), shape, dtype)
    result, expected = run("scan.cpu", seed, lambda x: ops.scan(x, kind=kind, axis=axis), x)
    assert_close([result], [expected], 1e-6)


def test_a_running_total_never_falls_as_it_gains_zeros_and_positive_terms():
    x = np.maximum(real(20, 3000), 0) ** 8
    result, _ = run("scan.cpu", 0, lambda x: ops.scan(x, kind="sum", axis=1), x)
    assert (np.diff(result) >= 0).all()
    assert not np.diff(result)[x[:, 1:] == 0].any()


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("seed", "dtype"), list(enumerate(["float32", "float16", "uint32", "int32", "int8"]))
)
def test_the_best_few_with_ties_and_extremes(seed, dtype, descending):
    rng, limits = np.random.default_rng(seed), cc.DType(dtype).limits
    length, count = [(5003, 40), (131, 1), (77, 38), (300, 7), (2, 1)][seed]
    odd = np.array([*limits, 0, *([np.nan, -np.nan, -0.0] if "float" in dtype else [])], dtype)
    x = random_array(rng, (5, length), dtype)
    x[1], x[2], x[3], x[4] = (
        np.sort(x[1]),
        np.sort(x[2])[::-1],
        rng.choice(odd, length),
        limits[not descending],
    )
    result, expected = run(
        "argsort.cpu.top", seed, lambda x: ops.argsort(x, count=count, descending=descending), x
    )
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("seed", range(9))
def test_large_pools(seed):
    rng = random.Random(seed)
    kind, dtype = rng.choice(["max", "sum"]), ["float32", "float32", "uint8", "float16", "float64"][seed % 5]
    size, strides = (rng.choice([7, 9]), rng.choice([6, 13, 19])), (rng.choice([1, 2]), rng.choice([1, 2]))
    window = ops.Window(size, strides, tuple((rng.randrange(n), rng.randrange(n)) for n in size), (1, 1))
    shape = (
        (1, 9, 20, 5) if seed < 2 else (2, rng.randint(9, 110), rng.randint(19, 110), rng.choice([5, 16, 37]))
    )
    x = random_array(np.random.default_rng(seed), shape, dtype)
    if x.dtype.kind == "f":
        x[0, 0, 0, :4] = np.nan, -np.nan, np.inf, -np.inf
    result, expected = run("pool.cpu.separable", seed, lambda x: ops.pool(x, window=window, kind=kind), x)
    assert_close([result], [expected], 1e-6 if kind == "sum" else 0)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_suppression(target):
    rng, feeds = np.random.default_rng(0), []
    for floor, overlap, most in [
        (0.98, 0.5, 100),
        (0.0, 0.1, 3),
        (-1.0, 0.7, 10**9),
        (2.0, 0.5, 5),
        (0.5, 0.0, 0),
    ]:
        corners = rng.random((2, 333, 2), "f") * 50
        boxes = np.concatenate([corners, corners + rng.standard_normal(corners.shape, "f") * 20], 2)
        settings = {"n": np.int64([most]), "o": np.float32([overlap]), "f": np.float32([floor])}
        feeds.append({"b": boxes, "s": np.round(rng.random((2, 3, 333), "f"), 2), **settings})
    text = "y = NonMaxSuppression(b, s, n, o, f) z = NonMaxSuppression<center_point_box=1>(b, s, few, o)"
    check(text, feeds, "y z", target=target, few=[20])


@pytest.mark.parametrize("target", EVERYWHERE)
def test_regions_of_any_size_need_one_program(target):
    rng = np.random.default_rng(0)
    feeds = []
    for reach in (3, 30, 90):
        corners = rng.uniform(-9, 40, (9, 2))
        rois = np.concatenate([corners, corners + rng.uniform(0, reach, (9, 2))], 1, dtype="f")
        feeds.append({"x": real(2, 139, 17, 21), "r": rois, "i": rng.integers(0, 2, 9)})
    text = """y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5>(x, r, i)
        z = RoiAlign<mode="max", sampling_ratio=2,
            coordinate_transformation_mode="output_half_pixel">(x, r, i)"""
    module = check(text, feeds, "y z", target=target)
    assert not isinstance(module, cc.DynamicModule)
    with pytest.raises(cc.InputError, match="over 1024 samples"):
        module.run(feeds[0] | {"r": feeds[2]["r"] * 1e6})


@pytest.mark.parametrize("target", [TARGETS[0], *EVERYWHERE[2:]])
def test_one_program_serves_free_sizes(target):
    text = """down = CumSum(x, two) along = CumSum(x, three) few, at = TopK(x, k)
        pooled = MaxPool<kernel_shape=[7,7], pads=[3,3,0,0]>(x)
        regions = RoiAlign<output_height=2>(x, r, i) kept = NonMaxSuppression(b, s, k, half, half)"""
    rng, feeds = np.random.default_rng(0), []
    for n, h, w, count in [(3, 60, 50, 90), (1, 4, 9, 1), (2, 51, 4, 37)]:
        boxes = np.sort(rng.random((n, count, 2, 2), "f") * 50, 2).reshape(n, count, 4)
        detections = {"b": boxes, "s": rng.random((n, 2, count), "f"), "r": boxes[0]}
        feeds.append({"x": real(n, 20, h, w), "i": rng.integers(0, n, count), **detections})
    free = {"x": ["n", 20, "h", "w"], "b": ["n", "m", 4], "s": ["n", 2, "m"], "r": ["m", 4], "i": ["m"]}
    constants = {"two": 2, "three": 3, "k": [3], "half": [0.5]}
    model = model_of(text, feeds[0], "down along few at pooled regions kept", free=free, **constants)
    module, oracle = (
        cc.compile(model, target, limits={"n": 3, "h": 64, "w": 64, "m": 99}),
        onnx_runtime(model),
    )
    for feed in feeds:
        assert_close(module.run(feed), oracle(feed))
    assert "compiled for each" not in (explained := module.explain())
    if target == "llvm":
        for name in (
            "scan.cpu",
            "argsort.cpu.top",
            "pool.cpu.separable",
            "roi_align.cpu",
            "select_boxes.cpu",
        ):
            assert name in used(module), explained
