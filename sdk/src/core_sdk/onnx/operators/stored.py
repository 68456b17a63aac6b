"""Casts, and what else the types that only store can go through."""

from dataclasses import dataclass, replace
from typing import Any

from core_compiler import DType, Value

from ...algebra.packed import packed_matmul
from .. import tensors as t
from ..narrow import Narrow, bits_of, narrowed, packed
from ..protos import NARROW
from ..scope import Call
from ..table import OPERATORS, Deferred, exactly, operator
from .elementwise import FORMULAS
from .quantized import Quantized, dequantize


@operator("Cast")
def cast(n: Call, x: Value, *, to: int, **rounding: Any) -> Value | Narrow:
    return narrowed(x, NARROW[to], **rounding) if to in NARROW else FORMULAS["Cast"](x, to)


@Narrow.rule("CastLike")
@operator("CastLike")
def cast_like(n: Call, x: Value | Narrow, like: Value | Narrow, **rounding: Any) -> Value | Narrow:
    if isinstance(like, Narrow):
        return narrowed(n.plain(x), like.kind, **rounding)
    return FORMULAS["CastLike"](n.plain(x), like)


@operator("core.Stored")
def stored(n: Call, x: Value, *, to: int) -> Narrow:
    """The parser puts this after each constant of such a type."""
    return Narrow(x, NARROW[to])


@Narrow.rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad")
def rearrange(n: Call, x: Narrow, *others: Any, **attrs: Any) -> Narrow:
    return replace(x, value=OPERATORS[n.op](n, x.value, *map(n.plain, others), **attrs))


@dataclass(frozen=True)
class Blocks(Deferred):
    """A constant matrix of narrow integers, with a scale and a zero point for each `size` of its rows."""

    whole: Quantized
    codes: Narrow
    scales: Value
    zeros: Value | None
    size: int

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.whole.parts

    def plain(self, n: Call) -> Value:
        return self.whole.plain(n)


@Narrow.rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_narrow(n: Call, *inputs: Any, **attrs: Any) -> Quantized | Blocks:
    q, scale, zero = map(n.plain, exactly(3, inputs))
    whole, size = dequantize(n, q, scale, zero, **attrs), attrs.get("block_size")
    rows = q.rank == scale.rank == 2 and attrs.get("axis", 1) % 2 == 0
    if size and rows and isinstance(inputs[0], Narrow) and q.dtype.is_integer and q.is_constant:
        return Blocks(whole, inputs[0], scale, zero, size)
    return whole


@Blocks.rule("MatMul")
def matmul(n: Call, a: Value | Blocks, b: Value | Blocks) -> Any:
    if not isinstance(b, Blocks):
        return NotImplemented
    a, bits, least = n.plain(a), bits_of(b.codes.kind), b.codes.limits[0]
    zeros = t.move(b.zeros, 0, 1) if b.zeros else t.full((), 0, DType.INT8)
    codes, scales = packed(t.move(b.codes.value, 0, 1) - least, bits), t.move(b.scales, 0, 1)
    return t.cast(packed_matmul(a, codes, scales, zeros - least, bits=bits, block=b.size), a.dtype)


@Narrow.rule("BitCast")
def bitcast(n: Call, x: Narrow, *, to: int) -> None:
    t.expect(False, f"the bits of {x.kind} cannot be reinterpreted")
