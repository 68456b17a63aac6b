"""State: the inputs of a model that its own outputs feed, from one run to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..dtypes import Array, Shape
from ..errors import InputError, ShapeError, suggest
from ..forking import Lock
from ..sizes import Size, resolve
from .free import OutgrownError, UnmetError
from .module import Module
from .routes import Parameter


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


Step = Callable[[Mapping[str, Any]], tuple[dict[str, Any], Resident | None]]
"""Runs a model. Gives its outputs by name, but for those that stay in a `Resident`."""


class Session:
    """Runs a module without its state among the inputs and outputs. Sessions are independent.

    The state starts as zeros, with an axis that grows empty. A run that fails leaves it as it was, or
    else the next says that the session must be reset.
    """

    def __init__(
        self,
        step: Step,
        state: Mapping[str, str],
        inputs: Sequence[Parameter],
        outputs: Sequence[Parameter],
        complete: Callable[[Any], Any],
    ) -> None:
        self._step, self._state, self._inputs, self._complete = step, state, inputs, complete
        self._shown = [x.name for x in outputs if x.name not in state.values()]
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
            outputs = self._advance(self._complete(inputs))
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
        outputs, self._resident = self._step(self._fed(inputs, known))
        return outputs

    def _fed(self, inputs: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
        return (
            {**inputs, **{x: known[y] for x, y in self._state.items() if y in known}}
            if known
            else dict(inputs)
        )

    def _begin(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Resident | None]:
        """Of the state's sizes that no input has, the last grows from 0 if it can. The rest are the batch."""
        shapes: list[tuple[Parameter, Shape]] = [
            (x, np.shape(inputs[x.name])) for x in self._inputs if x.name in inputs and not x.sequence
        ]
        sizes = {axis: n for x, shape in shapes for axis, n in zip(x.axes or (), shape, strict=False)}
        batch = next((shape[0] for _, shape in shapes if shape), 1)

        def zeros(x: Parameter, last: int) -> Array:
            axes = x.axes or ()
            unknown = [axis for axis in axes if isinstance(axis, str) and axis not in sizes]
            guessed = sizes | dict.fromkeys(unknown, batch) | dict.fromkeys(unknown[-1:], last)
            return np.zeros([guessed[n] if isinstance(n, str) else n for n in axes], x.dtype.numpy)

        def attempt(last: int) -> tuple[dict[str, Any], Resident | None]:
            return self._step(
                {**inputs, **{x.name: zeros(x, last) for x in self._inputs if x.name in self._state}}
            )

        try:
            return attempt(0)
        except ShapeError as error:
            with suppress(ShapeError):
                return attempt(batch)
            raise error
