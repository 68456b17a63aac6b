"""A NaN or an infinity reaches only the outputs that read it."""

import random

import numpy as np
import pytest
from frontend.models import check, real


@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_convolution(rank):
    rng, nodes, constants = random.Random(rank), [], {"b": real(4)}
    for n in range(8):
        strides, dilations, pads = (rng.choices(x, k=rank) for x in ([2, 2, 3, 4], [1, 1, 2, 3], [0, 1, 2]))
        constants[f"w{n}"] = real(3, 4, *rng.choices([1, 3, 3, 5], k=rank))
        nodes.append(
            f"y{n} = ConvTranspose<strides={strides}, dilations={dilations}, pads={pads * 2}>(x, w{n}, b)"
        )
    x = real(2, 3, *[7] * rank)
    x[(0, 1, *[3] * rank)], x[(1, 0, *[2] * rank)] = np.nan, np.inf
    check(" ".join(nodes), {"x": x}, " ".join(f"y{n}" for n in range(8)), **constants)
