"""Chooses the ranges of a model's free sizes, and learns from what tracing finds out about them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import InputError, ModelError, ShapeError, suggest
from ..graph.graph import Graph
from ..graph.tracing import Trace, Traceable
from ..runtime.free import OutgrownError
from ..runtime.routes import Parameter, Route, Shapes, Variant, by_size, free_shapes, has_names, size_names
from ..sizes import FreeSizeError, Size, bounds, free_in, resolve

_LENGTH = 512
"""The first limit for a length or a side. Each later one is four times the last."""
_BATCH = 8
"""The factor between the limits for a batch, from 1."""
_ROOM, _LITTLE_ROOM = 2048, 64
"""The first limit for a size that is counted from data: when memory allows, and when it does not."""


class PinnedError(InputError):
    """One program was asked for, and a size needs one for each of its values."""


@dataclass
class Variants:
    """Limits are generous, so that few are passed, unless a tensor would then exceed `budget` bytes."""

    model: Traceable
    limits: dict[str, int]
    """The user's."""
    budget: int
    runs_loops: bool = False
    _pinned: dict[str, str] = field(default_factory=dict)
    _equal: dict[str, str] = field(default_factory=dict)
    """The sizes that the model needs to equal another."""
    valid: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The ranges outside which the model makes no sense."""
    _most: dict[str, int] = field(default_factory=dict)
    _grown: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The ranges of counted sizes that have passed their first limit."""

    @classmethod
    def of(
        cls, model: Traceable, limits: Mapping[str, Sequence[int] | int], budget: int, runs_loops: bool
    ) -> Variants:
        """`limits` are by a size's name, or are an input's greatest shape."""
        inputs, found = {x.name: x for x in model.inputs}, {}
        for name, limit in by_size(model.inputs, limits).items():
            if isinstance(limit, int):
                found[name] = limit
            elif name not in inputs:
                raise InputError(f"the model has no input {name!r}. {suggest(str(name), inputs)}")
            elif not inputs[name].admits(limit) or inputs[name].axes is None:
                raise InputError(
                    f"input {name!r} has shape {inputs[name].sizes}, so {tuple(limit)} is no limit"
                )
            else:
                axes = zip(inputs[name].axes or (), limit, strict=True)
                found |= {axis: max(n, found.get(axis, 0)) for axis, n in axes if isinstance(axis, str)}
        variants, known = cls(model, found, budget, runs_loops), size_names(model.inputs)
        if others := found.keys() - set(known):
            if not variants.unbounded:
                known += [
                    size.name for size in variants.choose([x.axes for x in model.inputs])[1].graph.counts
                ]
            for name in others - set(known):
                raise InputError(f"the model has no free size {name!r}. {suggest(name, known)}")
        return variants

    @property
    def unbounded(self) -> list[Parameter]:
        """The inputs that have no greatest shape."""
        return [
            x
            for x in self.model.inputs
            if x.shape is None or x.sequence or x.optional or set(size_names([x])) - self.limits.keys()
        ]

    def heed(self, error: FreeSizeError | OutgrownError) -> None:
        if isinstance(error, OutgrownError) and 0 <= error.value < 1 << 29:
            if error.size.name in self.limits or error.size.name in size_names(self.model.inputs):
                raise error
            self._grown[error.size.name] = (0, _power_of(2, 2 * error.value))
            return
        names = {size.name for size in free_in(error.size)}
        counted = names - set(size_names(self.model.inputs))
        if (counted or names) <= self._pinned.keys():
            raise error
        self._pinned |= dict.fromkeys(sorted(counted or names), str(error))

    def choose(self, shapes: Shapes) -> tuple[Variant, Trace]:
        """A variant that serves the shapes, and its first segment."""
        generous, exact = True, None
        while (variant := self.propose(shapes, generous)).room:
            try:
                trace = self.trace((variant.text,))
            except FreeSizeError as error:
                self.heed(error)
                continue
            except Exception as error:  # A front end that was written for ints may fail in any way.
                if (given := variant.match(shapes)) is None:
                    raise
                exact = exact or self.trace((Variant(shapes).text,))
                if not generous and not given:
                    return Variant(shapes), exact
                self._pinned |= {} if generous else dict.fromkeys(given, str(error))
                generous = False
                continue
            assumed = trace.graph.assumed()
            if generous and (variant.ranges or trace.graph.counts) and _largest(trace.graph) > self.budget:
                generous = False
            elif not self._learn(assumed, variant):
                known = resolve(tuple(assumed), variant.match(shapes) or {})
                if all(isinstance(margin, Size) or margin >= 0 for margin in known):
                    return variant, trace
                variant = Variant(shapes)
                break
        return variant, exact or self.trace((variant.text,))

    def trace(self, route: Route) -> Trace:
        try:
            return Trace(self.model, route, runs_loops=self.runs_loops)
        except ModelError as error:
            if all(x.fixed for x in self.model.inputs) and len(route) == 1:
                raise
            raise ShapeError(
                f"with {Variant.parse(route[0]).describe(self.model.inputs)[:400]}: {error}"
            ) from None

    def propose(self, shapes: Shapes, generous: bool = True) -> Variant:
        """By what is known so far. Shapes that the model was not seen to allow get their own variant."""
        inputs = self.model.inputs
        ranked = [x.axes for x in inputs if x.axes and len(x.axes) > 1]
        batches = {axes[0] for axes in ranked} - {axis for axes in ranked for axis in axes[1:]}
        ranges = self._grown | {x: (0, n) for x, n in self.limits.items() if x not in size_names(inputs)}
        pairs = (
            zip(x.axes or (), shape or (), strict=False) for x, shape in zip(inputs, shapes, strict=True)
        )
        given = [n for pair in pairs for axis, n in pair if isinstance(axis, str) and isinstance(n, int)]

        def size(axis: int | str, n: int | str) -> int | str:
            if isinstance(axis, int):
                return axis
            limit = self.limits.get(axis)
            if isinstance(n, str) and axis in self._pinned:
                raise PinnedError(f"{self._pinned[axis]}; fix it with shapes= (--shape on the command line)")
            if isinstance(n, str) and limit is None:
                raise InputError(free_shapes([x for x in inputs if axis in (x.axes or ())]))
            if isinstance(n, int) and limit is not None and n > limit:
                raise OutgrownError(Size.free(axis, limit), n)
            if axis in self._pinned:
                return n
            axis = self._equal.get(axis, axis)
            if limit is None:
                most = self._most[axis] = max(int(n), self._most.get(axis, 0))
                # A cache's length trails the total's by a step, and would pass its limit in the next run.
                near = max(m for m in (most, *given) if m <= most + most // 64)
                ladder = (
                    _power_of(_BATCH, most) if axis in batches else _LENGTH * _power_of(4, near / _LENGTH)
                )
                limit = ladder if generous else _power_of(2, int(n))
            least, greatest = self.valid.get(axis, (0, limit))
            if least >= min(limit, greatest):
                return least
            ranges[axis] = least, min(limit, greatest, ranges.get(axis, (0, limit))[1])
            return axis

        patterns = [
            shape if shape is None or x.axes is None or x.sequence else list(map(size, x.axes, shape))
            for x, shape in zip(inputs, shapes, strict=True)
        ]
        variant = Variant(patterns, ranges, _ROOM if generous else _LITTLE_ROOM, dict(self._pinned), generous)
        return variant if has_names(shapes) or variant.match(shapes) is not None else Variant(shapes)

    def _learn(self, margins: Mapping[Size, str], variant: Variant) -> bool:
        """Narrows the given sizes to what the model allows, which makes their formulas simpler."""
        before, given = (dict(self._equal), dict(self.valid)), set(size_names(self.model.inputs))
        for name in given & variant.ranges.keys():
            own = [x for x in margins if {size.name for size in free_in(x)} == {name}]
            least, limit = variant.ranges[name]

            def fails(n: int, among: Sequence[Size]) -> bool:
                return any(margin < 0 for margin in resolve(tuple(among), {name: n}))

            first = next((n for n in range(least, min(limit, 4096) + 1) if not fails(n, own)), least)
            steady = [x for x in own if "div" not in repr(x) and "mod" not in repr(x)]
            last = first - 1 + bisect.bisect(range(first, limit + 1), False, key=lambda n: fails(n, steady))
            if first > least or first <= last < limit:
                self.valid[name] = first, last if last < limit else self.valid.get(name, (0, 2**31))[1]
        for margin in margins:
            pair = sorted(set(free_in(margin)), key=repr)
            if len(pair) == 2 and margin == pair[0] - pair[1] and -margin in margins:
                kept, dropped = (size.name for size in pair)
                if {kept, dropped} <= given:
                    merged = self._equal | {dropped: kept}
                    self._equal = {x: _root(x, merged) for x in merged}
        return before != (self._equal, self.valid)


def _root(name: str, equal: Mapping[str, str]) -> str:
    return _root(equal[name], equal) if name in equal else name


def _power_of(base: int, n: float) -> int:
    """The least that reaches `n`."""
    return next(base**power for power in range(64) if base**power >= n)  # type: ignore[no-any-return]


def _largest(graph: Graph) -> int:
    free = (x for x in graph.values() if any(free_in(x.shape)))
    return max((math.prod(bounds(x.shape)) * x.dtype.size for x in free), default=0)
