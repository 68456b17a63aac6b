"""Free sizes: each tier's kernel, with NaN in all that lies past a size."""

import numpy as np
import pytest
from hopper_cases import causal
from support import random_array, relative_error

import core_compiler as cc
from core_compiler import ops
from core_plugin_cuda import costs, grids, masks
from core_sdk import interpreter

BATCH, LENGTH = cc.Size.free("batch", 2), cc.Size.free("length", 300)
SIZES = [(2, 300), (1, 1), (2, 7), (1, 60), (2, 130), (1, 257), (0, 5), (2, 0)]
RNG = np.random.default_rng(0)


def given(graph, name, shape, dtype="float16"):
    x = graph.input(name, shape, dtype)  # Past its size, this reads as zeros.
    return ops.where(ops.equal(x, 0), np.nan, x)


def product(graph, dtype="float16"):
    x = given(graph, "x", (BATCH, LENGTH, 128), dtype)
    return ops.cast(x @ cc.constant(random_array(RNG, (128, 192), dtype)), dtype=dtype)


def convolution(graph):
    x = given(graph, "x", (LENGTH, 2, 2, 64))
    return ops.conv(x, random_array(RNG, (2, 2, 64, 64), "float16"), window=ops.Window.square(2, 1, 1))


def attention(graph, masked=False):
    x = ops.transpose(given(graph, "x", (BATCH, LENGTH, 4, 32)), axes=(0, 2, 1, 3))
    shape = {"starts": (0, 0), "steps": (1, 1), "shape": (LENGTH, LENGTH)}
    bias = [ops.strided_slice(cc.constant(causal(300, 300)), **shape) + graph.input("zero", ()) * 0] * masked
    return ops.attention(x, x, x, *bias, scale=0.1)


CASES = {
    "product": (product, "persistent"),
    "product-fp32": (lambda graph: product(graph, "float32"), "fma"),
    "convolution": (convolution, "persistent"),
    "attention": (attention, "groups"),
    "attention-masked": (lambda graph: attention(graph, True), "groups"),
}


@pytest.fixture(autouse=True)
def small_stands_for_large(monkeypatch):
    monkeypatch.setattr(masks, "_WORTH", 0)
    monkeypatch.setattr(costs, "_SPACE", None)


def lowered(name, target):
    graph, (make, mark) = cc.Graph(), CASES[name]
    graph.output("y", make(graph))

    def choose(w):
        schedule = next(x.schedule for x in cc.candidates(w) if not x.refusal(w))
        marked = (x for x in schedule.space(w) if mark in (*x, *x.values()))
        return cc.Choice(schedule.name, next(marked)) if w.op in ("matmul", "conv", "attention") else None

    return graph, cc.lower(graph, target, choose=choose), choose


def check(graph, run, sizes):
    for batch, length in sizes:
        shapes = {
            n: cc.sizes.resolve(x.shape, {"batch": batch, "length": length}) for n, x in graph.inputs.items()
        }
        inputs = {n: random_array(RNG, shapes[n], x.dtype) for n, x in graph.inputs.items()}
        inputs["x"][inputs["x"] == 0] = 1
        assert relative_error(*run(inputs), *graph.evaluate(inputs, wide=True)) < 1e-3, (batch, length)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("product", [(2, 7)]),
        ("attention", [(2, 7)]),
        *(pytest.param(x, SIZES, marks=pytest.mark.slow) for x in CASES),
    ],
)
def test_each_tier_is_right_in_the_interpreter(name, sizes):
    graph, lowering, _ = lowered(name, "cuda -arch=sm_90 -multiprocessors=2")
    check(graph, lambda inputs: interpreter.run(lowering, inputs), sizes)


def test_each_size_launches_one_tier_and_they_share_their_weights():
    _, lowering, _ = lowered("product", "cuda -arch=sm_90")
    (tiers,) = (s.kernels for s in lowering.selections if s.workload.op == "matmul")
    formulas = {kernel.name: grids.formula(kernel, (BATCH, LENGTH)) for kernel in tiers}
    launched = {
        (b, n): [x for x, blocks in grids.enough(formulas, (b, n)) if blocks] for b, n in np.ndindex(3, 301)
    }
    assert all(len(names) == min(b * n, 1) for (b, n), names in launched.items())
    assert len({name for names in launched.values() for name in names}) == len(tiers) > 2
    assert len({x for kernel in tiers for x in kernel.params if x.scope == "constant"}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda", "cuda -multiprocessors=2"])
@pytest.mark.parametrize("name", CASES)
def test_each_tier_is_right_on_the_gpu(name, target):
    import cupy

    graph, _, choose = lowered(name, target)
    module = cc.compile(graph, target, choose=choose)
    check(graph, module.run, SIZES)
    check(graph, lambda inputs: module.run({n: cupy.asarray(x) for n, x in inputs.items()}), SIZES * 3)
