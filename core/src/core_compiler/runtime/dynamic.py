"""A module that compiles as it goes: one program for each segment that its inputs lead to."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..dtypes import Shape
from ..errors import InputError, ModelError, suggest
from ..forking import Lock
from ..graph.graph import Graph
from ..graph.tracing import Parameter, Result, Route, Segment, Trace, Traceable, part_name
from ..plugins.target import Target
from .module import Module, converted, misnamed
from .program import Program, TensorSpec
from .storage import Flow, write_module

Build: TypeAlias = Callable[[Graph, Route], Program]

_EXPLORED = 24
"""The most segments that `prepare` compiles."""


class _Compiled(NamedTuple):
    segment: Segment
    module: Module | None
    branches: bool = False


class DynamicModule(Module):
    """A module for a model with free sizes, or whose sizes or branches depend on its data.

    It keeps the `capacity` segments that were used last. One that was loaded from a file has no
    `source`, and runs only what had been compiled when it was saved.
    """

    capacity = 64
    _last: tuple[list[str], list[Shape], Module | None] = ([], [], None)
    """The latest module that was a whole run, to which inputs of its names and shapes go straight."""

    def __init__(
        self,
        flow: Flow,
        programs: Sequence[Program],
        target: Target,
        remote: str | None = None,
        source: tuple[Traceable, Build] | None = None,
    ) -> None:
        self.target, self.remote, self.source = target, remote, source
        self.parameters, self._outputs = flow.inputs, flow.outputs
        self._device = None
        self._lock = Lock()
        self._compiling = Lock()
        self._segments = OrderedDict(
            (route, _Compiled(segment, None if at is None else self._module(programs[at])))
            for route, segment, at in flow.segments
        )

    @property
    def program(self) -> Program:
        raise ModelError(f"this needs a single program, but {self._why_dynamic()}")

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """A size that is free is -1."""
        return tuple(map(_spec, self.parameters))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_spec, self._outputs))

    @property
    def modules(self) -> dict[Route, Module]:
        """The static module of each segment that it holds."""
        with self._lock:
            return {route: x.module for route, x in self._segments.items() if x.module}

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """As `Module.run`. A sequence is a list of arrays, and an absent optional is None."""
        names, shapes, module = self._last
        if module and type(inputs) is dict and [getattr(inputs.get(x), "shape", 0) for x in names] == shapes:
            return module.run(inputs)
        registers, route = self._enter(inputs)
        while True:
            segment, module, _ = self._segment(route)
            names = [x.name for x in module.inputs] if module else []
            whole = len(route) == 1 and segment.question is None and not segment.reason
            if module and whole and names == [x.name for x in self.parameters]:
                self._last = names, [x.shape for x in module.inputs], module
            if module:
                results = module.run({name: registers[name] for name in names})
                registers.update(zip((x.name for x in module.outputs), results, strict=True))
            if segment.question is None:
                return [_collect(result, registers) for result in segment.results]
            route = (*segment.resume, json.dumps(registers[segment.question].tolist()))

    def prepare(self, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Compiles for these shapes now: both ways at each branch, up to any value that only data gives."""
        parameters = with_shapes(self.parameters, shapes or {})
        if free := [x for x in parameters if not x.fixed]:
            raise InputError(free_shapes(free))
        routes = [route_of(parameters)]
        self._segment(routes[0])
        for route in routes:
            with suppress(ModelError):  # a branch that does not suit these shapes may never be taken
                if self._segment(route).branches and len(routes) + 2 <= _EXPLORED:
                    routes += [(*route, answer) for answer in ("true", "false")]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the segments that have been compiled."""
        with self._lock:
            held = list(self._segments.items())
        if not held:
            raise InputError(f"nothing has been compiled yet: {self._why_dynamic()}, or run the module first")
        programs = [x.module.program for _, x in held if x.module]
        numbers = iter(range(len(programs)))
        segments = tuple((route, x.segment, next(numbers) if x.module else None) for route, x in held)
        flow = Flow(self.parameters, self._outputs, segments)
        sources = self.target.registry.files_of(*self.sources)
        write_module(Path(path), self.target.to_dict(), programs, flow, sources=sources)

    def explain(self) -> str:
        parts = [
            f"== {', then '.join([self._describe(route), *route[1:]])}\n{module.explain()}"
            for route, module in self.modules.items()
        ]
        return "\n\n".join(parts) or f"nothing has been compiled yet: {self._why_dynamic()}"

    def _why_dynamic(self) -> str:
        if free := [x for x in self.parameters if not x.fixed]:
            return free_shapes(free)
        with self._lock:
            return next(iter(self._segments.values())).segment.reason

    def _module(self, program: Program) -> Module:
        return Module(program, self.target, self.remote, device=lambda: self.device)

    def _enter(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Route]:
        """The registers and the route with which a run starts."""
        names = [x.name for x in self.parameters]
        if not isinstance(inputs, Mapping) or not inputs.keys() <= set(names):
            raise misnamed(inputs, names)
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
        return registers, (json.dumps(shapes),)

    def _segment(self, route: Route) -> _Compiled:
        if found := self._held(route):
            return found
        if not self.source:
            raise self._unlisted(route)
        model, build = self.source
        with self._compiling:
            if found := self._held(route):
                return found
            try:
                trace = Trace(model, route)
            except ModelError as error:
                raise ModelError(f"with {self._describe(route)}: {error}") from None
            module = self._module(build(trace.graph, route)) if trace.graph.results else None
            with self._lock:
                found = self._segments[route] = _Compiled(trace.segment, module, trace.branches)
                while len(self._segments) > self.capacity:
                    self._segments.popitem(last=False)
            return found

    def _held(self, route: Route) -> _Compiled | None:
        with self._lock:
            if found := self._segments.get(route):
                self._segments.move_to_end(route)
            return found

    def _describe(self, route: Route) -> str:
        pairs = zip(self.parameters, json.loads(route[0]), strict=True)
        return ", ".join(f"{x.name!r} of shape {shape}" for x, shape in pairs) or "no inputs"

    def _unlisted(self, route: Route) -> InputError:
        others = [other for other in self._segments if other[:-1] == route[:-1]]
        if route[1:]:
            what = f"{self._segments[route[:-1]].segment.reason}, which is {route[-1]}"
            listed = ", ".join(other[-1] for other in others) or "none"
        else:
            what, listed = (f"it was given {self._describe(route)}", "; ".join(map(self._describe, others)))
        return InputError(
            f"the saved module was not compiled for this: {what}. It holds: {listed}. "
            "Compile the model, run it on such inputs, and save it again"
        )

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r}: {x.dtype}{x.sizes}" for x in self.parameters)
        return f"<DynamicModule for {self.target}: {inputs}>"


def with_shapes(
    parameters: Sequence[Parameter], shapes: Mapping[str, Sequence[int]]
) -> tuple[Parameter, ...]:
    """The parameters, with some shapes fixed."""
    named = {x.name: x for x in parameters}
    for name, shape in shapes.items():
        if name not in named:
            raise InputError(f"the model has no input {name!r}. {suggest(str(name), named)}")
        x = named[name]
        if not x.admits(shape):
            raise InputError(f"input {name!r} must have shape {x.sizes}, not {tuple(shape)}")
        named[name] = Parameter(name, x.dtype, tuple(map(int, shape)), x.sequence, x.optional)
    return tuple(named.values())


def route_of(parameters: Sequence[Parameter]) -> Route:
    return (json.dumps([x.shape for x in parameters]),)


def free_shapes(free: Sequence[Parameter]) -> str:
    if loose := [x for x in free if x.sequence or x.optional]:
        return f"input {loose[0].name!r} is {'a sequence' if loose[0].sequence else 'optional'}"
    listed = ", ".join(f"{x.name!r} has shape {x.sizes}" for x in free)
    return f"input {listed}; fix the free sizes with shapes= (--shape on the command line)"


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
