"""Element types."""

from enum import StrEnum
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import ModelError, suggest

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT = 128
"""Bytes. Every buffer starts at a multiple of this, which suits any vector."""


class DType(StrEnum):
    """An element type, equal to its NumPy name.

    The two half types only store: arithmetic on them is done in float32. `INDEX` is the loop IR's
    integer for addresses and loop counters, whose width a back end chooses.
    """

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INDEX = "index"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ModelError(f"unsupported dtype {value!r}. {suggest(str(value), cls)}")

    def __repr__(self) -> str:
        return repr(self.value)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        special: dict[str, type] = {"index": np.int64, "bfloat16": ml_dtypes.bfloat16}
        return np.dtype(special.get(self.value, self.value))

    @cached_property
    def size(self) -> int:
        """Bytes in memory."""
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.size == 2

    @cached_property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @cached_property
    def is_signed(self) -> bool:
        """Whether this is a signed integer."""
        return self.numpy.kind == "i"

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest value."""
        if self.is_integer:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return (-np.inf, np.inf) if self.is_float else (0, 1)

    @cached_property
    def accumulator(self) -> "DType":
        """The type in which products of this type are summed."""
        if self.size >= 4:
            return self
        return DType.FLOAT32 if self.is_float else DType.INT32


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` it takes to hold `count`."""
    return (count + size - 1) // size


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    """`nbytes`, rounded up to where the next buffer may start."""
    return ceil_div(nbytes, alignment) * alignment


def aligned_empty(nbytes: int, alignment: int = ALIGNMENT) -> Array:
    """Uninitialised bytes at an address that suits any vector."""
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]
