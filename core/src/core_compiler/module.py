"""A compiled model, as its user holds it."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .backend import Device, Executable
from .dtypes import Array
from .errors import InputError, suggest
from .program import Program, TensorSpec
from .registry import Registry
from .storage import read_program, write_program
from .target import Target


class Module:
    """Runs, saves and explains a program. It goes to its device when first run."""

    def __init__(self, program: Program, target: Target, remote: str | None = None) -> None:
        self.program = program
        self.target = target
        self.remote = remote
        self._device: Device | None = None
        self._executable: Executable | None = None
        self._lock = threading.Lock()
        self._expected = [(spec, spec.name, spec.shape, spec.dtype.numpy) for spec in self.inputs]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.program.plan.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        plan = self.program.plan
        return plan.outputs[: len(plan.outputs) - len(plan.checks)]

    @property
    def device(self) -> Device:
        if self._device is None:
            self._device = self.target.registry.device(self.target, self.remote)
        return self._device

    @property
    def executable(self) -> Executable:
        """The program, loaded on its device."""
        with self._lock:
            if self._executable is None:
                self._executable = self.device.load(self.program)
            return self._executable

    def run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        """New arrays for the outputs, in the model's order."""
        outputs = (self._executable or self.executable).run(self.arguments(inputs))
        for message in reversed(self.program.plan.checks):
            if not outputs.pop().all():
                raise InputError(message)
        return outputs

    def arguments(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        """The inputs, checked, as an `Executable` takes them."""
        arrays = []
        try:
            for spec, name, shape, dtype in self._expected:
                array = inputs[name]
                if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                    if (resident := self.executable.adopt(spec, array)) is not None:
                        arrays.append(resident)
                        continue
                    array = _converted(spec, array)
                flags = array.flags
                arrays.append(array if flags.c_contiguous and flags.aligned else array.copy())
        except (KeyError, TypeError, IndexError):
            raise self._misnamed(inputs) from None
        if len(inputs) != len(arrays):
            raise self._misnamed(inputs)
        return arrays

    def _misnamed(self, inputs: object) -> InputError:
        names = [spec.name for spec in self.inputs]
        if not isinstance(inputs, Mapping):
            return InputError(
                f"run() takes a dict of arrays with the keys {names}, not {type(inputs).__name__}"
            )
        for name in inputs:
            if name not in names:
                return InputError(f"the model has no input {name!r}. {suggest(str(name), names)}")
        return InputError(
            f"no array was given for {', '.join(repr(n) for n in names if n not in inputs)}"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the module, replacing an earlier file only once the new one is whole."""
        write_program(self.program, Path(path))

    def explain(self) -> str:
        """For each kernel: what it fuses, what implements it, and why every other candidate lost."""
        return str(self.program.report)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r}: {x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"<Module for {self.target}: {inputs}>"


def _converted(spec: TensorSpec, value: ArrayLike) -> Array:
    """Python numbers take the input's dtype if they are of its sort; an array must have it."""
    try:
        array = np.asarray(value)
        plain = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
        if plain and (spec.dtype.is_float or array.dtype.kind in "biu"):
            array = np.asarray(value, spec.dtype.numpy)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not an array of {spec.dtype}: {error}") from None
    if array.dtype.name != spec.dtype:
        raise InputError(
            f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}; "
            f"convert it with .astype('{spec.dtype}')"
        )
    if array.shape != spec.shape:
        raise InputError(f"input {spec.name!r} must have shape {spec.shape}, not {array.shape}")
    return array.astype(spec.dtype.numpy, copy=False)


def load(
    path: str | os.PathLike[str], *, registry: Registry | None = None, remote: str | None = None
) -> Module:
    """Opens a saved module, and checks that its device can run it.

    A module holds native code: open only files that you would run as programs.
    """
    program = read_program(Path(path))
    module = Module(program, Target.parse(program.target, registry), remote)
    _ = module.executable
    return module
