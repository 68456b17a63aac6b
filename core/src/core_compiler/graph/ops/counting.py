"""Ops that make tensors of sizes and positions, and those that take free sizes in and out of a program.

Inside a program a tensor has the strides of its bounds. Its caller's arrays are dense.
"""

import math

from ... import ir
from ...dtypes import DType, Shape, ceil_div
from ...ir import Buffer, Builder, Expr, Tensor
from ...sizes import bounds, is_free
from ..compute import Compute, Procedure
from ..values import Op, Role
from .base import primitive, require

_LANES = 16


@primitive(Role.GATHER)
def arange(start: Tensor, *, count: int) -> Compute:
    """`count` integers, upwards from a scalar."""
    require(start.dtype.is_integer and not start.shape, "it starts from one integer")
    return Compute((count,), lambda i: i.cast(start.dtype) + start[()])


@primitive(Role.GATHER)
def measure(zero: Tensor, *, sizes: Shape, shape: Shape) -> Compute:
    """The `sizes`, as the elements of a small tensor with the type of the scalar `zero`."""
    require(len(sizes) == math.prod(shape), "each element needs a size")

    def element(*index: Expr) -> Expr:
        found = ir.as_expr(sizes[0], zero.dtype)
        for place, size in enumerate(sizes[1:], 1):
            found = ir.where(ir.ravel(index, shape).eq(place), ir.as_expr(size, zero.dtype), found)
        return found

    return Compute(shape, element)


def _spread(dense: Tensor, *, shape: Shape) -> Compute:
    return Compute(shape, lambda *i: ir.guard(ir.inside(i, shape), dense[ir.ravel(i, shape)]))


def _compact(x: Tensor) -> Procedure:
    split = max(axis for axis, size in enumerate(x.shape) if is_free(size))
    outer, inner = x.shape[:split], x.shape[split:]
    length, room = math.prod(inner), math.prod(bounds(inner))

    def build(k: Builder, out: Buffer) -> None:
        for *index, number in k.parallel(*outer, ceil_div(length, _LANES)):
            for start, lanes in k.tile(number, room, _LANES):
                at = start + ir.lane(lanes)
                counts, element = at < length, x[(*index, *ir.unravel(at, bounds(inner)))]
                row = ir.ravel(index, outer) * length if outer else 0
                k.store_flat(out, at + row, ir.masked(counts, element), counts)

    return Procedure((math.prod(bounds(x.shape)),), DType(x.dtype), build, lambda array: array.ravel())


spread = Op("spread", _spread, Role.GATHER)
"""The tensor of a `shape` whose elements are the first of a vector's. The rest are never read."""

compact = Op("compact", _compact, Role.OPAQUE)
"""A vector that starts with the elements of a tensor. The rest are never written."""
