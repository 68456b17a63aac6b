"""Programs that are made of regions, and the one driver that runs them on any devices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..dtypes import Array, Shape
from ..errors import DeviceError, TargetError
from ..plugins.backend import Device, Executable
from ..plugins.target import Target
from .free import Sizing, shape_of
from .program import Artifact, Plan, Program, Region, Report


def joined(target: dict[str, Any], plan: Plan, parts: Sequence[Program], report: Report) -> Program:
    """One program, which holds the code and the weights of a part for each of the plan's regions."""
    files = {f"{n}/{name}": code for n, x in enumerate(parts) for name, code in x.artifact.files.items()}
    artifact = Artifact(files, {"regions": [x.artifact.info for x in parts]})
    sizes = tuple(size for x in parts for size in x.plan.constants)
    constants = tuple(constant for x in parts for constant in x.constants)
    return Program(target, replace(plan, constants=sizes), artifact, constants, report)


def parts_of(program: Program) -> list[Program]:
    """The program of each region."""
    files: list[dict[str, bytes]] = [{} for _ in program.plan.regions]
    for path, code in program.artifact.files.items():
        number, _, name = path.partition("/")
        files[int(number)][name] = code
    constants = iter(program.constants)
    return [
        Program(
            x.target, x.plan, Artifact(own, info), tuple(next(constants) for _ in x.plan.constants), x.report
        )
        for x, own, info in zip(program.plan.regions, files, program.artifact.info["regions"], strict=True)
    ]


def load(program: Program, target: Target, device: Device) -> Executable:
    """Any program, loaded. A device itself is only ever given flat plans."""
    return Regions(program, target, device) if program.plan.regions else device.load(program)


class Regions(Executable):
    """Runs each region's program in turn. The regions of other targets run on this machine."""

    def __init__(self, program: Program, target: Target, device: Device) -> None:
        self.plan = program.plan
        devices = {repr(program.target): device}
        self.executables = []
        for region, part in zip(self.plan.regions, parts_of(program), strict=True):
            own = Target.parse(part.target, target.registry)
            if repr(part.target) not in devices:
                devices[repr(part.target)] = target.registry.device(own)
            with _blamed(region, "could not be loaded"):
                self.executables.append(load(part, own, devices[repr(part.target)]))
        first = len(self.plan.inputs) - bool(self.plan.given)
        self._inputs, self._outputs = range(first), range(first, first + len(self.plan.outputs))
        self._last_reader = {n: region for region in self.plan.regions for n in region.reads}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._run(inputs)
        return [spec.padded(x) for spec, x in zip(self.plan.outputs, outputs, strict=True)]

    def run_live(self, plan: Plan, inputs: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        return self._run(inputs)

    def profile(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        """The steps of every region, each timed on the tensors that a whole run gives it."""
        if any(executable.unit != self.unit for executable in self.executables):
            raise TargetError("the regions' devices count time in different units")
        given: list[list[Array]] = []
        self._run(inputs, given)
        timed = (x.profile(arrays, repeats) for x, arrays in zip(self.executables, given, strict=True))
        return [seconds for steps in timed for seconds in steps]

    def _run(self, inputs: Sequence[Array], given: list[list[Array]] | None = None) -> list[Array]:
        """Between regions a tensor has its true shape. Those that count a size tell the later ones."""
        sizes = {size.name: int(inputs[-1][n]) for n, size in enumerate(self.plan.given)}
        specs = self.plan.inputs
        tensors = {n: specs[n].trimmed(inputs[n], shape_of(specs[n], sizes)) for n in self._inputs}
        for region, executable in zip(self.plan.regions, self.executables, strict=True):
            plan, arguments = region.plan, [tensors[n] for n in region.reads]
            if plan.given or plan.counted:
                sizing = Sizing(plan, [x.shape for x in arguments], sizes)
                arguments += sizing.given
                with _blamed(region, "failed"):
                    results = _checked(plan, sizing.room, executable.run_live(plan, arguments, sizing.room))
                sizes = sizing.counted(results)
            else:
                with _blamed(region, "failed"):
                    results = _checked(plan, [x.shape for x in plan.outputs], executable.run(arguments))
            if given is not None:
                given.append([spec.padded(x) for spec, x in zip(plan.inputs, arguments, strict=True)])
            tensors.update(zip(region.writes, results, strict=True))
            for n in region.reads:
                if self._last_reader[n] is region and n not in self._outputs:
                    del tensors[n]
        return [tensors[n] for n in self._outputs]


def _checked(plan: Plan, shapes: Sequence[Shape], results: Sequence[Array]) -> list[Array]:
    """The next region's code trusts its inputs, so that a wrong size would be a stray access."""
    found = [(x.dtype, x.shape) for x in results]
    if found != (promised := [(x.dtype.numpy, shape) for x, shape in zip(plan.outputs, shapes, strict=True)]):
        raise DeviceError(f"its device gave {found}, and not {promised}")
    return [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in results]


@contextmanager
def _blamed(region: Region, outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        nodes = list(dict.fromkeys(repr(node) for group in region.report.groups for node in group.nodes))
        span = f" ({' to '.join(dict.fromkeys((nodes[0], nodes[-1])))})" if nodes else ""
        cause = error if isinstance(error, DeviceError) else f"{type(error).__name__}: {error}"
        raise DeviceError(f"{region.name}{span} {outcome}: {cause}") from error
