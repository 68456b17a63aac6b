"""Kinds of target, as plugins declare them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic

from ..machine import Machine

Words = Annotated[
    tuple[str, ...],
    pydantic.BeforeValidator(lambda x: [x] if isinstance(x, str) else x),
    pydantic.AfterValidator(lambda words: tuple(filter(None, ",".join(words).split(",")))),
]
"""An option that takes a list, written with commas."""


class Options(pydantic.BaseModel):
    """The options of every kind. A kind subclasses this to add its own; `a_b` is spelt `-a-b`."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True, protected_namespaces=()
    )

    device: str | None = None
    """The most specific key."""
    keys: Words | None = None
    """Replaces the kind's default keys."""
    model: str | None = None
    """A label for the board; it changes nothing."""
    decline: Words = ()
    """The names of passes that are not to run."""
    runs_loops: bool = False
    """Whether its code generator and every device of it follow `Plan.loops`. Otherwise the host does."""


@dataclass(frozen=True)
class TargetKind:
    """A family of targets.

    `keys` follow the kind's own name, most specific first; a kind inherits the strategies, passes,
    intrinsics, code generator and device of each. `devices` are the `-device` values that it
    knows. `tags` name ready-made targets. `describe` may use the toolchain and the driver: it is
    first called when something is compiled. So may `device_keys`, which gives the keys that only the
    options or the device decide, such as "cpu" where a driver's device proves to be one. They come
    before `keys`, and bring strategies, schedules, passes and intrinsics.
    """

    name: str
    keys: tuple[str, ...] = ()
    options: type[Options] = Options
    describe: Callable[[Any], Machine] = lambda _: Machine()
    devices: tuple[str, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    summary: str = ""
    device_keys: Callable[[Any], Iterable[str]] = lambda _: ()
    declines: tuple[str, ...] = ()
    """The names of inherited passes that are not to run."""
    runs_loops: bool = False
    """Whether its code generator and every device of it follow `Plan.loops`. Otherwise the host does."""


@dataclass(frozen=True)
class KnownTarget:
    """A kind that `distribution` provides, so that asking for it without that can say so."""

    name: str
    distribution: str
