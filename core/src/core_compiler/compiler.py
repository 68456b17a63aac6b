"""`compile`: a model in, a module out."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from . import cache
from .backend import Frontend, Precision
from .dtypes import Shape
from .errors import InputError, ModelError, suggest
from .graph import Graph
from .module import Module
from .pipeline import Chooser, Lowering, optimize
from .records import chooser
from .registry import Registry
from .target import Target, TargetLike


def compile(
    model: object,
    target: TargetLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: Precision | None = None,
    registry: Registry | None = None,
    remote: str | None = None,
    records: str | os.PathLike[str] | None = None,
    choose: Chooser | None = None,
) -> Module:
    """Compiles a `Graph`, or a file or object that a front end reads.

    `shapes` fixes the shapes of inputs. `precision` lets products use a narrower type than the
    model's. `registry` is a private set of plugins, `remote` the URL of a device to run on,
    `records` a file of tuning records to apply, and `choose` overrides dispatch.
    """
    target = Target.parse(target, registry)
    if records is not None and choose is None:
        choose = chooser(Path(records), target)
    entry = None
    if not isinstance(model, Graph) and choose is None and (code := target.registry.fingerprint):
        if content := frontend_for(model, target.registry).digest(model):
            machine = {
                k: sorted(v) if isinstance(v, frozenset) else v
                for k, v in asdict(target.machine).items()
            }
            entry = cache.entry(
                content, code, str(target), machine, sorted(_checked(shapes).items()), precision
            )
    program = cache.fetch(entry) if entry else None
    if program is None:
        program = lower(model, target, shapes=shapes, precision=precision, choose=choose).build()
        if entry:
            cache.keep(entry, program)
    return Module(program, target, remote)


def lower(
    model: object,
    target: TargetLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: Precision | None = None,
    choose: Chooser | None = None,
) -> Lowering:
    """`compile`, as far as the loop IR."""
    target = Target.parse(target)
    if precision not in (None, *get_args(Precision)):
        raise InputError(
            f"there is no precision {precision!r}. {suggest(str(precision), get_args(Precision))}"
        )
    graph = read(model, shapes=shapes, registry=target.registry)
    return Lowering(optimize(graph, target, precision), target, choose)


def read(
    model: object,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    registry: Registry | None = None,
) -> Graph:
    """The graph of a model, before any pass."""
    if not isinstance(model, Graph):
        return frontend_for(model, registry or Registry.installed()).read(model, _checked(shapes))
    for name, shape in _checked(shapes).items():
        if name not in model.inputs or model.inputs[name].shape != shape:
            raise InputError(
                f"the graph has no input {name!r} of shape {shape}; a Graph's shapes are fixed"
            )
    if not model.outputs:
        raise ModelError("the graph has no outputs; name one with graph.output(name, value)")
    return model


def frontend_for(model: object, registry: Registry) -> Frontend:
    frontends: list[Frontend] = [frontend for _, frontend in registry.collect("frontends")]
    for frontend in frontends:
        if frontend.accepts(model):
            return frontend
    given = (
        os.fspath(model) if isinstance(model, str | os.PathLike) else f"a {type(model).__name__}"
    )
    installed = ", ".join(frontend.name for frontend in frontends) or "none; install core-sdk"
    raise ModelError(f"no front end reads {given} (installed: {installed})")


def _checked(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, Shape]:
    try:
        checked = {
            name: tuple(map(operator.index, shape)) for name, shape in (shapes or {}).items()
        }
        if all(size >= 0 for shape in checked.values() for size in shape):
            return checked
    except (TypeError, AttributeError):
        pass
    raise InputError(f"shapes must map input names to sizes of 0 or more, not {shapes!r}")
