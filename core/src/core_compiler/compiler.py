"""`compile`: a model in, a module out."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias, get_args

from .errors import Error, InputError, ModelError, suggest
from .graph.graph import Graph
from .graph.replay import Replay
from .graph.tracing import Traceable
from .lowering.pipeline import Chooser, Lowering, optimize
from .lowering.placement import lowered
from .lowering.planning import pack_and_discard
from .lowering.records import chooser
from .lowering.sharing import POOL
from .lowering.specialising import Specialiser
from .lowering.variants import PinnedError, Variants
from .overriding import Overrides
from .plugins.backend import Frontend, Precision
from .plugins.offload import host_of
from .plugins.registry import Registry
from .plugins.target import Target, TargetLike
from .runtime import cache
from .runtime.dynamic import DynamicModule
from .runtime.module import Module
from .runtime.routes import free_shapes, with_shapes
from .runtime.sessions import check_state
from .runtime.storage import Flow

Sizes: TypeAlias = Mapping[str, Sequence[int] | int]

_BUDGET = 1 << 30
"""The bytes that one tensor may take, for the sake of limits that nobody asked for."""


def compile(
    model: object,
    target: TargetLike = "default",
    *,
    shapes: Sizes | None = None,
    limits: Sizes | None = None,
    state: Mapping[str, str] | None = None,
    precision: Precision | None = None,
    registry: Registry | None = None,
    remote: str | None = None,
    records: str | os.PathLike[str] | None = None,
    choose: Chooser | None = None,
) -> Module:
    """Compiles a `Graph`, or a file or object that a front end reads.

    `shapes` fixes inputs' shapes, or free sizes by their names, and `limits` bounds them in the same
    way. Any left free make a `DynamicModule`. `state` has the output that feeds each of some inputs
    in a `Module.session`. `precision` lets products use a narrower type than the model's.
    `registry` is a private set of plugins, `remote` the URL of a device to run on, `records`
    a file of tuning records to apply, and `choose` overrides dispatch.
    """
    target = Target.parse(target, registry)
    _check_precision(precision)
    sizes = _checked(shapes), _checked(limits)
    frontend = None if isinstance(model, Graph) else frontend_for(model, target.registry)
    content = frontend.digest(model) if frontend else None
    key = None if choose else _cache_key(content, target, sizes, precision)
    module = _compile(model, key, target, sizes, dict(state or {}), precision, remote, records, choose)
    if frontend and frontend.has_defaults(model):
        options: Any = dict(
            limits=sizes[1], state=state, precision=precision, remote=remote, records=records, choose=choose
        )
        model = Path(model).absolute() if isinstance(model, str | os.PathLike) else model
        module.overrides = Overrides(
            lambda given: compile(model, target, shapes={**sizes[0], **given}, **options),
            lambda: frontend.digest(model) == content,
        )
    module.sources = tuple(Path(x).absolute() for x in (model, records) if isinstance(x, str | os.PathLike))
    return module


def _compile(
    model: object,
    key: tuple[object, ...] | None,
    target: Target,
    sizes: tuple[Sizes, Sizes],
    state: dict[str, str],
    precision: Precision | None,
    remote: str | None,
    records: str | os.PathLike[str] | None,
    choose: Chooser | None,
) -> Module:
    if records is not None and choose is None:
        choose = recorded = chooser(Path(records), target)
        key = key and (*key, recorded.digest)
    kept = state if state and _keeps_state(target, remote) else {}
    key = key and (*key, state, bool(kept))
    entry = key and cache.entry(*key)
    shared = isinstance(model, Traceable)  # a part of a model, whose other parts may have the same weights
    if entry and (program := cache.fetch(entry)):
        return Module(POOL.adopt(program) if shared else program, target, remote)
    source = _open(model, *sizes, target.registry, target, stateful=bool(state))
    if isinstance(source, Graph):
        # Packing empties this copy, which frees each weight that the caller does not hold.
        source = optimize(source, target, precision).copy()
        program = lowered(source, target, precision, choose).build(
            pack=POOL.pack if shared else pack_and_discard
        )
        if entry:
            cache.keep(entry, program)
        return Module(program, target, remote)
    flow = Flow(tuple(source.model.inputs), tuple(source.model.outputs), state=state)
    check_state(state, flow.inputs, flow.outputs)
    module = DynamicModule(
        flow, (), target, remote, Specialiser(source, target, precision, choose, key, kept)
    )
    if not source.unbounded:
        with suppress(PinnedError):  # its runs will compile what they need
            module.prepare()
    return module


def lower(
    model: object,
    target: TargetLike = "default",
    *,
    shapes: Sizes | None = None,
    limits: Sizes | None = None,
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
    graph = _only_graph(_open(model, _checked(shapes), _checked(limits), target.registry, target))
    return lowered(optimize(graph, target, precision), target, precision, choose)


def read(
    model: object,
    *,
    shapes: Sizes | None = None,
    limits: Sizes | None = None,
    registry: Registry | None = None,
) -> Graph:
    """The one graph of a model, before any pass."""
    return _only_graph(_open(model, _checked(shapes), _checked(limits), registry or Registry.installed()))


def _only_graph(source: Graph | Variants) -> Graph:
    if isinstance(source, Graph):
        return source
    if unbounded := source.unbounded:
        raise InputError(free_shapes(unbounded))
    _, trace = source.choose([x.axes for x in source.model.inputs])
    if reason := trace.segment.reason:
        raise ModelError(f"this needs a single graph, but {reason}; only compile and run can follow that")
    return trace.graph


def _open(
    model: object,
    shapes: Sizes,
    limits: Sizes,
    registry: Registry,
    target: Target | None = None,
    *,
    stateful: bool = False,
) -> Graph | Variants:
    """The model's graph, if it has no state and one program serves every run."""
    if isinstance(model, Graph):
        for name, shape in {**shapes, **limits}.items():
            if name not in model.inputs or model.inputs[name].shape != shape:
                raise InputError(
                    f"the graph has no input {name!r} of shape {shape}; a Graph's shapes are its own"
                )
        if not model.outputs:
            raise ModelError("the graph has no outputs; name one with graph.output(name, value)")
        source: Graph | Traceable = model
    else:
        whole = {name: tuple(shape) for name, shape in shapes.items() if not isinstance(shape, int)}
        source = frontend_for(model, registry).read(model, whole)
    if isinstance(source, Graph):
        if not stateful:
            return source
        source = Replay(source)
        limits = source.limits
    source.inputs = with_shapes(source.inputs, shapes)
    budget = min(_BUDGET, target.machine.max_buffer_bytes // 4) if target else _BUDGET
    variants = Variants.of(source, limits, budget, bool(target and target.kind.runs_loops))
    if all(x.fixed for x in source.inputs) and not stateful:
        _, trace = variants.choose([x.shape for x in source.inputs])
        if trace.segment.is_whole and not trace.graph.counts:
            return trace.graph
    return variants


def _keeps_state(target: Target, remote: str | None) -> bool:
    try:
        return not host_of(target) and target.registry.device(target, remote).keeps_state
    except Error:  # It is being compiled for another machine.
        return False


def _cache_key(
    content: str | None, target: Target, sizes: tuple[Sizes, Sizes], precision: Precision | None
) -> tuple[object, ...] | None:
    if not content or not (code := target.registry.fingerprint):
        return None
    facts = [fact for x in (target, host_of(target)) if x for fact in asdict(x.machine).items()]
    machines = [(k, sorted(v) if isinstance(v, frozenset) else v) for k, v in facts]
    return content, code, str(target), machines, [sorted(x.items()) for x in sizes], precision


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


def _checked(sizes: Sizes | None) -> Sizes:
    try:
        checked: Sizes = {
            name: tuple(map(operator.index, x)) if isinstance(x, Iterable) else operator.index(x)
            for name, x in (sizes or {}).items()
        }
        if all(0 <= n < 2**31 for x in checked.values() for n in ([x] if isinstance(x, int) else x)):
            return checked
    except (TypeError, AttributeError):
        pass
    raise InputError(
        f"shapes and limits map names to sizes of 0 or more, or to tuples of them, not {sizes!r}"
    )
