"""The seed of a model that draws random numbers: an input that a run need not be given."""

import os
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from ..dtypes import DType

SEED = "random_seed"


def is_seed(x: Any) -> bool:
    """Of a `TensorSpec` or a `Parameter`."""
    return (x.name, x.dtype, x.shape) == (SEED, DType.UINT64, ())


class Seeds:
    """The high half of each is drawn by chance. The low half counts runs, for what must be repeatable."""

    def __init__(self) -> None:
        self._runs = count()

    def complete(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(inputs, Mapping) or SEED in inputs:
            return inputs
        seed = int.from_bytes(os.urandom(4)) << 32 | next(self._runs) % 2**32
        return {**inputs, SEED: np.array(seed, np.uint64)}
