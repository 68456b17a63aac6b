"""Index simplification must agree with Python's own integers."""

import itertools
import operator

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import ir


def random_formula(rng, depth):
    """A function of three indices that works on ints and on expressions alike."""
    if depth == 0:
        axis = rng.integers(3)
        return lambda *i: i[axis]
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.integers(depth))
    c, d = (int(rng.choice([1, 2, 3, 4, 6, 8, 12, 16])) for _ in range(2))
    offset = int(rng.integers(-20, 20))
    return [
        lambda *i: a(*i) * c + b(*i),
        lambda *i: a(*i) - b(*i) * c + offset,
        lambda *i: a(*i) // c,
        lambda *i: a(*i) % c,
        lambda *i: (x := a(*i)) // c % d * c + x % c,
        lambda *i: (x := a(*i)) // c * c * d + x % c * d + b(*i),
    ][rng.integers(6)]


@pytest.mark.parametrize("seed", range(10))
def test_random_formulas_keep_their_values_and_ranges(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        formula, shape = random_formula(rng, 4), tuple(map(int, rng.integers(2, 9, 3)))
        expected = np.reshape([formula(*i) for i in itertools.product(*map(range, shape))], shape)
        tensor = cc.Compute(shape, formula)
        np.testing.assert_array_equal(cc.Evaluator({}).compute(tensor), expected)
        assert tensor.formula[1].lo <= expected.min() <= expected.max() <= tensor.formula[1].hi
        compare = rng.choice([operator.lt, operator.le, operator.gt, operator.ge])
        test = cc.Compute(shape, lambda *i: compare(formula(*i), i[0] + 3))
        np.testing.assert_array_equal(
            cc.Evaluator({}).compute(test), compare(expected, np.indices(shape)[0] + 3)
        )


def test_a_reshape_and_its_inverse_cancel():
    (tile,) = ir.counters([500])
    position = tile * 6 + 5
    assert ir.ravel(ir.unravel(position, (3, 7, 11, 13)), (3, 7, 11, 13)) is position


def test_a_vector_stays_contiguous_through_a_reshape():
    (vector,) = ir.counters([40])
    row, column = ir.unravel(vector * 16 + ir.lane(16), (10, 64))
    assert row.lanes == 1
    assert ir.lane_stride(column) == (vector % 4 * 16, 1)


def test_python_cannot_branch_on_an_expression():
    (i,) = ir.counters([4])
    with pytest.raises(cc.ScheduleError, match=r"k\.when"):
        bool(i < 2)
