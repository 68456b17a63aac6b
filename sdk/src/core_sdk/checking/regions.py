"""Finds the region at fault in a model that runs on an accelerator and its host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import core_compiler as cc
from core_compiler import Array

from .agreement import relative_error


def first_wrong_region(
    placement: cc.Lowering,
    device: cc.Device,
    inputs: Mapping[str, Array],
    tolerance: Callable[[Iterable[str]], float],
) -> tuple[int, cc.GroupReport, str] | None:
    """The first kernel, by number, of the first region whose results are not what its definitions make
    of the inputs that it got, and what is wrong with them."""
    assert isinstance(placement, cc.Placement)
    tensors, number = dict(enumerate(inputs[name] for name in placement.graph.inputs)), 0
    sizes: dict[str, int] = {}
    opened = cache(lambda x: device if x is placement.target else x.registry.device(x))
    for part in placement.parts:
        program, given = placement.program_of(part), [tensors[n] for n in part.reads]
        named = dict(zip(part.graph.inputs, given, strict=True))
        results = cc.Module(program, part.target, device=lambda: opened(part.target)).run_sized(named, sizes)
        fixed = not (program.plan.given or program.plan.counted)
        allowed = tolerance(value.dtype for value in part.graph.values())
        for found, right in zip(
            results, part.graph.evaluate(named, wide=True) if fixed else (), strict=False
        ):
            # A requantised result is off by one wherever rounding is a close call.
            if (error := relative_error(found, right)) > (1e-2 if found.itemsize == 1 else allowed):
                problem = f"{part.name}, which it begins, has a relative error of {error:.2g}"
                return number, program.report.groups[0], problem
        tensors.update(zip(part.writes, results, strict=True))
        number += len(program.report.groups)
    return None
