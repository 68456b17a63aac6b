"""Strategies and schedules: how a plugin offers its own way to compute an op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from ..ir import Builder
    from .workload import Workload

Config: TypeAlias = Mapping[str, Any]
"""A schedule's keyword arguments: numbers, strings and bools."""

ANY_OP = "*"


@dataclass(frozen=True)
class Schedule:
    """`build(k, workload, **config)` writes the loop IR for a workload.

    `space(workload)` gives the configurations worth trying, the most promising first. Dispatch
    takes the first that is legal on the machine, and the tuner searches them all.
    """

    name: str
    build: Callable[..., None]
    space: Callable[[Workload], Iterable[Config]] = lambda _: [{}]

    def __call__(self, k: Builder, workload: Workload, **config: Any) -> None:
        self.build(k, workload, **config)


def schedule(
    name: str, space: Callable[[Workload], Iterable[Config]] | None = None
) -> Callable[[Callable[..., None]], Schedule]:
    """Decorates a function that builds loop IR. Name it `op.owner` or `op.owner.variant`."""
    return lambda build: Schedule(name, build, space) if space else Schedule(name, build)


@dataclass(frozen=True)
class Strategy:
    """Offers a schedule for an `op`, or for "*", on targets that have `key`.

    `check(workload)` returns None to accept, or else its reason for refusing. Among candidates of
    one key, the highest priority wins.
    """

    op: str
    key: str
    schedule: Schedule
    priority: int = 0
    check: Callable[[Workload], str | None] = lambda _: None

    @property
    def name(self) -> str:
        return self.schedule.name
