"""A compiled model, as its user holds it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..dtypes import Array, DType
from ..errors import InputError, suggest
from ..forking import Lock
from ..plugins.backend import Device, Executable
from ..plugins.target import Target
from . import regions
from .program import Program, TensorSpec
from .storage import write_program


class Module:
    """Runs, saves and explains a program. It goes to its device when first run."""

    sources: tuple[Path, ...] = ()
    """The files that it was compiled from, which `save` will not replace."""
    _open: Callable[[], Device] | None = None
    _executable: Executable | None = None

    def __init__(
        self,
        program: Program,
        target: Target,
        remote: str | None = None,
        *,
        device: Callable[[], Device] | None = None,
    ) -> None:
        self._program = program
        self.target = target
        self.remote = remote
        self._open = device
        self._device: Device | None = None
        self._lock = Lock()
        self._expected = [(spec, spec.name, spec.shape, spec.dtype.numpy) for spec in self.inputs]

    @property
    def program(self) -> Program:
        return self._program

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
            target = self.target
            self._device = self._open() if self._open else target.registry.device(target, self.remote)
        return self._device

    @property
    def executable(self) -> Executable:
        """The program, loaded on its device."""
        program = self.program
        with self._lock:
            if self._executable is None:
                self._executable = regions.load(program, self.target, self.device)
            return self._executable

    def run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        """New arrays for the outputs, in the model's order."""
        outputs = (self._executable or self.executable).run(self.arguments(inputs))
        for message in reversed(self._program.plan.checks):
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
                    array = converted(name, spec.dtype, array)
                    if array.shape != shape:
                        raise InputError(f"input {name!r} must have shape {shape}, not {array.shape}")
                flags = array.flags
                arrays.append(array if flags.c_contiguous and flags.aligned else array.copy())
        except (KeyError, TypeError, IndexError):
            raise misnamed(inputs, [spec.name for spec in self.inputs]) from None
        if len(inputs) != len(arrays):
            raise misnamed(inputs, [spec.name for spec in self.inputs])
        return arrays

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the module, replacing an earlier file only once the new one is whole."""
        write_program(self.program, Path(path), sources=self.target.registry.files_of(*self.sources))

    def explain(self) -> str:
        """For each kernel: what it fuses, what implements it, and why every other candidate lost."""
        return str(self.program.report)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r}: {x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"<Module for {self.target}: {inputs}>"


def misnamed(inputs: object, names: Sequence[str]) -> InputError:
    if not isinstance(inputs, Mapping):
        return InputError(f"run() takes a dict of arrays with the keys {names}, not {type(inputs).__name__}")
    for name in inputs:
        if name not in names:
            return InputError(f"the model has no input {name!r}. {suggest(str(name), names)}")
    return InputError(f"no array was given for {', '.join(repr(n) for n in names if n not in inputs)}")


def converted(name: str, dtype: DType, value: ArrayLike) -> Array:
    """Python numbers take the input's dtype if they are of its sort; an array must have it."""
    if type(value) is np.ndarray and value.dtype == dtype.numpy:
        return value
    try:
        array = np.asarray(value)
        plain = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
        if plain and (dtype.is_float or array.dtype.kind in "biu" or not array.size):
            array = np.asarray(value, dtype.numpy)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array of {dtype}: {error}") from None
    if array.dtype.name != dtype:
        raise InputError(
            f"input {name!r} must be {dtype}, not {array.dtype}; convert it with .astype('{dtype}')"
        )
    return array.astype(dtype.numpy, copy=False)
