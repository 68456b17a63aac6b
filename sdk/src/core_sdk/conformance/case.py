"""A case: a small graph with seeded data, and the result that its definitions give."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import core_compiler as cc
from core_compiler import Array, DType, Shape

from ..checking.agreement import mismatch, tolerance

_Range = tuple[float, float] | None


class Draw:
    """Makes a case's operands. Floats are uniform in ±1, and integers over their whole type."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.graph = cc.Graph()
        self.inputs: dict[str, Array] = {}

    def array(self, shape: Shape, dtype: str, within: _Range = None) -> Array:
        kind = DType(dtype)
        if kind.is_float:
            low, high = within or (-1, 1)
            return self.rng.uniform(low, high, shape).astype(kind.numpy)
        low, high = within or kind.limits
        low, high = int(max(low, kind.limits[0])), int(min(high, kind.limits[1]))
        return np.asarray(self.rng.integers(low, high, shape, kind.numpy, endpoint=True))

    def given(self, array: Array) -> cc.Value:
        """An input with these elements."""
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        return self.graph.input(name, array.shape, array.dtype.name)

    def input(self, shape: Shape, dtype: str = "float32", within: _Range = None) -> cc.Value:
        return self.given(self.array(shape, dtype, within))

    def constant(self, shape: Shape, dtype: str = "float32", within: _Range = None) -> cc.Value:
        return cc.constant(self.array(shape, dtype, within))

    def weights(self, shape: Shape, dtype: str = "float32") -> cc.Value:
        """A constant [..., outputs], scaled so that a layer keeps the size of its input."""
        bound = math.sqrt(3 / math.prod(shape[:-1]))
        return self.constant(shape, dtype, (-bound, bound))


@dataclass(frozen=True)
class Case:
    """`build(draw)` gives the value to check.

    A `thorough` case is left out of the default run. An `exhaustive` one runs under every
    configuration of every schedule that accepts it, where others run under a sample. A `cramped`
    one is compiled as if the machine had tiny caches and few cores, so that it is treated as a
    large one would be. A `requantised` one ends by rounding to 8 bits, which may be a step out on
    a machine with the feature "fixed-point-requantisation".
    """

    name: str
    build: Callable[[Draw], cc.Value]
    thorough: bool = False
    exhaustive: bool = False
    cramped: bool = False
    requantised: bool = False
    applies: Callable[[cc.Machine], bool] = lambda _: True


class Sample:
    """A case, with the data for one seed."""

    def __init__(self, case: Case, seed: int) -> None:
        draw = Draw(np.random.default_rng([seed, zlib.crc32(case.name.encode())]))
        draw.graph.output("y", case.build(draw))
        self.case, self.graph, self.inputs = case, draw.graph, draw.inputs
        self.dtypes = {value.dtype for value in self.graph.values()}

    @cached_property
    def expected(self) -> Array:
        return self.graph.evaluate(self.inputs, wide=True)[0]

    def mismatch(self, found: Array, machine: cc.Machine) -> str | None:
        expected, dtype = self.expected, self.graph.outputs["y"].dtype
        if self.case.requantised and "fixed-point-requantisation" in machine.features:
            expected = np.where(np.abs(found.astype(np.int32) - expected) == 1, found, expected)
        return mismatch(found, expected, dtype, tolerance(self.dtypes))
