"""The free sizes of one run: read from its inputs, checked, and turned into the shapes of its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..dtypes import Array, Shape
from ..errors import InputError, ShapeError
from ..sizes import Size, bounds, describe, free_in, resolve
from .program import Plan, TensorSpec


class OutgrownError(InputError):
    """A free size that is out of the range that was compiled for."""

    def __init__(self, size: Size, value: int) -> None:
        super().__init__(size, value)
        self.size, self.value = size, value

    def __str__(self) -> str:
        name, (least, limit) = self.size.name, self.size.span
        if self.value < least:
            return f"the size {name!r} is {self.value}, and the model needs at least {least}"
        return (
            f"the size {name!r} is {self.value}, past its limit of {limit}; "
            f"compile with limits={{{name!r}: {self.value}}} or more (--limit on the command line)"
        )


class UnmetError(ShapeError):
    """Sizes that break what was assumed of them."""


class Sizing:
    """What follows from the shapes of a run's inputs, and from any sizes that are `known` beforehand."""

    def __init__(self, plan: Plan, shapes: Sequence[Shape], known: Mapping[str, int]) -> None:
        self.plan, self.values = plan, dict(known)
        pairs = list(zip(plan.inputs, shapes, strict=False))
        for spec, shape in pairs:
            for size, n in zip(spec.sizes or (), shape, strict=False):
                if isinstance(size, Size) and size.name:
                    self.values.setdefault(size.name, n)
        for spec, shape in pairs:
            if (wanted := resolve(spec.sizes or spec.shape, self.values)) != shape:
                named = f"{describe(spec.sizes)}, here " if spec.sizes else ""
                raise UnmetError(f"input {spec.name!r} must have shape {named}{wanted}, not {shape}")
        if lacking := [size for size in plan.given if size.name not in self.values]:
            raise InputError(f"no input's shape gives the size {lacking[0].name!r}")
        self._check(plan.given, self.values)
        self.given = [np.array([self.values[size.name] for size in plan.given], np.int32)] * bool(plan.given)
        """The last input, if the plan has one."""
        self.room = [bounds(resolve(x.sizes or x.shape, self.values)) for x in plan.outputs]
        """Shapes that hold the outputs, whatever is counted."""

    def counted(self, outputs: list[Array]) -> dict[str, int]:
        """Takes the counts from the end of the outputs, cuts the rest to them, and gives every size."""
        plan, first = self.plan, len(outputs) - len(self.plan.counted)
        values = self.values | {
            size.name: int(n) for size, n in zip(plan.counted, outputs[first:], strict=True)
        }
        self._check(plan.counted, values)
        pairs = zip(plan.outputs[:first], outputs, strict=False)
        outputs[:] = [x.trimmed(array, shape_of(x, values)) for x, array in pairs]
        return values

    def _check(self, sizes: Iterable[Size], values: Mapping[str, int]) -> None:
        for size in sizes:
            if not size.span[0] <= values[size.name] <= size.span[1]:
                raise OutgrownError(size, values[size.name])
        for margin, problem in self.plan.conditions:
            if isinstance(found := resolve(margin, values), int) and found < 0:
                named = dict.fromkeys(f"{size.name} = {values[size.name]}" for size in free_in(margin))
                raise UnmetError(f"with {' and '.join(named)}, {problem}")


def shape_of(spec: TensorSpec, values: Mapping[str, int]) -> Shape:
    return bounds(resolve(spec.sizes, values)) if spec.sizes else spec.shape
