"""Reads a .params file: a list of arrays, then a list of their names."""

import math
import struct
from typing import Any

import numpy as np

import core_compiler as cc

_LIST, _V1, _V2, _V3 = 0x112, 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = dict(enumerate(("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")))


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        start, self.position = self.position, self.position + struct.calcsize(f"<{layout}")
        return struct.unpack_from(f"<{layout}", self.data, start)

    def array(self) -> cc.Array:
        (version,) = self.take("I")
        if version in (_V2, _V3) and self.take("i") != (0,):
            raise ValueError("an array is sparse")
        # The oldest files have no version, and start with the rank.
        shape = self.take(f"{self.take('I')[0]}q" if version in (_V1, _V2, _V3) else f"{version}I")
        _, _, code = self.take("iii")  # after the device that it was on
        if min(shape, default=0) < 0:
            raise ValueError(f"an array has shape {shape}")
        array = np.frombuffer(self.data, _DTYPES[code], math.prod(shape), self.position)
        self.position += array.nbytes
        return array.reshape(shape)


def read_parameters(data: bytes) -> dict[str, cc.Array]:
    reader = _Reader(data)
    magic, _, count = reader.take("QQQ")
    if magic != _LIST:
        raise ValueError("it does not start as a .params file does")
    arrays = [reader.array() for _ in range(count)]
    names = [reader.take(f"{reader.take('Q')[0]}s")[0].decode() for _ in range(*reader.take("Q"))]
    return {name.removeprefix("arg:").removeprefix("aux:"): x for name, x in zip(names, arrays, strict=True)}
