"""`sdk explain` and `verify`."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

import core_compiler as cc

from . import options, output


def explain(
    model: options.ModelOrModule,
    target: options.OptionalTarget = None,
    ir: Annotated[bool, typer.Option("--ir", help="Adds the loop IR.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Adds the generated source.")] = False,
    kernel: Annotated[
        int | None, typer.Option(min=0, help="Limits the IR and source to this kernel's.")
    ] = None,
    shape: options.Shapes = None,
    precision: options.Precision = None,
    records: options.Records = None,
    json: options.Json = False,
) -> None:
    """Say what implements each kernel, and why every other candidate lost."""
    if kernel is not None and not (ir or source):
        raise typer.BadParameter("it goes with --ir or --source", param_hint="--kernel")
    code: dict[int, dict[str, str]] = {}
    if options.is_compiled(model, target, shape, precision, records, ir, source):
        report = cc.read_program(model).report
    else:
        with output.working(f"Compiling {model.name}"):
            lowering = cc.lower(
                model,
                options.DEFAULT_TARGET if target is None else target,
                shapes=options.shapes_of(shape),
                precision=precision,
                records=records,
            )
            report = lowering.build().report
        if kernel is not None and kernel >= len(report.groups):
            problem = f"the model has {len(report.groups)} kernels, counted from 0"
            raise typer.BadParameter(problem, param_hint="--kernel")
        numbers = range(len(report.groups)) if kernel is None else [kernel]
        code = {n: _code(lowering, n, ir, source) for n in numbers if ir or source}
    if json:
        output.print_json(report, code=code)
        return
    print(report)
    for number, texts in code.items():
        for title, text in texts.items():
            print(f"\n--- {title} of kernel {number} ---\n{text}")


def _code(lowering: cc.Lowering, number: int, ir: bool, source: bool) -> dict[str, str]:
    kernels, target = lowering.scheduled[number][1].kernels, lowering.target
    texts = {"ir": "\n".join(map(str, kernels))} if ir else {}
    if source:
        codegen = target.registry.codegen(target)
        texts["source"] = "\n".join(codegen.source(kernel, target) for kernel in kernels)
    return texts


def verify(
    model: options.Model,
    target: options.Target = options.DEFAULT_TARGET,
    reference: Annotated[
        Literal["onnxruntime", "onnx", "definitions"] | None,
        typer.Option(help="What to compare with.", show_default="onnxruntime if it is installed"),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative error allowed.", show_default="by type"),
    ] = None,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    precision: options.Precision = None,
    records: options.Records = None,
    remote: options.Remote = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Compare a model with an independent reference, and name the first kernel that diverges."""
    from ..verify import verify

    with output.working(f"Verifying {model.name}"):
        verdict = verify(
            model,
            target,
            inputs=lambda specs: options.inputs_of(inputs, specs, seed),
            reference=reference,
            tolerance=tolerance,
            remote=remote,
            shapes=options.shapes_of(shape),
            precision=precision,
            records=records,
        )
    if json:
        output.print_json(verdict, ok=verdict.ok)
    else:
        emulated = " (emulated)" * verdict.emulated
        print(f"{verdict.target} on {verdict.device}{emulated}, against {verdict.reference}")
        rows = ((name, f"{error:.1e}") for name, error in verdict.errors.items())
        output.table(("output", ">relative error"), rows)
        within = f"within {verdict.tolerance:g}"
        print(f"OK: {within}" if verdict.ok else f"FAILED: not {within}; {verdict.cause}")
        if verdict.divergence:
            group = verdict.divergence.kernel
            print(f"  {group.workload}\n  from {', '.join(map(repr, group.nodes))}")
            print(f"  runs {group.implementation} {group.config} of plugin {group.plugin}")
    raise typer.Exit(not verdict.ok)
