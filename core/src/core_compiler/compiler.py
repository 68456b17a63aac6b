"""`compile`: a model in, a module out."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from .dtypes import Shape
from .errors import InputError, ModelError, suggest
from .graph.graph import Graph
from .graph.tracing import Route, Trace, Traceable
from .lowering.pipeline import Chooser, Lowering, optimize
from .lowering.placement import lowered
from .lowering.planning import pack_and_discard
from .lowering.records import chooser
from .lowering.sharing import WeightPool
from .plugins.backend import Frontend, Precision
from .plugins.offload import host_of
from .plugins.registry import Registry
from .plugins.target import Target, TargetLike
from .runtime import cache
from .runtime.dynamic import DynamicModule, free_shapes, route_of, with_shapes
from .runtime.module import Module
from .runtime.program import Program
from .runtime.storage import Flow, read_module


def compile(
    model: object,
    target: TargetLike = "default",
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: Precision | None = None,
    registry: Registry | None = None,
    remote: str | None = None,
    records: str | os.PathLike[str] | None = None,
    choose: Chooser | None = None,
) -> Module:
    """Compiles a `Graph`, or a file or object that a front end reads.

    `shapes` fixes the shapes of inputs; any left free make a `DynamicModule`. `precision` lets
    products use a narrower type than the model's. `registry` is a private set of plugins, `remote`
    the URL of a device to run on, `records` a file of tuning records to apply, and `choose`
    overrides dispatch.
    """
    target = Target.parse(target, registry)
    _check_precision(precision)
    module = _compile(model, target, shapes, precision, remote, records, choose)
    module.sources = tuple(Path(x).absolute() for x in (model, records) if isinstance(x, str | os.PathLike))
    return module


def _compile(
    model: object,
    target: Target,
    shapes: Mapping[str, Sequence[int]] | None,
    precision: Precision | None,
    remote: str | None,
    records: str | os.PathLike[str] | None,
    choose: Chooser | None,
) -> Module:
    key = None if choose else _cache_key(model, target, shapes, precision)
    if records is not None and choose is None:
        choose = recorded = chooser(Path(records), target)
        key = key and (*key, recorded.digest)
    entry = key and cache.entry(*key)
    if entry and (program := cache.fetch(entry)):
        return Module(program, target, remote)
    source = _open(model, shapes, target.registry)
    if isinstance(source, Graph):
        # Packing empties this copy, which frees each weight that the caller does not hold.
        source = optimize(source, target, precision).copy()
        program = lowered(source, target, precision, choose).build(pack=pack_and_discard)
        if entry:
            cache.keep(entry, program)
        return Module(program, target, remote)

    pool = WeightPool()

    def build(graph: Graph, route: Route) -> Program:
        entry = key and cache.entry(*key, route)
        if entry and (program := cache.fetch(entry)):
            return pool.adopt(program)
        program = lowered(optimize(graph, target, precision), target, precision, choose).build(pack=pool.pack)
        if entry:
            cache.keep(entry, program)
        return program

    flow = Flow(tuple(source.inputs), tuple(source.outputs))
    module = DynamicModule(flow, (), target, remote, (source, build))
    if all(x.fixed for x in source.inputs):
        module.prepare()
    return module


def load(
    path: str | os.PathLike[str], *, registry: Registry | None = None, remote: str | None = None
) -> Module:
    """Opens a saved module, and checks that its device can run it.

    A module holds native code: open only files that you would run as programs.
    """
    described, programs, flow = read_module(Path(path))
    target = Target.parse(described, registry)
    if not flow:
        module = Module(programs[0], target, remote)
        _ = module.executable
        return module
    dynamic = DynamicModule(flow, programs, target, remote)
    for module in list(dynamic.modules.values())[:1]:
        _ = module.executable
    return dynamic


def lower(
    model: object,
    target: TargetLike = "default",
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: Precision | None = None,
    registry: Registry | None = None,
    records: str | os.PathLike[str] | None = None,
    choose: Chooser | None = None,
) -> Lowering:
    """`compile`, as far as the loop IR, for a model that is one graph."""
    target = Target.parse(target, registry)
    _check_precision(precision)
    if records is not None and choose is None:
        choose = chooser(Path(records), target)
    graph = read(model, shapes=shapes, registry=target.registry)
    return lowered(optimize(graph, target, precision), target, precision, choose)


def read(
    model: object, *, shapes: Mapping[str, Sequence[int]] | None = None, registry: Registry | None = None
) -> Graph:
    """The one graph of a model, before any pass."""
    source = _open(model, shapes, registry or Registry.installed())
    if isinstance(source, Graph):
        return source
    if free := [x for x in source.inputs if not x.fixed]:
        raise InputError(free_shapes(free))
    reason = Trace(source, route_of(source.inputs)).segment.reason
    raise ModelError(f"this needs a single graph, but {reason}; only compile and run can follow that")


def _open(model: object, shapes: Mapping[str, Sequence[int]] | None, registry: Registry) -> Graph | Traceable:
    """The model's graph, if one serves every run."""
    if isinstance(model, Graph):
        for name, shape in _checked(shapes).items():
            if name not in model.inputs or model.inputs[name].shape != shape:
                raise InputError(
                    f"the graph has no input {name!r} of shape {shape}; a Graph's shapes are fixed"
                )
        if not model.outputs:
            raise ModelError("the graph has no outputs; name one with graph.output(name, value)")
        return model
    source = frontend_for(model, registry).read(model, _checked(shapes))
    if isinstance(source, Traceable):
        source.inputs = with_shapes(source.inputs, _checked(shapes))
        if all(x.fixed for x in source.inputs):
            trace = Trace(source, route_of(source.inputs))
            return source if trace.segment.reason else trace.graph
    return source


def _cache_key(
    model: object, target: Target, shapes: Mapping[str, Sequence[int]] | None, precision: Precision | None
) -> tuple[object, ...] | None:
    if isinstance(model, Graph) or not (code := target.registry.fingerprint):
        return None
    if not (content := frontend_for(model, target.registry).digest(model)):
        return None
    facts = [fact for x in (target, host_of(target)) if x for fact in asdict(x.machine).items()]
    machines = [(k, sorted(v) if isinstance(v, frozenset) else v) for k, v in facts]
    return content, code, str(target), machines, sorted(_checked(shapes).items()), precision


def _check_precision(precision: Precision | None) -> None:
    if precision not in (None, *get_args(Precision)):
        raise InputError(
            f"there is no precision {precision!r}. {suggest(str(precision), get_args(Precision))}"
        )


def frontend_for(model: object, registry: Registry) -> Frontend:
    frontends: list[Frontend] = [frontend for _, frontend in registry.collect("frontends")]
    for frontend in frontends:
        if frontend.accepts(model):
            return frontend
    given = os.fspath(model) if isinstance(model, str | os.PathLike) else f"a {type(model).__name__}"
    installed = ", ".join(frontend.name for frontend in frontends) or "none; install core-sdk"
    raise ModelError(f"no front end reads {given} (installed: {installed})")


def _checked(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, Shape]:
    try:
        checked = {name: tuple(map(operator.index, shape)) for name, shape in (shapes or {}).items()}
        if all(size >= 0 for shape in checked.values() for size in shape):
            return checked
    except (TypeError, AttributeError):
        pass
    raise InputError(f"shapes must map input names to sizes of 0 or more, not {shapes!r}")
