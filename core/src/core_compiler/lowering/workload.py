"""What a schedule is given: one fused group, seen through accessors."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from copy import copy
from typing import Any

from .. import ir
from ..dtypes import DType, Shape
from ..graph.compute import Compute, Procedure, viewed
from ..graph.passes import Group, scalar
from ..graph.values import Role, Value
from ..ir import Buffer, Builder, Expr, IndexLike, Tensor
from ..machine import Machine
from ..memo import cached_property
from ..plugins.target import Target
from ..sizes import Size, bound, bounds, describe
from .masks import masked_operands


class Workload:
    """An op to implement, with its neighbours fused into the way that it reads and writes.

    A schedule reads `inputs[n][index]`, and calls `store` once for each element of `shape` with
    the finished result. Either index may be a vector. `definition` is what the result must be.

    Shapes are ints. Where a size is free they hold its bound: reading past the size then gives
    what leaves the result alone, and storing past it does no harm. `live` shows the sizes themselves.
    """

    def __init__(self, group: Group, target: Target) -> None:
        self.group = group
        self.target = target
        self.op: str = group.anchor.op.name
        self.attrs: Mapping[str, Any] = {name: _at_bounds(attr) for name, attr in group.anchor.attrs.items()}
        self.shape: Shape = bounds(group.anchor.shape)
        self.dtype: DType = group.anchor.dtype
        self.output = Buffer("out", group.root.shape, group.root.dtype, "global")
        self.buffers: dict[Buffer, int] = {}
        """The buffers that it reads, each with its position in `group.inputs`."""
        self._memory: dict[Value, Buffer] = {}
        self._bounded = bool(group.sizes)

    @cached_property
    def live(self) -> Workload:
        """The same workload with each free `Size` in its shapes, for a schedule that skips what is past them.

        Its `inputs` hold anything there.
        """
        if not self._bounded:
            return self
        view = Workload(self.group, self.target)
        view.shape, view.attrs, view._bounded = self.group.anchor.shape, self.group.anchor.attrs, False
        view.output, view.buffers, view._tensors = self.output, self.buffers, self._tensors
        return view

    def size(self, size: Size) -> Expr:
        """The load of one free size."""
        holder, place = self.group.sizes[size]
        number = self._tensors[holder][(place,) * holder.rank]
        return ir.clamp(number, *size.span).cast(DType.INDEX)

    @cached_property
    def key(self) -> str:
        """Equal for workloads that compute the same thing from different data."""
        names = {
            x: f"{x.dtype}{x.shape}{x.is_constant}{scalar(x)!r}#{n}" for n, x in enumerate(self.group.inputs)
        }
        lines = []
        for n, member in enumerate(self.group.members):
            lines.append(
                f"{member.op.name}({[names[x] for x in member.inputs]}, {sorted(member.attrs.items())})"
            )
            names[member] = f"%{n}"
        lines += [
            f"{size!r} = {names[holder]}[{place}]" for size, (holder, place) in self.group.sizes.items()
        ]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:24]

    @cached_property
    def _tensors(self) -> dict[Value, Tensor]:
        tensors: dict[Value, Tensor] = {}
        for n, x in enumerate(self.group.inputs):
            number = scalar(x)
            if number is None or x in self._opaque_inputs:
                buffer = Buffer(f"in{n}", x.shape, x.dtype, "constant" if x.is_constant else "input")
                tensors[x], self._memory[x], self.buffers[buffer] = viewed(buffer, x.shape), buffer, n
            else:
                tensors[x] = _filled(x.shape, ir.const(number, x.dtype))
        for member in self.group.members:
            tensors[member] = member.define([tensors[x] for x in member.inputs])
        return tensors

    @property
    def _opaque_inputs(self) -> tuple[Value, ...]:
        anchor = self.group.anchor
        return anchor.inputs if anchor.op.role is Role.OPAQUE else ()

    @cached_property
    def _epilogue(self) -> list[Value]:
        after = {self.group.anchor}
        for member in self.group.members:
            if not after.isdisjoint(member.inputs):
                after.add(member)
        return [member for member in self.group.members if member in after][1:]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The op's operands. One that has nothing fused into it is a `Buffer`."""
        anchor = self.group.anchor
        operands = [self._tensors[x] for x in anchor.inputs]
        if not self._bounded:
            return tuple(operands)
        whole = [self._memory.get(x) or viewed(self._tensors[x], bounds(x.shape)) for x in anchor.inputs]
        return masked_operands(anchor, whole, self.attrs)

    @property
    def definition(self) -> Compute | Procedure:
        definition = self._tensors[self.group.anchor]
        assert isinstance(definition, Compute | Procedure)
        return definition.bounded if self._bounded and isinstance(definition, Compute) else definition

    @property
    def has_epilogue(self) -> bool:
        """Whether `store` does more than write to `output`."""
        return bool(self._epilogue)

    def on(self, unit: Machine) -> Workload:
        """The same work for one unit of the device, such as a coprocessor, to hand to another schedule."""
        _ = self._tensors  # made first, so that both name the same buffers
        seen = copy(self)
        seen.target = self.target.on(unit)
        return seen

    def finish(self, index: IndexLike, value: Expr) -> tuple[Expr, Expr]:
        """The flat position in `output`, and the value there, for the op's result at `index`."""
        place = self.definition.checked(index)
        for view in self.group.route:
            assert view.op.forward
            place = view.op.forward(place, view.inputs[0].shape, **view.attrs)
        # Fusion has made sure that the epilogue reads the op's result only at the matching index.
        tensors = {self.group.anchor: _filled(self.group.anchor.shape, value)}
        for member in self._epilogue:
            tensors[member] = member.define([tensors.get(x) or self._tensors[x] for x in member.inputs])
        return ir.ravel(place, self.output.shape), tensors[self.group.root].at(place)

    def store(self, k: Builder, index: IndexLike, value: Expr, mask: Expr | None = None) -> None:
        """Applies the fused ops to the op's result at `index` and writes it, where `mask` holds."""
        value = k.let(value.cast(self.dtype))
        position, final = self.finish(index, value)
        k.store_flat(self.output, position, final if mask is None else ir.masked(mask, final), mask)

    @property
    def flops(self) -> int:
        """The arithmetic that the definition states, counting a multiply-add as two."""
        if isinstance(self.definition, Procedure):
            return 0
        steps = [*(stage.definition for stage in self.definition.stages), self.definition]
        return bound(sum(s.size * (math.prod(s.extents) * _weight(s) if s.reduction else 1) for s in steps))

    def __str__(self) -> str:
        operands = ", ".join(f"{x.dtype}{describe(x.shape)}" for x in self.group.anchor.inputs)
        return f"{self.op}({operands}) -> {self.output.dtype}{describe(self.group.root.shape)}"


def _at_bounds(attr: Any) -> Any:
    return tuple(map(_at_bounds, attr)) if type(attr) is tuple else bound(attr)


def _filled(shape: Shape, value: Expr) -> Tensor:
    tensor = Compute(shape, lambda *_: value)
    tensor.dtype = value.dtype
    return tensor


def _weight(step: Compute) -> int:
    term = step.formula[1]
    return 2 if isinstance(term, ir.Apply) and term.op == "mul" else 1
