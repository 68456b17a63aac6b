"""Inputs that have defaults are constants, until a run is given one: the model is then compiled again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .dtypes import Shape
from .errors import InputError
from .runtime.module import Module


@dataclass
class Overrides:
    """`compile` takes the shapes of the inputs that are to be given. `unchanged` checks the model."""

    compile: Callable[[Mapping[str, Shape]], Module]
    unchanged: Callable[[], bool]
    _modules: dict[object, Module] = field(default_factory=dict)

    def __call__(self, shapes: Mapping[str, Shape]) -> Module | None:
        key = frozenset(shapes.items())
        if key not in self._modules:
            if not self.unchanged():
                raise InputError(
                    f"the model has changed or gone, so compile it again to give it {min(shapes)!r}"
                )
            try:
                self._modules = dict(list(self._modules.items())[-7:]) | {key: self.compile(shapes)}
            except InputError:
                return None
        return self._modules.get(key)
