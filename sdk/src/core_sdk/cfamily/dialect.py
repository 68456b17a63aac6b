"""How one language spells things. The printer decides what to say."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from core_compiler import DType, ScheduleError, ir


class Parameter(NamedTuple):
    """A buffer, with the name that it has in the source."""

    name: str
    buffer: ir.Buffer


class Dialect(ABC):
    """A language with braces. Its defaults are C's, and a subclass says at least how a kernel begins.

    The printer cuts a vector into pieces whose lanes are a power of two, `max_lanes` at most, so
    the methods meet no other widths. Unless it `has` them, half types are held as 16-bit integers
    and a bool as an int. A bool in memory is a byte, and a vector of bools is 32-bit masks. Compile
    the text without contracting `a * b + c`.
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
    """The name of each scalar type."""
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
    missing_functions: frozenset[str] = frozenset()
    """Those of `FORMULAS` that the language lacks or computes badly. The formula stands in for float32."""
    compares_nan = True
    """If not, each comparison also tests its operands' bits, so that no compiler can assume NaN away."""
    signed_remainder = True
    """Whether `%` takes negative integers. Vulkan's does not, so the printer divides and subtracts."""
    pointers = True
    """Without them, buffers are declared by `array`, and only `read` and `write` reach memory."""
    long_suffix = "LL"
    """Ends a literal of 64 bits."""
    barrier = ""
    """The statement for `ir.Barrier`."""
    shared_barrier = ""
    """A cheaper barrier, which orders only shared memory."""
    unroll = "#pragma unroll"
    """The line before a loop that asks to be unrolled. If it is empty, the printer unrolls."""

    @abstractmethod
    def kernel(
        self, kernel: ir.Kernel, parameters: Sequence[Parameter], index: str, body: Sequence[str]
    ) -> list[str]:
        """A function around the indented `body`.

        The body reads `task`, and on a grid `thread`, as variables of the type `index`.
        """

    # Statements

    def variable(self, name: str, spelling: str, value: str, const: bool) -> str:
        """Declares a variable of the type `spelling`. Its first `value` may be empty."""
        return f"{'const ' * const}{spelling} {name}{f' = {value}' * bool(value)};"

    def loop(self, name: str, spelling: str, start: str, stop: str) -> str:
        """What stands before a loop's brace."""
        return f"for ({self.variable(name, spelling, start, False)} {name} < {stop}; {name}++)"

    def branch(self, condition: str) -> str:
        """What stands before a branch's brace."""
        return f"if ({condition})"

    # Types and values

    def has(self, dtype: DType) -> bool:
        """Whether a bool or a half type is itself, as it can be only where all arithmetic is scalar."""
        return dtype in self.types and self.max_lanes == 1

    def stored(self, dtype: DType) -> DType:
        """The type that holds an element in memory."""
        if dtype.is_half and not self.has(dtype):
            return DType.UINT16
        return {DType.BOOL: DType.UINT8, DType.INDEX: DType.INT64}.get(dtype, dtype)

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype not in self.types:
            raise ScheduleError(f"{self.language} has no {dtype}; list it in the machine's missing_dtypes")
        return self.types[dtype] if lanes == 1 else self.vector_type(dtype, lanes)

    def vector_type(self, dtype: DType, lanes: int) -> str:
        """The name of a vector type, which `declare_vector` may define."""
        return f"{dtype}x{lanes}"

    def declare_vector(self, dtype: DType, lanes: int) -> str:
        """What a file that uses this vector type must say first."""
        return ""

    def literal(self, value: float, dtype: DType) -> str:
        """A scalar, infinities and NaN included."""
        if dtype is DType.BOOL:
            return "true" if value else "false"
        if dtype.is_half:
            return self.convert(self.literal(value, DType.FLOAT32), dtype, 1)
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
        """A vector of these scalars."""
        return f"(({self.type(dtype, len(elements))}){{{', '.join(elements)}}})"

    def element(self, vector: str, lane: int) -> str:
        """One lane of a vector."""
        return f"{vector}[{lane}]"

    # Operations

    def infix(self, symbol: str, a: str, b: str, dtype: DType) -> str:
        """One of C's arithmetic, bitwise or comparison operators, on operands of `dtype`."""
        return f"({a} {symbol} {b})"

    def select(self, condition: str, then: str, otherwise: str) -> str:
        """A choice by one bool. With `pointers`, it must skip the operand that it does not choose."""
        return f"({condition} ? {then} : {otherwise})"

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

    def array(self, parameter: Parameter, number: int, element: str, count: int, written: bool, /) -> str:
        """Without `pointers`: declares parameter `number`, or a shared buffer, before the kernel.

        Its elements are vectors if it is read as such, and never written in smaller pieces.
        """
        raise NotImplementedError

    def read(self, name: str, buffer: ir.Buffer, offset: str) -> str:
        """One element."""
        return f"{name}[{offset}]"

    def write(self, name: str, buffer: ir.Buffer, offset: str, value: str) -> str:
        """The statement that writes one element."""
        return f"{name}[{offset}] = {value};"

    def address(self, name: str, offset: str) -> str:
        """A pointer, for an intrinsic or for the methods below."""
        return f"({name} + {offset})"

    def load(self, pointer: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool) -> str:
        """Reads a vector. It is `aligned` if its address is a multiple of its size."""
        return f"(*(const {self.type(dtype, lanes)} *){pointer})"

    def store(
        self, pointer: str, value: str, buffer: ir.Buffer, dtype: DType, lanes: int, aligned: bool
    ) -> str:
        """The statement that writes a vector, as `load` reads one."""
        return f"*({self.type(dtype, lanes)} *){pointer} = {value};"

    def prefetch(self, pointer: str, level: int) -> str:
        """The statement for `ir.Prefetch`, or nothing."""
        return ""

    def pointer(self, parameter: Parameter) -> str:
        """The type of a kernel's parameter, up to and including its `*`."""
        buffer = parameter.buffer
        return f"{'const ' * buffer.readonly}{self.type(self.stored(buffer.dtype))} *"


def integer(size: int, *, signed: bool) -> DType:
    return DType(f"{'' if signed else 'u'}int{8 * size}")
