"""Casts, and what else the types that only store can go through."""

from collections.abc import Sequence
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
from .quantized import Quantized, dequantize, transpose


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
    """A constant matrix of narrow integers, with a scale and a zero point for each `size` along `axis`.

    The `codes`, `scales` and `zeros` have that axis last.
    """

    whole: Quantized
    codes: Narrow
    scales: Value
    zeros: Value
    size: int
    axis: int

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.whole.parts

    def plain(self, n: Call) -> Value:
        return self.whole.plain(n)

    def after(self, a: Value) -> Value:
        """The product that sums along `axis`."""
        bits, least = bits_of(self.codes.kind), self.codes.limits[0]
        codes, zeros = (
            t.cast(t.cast(x, DType.INT32) - least, DType.UINT8) for x in (self.codes.value, self.zeros)
        )
        return packed_matmul(a, packed(codes, bits), self.scales, zeros, bits=bits, block=self.size)


@Narrow.rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
@operator("DequantizeLinear")
def dequantize_any(n: Call, *inputs: Any, **attrs: Any) -> Quantized | Blocks:
    q, scale, zero = map(n.plain, exactly(3, inputs))
    whole, size, axis = (
        dequantize(n, q, scale, zero, **attrs),
        attrs.get("block_size"),
        attrs.get("axis", 1) % 2,
    )
    if not (
        size and q.rank == scale.rank == 2 and q.dtype.is_integer and q.dtype.size == 1 and q.is_constant
    ):
        return whole
    codes = Narrow(t.move(q, axis, 1), inputs[0].kind if isinstance(inputs[0], Narrow) else q.dtype.numpy)
    zeros = t.move(t.broadcast(zero, scale.shape), axis, 1) if zero else t.full((), 0, DType.INT8)
    return Blocks(whole, codes, t.move(scale, axis, 1), zeros, size, axis)


@Blocks.rule("Transpose")
def transpose_blocks(n: Call, x: Blocks, *, perm: Sequence[int] = (1, 0)) -> Any:
    return (
        replace(x, whole=transpose(n, x.whole), axis=1 - x.axis) if tuple(perm) == (1, 0) else NotImplemented
    )


@Blocks.rule("MatMul")
def matmul(n: Call, a: Value | Blocks, b: Value | Blocks) -> Any:
    return (
        t.cast(b.after(n.plain(a)), b.whole.dtype) if isinstance(b, Blocks) and not b.axis else NotImplemented
    )


@Blocks.rule("Gemm")
def gemm(
    n: Call, a: Any, b: Any, c: Any = None, *, alpha: float, beta: float, transa: int, transb: int
) -> Any:
    if not isinstance(b, Blocks) or b.axis != bool(transb):
        return NotImplemented
    y = b.after(t.move(n.plain(a), 0, int(bool(transa)))) * alpha
    return t.cast(y + t.widen(n.plain(c)) * beta if c and beta else y, b.whole.dtype)


@Narrow.rule("BitCast")
def bitcast(n: Call, x: Narrow, *, to: int) -> None:
    t.expect(False, f"the bits of {x.kind} cannot be reinterpreted")
