"""State: the inputs of a model that its own outputs feed, from one run to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from ..dtypes import Array, Shape
from ..errors import InputError, ShapeError, suggest
from ..forking import Lock
from ..sizes import Size, resolve
from .free import OutgrownError, UnmetError
from .module import Module
from .routes import Parameter
from .seeds import Seeds, is_seed


def check_state(state: Mapping[str, str], inputs: Sequence[Parameter], outputs: Sequence[Parameter]) -> None:
    takes, gives = ({x.name: x for x in side} for side in (inputs, outputs))
    for fed, feeding in state.items():
        for name, known, side in ((fed, takes, "input"), (feeding, gives, "output")):
            if name not in known:
                raise InputError(f"state: the model has no {side} {name!r}. {suggest(str(name), known)}")
        if takes[fed].shape is None or takes[fed].sequence or takes[fed].optional:
            raise InputError(f"state: input {fed!r} must be a tensor of a known rank; give it a shape")
        if list(state.values()).count(feeding) > 1:
            raise InputError(f"state: output {feeding!r} can feed only one input")


class Resident:
    """The kept inputs of one program, in the memory of its device."""

    def __init__(self, module: Module, arrays: Mapping[str, Array]) -> None:
        plan = module.program.plan
        specs = {x.name: x for x in plan.inputs}
        self.module, self._kept = module, [(x, specs[x.input]) for x in plan.kept]
        self._held = [module.executable.hold(spec, arrays[x.input]) for x, spec in self._kept]
        self._axes = {
            pair for x, spec in self._kept for pair in zip(x.before, spec.sizes or spec.shape, strict=True)
        }
        self._appends = all(x.appends for x in plan.kept)
        self._last: Mapping[str, int] = {}
        self._names = [x.name for x in module.outputs]
        self.spoilt = False
        """Whether a run that failed may have written over what it held."""

    def run(self, inputs: Mapping[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
        def held() -> list[Any]:
            self.spoilt = not self._appends
            return self._held

        outputs = self.module.run_sized(inputs, sizes, held)
        self._last, self.spoilt = sizes, False
        return dict(zip(self._names, outputs, strict=True))

    def next_sizes(self) -> dict[str, int] | None:
        """Those that the state gives the next run, if the program can take it."""
        pairs = {(before, resolve(after, self._last)) for before, after in self._axes}
        sizes = {before.name: n for before, n in pairs if isinstance(before, Size)}
        return sizes if all(resolve(before, sizes) == n for before, n in pairs) else None

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """What the last run left, by the names of the outputs."""
        for (kept, spec), held in zip(self._kept, self._held, strict=True):
            yield (
                kept.output,
                self.module.executable.fetch(held, resolve(spec.sizes or spec.shape, self._last)),
            )


class Stateful(Protocol):
    """What a session needs of its module."""

    state: dict[str, str]
    parameters: tuple[Parameter, ...]

    def step(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Resident | None]: ...
    def needed_sizes(self) -> dict[str, int]: ...


class Session:
    """Runs a module without its state among the inputs and outputs. Sessions are independent.

    The state starts as zeros, with an axis that grows empty. A run that fails leaves it as it was, or
    else the next says that the session must be reset.
    """

    def __init__(self, module: Stateful, outputs: Sequence[Parameter]) -> None:
        self._module, self._state, self._inputs = module, module.state, module.parameters
        self._outputs = {x.name: x for x in outputs}
        self._seeds = Seeds() if any(map(is_seed, self._inputs)) else None
        self._shown = [x.name for x in outputs if x.name not in self._state.values()]
        self._lock = Lock()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._arrays: dict[str, Any] | None = None
            """The state that is not resident, by the names of the outputs."""
            self._resident: Resident | None = None

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The model's other outputs, in its order."""
        if not isinstance(inputs, Mapping) or not inputs.keys().isdisjoint(self._state):
            raise InputError("a session takes a dict of the inputs that are not state")
        with self._lock:
            if self._resident and self._resident.spoilt:
                raise InputError("a run that failed has changed this session's state; call reset()")
            outputs = self._advance(self._seeds.complete(inputs) if self._seeds else inputs)
            self._arrays = {name: outputs[name] for name in self._state.values() if name in outputs}
            return [outputs[name] for name in self._shown]

    def _advance(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self._arrays is None:
            outputs, self._resident = self._begin(inputs)
            return outputs
        known, resident = self._arrays, self._resident
        if resident and (sizes := resident.next_sizes()) is not None:
            with suppress(OutgrownError, UnmetError):  # then another program must take over
                return resident.run(self._fed(inputs, known), sizes)
        if resident:
            known = known | dict(resident.arrays())
        outputs, self._resident = self._module.step(self._fed(inputs, known))
        return outputs

    def _fed(self, inputs: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
        return (
            {**inputs, **{x: known[y] for x, y in self._state.items() if y in known}}
            if known
            else dict(inputs)
        )

    def _begin(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Resident | None]:
        """Tries the likely shapes of the state, until the model accepts one."""
        given = [(x, np.shape(inputs[x.name])) for x in self._inputs if x.name in inputs and not x.sequence]
        sizes = {axis: n for x, shape in given for axis, n in zip(x.axes or (), shape, strict=False)}
        batch, tried, errors = next((shape[0] for _, shape in given if shape), 1), [], []
        for start in (0, 0, batch):  # A failure may teach the module what a size must be.
            known: dict[Any, int] = {**self._module.needed_sizes(), **sizes}
            shapes = {
                x: self._first_shape(x, known, start, batch) for x in self._inputs if x.name in self._state
            }
            if shapes not in tried:
                tried.append(shapes)
                try:
                    zeros = {x.name: np.zeros(shape, x.dtype.numpy) for x, shape in shapes.items()}
                    return self._module.step({**inputs, **zeros})
                except ShapeError as error:
                    errors.append(error)
        raise errors[0]

    def _first_shape(self, x: Parameter, known: Mapping[Any, int], start: int, batch: int) -> Shape:
        """Of the sizes that nothing gives, the last to change its name is `start`, and others the batch."""
        axes, after = x.axes or (), self._outputs[self._state[x.name]].axes or ()
        unknown = [axis for axis in axes if isinstance(axis, str) and axis not in known]
        growing = [axis for axis in unknown if axis not in after][-1:]
        sizes = {**known, **dict.fromkeys(unknown, batch), **dict.fromkeys(growing, start)}
        return tuple(sizes[n] if isinstance(n, str) else n for n in axes)
