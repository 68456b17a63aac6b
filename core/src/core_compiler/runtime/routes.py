"""How a dynamic module finds its programs.

A `Variant` says which input shapes a set of programs serves. Where the model must know a value to go
on, its graph is cut: what lies before is one `Segment`, a program that computes the answer, and what
follows is traced again for each answer that occurs. A `Route`, the variant and the answers so far,
thus names a segment. Segments pass tensors to each other through named registers.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from ..dtypes import DType
from ..errors import InputError, suggest
from ..memo import cached_property
from ..sizes import Size

Route: TypeAlias = tuple[str, ...]
"""JSON texts: the variant, then the answer to each question."""

Shapes: TypeAlias = Sequence[Any]
"""For each input: its shape, a list of them for a sequence, or None if it is absent."""


@dataclass(frozen=True)
class Parameter:
    """An input of a model. A size that is free has a name; if the rank is free, `shape` is None."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    sequence: bool = False
    optional: bool = False

    @property
    def fixed(self) -> bool:
        sized = self.shape is not None and not any(isinstance(n, str) for n in self.shape)
        return sized and not self.sequence and not self.optional

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(n, str) or n == m for n, m in zip(self.shape, shape, strict=True))
        )

    @property
    def axes(self) -> tuple[int | str, ...] | None:
        """The shape, with a name for each free size that the model leaves without one."""
        named = (f"{self.name}[{a}]" if n in ("", "?") else n for a, n in enumerate(self.shape or ()))
        return None if self.shape is None else tuple(named)

    @property
    def sizes(self) -> str:
        return "(...)" if self.shape is None else f"({', '.join(map(str, self.shape))})"


@dataclass(frozen=True)
class Variant:
    """The inputs' `shapes`, in which a free size is the name of one of the `ranges`.

    A size that is counted from data has one of the ranges too, or else `room` for its limit. With
    no room, or if it is `pinned`, it is asked for, and has programs for each value.
    """

    shapes: Shapes
    ranges: Mapping[str, Sequence[int]] = field(default_factory=dict)
    room: int | None = None
    pinned: Mapping[str, str] = field(default_factory=dict)
    """The sizes that could not stay free, each with the reason."""
    generous: bool = True
    """Whether a counted size whose greatest value is known has that for its limit, whatever the room."""

    @classmethod
    def parse(cls, text: str) -> Variant:
        fields = json.loads(text)
        return cls(fields) if isinstance(fields, list) else cls(**fields)

    @cached_property
    def text(self) -> str:
        return json.dumps(self.shapes if self.room is None else asdict(self))

    def size(self, axis: int | str) -> int:
        return (
            Size.free(axis, self.ranges[axis][1], least=self.ranges[axis][0])
            if isinstance(axis, str)
            else axis
        )

    def match(self, shapes: Shapes) -> dict[str, int] | None:
        """The value of each free size, if it serves these shapes. They must be numbers."""
        values: dict[str, int] = {}

        def fits(own: Any, given: Any) -> bool:
            if isinstance(given, str):
                return False
            if isinstance(own, str):
                return bool(
                    values.setdefault(own, given) == given
                    and self.ranges[own][0] <= given <= self.ranges[own][1]
                )
            if isinstance(own, int | None) or isinstance(given, int | None):
                return bool(own == given)
            return len(own) == len(given) and all(map(fits, own, given))

        return values if fits(self.shapes, shapes) else None

    def describe(self, parameters: Sequence[Parameter]) -> str:
        def shown(part: Any) -> str:
            if isinstance(part, str):
                return f"{part} <= {self.ranges[part][1]}"
            return str(part) if isinstance(part, int | None) else f"[{', '.join(map(shown, part))}]"

        pairs = zip(parameters, self.shapes, strict=True)
        return ", ".join(f"{x.name!r} of shape {shown(shape)}" for x, shape in pairs) or "no inputs"


class Result(NamedTuple):
    """The registers of one output, and in format 1 that which holds its size along `axis`."""

    registers: tuple[str, ...]
    sequence: bool = False
    axis: int = 0
    size: str | None = None


@dataclass(frozen=True)
class Segment:
    """What follows a program, whose inputs and outputs are registers.

    With a `question`, the run goes on at the route `resume` plus that register's contents; `resume`
    is the segment's own route unless it closes a loop. Otherwise the run ends with `results`.
    """

    resume: Route = ()
    question: str | None = None
    reason: str = ""
    results: tuple[Result, ...] = ()
    branches: bool = False
    """Whether the question is a single bool."""

    @property
    def is_whole(self) -> bool:
        """Whether its program takes the model's inputs and gives its outputs."""
        return self.question is None and not self.reason


def part_name(parameters: Iterable[Parameter], *place: int) -> str:
    """A register's name, which no input has."""
    longest = max((len(x.name) - len(x.name.lstrip("%")) for x in parameters), default=0)
    return "%" * (longest + 1) + ".".join(map(str, place))


def with_shapes(
    parameters: Sequence[Parameter], shapes: Mapping[str, Sequence[int] | int]
) -> tuple[Parameter, ...]:
    """The parameters, with some of their shapes fixed, and some of their sizes by name."""
    named = {x.name: x for x in parameters}
    shapes = by_size(parameters, shapes)
    sizes = {name: n for name, n in shapes.items() if isinstance(n, int)}
    for name in sizes.keys() - (known := size_names(parameters)):
        hint = (
            f"Give the whole shape of the input {name!r}."
            if name in named
            else suggest(str(name), [*known, *named])
        )
        raise InputError(f"the model has no free size {name!r}. {hint}")
    for x in parameters:
        if x.shape and x.axes:
            named[x.name] = replace(
                x, shape=tuple(sizes.get(str(a), n) for a, n in zip(x.axes, x.shape, strict=True))
            )
    for name, shape in shapes.items():
        if not isinstance(shape, int):
            if name not in named:
                raise InputError(f"the model has no input {name!r}. {suggest(str(name), named)}")
            if not named[name].admits(shape):
                raise InputError(f"input {name!r} must have shape {named[name].sizes}, not {tuple(shape)}")
            named[name] = replace(named[name], shape=tuple(map(int, shape)))
    return tuple(named.values())


def by_size(
    parameters: Sequence[Parameter], given: Mapping[str, Sequence[int] | int]
) -> dict[str, Sequence[int] | int]:
    """A command line cannot tell a size from a shape of one axis, so the name decides."""
    inputs = {x.name for x in parameters}
    single = {
        name: x[0]
        for name, x in given.items()
        if not isinstance(x, int) and len(x) == 1 and name not in inputs
    }
    return {**given, **single}


def has_names(shapes: Shapes) -> bool:
    """Whether any size is given by its name, which stands for its limit."""
    return any(isinstance(n, str) for shape in shapes for n in shape or ())


def size_names(parameters: Sequence[Parameter]) -> list[str]:
    return list(dict.fromkeys(n for x in parameters for n in x.axes or () if isinstance(n, str)))


def free_shapes(free: Sequence[Parameter]) -> str:
    """What stands in the way of one program."""
    if loose := [x for x in free if x.sequence or x.optional]:
        return f"input {loose[0].name!r} is {'a sequence' if loose[0].sequence else 'optional'}"
    listed = ", ".join(f"{x.name!r} has shape {x.sizes}" for x in free[:3])
    more = f", and {len(free) - 3} more have free sizes" if free[3:] else ""
    return (
        f"input {listed}{more}; bound the free sizes with limits=, or fix them with shapes= "
        "(--limit and --shape on the command line)"
    )
