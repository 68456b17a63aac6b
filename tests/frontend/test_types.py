"""Operators over every type that they admit, with values whose sums and squares overflow that type."""

import random
from fractions import Fraction

import numpy as np
import pytest
from frontend import type_sweep
from frontend.models import assert_close, check, model_of, real

import core_compiler as cc

EVERYWHERE = [
    "llvm",
    pytest.param("opencl", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def sample(count, seed):
    """Cases of the operators that add up, and of any others."""
    rng, every = random.Random(seed), sorted(type_sweep.templates())
    adding = [op for op in every if op.startswith(("Reduce", "Mean", "Sum", "Shrink", "Negative"))]
    chosen = rng.choices(adding, k=count // 2) + rng.sample(every, count // 2)
    return [rng.choice(cases) for op in chosen if (cases := list(type_sweep.cases(op)))]


@pytest.mark.parametrize(
    ("target", "count"), [(None, 60), ("llvm", 20), pytest.param("opencl", 100, marks=pytest.mark.slow)]
)
def test_a_sample_of_the_sweep(target, count):
    assert type_sweep.problems(sample(count, count), target) == {}


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "llvm"])
def test_the_whole_sweep(target):
    cases = (case for op in type_sweep.templates() for case in type_sweep.cases(op))
    assert type_sweep.problems(cases, target) == {}


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_the_mean_of_integers_is_exact(target, dtype):
    low, high = cc.DType(dtype).limits
    rng = np.random.default_rng(0)
    spans = [(low, high), (high - 9, high), (low, low + 9), (max(low, -9), 9), (max(low, -9), 1)]
    x = np.stack([rng.integers(*span, 999, dtype, endpoint=True) for span in spans * 3])
    (y,) = cc.compile(model_of("y = ReduceMean(x, a)", {"x": x}, a=[1]), target).run({"x": x})
    assert y.ravel().tolist() == [int(Fraction(sum(row), 999)) for row in x.tolist()]


@pytest.mark.parametrize("target", EVERYWHERE)
def test_results_that_fit_though_their_terms_do_not(target):
    text = "a = ReduceMean(x) b = ReduceL2(x) kept = Compress(x, all) c = ReduceMean(kept)"
    check(text, {"x": np.full(4000, 1_000_000, np.int32), "all": np.ones(4000, bool)}, "a b c", target=target)
    check("y = Shrink<lambd=1.5, bias=1.5>(x)", {"x": np.arange(-8, 8, dtype=np.int8)}, target=target)
    halves = {"x": np.full((3, 5000), 60000, np.float16), "i": np.int64([0, 1, 2])}
    text = "a = Mean(x, x, x) b = ReduceMean(x) c = NegativeLogLikelihoodLoss(x, i)"
    check(text, halves, "a b c", target=target)


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_mean_variance_normalization_far_from_zero(target, dtype):
    x = (1000 + real(2, 3, 4, 4) * 2).astype(dtype)
    centred = x - x.mean((0, 2, 3), float, keepdims=True)
    expected = (centred / centred.std((0, 2, 3), keepdims=True)).astype(dtype)
    module = cc.compile(model_of("y = MeanVarianceNormalization(x)", {"x": x}), target)
    assert_close(module.run({"x": x}), [expected], 1e-3)
