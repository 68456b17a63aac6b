"""A compiled model, as its user holds it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..dtypes import Array, DType, Shape
from ..errors import DeviceError, InputError, suggest
from ..forking import Lock
from ..plugins.backend import Device, Executable
from ..plugins.target import Target
from ..sizes import is_free
from . import regions
from .constants import copied
from .free import Sizing
from .program import Program, TensorSpec
from .seeds import SEED, Seeds, is_seed
from .storage import write_program

if TYPE_CHECKING:
    from .sessions import Session

REMEMBERED = 4096
"""How many sets of input shapes a module keeps its findings for."""


class _UnknownNameError(InputError):
    """An array for an input that the module does not have."""


class Module:
    """Runs, saves and explains a program. It goes to its device when first run."""

    sources: tuple[Path, ...] = ()
    """The files that it was compiled from, which `save` will not replace."""
    overrides: Callable[[Mapping[str, Shape]], Module | None] | None = None
    """Gives the module that takes further inputs of these shapes, if the model has defaults for them."""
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
        plan = program.plan
        taken = plan.inputs[: len(plan.inputs) - len(plan.kept) - bool(plan.given)]
        self._expected = [(x, x.name, None if x.sizes else x.shape, x.dtype.numpy) for x in taken]
        self._seeds = Seeds() if any(map(is_seed, taken)) else None
        self._free = bool(plan.given or plan.counted or plan.kept)
        self._sizings: dict[tuple[Shape, ...], Sizing] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or another process, goes to a device of its own."""
        return _revived, (self.program, self.target, self.remote), {"sources": self.sources}

    @property
    def program(self) -> Program:
        return self._program

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """A size that is free is -1."""
        return tuple(_shown(spec) for spec, *_ in self._expected if not is_seed(spec))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        plan = self.program.plan
        return tuple(map(_shown, plan.outputs[: len(plan.outputs) - len(plan.counted) - len(plan.checks)]))

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers, and so may be given a `random_seed`."""
        return self._seeds is not None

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
                if program.plan.kept and not self.device.keeps_state:
                    raise DeviceError("this device cannot keep the module's state in place; compile it again")
                self._executable = regions.load(program, self.target, self.device)
            return self._executable

    def run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        """New arrays for the outputs, in the model's order."""
        try:
            return self._run(self._seeds.complete(inputs) if self._seeds else inputs)
        except _UnknownNameError:
            names = {SEED, *(x.name for x in self.inputs)}
            others = {name: np.shape(x) for name, x in inputs.items() if name not in names}
            if not (module := self.overrides and others and self.overrides(others)):
                raise
        return module.run(inputs)

    def _run(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        if self._free:
            return self.run_sized(inputs)
        outputs = (self._executable or self.executable).run(self._arrays(inputs))
        for message in reversed(self._program.plan.checks):
            if not outputs.pop().all():
                raise InputError(message)
        return outputs

    def run_sized(
        self,
        inputs: Mapping[str, ArrayLike],
        sizes: dict[str, int] | None = None,
        held: Callable[[], list[Any]] = list,
    ) -> list[Array]:
        """`run`, with free `sizes` that no input's shape gives. The others are added to them.

        `held` gives the memory of the plan's kept inputs, once all else is seen to be in order.
        """
        if not self._free:
            return self.run(inputs)
        arrays, plan = self._arrays(inputs), self._program.plan
        sizing = self._sizing(arrays, sizes)
        outputs = (self._executable or self.executable).run_live(
            plan, arrays + held() + sizing.given, sizing.room
        )
        failed = [message for message in reversed(plan.checks) if not outputs.pop().all()]
        # The counts come first, since a size that was cut short may be why a check failed.
        values = sizing.counted(outputs) if plan.counted else sizing.values
        if sizes is not None:
            sizes.update(values)
        if failed:
            raise InputError(failed[0])
        return outputs

    def arguments(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        """The inputs, checked, as `Executable.run` takes them."""
        arrays = self._arrays(self._seeds.complete(inputs) if self._seeds else inputs)
        if not self._free:
            return arrays
        if self._program.plan.kept:
            raise InputError("a module that keeps state in place is run by `run`, or by a session")
        given = arrays + self._sizing(arrays, None).given
        return [spec.padded(x) for spec, x in zip(self._program.plan.inputs, given, strict=True)]

    def _sizing(self, arrays: Sequence[Array], known: Mapping[str, int] | None) -> Sizing:
        shapes = tuple([x.shape for x in arrays])
        if known:
            return Sizing(self._program.plan, shapes, known)
        if not (sizing := self._sizings.get(shapes)):
            if len(self._sizings) >= REMEMBERED:
                self._sizings = {}
            sizing = self._sizings[shapes] = Sizing(self._program.plan, shapes, {})
        return sizing

    def _arrays(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        arrays = []
        try:
            for spec, name, shape, dtype in self._expected:
                array = inputs[name]
                if (
                    type(array) is not np.ndarray
                    or array.dtype != dtype
                    or (shape != array.shape and shape is not None)
                ):
                    if spec.sizes and hasattr(array, "shape"):
                        spec = replace(spec, shape=tuple(array.shape))
                    if (resident := self.executable.adopt(spec, array)) is not None:
                        arrays.append(resident)
                        continue
                    array = converted(name, spec.dtype, array)
                    if shape not in (None, array.shape):
                        raise InputError(f"input {name!r} must have shape {shape}, not {array.shape}")
                flags = array.flags
                arrays.append(array if flags.c_contiguous and flags.aligned else array.copy())
        except (KeyError, TypeError, IndexError):
            raise misnamed(inputs, [name for _, name, *_ in self._expected]) from None
        if len(inputs) != len(arrays):
            raise misnamed(inputs, [name for _, name, *_ in self._expected])
        return arrays

    def session(self) -> Session:
        """Something to run step after step, which keeps the state that `state=` named."""
        raise InputError("the module has no state; compile it with state={input: the output that feeds it}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the module, replacing an earlier file only once the new one is whole."""
        write_program(self.program, Path(path), sources=self.target.registry.files_of(*self.sources))

    def explain(self) -> str:
        """For each kernel: what it fuses, what implements it, and why every other candidate lost."""
        return str(self.program.report)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r}: {x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"<Module for {self.target}: {inputs}>"


def _shown(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=tuple(-1 if is_free(n) else n for n in spec.sizes)) if spec.sizes else spec


def _revived(program: Program, target: Target, remote: str | None) -> Module:
    return Module(realigned([program])[0], target, remote)


def realigned(programs: Sequence[Program]) -> list[Program]:
    """Programs that came out of a pickle, with their weights where kernels expect them."""
    loose = {id(constant): constant for x in programs for constant in x.constants}
    placed = dict(zip(loose, copied(list(loose.values())), strict=True))
    return [replace(x, constants=tuple(placed[id(constant)] for constant in x.constants)) for x in programs]


def misnamed(inputs: object, names: Sequence[str]) -> InputError:
    if not isinstance(inputs, Mapping):
        return InputError(f"run() takes a dict of arrays with the keys {names}, not {type(inputs).__name__}")
    for name in inputs:
        if name not in names:
            return _UnknownNameError(f"the model has no input {name!r}. {suggest(str(name), names)}")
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
        elif array.itemsize == 1 and array.dtype.kind not in "biu" and np.can_cast(array.dtype, dtype.numpy):
            array = array.astype(dtype.numpy)  # a type that only stores, such as float8 or int4
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array of {dtype}: {error}") from None
    if array.dtype.name != dtype:
        raise InputError(
            f"input {name!r} must be {dtype}, not {array.dtype}; convert it with .astype('{dtype}')"
        )
    return array.astype(dtype.numpy, copy=False)
