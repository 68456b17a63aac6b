"""Operands for a schedule that knows only bounds: past a free size, they hold what changes no result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from .. import ir
from ..errors import ModelError
from ..graph import ops
from ..graph.compute import Compute, Reduction
from ..graph.values import Value
from ..ir import Expr, Tensor
from ..sizes import FreeSizeError, bounds, is_free


def masked_operands(anchor: Value, whole: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """If no mask can make the op at its bounds right, reading one of them raises `FreeSizeError`."""
    with suppress(ModelError):
        if anchor.op.define(*whole, **attrs).shape == bounds(anchor.shape):
            if (operands := _masked(anchor, whole)) is not None:
                return tuple(operands)

    def refuse(*_: Expr) -> NoReturn:
        raise FreeSizeError(next(anchor.free), anchor.op.name)

    sealed = [Compute(x.shape, refuse) for x in whole]
    for tensor, x in zip(sealed, whole, strict=True):
        tensor.dtype = x.dtype
    return tuple(sealed)


def _masked(anchor: Value, whole: Sequence[Tensor]) -> Sequence[Tensor] | None:
    op, attrs, first = anchor.op, anchor.attrs, anchor.inputs[0]

    def filled(number: int, axes: Sequence[int], fill: Any) -> Tensor:
        x, sizes = whole[number], [anchor.inputs[number].shape[axis] for axis in axes]
        if not is_free(*sizes):
            return x
        return Compute(x.shape, lambda *i: ir.guard(ir.inside([i[a] for a in axes], sizes), x[i], fill))

    def neutral(kind: Any) -> Expr:
        return Reduction(kind, ()).identity(first.dtype)

    if op is ops.matmul:
        return filled(0, [-1], 0), filled(1, [-2], 0)
    if op.define is ops.conv.define and not is_free(first.shape[-1], *anchor.inputs[1].shape):
        return filled(0, range(1, first.rank - 1), attrs["fill"]), whole[1]
    if op is ops.pool:
        return [filled(0, range(1, first.rank - 1), neutral(attrs["kind"]))]
    if op is ops.reduce:
        return [filled(0, attrs["axes"], neutral(attrs["kind"]))]
    if op is ops.softmax or (op is ops.arg_reduce and not attrs["last"]):
        return [filled(0, [attrs["axis"]], neutral(attrs.get("kind", "max")))]
    if op is ops.attention:
        operands = filled(0, [-1], 0), filled(1, [-2, -1], 0), filled(2, [-2], 0)
        keys = anchor.inputs[1].shape[-2]
        return (*operands, _ending(keys, anchor, *whole[3:])) if is_free(keys) else (*operands, *whole[3:])
    # What lies past a size is carried along with the rest, and reaches nothing that counts.
    by_line = op in (ops.scan, ops.argsort, ops.suppress)
    if op is ops.scatter:
        by_line = not is_free(*(x.shape[1] for x in anchor.inputs))
    return whole if by_line or not anchor.reads_sizes else None


def _ending(keys: int, attention: Value, bias: Tensor | None = None) -> Tensor:
    """Attention's bias, or none, with minus infinity for the keys that are past their size."""
    dtype = bias.dtype if bias else attention.dtype

    def element(*i: Expr) -> Expr:
        given = bias[ops.broadcast_index(i, bias.shape)] if bias else ir.const(0, dtype)
        return ir.guard(i[-1] < keys, given, dtype.limits[0])

    return Compute((*(bias.shape[:-1] if bias else ()), *bounds([keys])), element)
