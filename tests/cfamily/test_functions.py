"""The formulas that stand in for a language's missing functions, against NumPy in float64."""

import numpy as np
import pytest

from core_compiler import ir
from core_sdk import interpreter
from core_sdk.cfamily import FORMULAS

RNG = np.random.default_rng(0)
EDGES = [
    0,
    1,
    2,
    3,
    0.5,
    0.75,
    31,
    32,
    33,
    89,
    4096,
    np.pi,
    np.pi / 2,
    2.0**24,
    3.4e38,
    1e-38,
    np.inf,
    np.nan,
]
SIZES = np.concatenate([EDGES, RNG.uniform(0, 2, 2000), 2 ** RNG.uniform(-40, 127, 2000)])
NUMBERS = np.concatenate([SIZES, -SIZES]).astype(np.float32)


def computed(name, *arrays):
    k, out = ir.Builder(), ir.Buffer("out", arrays[0].shape, "float32", "global")
    contents = {ir.Buffer("x", array.shape, "float32", "input"): array for array in arrays}
    for (i,) in k.parallel(out.size):
        k.store(out, i, FORMULAS[name](*(x[i] for x in contents)))
    with np.errstate(all="ignore"):
        expected = ir.OPERATIONS[name](*(array.astype(np.float64) for array in arrays)).astype(np.float32)
    return interpreter.run_kernels(k.finish(), contents, [out])[0], expected


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"pow", "rem"}))
def test_a_function_of_one_number_is_close_at_every_size(name):
    np.testing.assert_allclose(*computed(name, NUMBERS), rtol=2e-6 if name != "tan" else 2e-5, atol=1e-11)


def pairs():
    edges = np.array([*EDGES, *np.negative(EDGES)], np.float32)
    a, b = (x.ravel() for x in np.meshgrid(edges, edges))
    return np.concatenate([a, NUMBERS]), np.concatenate([b, RNG.permutation(NUMBERS)])


def test_a_remainder_is_exact():
    np.testing.assert_array_equal(*computed("rem", *pairs()))


def test_a_power_keeps_its_special_cases_and_a_whole_one_is_exact():
    np.testing.assert_allclose(*computed("pow", *pairs()), rtol=2e-5, atol=1e-37)
    a, b = (x.ravel().astype(np.float32) for x in np.mgrid[-9:10, 0:8])
    np.testing.assert_array_equal(*computed("pow", a, b))
