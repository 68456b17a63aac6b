"""How one language spells things. The printer decides what to say."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from core_compiler import DType, ir


class Parameter(NamedTuple):
    """A buffer, with the name that it has in the source."""

    name: str
    buffer: ir.Buffer


class Dialect(ABC):
    """A language of the C family. A subclass says at least how a kernel begins.

    The printer cuts a vector into pieces whose lanes are a power of two, `max_lanes` at most, so
    the methods meet no other widths. Half types are held as 16-bit integers, a bool as a byte, and
    a vector of bools as 32-bit masks. Compile the text without contracting `a * b + c`.
    """

    language: ClassVar[str]
    """The key into an intrinsic's `emit` and `declare`."""
    prelude = ""
    """The text at the top of each file."""
    types: ClassVar[Mapping[DType, str]] = {
        DType.INT8: "signed char",
        DType.INT16: "short",
        DType.INT32: "int",
        DType.INT64: "long long",
        DType.UINT8: "unsigned char",
        DType.UINT16: "unsigned short",
        DType.UINT32: "unsigned",
        DType.UINT64: "unsigned long long",
        DType.FLOAT32: "float",
        DType.FLOAT64: "double",
    }
    conversions: ClassVar[Mapping[tuple[DType, DType], str]] = {}
    """Functions from a scalar half type to float32, or back. Others are done with integers."""
    max_lanes = 1
    """The widest vector that has arithmetic."""
    access_bytes = 0
    """Where `max_lanes` is 1, the widest load or store. It is used where alignment is proved."""
    vector_functions = frozenset({"fma"})
    """Those for which `function` takes vectors. The rest are called for each lane."""
    approximated: frozenset[str] = frozenset()
    """The functions for which a float32 vector takes the polynomial of `vectormath`."""
    long_suffix = "LL"
    barrier = ""
    unroll = "#pragma unroll"

    @abstractmethod
    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        """A function around the indented `body`.

        The body reads `task`, and on a grid `thread`, as variables of the type `index`.
        """

    # Types and values

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.types[dtype] if lanes == 1 else self.vector_type(dtype, lanes)

    def vector_type(self, dtype: DType, lanes: int) -> str:
        return f"{dtype}x{lanes}"

    def declare_vector(self, dtype: DType, lanes: int) -> str:
        """What a file that uses this vector type must say first."""
        return ""

    def literal(self, value: float, dtype: DType) -> str:
        if not dtype.is_float:
            suffix = "u" * (not dtype.is_signed) + self.long_suffix * (dtype.size == 8)
            if dtype.size < 4:
                return f"(({self.type(dtype)}){value})"
            if value < 0 and value == dtype.limits[0]:
                return f"({value + 1}{suffix} - 1)"
            text = f"{value}{suffix}"
        elif math.isfinite(value):
            text = str(dtype.numpy.type(value)) + "f" * (dtype.size == 4)
        else:
            bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 | (value < 0) << 31
            text = self.reinterpret(f"{bits:#x}u", (DType.UINT32, 1), (DType.FLOAT32, 1))
            return text if dtype.size == 4 else self.convert(text, dtype, 1)
        return f"({text})" if text.startswith("-") else text

    def vector(self, elements: Sequence[str], dtype: DType) -> str:
        return f"(({self.type(dtype, len(elements))}){{{', '.join(elements)}}})"

    def element(self, vector: str, lane: int) -> str:
        return f"{vector}[{lane}]"

    # Operations

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        """The same numbers as `dtype`."""
        return f"(({self.type(dtype, lanes)}){value})"

    @abstractmethod
    def reinterpret(self, value: str, source: tuple[DType, int], result: tuple[DType, int]) -> str:
        """The same bits as another (dtype, lanes) of equal size."""

    def function(self, name: str, args: Sequence[str], dtype: DType, lanes: int) -> str:
        """One of `ir.MATH_FUNCTIONS`, or "pow", "fmod" or "fma"."""
        return f"{name}{'f' * (dtype.size == 4)}({', '.join(args)})"

    def blend(self, mask: str, then: str, otherwise: str, dtype: DType, lanes: int) -> str:
        """A choice for each lane of a vector. The mask's lanes are as wide as the values'."""
        return f"({mask} ? {then} : {otherwise})"

    # Memory

    def allocate(self, name: str, buffer: ir.Buffer, dtype: DType, offset: int) -> str:
        """Declares a buffer of `dtype`. A shared one may go at byte `offset` of the block's memory."""
        return f"{self.type(dtype)} {name}[{max(buffer.size, 1)}] __attribute__((aligned(128)));"

    def load(self, pointer: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool) -> str:
        """Reads a vector. It is `aligned` if its address is a multiple of its size."""
        return f"(*(const {self.type(dtype, lanes)} *){pointer})"

    def store(
        self, pointer: str, value: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool
    ) -> str:
        return f"*({self.type(dtype, lanes)} *){pointer} = {value};"

    def prefetch(self, pointer: str, level: int) -> str:
        return ""

    def pointer(self, parameter: Parameter) -> str:
        """The type of a kernel's parameter, up to and including its `*`."""
        buffer = parameter.buffer
        return f"{'const ' * buffer.readonly}{self.type(stored(buffer.dtype))} *"


def stored(dtype: DType) -> DType:
    """The type that holds an element in memory."""
    if dtype.is_half:
        return DType.UINT16
    return {DType.BOOL: DType.UINT8, DType.INDEX: DType.INT64}.get(dtype, dtype)


def integer(size: int, *, signed: bool) -> DType:
    return DType(f"{'' if signed else 'u'}int{8 * size}")
