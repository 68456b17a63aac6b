"""Ops whose meaning lies in memory that they share: the parts of loops, and updates in place.

Only the core makes them, and only for a target that runs them. To passes they are opaque.

A loop carries each value in a slot. `enter` fills the slot, `carried` is what it holds during a turn,
`advance` refills it at the end of one, and `leave` is what it holds afterwards. Whatever depends on a
`carried` is the loop's body, so the graph stays flat, and what does not change is computed once.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from ... import ir
from ...dtypes import DType, Shape
from ...errors import ModelError
from ...ir import Buffer, Builder, Tensor
from ...sizes import bound, bounds, greatest, is_free
from ..compute import Compute, Procedure
from ..values import Definition, Op, Role
from .base import moved, replaced
from .movement import first_row

_LANES = 16


def _op(*, in_place: bool) -> Callable[[Definition], Op]:
    return lambda define: Op(define.__name__, define, Role.OPAQUE, folds=False, in_place=in_place)


def _no_meaning(*_: Any) -> NoReturn:
    raise ModelError("a loop, or an update in place, cannot be evaluated apart from its plan")


def _no_work(shape: Shape, dtype: DType) -> Procedure:
    return Procedure(shape, dtype, _no_meaning, _no_meaning)


@_op(in_place=False)
def enter(first: Tensor, *_after: Tensor, slot: str, shape: Shape) -> Compute:
    """It comes `_after` its loop's sizes, and anew in each turn of any loop around that."""
    return moved(first, shape, lambda *i: i)


@_op(in_place=False)
def reserve(_after: Tensor, *, slot: str, shape: Shape, dtype: DType) -> Procedure:
    """A slot that holds anything."""
    return _no_work(shape, dtype)


@_op(in_place=True)
def carried(slot: Tensor, *_flag: Tensor, loop: int, size: int = 0) -> Procedure:
    """If the slot holds a free size, `size` is that."""
    return _no_work(slot.shape, slot.dtype)


@_op(in_place=True)
def advance(slot: Tensor, following: Tensor) -> Compute:
    return moved(following, slot.shape, lambda *i: i)


@_op(in_place=True)
def turn(flag: Tensor, *_slots: Tensor, loop: int, endless: bool) -> Procedure:
    """The whole loop, which goes round for as long as the bool in its first slot is true."""
    return _no_work(flag.shape, flag.dtype)


@_op(in_place=True)
def leave(slot: Tensor, _turn: Tensor, *, shape: Shape) -> Procedure:
    return _no_work(shape, slot.dtype)


IDLE = (reserve, carried, turn, leave)
"""The ops that need no kernel."""


@_op(in_place=True)
def overwrite(
    x: Tensor, rows: Tensor, starts: Tensor, *, axis: int, zeros_from: int | None = None
) -> Procedure:
    """`update`, which writes only the new rows; and zeros in any others from `zeros_from` on."""
    room, count = x.shape[axis], rows.shape[axis]
    blanks = 0 if zeros_from is None else greatest(room - zeros_from, 0)
    # The axes after the last free one are walked as one, in vectors.
    split = max((a for a, n in enumerate(rows.shape) if a == axis or is_free(n, x.shape[a]))) + 1
    outer = [min(pair, key=bound) for pair in zip(rows.shape[:split], x.shape, strict=False)]
    inner = rows.shape[split:]

    def build(k: Builder, out: Buffer) -> None:
        for index in k.parallel(*replaced(outer, [axis], [greatest(count, blanks)])):  # type: ignore[arg-type]
            row, first = index[axis], k.let(first_row(starts, index[:axis], room - count))

            def write(place: ir.Expr, value: Callable[[ir.Index], ir.Operand]) -> None:
                place = k.assume(place, 0, bounds(x.shape)[axis] - 1)
                for vector in k.vectors(math.prod(inner), _LANES):
                    rest = ir.unravel(vector, inner)
                    k.store(out, (*replaced(index, [axis], [place]), *rest), value(rest))

            with k.when(row < count):
                source = replaced(index, [axis], [k.assume(row, 0, bound(count) - 1)])
                write(first + row, lambda rest: rows[(*source, *rest)])
            if zeros_from is not None:
                with k.when((row < blanks) & ~ir.inside([row + zeros_from - first], [count])):
                    write(row + zeros_from, lambda _: 0)

    return Procedure(x.shape, x.dtype, build, _no_meaning)
