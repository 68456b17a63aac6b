"""The inputs of an export that its own outputs feed, from one step to the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import core_compiler as cc

from .sizes import Sizes


class Link(NamedTuple):
    """The numbers of an input and of the output that feeds it. They swap two buffers of `room` bytes."""

    input: int
    output: int
    room: int


class Growth(NamedTuple):
    """A given size, by its number, that starts at 0 and is then an `axis` of a `link`."""

    size: int
    link: int
    axis: int


class State:
    def __init__(self, sizes: Sizes, pairs: Mapping[str, str]) -> None:
        self.links: list[Link] = []
        growths: dict[int, Growth] = {}
        others = {size for x in sizes.inputs if x.name not in pairs for size in x.sizes or ()}
        for fed, feeding in pairs.items():
            (n, x), (m, y) = _named(fed, sizes.inputs, "input"), _named(feeding, sizes.outputs, "output")
            axes = list(zip(x.sizes or x.shape, y.sizes or y.shape, strict=False))
            fixed = all(a == b for a, b in axes if not cc.is_free(a, b))
            if not fixed or (x.dtype, len(x.shape)) != (y.dtype, len(y.shape)):
                raise cc.InputError(
                    f"state: output {feeding!r} is {y.dtype}{list(y.shape)}, and cannot feed "
                    f"{fed!r}, which is {x.dtype}{list(x.shape)}"
                )
            if any(link.output == m for link in self.links):
                raise cc.InputError(f"state: output {feeding!r} can feed only one input")
            for axis, (before, after) in enumerate(axes):
                if before in sizes.given and before != after and before not in others:
                    number = sizes.given.index(before)
                    growths.setdefault(number, Growth(number, len(self.links), axis))
            self.links.append(Link(n, m, cc.aligned(max(x.nbytes, y.nbytes))))
        self.growths = list(growths.values())

    def __bool__(self) -> bool:
        return bool(self.links)


def _named(name: str, specs: tuple[cc.TensorSpec, ...], side: str) -> tuple[int, cc.TensorSpec]:
    names = [x.name for x in specs]
    if name not in names:
        raise cc.InputError(f"state: the model has no {side} {name!r}. {cc.suggest(str(name), names)}")
    return names.index(name), specs[names.index(name)]
