"""The algebra of free sizes, against Python's integers."""

import operator
import random

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import sizes

A, B = cc.Size.free("a", 40), cc.Size.free("b", 9, least=1)
STEPS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul)),
    (cc.least, min),
    (cc.greatest, max),
]


def formula(rng, depth):
    """A size, and the same as a function of a and b."""
    if not depth:
        n = rng.randint(-5, 9)
        return rng.choice([(A, lambda a, b: a), (B, lambda a, b: b), (n, lambda a, b: n)])
    x, f = formula(rng, depth - 1)
    if rng.random() < 0.4:
        divide, c = rng.choice([operator.floordiv, operator.mod]), rng.choice([1, 2, 2, 3, 4, 6, -2])
        return divide(x, c), lambda a, b: divide(f(a, b), c)
    (y, g), (ours, theirs) = formula(rng, rng.randrange(depth)), rng.choice(STEPS)
    return ours(x, y), lambda a, b: theirs(f(a, b), g(a, b))


def test_formulas_their_ranges_and_their_comparisons_are_right():
    rng = random.Random(0)
    for _ in range(400):
        (x, f), (y, g) = formula(rng, 4), formula(rng, 2)
        (lo, hi), ordered = sizes.span(x), x <= y
        for a, b in [(0, 1), (40, 9), *((rng.randint(0, 40), rng.randint(1, 9)) for _ in range(6))]:
            assert lo <= sizes.resolve(x, {"a": a, "b": b}) == f(a, b) <= hi
            assert ordered is not (f(a, b) > g(a, b))


def test_equal_sizes_are_spelt_alike():
    assert ((A + 2 - 3) // 2 + 1 + 2 - 3) // 2 + 1 == (A + 3) // 4
    assert (A - 2) * (B + 3) * 12 // (A - 2) == 12 * B + 36
    assert A * B * 384 // (B * 12) == 32 * A
    assert cc.least(A, 512) == A and cc.least(cc.greatest(A - 1, 0), A) == cc.greatest(A - 1, 0)
    assert ((A + 1) // 2 <= A) is True and 2 * A % 2 == 0
    assert str((A + 1) // 2 * B - A) == "((a + 1) // 2) * b - a"


@pytest.mark.parametrize(
    "use", [int, float, range, np.zeros, np.arange, np.array, lambda n: max(n, 1), lambda n: 1 / n]
)
def test_what_needs_a_value_is_found_out(use):
    with pytest.raises(cc.FreeSizeError, match="free size `"):
        use(A)
