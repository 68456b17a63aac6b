"""The table of lowerings: how each ATen operator is written with the primitive ops.

A lowering takes the call's `Site`, then every argument of the operator's schema, with the defaults
filled in. So none can be dropped unseen. Those that only choose the result's type or layout are
left out: the result is cast to the traced type, and gains or loses axes of size 1 to fit it.
Of several results, one that is seldom read may be a function that makes it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_L = TypeVar("_L", bound=Callable[..., Any])


class Lowering(NamedTuple):
    lower: Callable[..., Any]
    wide: bool
    lifted: bool


OPERATORS: dict[str, Lowering] = {}


def operator(*names: str, wide: bool = False, lifted: bool = False) -> Callable[[_L], _L]:
    """Registers a lowering for one overload ("max.dim"), or for all that have none of their own ("max").

    `wide` gives it half types as float32, and `lifted` gives it tensors of no axes with one.
    """

    def register(lower: _L) -> _L:
        full = (name if name.startswith("prims.") else f"aten.{name}" for name in names)
        OPERATORS.update(dict.fromkeys(full, Lowering(lower, wide, lifted)))
        return lower

    return register


def lowering_of(op: object) -> Lowering | None:
    if not isinstance(op, str):
        return None
    return OPERATORS.get(op) or OPERATORS.get(op.rpartition(".")[0])
