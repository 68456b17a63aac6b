"""What tests in several areas share."""

import numpy as np

import core_compiler as cc
from core_sdk import conformance


def relative_error(result, expected):
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    assert result.shape == expected.shape
    return np.linalg.norm(result - expected) / max(np.linalg.norm(expected), 1e-30)


def random_array(rng, shape, dtype="float32"):
    dtype = cc.DType(dtype)
    if dtype.is_float:
        return rng.standard_normal(shape).astype(dtype.numpy)
    low, high = dtype.limits
    return rng.integers(max(low, -128), min(high, 255), shape, endpoint=True).astype(dtype.numpy)


def random_inputs(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {name: random_array(rng, x.shape, x.dtype) for name, x in graph.inputs.items()}


def check_against_definition(graph, target, tolerance=1e-5, **options):
    """Compiles and runs a graph, compares it with its definitions in float64, and gives the module."""
    inputs = random_inputs(graph)
    module = cc.compile(graph, target, **options)
    for result, expected in zip(module.run(inputs), graph.evaluate(inputs, wide=True), strict=True):
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(result, expected)
        else:
            assert relative_error(result, expected) < tolerance
    return module


def sample_of_cases():
    """A quarter of the conformance suite's usual cases, and the checks of the descriptor and the device."""
    return ["de*", *[case.name for case in conformance.CASES if not case.thorough][::4]]
