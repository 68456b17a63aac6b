import math

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import ops

TARGETS = ["llvm", "llvm -mcpu=x86-64"]


def apply(op, x, target, **attrs):
    graph = cc.Graph()
    graph.output("y", op(graph.input("x", x.shape, x.dtype.name), **attrs))
    return cc.compile(graph, target).run({"x": x})[0]


def every_sort_of_float():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 100_000, np.uint32)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, 65519.9, 65520, 2.0**-25]
    return np.concatenate([bits.view(np.float32), np.linspace(-90, 90, 100_001), special], dtype="f4")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op", "true"), [(ops.exp, np.exp), (ops.tanh, np.tanh), (ops.erf, np.vectorize(math.erf))]
)
def test_approximations_are_close_everywhere(op, true, target):
    x = every_sort_of_float()
    expected, result = true(x.astype(np.float64)).astype(np.float32), apply(op, x, target)
    np.testing.assert_allclose(result, expected, rtol=5e-7, atol=2e-38)
    np.testing.assert_array_equal(result[np.abs(x) > 110], expected[np.abs(x) > 110])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("half", [cc.DType.FLOAT16, cc.DType.BFLOAT16])
def test_half_types_convert_as_numpy_does(half, target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(half.numpy)
    np.testing.assert_array_equal(apply(ops.cast, halves, target, dtype="float32"), halves.astype("f4"))
    x = every_sort_of_float()
    rounded = apply(ops.cast, x, target, dtype=half).astype("f4")
    # The instruction that rounds to bfloat16 takes subnormal numbers for zero.
    np.testing.assert_allclose(rounded, x.astype(half.numpy).astype("f4"), rtol=0, atol=2.0**-126)
