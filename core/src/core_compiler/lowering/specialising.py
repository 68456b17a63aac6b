"""Compiles what a dynamic module asks for, through the disk cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache as once

import pydantic

from ..graph.tracing import Trace
from ..plugins.backend import Precision
from ..plugins.target import Target
from ..runtime import cache
from ..runtime.dynamic import Source
from ..runtime.free import OutgrownError
from ..runtime.program import Program
from ..runtime.routes import Route, Segment, Shapes, Variant, has_names
from ..sizes import FreeSizeError
from .pipeline import Chooser, optimize
from .placement import lowered
from .sharing import POOL
from .state import keep_in_place
from .variants import Variants


@once
def _schema() -> pydantic.TypeAdapter[Segment]:
    return pydantic.TypeAdapter(Segment)


@dataclass
class Specialiser(Source):
    """The cache holds what tracing found too, under `key`, so that a later process need not trace."""

    variants: Variants
    target: Target
    precision: Precision | None
    choose: Chooser | None
    key: tuple[object, ...] | None
    kept: Mapping[str, str]
    """The state that may be updated in place."""
    _traced: dict[Route, Trace] = field(default_factory=dict)

    def variant(self, shapes: Shapes) -> Variant:
        request = self.key and (*self.key, self.variants.propose(shapes).text)
        if request and (text := cache.recall("variants", request)):
            known = Variant.parse(text.decode())
            if known.match(shapes) is not None or (has_names(shapes) and not known.pinned):
                return known
        variant, trace = self.variants.choose(shapes)
        self._traced = {(variant.text,): trace}
        if request and variant.room:
            cache.remember("variants", request, variant.text.encode())
        return variant

    def compile(self, route: Route) -> tuple[Segment, Program | None]:
        trace, key = self._traced.pop(route, None), self.key and (*self.key, route)
        entry = key and cache.entry(*key)
        if entry and (text := cache.recall("segments", key)) and (program := cache.fetch(entry)):
            return _schema().validate_json(text), POOL.adopt(program)
        trace = trace or self.variants.trace(route)
        if not trace.graph.results:
            return trace.segment, None
        whole = trace.segment.is_whole and len(route) == 1
        graph = keep_in_place(trace.graph, self.kept) if whole and self.kept else trace.graph
        graph = optimize(graph, self.target, self.precision)
        program = lowered(graph, self.target, self.precision, self.choose).build(pack=POOL.pack)
        if entry:
            cache.keep(entry, program)
            cache.remember("segments", key, _schema().dump_json(trace.segment))
        return trace.segment, program

    def needed_sizes(self) -> dict[str, int]:
        return {name: least for name, (least, most) in self.variants.valid.items() if least == most}

    def heed(self, error: FreeSizeError | OutgrownError) -> None:
        self.variants.heed(error)
