"""How a target says which ops it takes: for an accelerator, a library or a compiler of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pydantic

from ..errors import Error, TargetError
from .kinds import Options
from .target import Target

if TYPE_CHECKING:
    from ..graph.graph import Graph
    from ..graph.values import Value


class AcceleratorOptions(Options):
    """The options of a kind that runs only what its `Offload` takes."""

    host: str = "default"
    """The target that runs the rest. By default, the one that `compile` takes when given none."""
    min_ops_per_byte: pydantic.NonNegativeFloat = 4
    """Neighbouring ops that do less arithmetic than this, for each byte copied, stay on the host."""


def host_of(target: Target) -> Target | None:
    """The host of an accelerator, and None for a target that runs everything itself."""
    if not isinstance(target.options, AcceleratorOptions):
        return None
    try:
        host = Target.parse(target.options.host, target.registry)
    except TargetError as error:
        raise TargetError(f"the -host of {target.kind.name}: {error}") from None
    if isinstance(host.options, AcceleratorOptions):
        raise TargetError(f"{host.kind.name} needs a host itself; give -host a target that runs every op")
    return host


class RefusedError(Error):
    """Says why a target does not take an `Offer`."""


class Offer:
    """One op, offered to a target. `members` are that op and those that were taken in after it."""

    def __init__(self, value: Value, target: Target, sole_readers: Mapping[Value, Value]) -> None:
        self.value, self.target, self._sole_readers = value, target, sole_readers
        self.members = [value]

    @property
    def next(self) -> Value | None:
        """The op that reads the last member, if nothing else does and it is still to be had."""
        return self._sole_readers.get(self.members[-1])

    def extend(self) -> Value:
        """Takes in `next`."""
        self.members.append(self._sole_readers[self.members[-1]])
        return self.members[-1]

    def require(self, condition: object, reason: str) -> None:
        """Refuses the offer, for this reason, unless the condition holds."""
        if not condition:
            raise RefusedError(reason)


@dataclass(frozen=True)
class Offload:
    """Offers each op, inputs first, to `take` on targets with `key`. Its answer is one of:

    - a reason, which refuses;
    - None, which takes the offer's members as they are;
    - a value to stand for the last member. If that is made with ops of the target's own, only those
      are taken, and the primitives around them are left to the host.

    A `delegate` compiles each region of an accelerator whole, in place of schedules and a code
    generator. Its bytes reach `Device.load` as `program.artifact.files["delegate"]`.
    """

    key: str
    take: Callable[[Offer], Value | str | None]
    delegate: Callable[[Graph, Target], bytes] | None = None


def offload_of(target: Target) -> Offload | None:
    """That of the target's most specific key."""
    offered: list[Offload] = [x for _, x in target.registry.collect("offloads") if x.key in target.keys]
    return min(offered, key=lambda x: target.keys.index(x.key), default=None)
