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


def assert_rounded_once(result, exact):
    """The nearest float32, or next to a tie the other; with the sign of a zero."""
    nearest = exact.astype(np.float32)
    close = np.abs(result - exact) <= 0.502 * np.abs(np.spacing(nearest).astype(float))
    np.testing.assert_array_equal(result[~close], nearest[~close])
    np.testing.assert_array_equal(np.signbit(result[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["sin", "cos", "log", "log1p", "expm1"])
def test_vector_forms_round_once_over_the_whole_range(name, target):
    quarters = np.arange(1, 50_000) * (np.pi / 2)
    nearest_to_a_quarter_turn = [16367173 * 2.0**72, 16367173 * 2.0**73, 10741887 * 2.0**11]
    edges = np.ldexp(np.float32([1, 1 - 2.0**-24]), np.arange(-149, 128)[:, None]).ravel()
    x = np.concatenate(
        [nearest_to_a_quarter_turn, edges, -edges, every_sort_of_float(), quarters], dtype="f4"
    )
    x = x[: x.size // 64 * 64]
    assert_rounded_once(apply(ops.PRIMITIVES[name], x, target), getattr(np, name)(x.astype(float)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_powers_round_once_and_keep_the_special_cases_of_c(target):
    rng = np.random.default_rng(0)
    special = np.float32(
        [0, 1e-45, 0.5, 1, 1.5, 2, 3, 7, 10, 2**23 + 1, 2**24, 1e10, 3e38, np.inf, np.nan, 127]
    )
    pairs = np.reshape(np.meshgrid(*[np.concatenate([special, -special])] * 2), (2, -1))
    bases = np.concatenate([every_sort_of_float()[:64_000], 1 + rng.standard_normal(64_000, "f") / 1000])
    exponents = rng.uniform(-110, 95, bases.size) / np.log(np.abs(bases))
    exponents = np.where(bases < 0, np.rint(exponents), exponents)
    x, y = np.concatenate([pairs, [bases, exponents]], 1, dtype="f4")
    graph = cc.Graph()
    graph.output("z", ops.power(graph.input("x", x.shape), graph.input("y", y.shape)))
    (result,) = cc.compile(graph, target).run({"x": x, "y": y})
    assert_rounded_once(result, np.power(x.astype(float), y.astype(float)))
