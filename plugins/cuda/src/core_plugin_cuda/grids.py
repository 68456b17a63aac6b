"""How many of a kernel's blocks have work at a run's sizes: a formula that the host can evaluate.

A kernel is right with all its blocks. But those without work take time to start, and a kernel for
another tier need not start at all. Counts are rounded up, so that many sizes share one graph.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import core_compiler as cc
from core_compiler import ir
from core_sdk.gpu.launches import power_of_two

from .overlap import guarded

Grids: TypeAlias = frozenset[tuple[str, int]]
"""For some kernels, a count of blocks that holds all those with work."""
ALL: Grids = frozenset()

_FEWEST = 128
"""So many blocks start at once, and are whole clusters."""
_OPERATIONS: dict[str, Any] = {
    "add": sum,
    "mul": math.prod,
    "min": min,
    "max": max,
    "div": lambda pair: pair[0] // pair[1],
    "rem": lambda pair: pair[0] % pair[1],
}


def formula(kernel: ir.Kernel, given: Sequence[cc.Size]) -> Any:
    """A number, `["size", n]` for the nth of the `given`, or an operation and its operands; or None."""

    def spelt(x: ir.Expr) -> Any:
        match x:
            case ir.Const():
                return int(x.value)
            case ir.Free() if x.size in given:
                return ["size", given.index(x.size)]
            case ir.Affine():
                return [
                    "add",
                    x.offset,
                    *(["mul", f, spelt(a)] for a, f in zip(x.args, x.factors, strict=True)),
                ]
            case ir.Apply() if x.op in _OPERATIONS:
                return [x.op, *map(spelt, x.args)]
        raise LookupError

    match guarded(kernel)[1]:
        case ir.Apply(op="lt", args=(left, right)):
            with suppress(LookupError):
                return spelt(right - left + (kernel.task if kernel.tasks > 1 else 0))
    return None


def _value(formula: Any, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    op, *operands = formula
    return sizes[operands[0]] if op == "size" else int(_OPERATIONS[op]([_value(x, sizes) for x in operands]))


def enough(formulas: Mapping[str, Any], sizes: Sequence[int]) -> Grids:
    counts = ((name, _value(formula, sizes)) for name, formula in formulas.items())
    return frozenset((name, max(power_of_two(n), _FEWEST) if n > 0 else 0) for name, n in counts)
