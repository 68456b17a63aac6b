"""What the `frontends`, `passes`, `codegen` and `device` hooks return."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ..errors import TargetError

if TYPE_CHECKING:
    from ..dtypes import Array, Shape
    from ..graph.graph import Graph
    from ..graph.tracing import Traceable
    from ..ir import Kernel
    from ..runtime.program import Artifact, Plan, Program, TensorSpec
    from .target import Target

Precision: TypeAlias = Literal["fp16", "bf16"]
Phase: TypeAlias = Literal["match", "partition", "lower"]


class Frontend(ABC):
    """Reads one kind of model."""

    name: str

    @abstractmethod
    def accepts(self, model: object) -> bool:
        """Whether this is a file or an object that it reads. Answer without importing much."""

    @abstractmethod
    def read(self, model: object, shapes: Mapping[str, Shape]) -> Graph | Traceable:
        """The graph with the given shapes for its inputs, or a model to trace once more is known."""

    def has_defaults(self, model: object) -> bool:
        """Whether it may have constants that `read` makes inputs when `shapes` names them.

        Its module then holds on to `model`, to compile it again if a run is given one.
        """
        return False

    def digest(self, model: object) -> str | None:
        """A hash of the model's whole content, which lets compiled code be cached."""
        return None

    def companions(self, path: Path) -> Iterable[Path]:
        """The other files that the model in `path` is read from, so that no output replaces one."""
        return ()


@dataclass(frozen=True)
class Pass:
    """A graph rewrite, `run(graph, target, precision)`, for targets with `key`; None is for all.

    The phases run in this order, with the core's simplification after each:

    - "match" recognises patterns, in the layout that the model was written in;
    - "partition" sees channels-last ops with batch norms folded, and hands some to a library;
    - "lower" makes last changes before fusion.

    Within a phase, passes run by falling priority, then by name.
    """

    name: str
    phase: Phase
    run: Callable[[Graph, Target, Precision | None], Graph]
    key: str | None = None
    priority: int = 0


class Codegen(ABC):
    """Turns verified kernels into bytes that can be saved, and later loaded by a `Device`."""

    may_reject: bool = True
    """If `build` never rejects a kernel, say so: the weights are then packed while it works."""
    knows_scratchpads: bool = False
    """Whether it gives a scratchpad's buffers their places, and encodes `ir.Issue`."""

    @abstractmethod
    def source(self, kernel: Kernel, target: Target) -> str:
        """The generated source of one kernel, for people."""

    @abstractmethod
    def build(self, kernels: Sequence[Kernel], plan: Plan, target: Target) -> Artifact:
        """Compiles the kernels. Raise `KernelRejectedError` to have one scheduled another way."""


class Device(ABC):
    """Somewhere to run programs. Making one raises `DeviceError` if it is absent."""

    description: str = ""
    emulated: bool = False
    keeps_state: bool = False
    """Whether kernels may write to an input that `Executable.hold` made, for the next run to find."""

    @abstractmethod
    def load(self, program: Program) -> Executable:
        """Checks that the program suits this device, allocates its memory and copies its weights."""


class Executable(ABC):
    """A loaded program. It may be called from several threads, and frees itself when dropped."""

    unit: str = "s"
    """What `time` and `profile` count. An emulator may count something truer than seconds."""

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """New arrays for the plan's outputs. The inputs are contiguous and fit the plan."""

    def run_live(self, plan: Plan, inputs: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
        """`run` for a plan with free sizes: the inputs have their true shapes, and the outputs get `shapes`.

        Kernels touch no more than that, so a device can override this to allocate and copy no more.
        """
        outputs = self.run([spec.padded(x) for spec, x in zip(plan.inputs, inputs, strict=True)])
        return [spec.trimmed(x, shape) for spec, x, shape in zip(plan.outputs, outputs, shapes, strict=True)]

    def hold(self, spec: TensorSpec, start: Array) -> Any:
        """Memory for a kept input, which `run_live` is then given. Its first corner holds `start`."""
        return spec.around(start)

    def fetch(self, held: Any, shape: Shape) -> Array:
        """A new array of the first corner of what `hold` gave."""
        return held[tuple(map(slice, shape))].copy()  # type: ignore[no-any-return]

    def adopt(self, spec: TensorSpec, value: object) -> Any:
        """What to hand `run` for an input that is already on the device; None for any other.

        Given such inputs, `run` may return device arrays too, except for the plan's checks.
        """
        return None

    def time(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        """The seconds that each of `repeats` runs takes, measured as near the device as can be."""
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            self.run(inputs)
            seconds.append(time.perf_counter() - start)
        return seconds

    def profile(self, inputs: Sequence[Array], repeats: int) -> list[float]:
        """The median seconds of each step of the plan, within whole runs."""
        raise TargetError(f"{type(self).__name__} cannot time single kernels")

    def kernel_time(self, inputs: Sequence[Array], repeats: int) -> float:
        """What a run spends in its kernels, without the cost of the call: the tuner's measure."""
        try:
            return sum(self.profile(inputs, repeats))
        except TargetError:
            import statistics  # Only the tuner comes here, and every command imports this module.

            return statistics.median(self.time(inputs, repeats))
