"""A stand-in for the hardware. It runs the encoded commands, and knows nothing of the compiler."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from .plugin import MACHINE

_BANK = 1 << 40
"""Each allocation has a range of addresses to itself, so that a stray access is an error."""


class Simulator:
    def __init__(self) -> None:
        self.scratchpads = {name: bytearray(size) for name, size in MACHINE.scratchpads.items()}
        self.banks: dict[int, bytearray] = {}
        self.numbers = itertools.count(1)

    def allocate(self, nbytes: int) -> int:
        number = next(self.numbers)
        self.banks[number] = bytearray(nbytes)
        return number * _BANK

    def free(self, address: int) -> None:
        del self.banks[address // _BANK]

    def memory(self, address: int) -> memoryview:
        return memoryview(self.banks[address // _BANK])[address % _BANK :]

    def run(self, code: bytes, arguments: Sequence[int]) -> None:
        def view(where: str | int, at: int, dtype: str, shape: list[int], strides: list[int]) -> Any:
            memory = self.scratchpads[where] if isinstance(where, str) else self.memory(arguments[where])
            return np.ndarray(shape, dtype, memory, at, [n * np.dtype(dtype).itemsize for n in strides])

        for name, operands, settings in json.loads(code):
            getattr(self, name)(*(view(*operand) for operand in operands), **settings)

    def copy(self, to: Any, source: Any) -> None:
        to[...] = source

    def fill(self, to: Any, value: int) -> None:
        to[...] = value

    def multiply(self, sums: Any, left: Any, right: Any) -> None:
        """Repeats over rows, columns and filters, and sums over the window and the channels."""
        left, right = left[:, :, 0].astype(np.float64), right[0, 0].astype(np.float64)
        products = np.einsum("yxijcmk,fijcnk->yxfmn", left, right, optimize=True)
        sums[:, :, :, 0, 0, 0] += products.astype(np.int64).astype(np.int32)

    def requantise(self, to: Any, sums: Any, bias: Any, scale: Any, zero: int, low: int, high: int) -> None:
        to[...] = np.clip(np.rint((sums + bias).astype(np.float32) * scale) + zero, low, high)
