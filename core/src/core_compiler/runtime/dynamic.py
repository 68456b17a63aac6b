"""A module that compiles as it goes: one program for each segment that its inputs lead to."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import Shape
from ..errors import InputError, ModelError
from ..forking import Lock
from ..plugins.backend import Executable
from ..plugins.target import Target
from ..sizes import FreeSizeError
from .free import OutgrownError, UnmetError
from .module import REMEMBERED, Module, converted, misnamed, realigned
from .program import Program, TensorSpec
from .routes import Parameter, Result, Route, Segment, Shapes, Variant, free_shapes, part_name, with_shapes
from .seeds import Seeds, is_seed
from .sessions import Resident, Session
from .storage import Flow, write_module

_EXPLORED = 24
"""The most segments that `prepare` compiles."""


class Source(ABC):
    """A model, and the compiler for it."""

    @abstractmethod
    def variant(self, shapes: Shapes) -> Variant:
        """The variant to compile for inputs of these shapes. A name for a size stands for its limit."""

    @abstractmethod
    def compile(self, route: Route) -> tuple[Segment, Program | None]:
        """Raises `FreeSizeError` if a size cannot stay free."""

    @abstractmethod
    def needed_sizes(self) -> dict[str, int]:
        """As `DynamicModule.needed_sizes`."""

    @abstractmethod
    def heed(self, error: FreeSizeError | OutgrownError) -> None:
        """Makes the next variant avoid the error, or else raises it."""


class _Compiled(NamedTuple):
    segment: Segment
    module: Module | None


class DynamicModule(Module):
    """A module for a model with free sizes, or whose sizes or branches depend on its data.

    It keeps the `capacity` segments that were used last. One that was loaded from a file has no
    `source`, and runs only what had been compiled when it was saved.
    """

    capacity = 64

    def __init__(
        self,
        flow: Flow,
        programs: Sequence[Program],
        target: Target,
        remote: str | None = None,
        source: Source | None = None,
    ) -> None:
        self.target, self.remote, self.source = target, remote, source
        self.parameters, self._outputs, self.state = flow.inputs, flow.outputs, flow.state
        self._names = [x.name for x in self.parameters]
        self._seeds = Seeds() if any(map(is_seed, self.parameters)) else None
        self._device = None
        self._lock, self._compiling = Lock(), Lock()
        self._segments = OrderedDict(
            (route, _Compiled(segment, None if at is None else self._module(programs[at])))
            for route, segment, at in flow.segments
        )
        self._variants = {route[0]: Variant.parse(route[0]) for route in self._segments}
        self._shortcuts: dict[tuple[Shape | None, ...], Module] = {}
        """The modules that are whole runs, by the shapes of the inputs that they have taken."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"sources": self.sources, "capacity": self.capacity}
        return _revived, (*self._held(), self.target, self.remote, self.source), state

    @property
    def program(self) -> Program:
        return self._only.program

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """A size that is free is -1. Once it has a limit, that is in `sizes`."""
        specs = list(map(_spec, self.parameters))
        if variants := [x for x in list(self._variants.values()) if x.ranges]:
            specs = [
                replace(spec, sizes=tuple(map(variants[-1].size, shape)))
                if shape and not x.sequence
                else spec
                for x, spec, shape in zip(self.parameters, specs, variants[-1].shapes, strict=True)
            ]
        return tuple(spec for spec in specs if not is_seed(spec))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_spec, self._outputs))

    @property
    def modules(self) -> dict[Route, Module]:
        """The module of each segment that it holds."""
        with self._lock:
            return {route: x.module for route, x in self._segments.items() if x.module}

    @property
    def executable(self) -> Executable:
        return self._only.executable

    def arguments(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._only.arguments(inputs)

    def _run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """As `Module.run`. A sequence is a list of arrays, and an absent optional is None."""
        key = (
            tuple([getattr(inputs.get(x), "shape", None) for x in self._names])
            if type(inputs) is dict
            else ()
        )
        if module := self._shortcuts.get(key):
            with suppress(OutgrownError, UnmetError):
                return module.run(inputs)
        outputs, resident = self.step(inputs, key)
        outputs.update(resident.arrays() if resident else ())
        return [outputs[x.name] for x in self._outputs]

    def session(self) -> Session:
        return Session(self, self._outputs) if self.state else super().session()

    def needed_sizes(self) -> dict[str, int]:
        """The free sizes that have been found to have only one valid value."""
        found = self.source.needed_sizes() if self.source else {}
        for variant in (x for x in list(self._variants.values()) if x.room):
            for x, shape in zip(self.parameters, variant.shapes, strict=True):
                pairs = zip(x.axes or (), shape or (), strict=False)
                found |= {
                    a: n
                    for a, n in pairs
                    if isinstance(a, str) and isinstance(n, int) and a not in variant.pinned
                }
        return found

    def step(self, inputs: Mapping[str, Any], key: Any = ()) -> tuple[dict[str, Any], Resident | None]:
        """The outputs by name, but for those that stay in the memory of the device."""
        registers, shapes = self._enter(inputs)
        exact = Variant(shapes)
        while True:
            variant = self._variant(shapes)
            try:
                return self._follow(variant, dict(registers), variant.match(shapes) or {}, key)
            except (FreeSizeError, OutgrownError) as error:
                self._heed(error, variant)
            except ModelError:
                # What was assumed of the sizes may be more than the model asks: a 1 can spread.
                if variant.room is None or not (self.source or exact.text in self._variants):
                    raise
                return self._follow(exact, registers, {}, ())

    def prepare(self, shapes: Mapping[str, Sequence[int] | int] | None = None) -> None:
        """Compiles now for these shapes, and for the limits of the other sizes.

        It goes both ways at each branch, up to any value that only data gives.
        """
        parameters = with_shapes(self.parameters, shapes or {})
        if loose := [x for x in parameters if x.shape is None or x.sequence or x.optional]:
            raise InputError(free_shapes(loose))
        while True:
            variant = self._variant([x.axes for x in parameters])
            try:
                return self._explore(variant)
            except FreeSizeError as error:
                self._heed(error, variant)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the segments that have been compiled."""
        flow, programs = self._held()
        if not flow.segments:
            raise InputError(f"nothing has been compiled yet: {self._why_dynamic()}, or run the module first")
        sources = self.target.registry.files_of(*self.sources)
        write_module(Path(path), self.target.to_dict(), programs, flow, sources=sources)

    def explain(self) -> str:
        parts = []
        for route, module in self.modules.items():
            variant = Variant.parse(route[0])
            lines = [f"== {', then '.join([variant.describe(self.parameters), *route[1:]])}"]
            lines += [f"compiled for each value of {x!r}: {why}" for x, why in variant.pinned.items()]
            if route[1:] and (before := self._segments.get(route[:-1])):
                lines.append(f"compiled for each answer: {before.segment.reason}")
            parts.append("\n".join([*lines, module.explain()]))
        return "\n\n".join(parts) or f"nothing has been compiled yet: {self._why_dynamic()}"

    def _follow(
        self, variant: Variant, registers: dict[str, Any], sizes: dict[str, int], key: Any
    ) -> tuple[dict[str, Any], Resident | None]:
        route: Route = (variant.text,)
        while True:
            segment, module = self._segment(route)
            if module:
                names = [name for _, name, *_ in module._expected]
                given = {name: registers[name] for name in names}
                if module.program.plan.kept:
                    resident = Resident(module, registers)
                    return resident.run(given, sizes), resident
                results = module.run_sized(given, sizes)
                registers.update(zip((x.name for x in module.outputs), results, strict=True))
                if key and segment.is_whole and len(route) == 1 and names == self._names and None not in key:
                    self._shortcuts = self._shortcuts if len(self._shortcuts) < REMEMBERED else {}
                    self._shortcuts[key] = module
            if segment.question is None:
                results = [_collect(result, registers) for result in segment.results]
                return {x.name: y for x, y in zip(self._outputs, results, strict=True)}, None
            route = (*segment.resume, json.dumps(registers[segment.question].tolist()))

    def _explore(self, variant: Variant) -> None:
        routes: list[Route] = [(variant.text,)]
        self._segment(routes[0])
        for route in routes:
            with suppress(ModelError):  # a branch that does not suit these shapes may never be taken
                if self._segment(route).segment.branches and len(routes) + 2 <= _EXPLORED:
                    routes += [(*route, answer) for answer in ("true", "false")]

    def _variant(self, shapes: Shapes) -> Variant:
        """The first that serves the shapes: with free sizes, if there is one."""

        def held() -> Variant | None:
            serving = [x for x in list(self._variants.values()) if x.match(shapes) is not None]
            return min(serving, key=lambda x: x.room is None, default=None)

        if found := held():
            return found
        if not self.source:
            raise self._unserved(shapes)
        with self._compiling:
            return held() or self.source.variant(shapes)

    def _heed(self, error: FreeSizeError | OutgrownError, variant: Variant) -> None:
        if not self.source:
            raise error
        with self._compiling:
            self.source.heed(error)
        self._forget([route for route in list(self._segments) if route[0] == variant.text])

    def _segment(self, route: Route) -> _Compiled:
        if found := self._used(route):
            return found
        if not self.source:
            raise self._unanswered(route)
        with self._compiling:
            if found := self._used(route):
                return found
            segment, program = self.source.compile(route)
            with self._lock:
                found = self._segments[route] = _Compiled(segment, self._module(program) if program else None)
                self._variants.setdefault(route[0], Variant.parse(route[0]))
                self._forget(list(self._segments)[: -self.capacity])
            return found

    def _used(self, route: Route) -> _Compiled | None:
        with self._lock:
            if found := self._segments.get(route):
                self._segments.move_to_end(route)
            return found

    def _forget(self, routes: Sequence[Route]) -> None:
        with self._lock:
            for route in routes:
                self._segments.pop(route, None)
                self._shortcuts = {}
            roots = {route[0] for route in self._segments}
            self._variants = {text: x for text, x in self._variants.items() if text in roots}

    def _held(self) -> tuple[Flow, list[Program]]:
        with self._lock:
            order = list(self._variants)
            held = sorted(self._segments.items(), key=lambda item: order.index(item[0][0]))
        programs = [x.module.program for _, x in held if x.module]
        numbers = iter(range(len(programs)))
        segments = tuple((route, x.segment, next(numbers) if x.module else None) for route, x in held)
        return Flow(self.parameters, self._outputs, segments, self.state), programs

    @property
    def _only(self) -> Module:
        with self._lock:
            held = list(self._segments.values())
        if len(held) != 1 or not held[0].module or not held[0].segment.is_whole:
            raise ModelError(f"this needs a single program, but {self._why_dynamic()}")
        return held[0].module

    def _why_dynamic(self) -> str:
        with self._lock:
            reasons = [x.segment.reason for x in self._segments.values() if x.segment.reason]
        return reasons[0] if reasons else free_shapes([x for x in self.parameters if not x.fixed])

    def _module(self, program: Program) -> Module:
        return Module(program, self.target, self.remote, device=lambda: self.device)

    def _enter(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Shapes]:
        """The registers with which a run starts, and the inputs' shapes."""
        if not isinstance(inputs, Mapping) or not inputs.keys() <= set(self._names):
            raise misnamed(inputs, self._names)
        registers: dict[str, Any] = {}
        shapes: list[Any] = []
        for number, x in enumerate(self.parameters):
            value = inputs.get(x.name)
            if value is None:
                if not x.optional:
                    raise InputError(f"no array was given for {x.name!r}")
                shapes.append(None)
            elif not x.sequence:
                registers[x.name] = _checked(x, value)
                shapes.append(tuple(registers[x.name].shape))
            elif isinstance(value, list | tuple):
                parts = [_checked(x, part) for part in value]
                registers |= {part_name(self.parameters, number, n): p for n, p in enumerate(parts)}
                shapes.append([tuple(part.shape) for part in parts])
            else:
                raise InputError(f"input {x.name!r} must be a list of arrays")
        return registers, shapes

    def _unserved(self, shapes: Shapes) -> InputError:
        held = "; ".join(x.describe(self.parameters)[:400] for x in list(self._variants.values())[:8])
        return _not_compiled(f"it was given {Variant(shapes).describe(self.parameters)[:400]}", held)

    def _unanswered(self, route: Route) -> InputError:
        held = ", ".join(other[-1] for other in self._segments if other[:-1] == route[:-1]) or "none"
        return _not_compiled(f"{self._segments[route[:-1]].segment.reason}, which is {route[-1]}", held)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r}: {x.dtype}{x.sizes}" for x in self.parameters)
        return f"<DynamicModule for {self.target}: {inputs}>"


def _not_compiled(what: str, held: str) -> InputError:
    return InputError(
        f"the saved module was not compiled for this: {what}. It holds: {held}. "
        "Compile the model with greater limits, or run it on such inputs, and save it again"
    )


def _revived(flow: Flow, programs: Sequence[Program], *rest: Any) -> DynamicModule:
    return DynamicModule(flow, realigned(programs), *rest)


def _spec(x: Parameter) -> TensorSpec:
    sizes = ("",) if x.shape is None else x.shape
    return TensorSpec(x.name, tuple(-1 if isinstance(n, str) else n for n in sizes), x.dtype)


def _checked(x: Parameter, value: Any) -> Any:
    """An array, or what may be one on the device, of a shape that the parameter admits."""
    if not hasattr(value, "__cuda_array_interface__"):
        value = converted(x.name, x.dtype, value)
    if not x.admits(value.shape):
        raise InputError(f"input {x.name!r} must have shape {x.sizes}, not {tuple(value.shape)}")
    return value


def _collect(result: Result, registers: Mapping[str, Any]) -> Any:
    arrays = [registers[name] for name in result.registers]
    if result.sequence or not arrays:
        return arrays if result.sequence else None
    if result.size is None:
        return arrays[0]
    part = arrays[0][(slice(None),) * result.axis + (slice(registers[result.size].item()),)]
    return part.copy() if isinstance(part, np.ndarray) else part
