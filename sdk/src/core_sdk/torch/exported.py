"""A `torch.export` program, as a model."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument

import core_compiler as cc

from .calls import Call, Function, Number, Ref, read
from .decompositions import for_export
from .model import Model
from .scope import bound
from .table import lowering_of
from .tensors import to_array


@contextmanager
def _reporting(problem: str) -> Iterator[None]:
    """PyTorch has no one error for a program that it cannot handle, and buries the first cause."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # it trips its own deprecation
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise cc.ModelError(f"{problem}: {reason}") from error


def load(path: Path) -> Any:
    with _reporting(f"{path} is damaged, or was not written by torch.export.save"):
        return torch.export.load(path)


def model_of(program: Any) -> Model:
    with _reporting("PyTorch cannot reduce the program to its core operators"):
        lowered = program.run_decompositions(for_export())
    signature, function = lowered.graph_signature, read(lowered.graph_module)
    if changed := [x.target for x in signature.output_specs if x.kind.name.endswith("MUTATION")]:
        raise cc.ModelError(
            f"the program changes {changed[0]!r} in place, and a module keeps no state; "
            "call model.eval() before exporting it, or have it return the new value"
        )
    function.calls, function.symbols = [bound(x, function.types) for x in function.calls], {}
    for call in _computing(function):
        if not lowering_of(call.op):
            raise cc.ModelError(
                f"node {call.name!r} ({call.op}) is not supported; "
                'torch.compile(model, backend="core") leaves such operators to PyTorch'
            )
    stored, inputs, weights = lowered.state_dict | lowered.constants, [], {}
    for name, spec in zip(function.inputs, signature.input_specs, strict=True):
        if spec.target is not None:
            weights[name] = functools.partial(to_array, stored[spec.target].cpu().clone())
        if not isinstance(spec.arg, ConstantArgument):
            inputs.append(name)
    named = zip(function.results, program.graph_signature.user_outputs, strict=True)
    outputs: dict[str, str] = {}
    for number, (result, name) in enumerate(named):
        if isinstance(result, Ref):
            outputs[f"{name} {number}" if name in outputs else name] = result.name
    # A program holds for sizes of 0 and 1 too, although it is traced as if they were at least 2.
    spans = ((x, span.lower, span.upper) for x, span in lowered.range_constraints.items() if span.is_int)
    function.ranges = {x: (int(least) if least > 2 else 0, int(min(most, 2**62))) for x, least, most in spans}
    function.inputs, function.results = inputs, list(outputs.values())
    return Model(function, weights, names=list(outputs))


def _computing(function: Function) -> Iterator[Call]:
    """The calls that need lowerings, whichever branches are taken."""
    yield from (
        x for x in function.calls if isinstance(x.op, str) and not isinstance(function.types[x.name], Number)
    )
    for branch in function.constants.values():
        yield from _computing(read(branch)) if isinstance(branch, torch.fx.GraphModule) else ()
