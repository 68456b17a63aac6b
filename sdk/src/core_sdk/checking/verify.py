"""Compares a compiled model with an independent reference, and finds where they part."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

import core_compiler as cc
from core_compiler import Array

from ..samples import seeded_inputs
from .agreement import relative_error
from .probe import Probe
from .regions import first_wrong_region
from .tensorfiles import named

Reference: TypeAlias = Literal["onnxruntime", "onnx", "definitions"]

_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}
_FLOAT32 = 1e-4
_QUANTISED = 5e-2
"""A value next to a tie may round the other way than in the reference, and later layers spread that step."""


@dataclass(frozen=True)
class Divergence:
    """The first kernel whose result is not what its definition makes of the inputs that it got."""

    number: int
    kernel: cc.GroupReport
    problem: str


@dataclass(frozen=True)
class Verdict:
    """`errors` holds `relative_error` for each output. A failure has a `cause`."""

    target: str
    device: str
    emulated: bool
    reference: Reference
    tolerance: float
    errors: dict[str, float]
    cause: str | None = None
    divergence: Divergence | None = None

    @property
    def ok(self) -> bool:
        return self.cause is None


def best_reference(model: object) -> Reference:
    """ONNX Runtime if it is installed, since the `onnx` package's own evaluator is slow."""
    is_onnx = str(model).lower().endswith(".onnx") if _is_path(model) else hasattr(model, "opset_import")
    if not is_onnx:
        return "definitions"
    return "onnxruntime" if _has_onnxruntime() else "onnx"


def _has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def _is_path(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


def expected_outputs(model: Any, inputs: Mapping[str, Array], reference: Reference) -> list[Array]:
    if reference == "definitions":
        graph = cc.read(model, shapes={name: array.shape for name, array in inputs.items()})
        return graph.evaluate(inputs, wide=True)
    try:
        if reference == "onnx":
            from onnx.reference import ReferenceEvaluator

            session: Any = ReferenceEvaluator(os.fspath(model) if _is_path(model) else model)
        else:
            runtime = importlib.import_module("onnxruntime")
            options = runtime.SessionOptions()
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = 4
            source = os.fspath(model) if _is_path(model) else model.SerializeToString()
            session = runtime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return list(session.run(None, dict(inputs)))
    except Exception as error:  # neither has one type for its errors
        advice = "try another --reference" if _has_onnxruntime() else "pip install onnxruntime"
        raise cc.ModelError(f"the reference {reference} cannot run this model ({error}); {advice}") from None


def verify(
    model: object,
    target: cc.TargetLike,
    *,
    inputs: Callable[[Sequence[cc.TensorSpec]], Mapping[str, Array]] = seeded_inputs,
    reference: Reference | None = None,
    tolerance: float | None = None,
    remote: str | None = None,
    **options: Any,
) -> Verdict:
    """`inputs` makes the model's inputs, and `options` are those of `cc.lower`."""
    module = cc.compile(model, target, remote=remote, **options)
    arrays = inputs(module.inputs)
    if module.draws:
        if reference not in (None, "definitions"):
            raise cc.InputError(f"the reference {reference} draws other random numbers; use definitions")
        arrays, reference = {**arrays, "random_seed": np.zeros((), np.uint64)}, "definitions"
    outputs = dict(named(module.outputs, module.run(arrays)))
    reference = reference or best_reference(model)
    expected = dict(named(module.outputs, expected_outputs(model, arrays, reference)))
    errors = dict.fromkeys(outputs | expected, np.inf)
    errors |= {name: relative_error(outputs[name], expected[name]) for name in outputs.keys() & expected}
    parts = module.modules.values() if isinstance(module, cc.DynamicModule) else [module]
    groups = [group for part in parts for group in part.program.report.groups]
    quantised = any(group.dtypes[-1] in ("int8", "uint8") for group in groups)
    if tolerance is None:
        tolerance = max(_tolerance(x for group in groups for x in group.dtypes), _QUANTISED * quantised)

    cause = divergence = None
    failed = max(errors.values(), default=0) > tolerance
    if failed or quantised:  # So wide a tolerance could hide a wrong kernel.
        options |= {"shapes": {name: array.shape for name, array in arrays.items()}, "limits": None}
        try:
            lowering = cc.lower(model, module.target, **options)
            if lowering.graph.counts or lowering.bodies:
                raise cc.ModelError("its loops, or some of its sizes, depend on data")
        except cc.ModelError as error:
            cause = f"the kernel at fault cannot be found: {error}" if failed else None
        else:
            probe = None if isinstance(lowering, cc.Placement) else Probe(lowering)
            if probe:
                probe.run(module.device, arrays)
                divergence = _first_divergence(probe)
            elif wrong := first_wrong_region(lowering, module.device, arrays, _tolerance):
                divergence = Divergence(*wrong)
            if divergence:
                cause = f"kernel {divergence.number} is the first to diverge: {divergence.problem}"
            elif failed:
                cause = _blame(model, lowering.graph, probe, arrays, list(expected.values()), tolerance)
    device = module.device
    where = str(module.target), device.description, device.emulated
    return Verdict(*where, reference, tolerance, errors, cause, divergence)


def _tolerance(dtypes: Iterable[str]) -> float:
    return max((_TOLERANCES.get(dtype, _FLOAT32) for dtype in dtypes), default=_FLOAT32)


def _blame(
    model: object,
    graph: cc.Graph,
    probe: Probe | None,
    inputs: Mapping[str, Array],
    expected: list[Array],
    tolerance: float,
) -> str:
    """Where the fault lies when no kernel has it: at the last stage whose result is still right."""

    def agree(found: Iterable[Array]) -> bool:
        return all(error <= tolerance for error in map(relative_error, found, expected))

    if probe and agree(map(probe.array, graph.outputs.values())):
        return "it is right at fixed sizes with no buffers sharing memory: suspect the handling of those"
    if agree(graph.evaluate(inputs, wide=True)):
        return "every kernel is right, but their rounding adds up"
    if agree(expected_outputs(model, inputs, "definitions")):
        return "every kernel is right: a graph pass, or the precision, changed the result"
    return (
        "every kernel is right: the front end and the reference read the model differently, "
        "or it is too sensitive to rounding for this tolerance"
    )


def _first_divergence(probe: Probe) -> Divergence | None:
    overruns = dict(probe.overruns())
    for number, (group, _) in enumerate(probe.lowering.scheduled):
        known = {x: probe.array(x) for x in group.inputs if not x.is_constant}
        (right,) = cc.evaluate([group.root], known, wide=True)
        error = relative_error(probe.array(group.root), right)
        # A requantised result is off by one wherever rounding is a close call.
        dtypes = [value.dtype for value in (*group.inputs, *group.members)]
        rounds = group.root.dtype.size == 1 or any(member.op is cc.ops.rint for member in group.members)
        allowed = max(1e-2 * rounds, _tolerance(dtypes))
        if group in overruns or error > allowed:
            missed = np.count_nonzero(probe.untouched(group.root))
            problem = f"{missed} elements were never written" if error == np.inf and missed else None
            problem = overruns.get(group) or problem or f"its relative error is {error:.2g}"
            return Divergence(number, probe.program.report.groups[number], problem)
    return None
