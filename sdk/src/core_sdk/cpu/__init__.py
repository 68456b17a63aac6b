"""Portable schedules for CPUs, sized by the machine's vectors, registers and caches."""

import core_compiler as cc

from .tile import Dot, Tile, dot_intrinsic
from .vectors import has_formula, vectors

__all__ = ["PASSES", "STRATEGIES", "Dot", "Tile", "dot_intrinsic"]

STRATEGIES = [
    cc.Strategy(cc.ANY_OP, "cpu", vectors, priority=-10, check=has_formula),
]
PASSES: list[cc.Pass] = []
