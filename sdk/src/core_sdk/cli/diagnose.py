"""`sdk explain` and `verify`."""

from __future__ import annotations

import sys
from pathlib import Path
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
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Writes it all as one self-contained page.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Runs the model, and adds a roofline plot to the page.")
    ] = False,
    shape: options.Shapes = None,
    limit: options.Limits = None,
    precision: options.Precision = None,
    records: options.Records = None,
    remote: options.Remote = None,
    json: options.Json = False,
) -> None:
    """Say what implements each kernel, and why every other candidate lost."""
    from .. import explanation

    if kernel is not None and not (ir or source):
        raise typer.BadParameter("it goes with --ir or --source", param_hint="--kernel")
    if profile and not html:
        raise typer.BadParameter("it goes with --html; see also `sdk bench`", param_hint="--profile")
    if ir or source or html:
        options.require_model(model, "a saved module keeps neither loop IR nor source")
    if not (ir or source or html):
        if options.is_compiled(model, target, shape, limit, precision, records):
            _, programs, flow = cc.read_module(model)  # Its target need not be installed here.
            _print_all([x.report for x in programs], json) if flow else _print(programs[0].report, {}, json)
            return
        module = options.module_of(model, target, shape, precision, records, limits=limit)
        if not isinstance(module, cc.DynamicModule):
            _print(module.program.report, {}, json)
            return
        if not module.modules:
            module.prepare()
        if json:
            _print_all([x.program.report for x in module.modules.values()], json)
        else:
            print(module.explain())
        return

    if html:
        options.check_destination(html, model, records)
    with output.working(f"Compiling {model.name}"):
        chosen = options.DEFAULT_TARGET if target is None else target
        shapes, limits = options.shapes_of(shape), options.shapes_of(limit)
        lowering = cc.lower(model, chosen, shapes=shapes, limits=limits, precision=precision, records=records)
        module = cc.Module(lowering.build(), lowering.target, remote)
    count = len(lowering.scheduled)
    if kernel is not None and kernel >= count:
        raise typer.BadParameter(f"there are {count} kernels, from 0", param_hint="--kernel")
    if html:
        with cc.replacing(html) as file:
            file.write(explanation.page(model.name, lowering, module, profile=profile).encode())
        print(f"Wrote {html}", file=sys.stderr)
    if ir or source or json:
        numbers = range(count) if kernel is None else [kernel]
        code = {n: explanation.code(lowering, n, ir=ir, source=source) for n in numbers}
        _print(module.program.report, code, json)


def _print_all(reports: list[cc.Report], json: bool) -> None:
    if json:
        output.print_json({"segments": reports})
    else:
        print(*reports, sep="\n\n")


def _print(report: cc.Report, code: dict[int, dict[str, str]], json: bool) -> None:
    if json:
        output.print_json(report, code=code)
        return
    print(report)
    for number, texts in code.items():
        for title, text in texts.items():
            print(f"\n--- {title} of kernel {number} ---\n{text}")


def verify(
    model: options.Model,
    target: options.Target = options.DEFAULT_TARGET,
    reference: Annotated[
        Literal["onnxruntime", "onnx", "definitions"] | None,
        typer.Option(help="What to compare with.", show_default="onnxruntime if it is installed"),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error allowed.", show_default="by type")
    ] = None,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    limit: options.Limits = None,
    precision: options.Precision = None,
    records: options.Records = None,
    remote: options.Remote = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Compare a model with an independent reference, and name the first kernel that diverges."""
    from ..checking.verify import verify

    options.require_model(model, "the reference needs its graph")
    with output.working(f"Verifying {model.name}"):
        verdict = verify(
            model,
            target,
            inputs=lambda specs: options.inputs_of(inputs, specs, seed),
            reference=reference,
            tolerance=tolerance,
            remote=remote,
            shapes=options.shapes_of(shape),
            limits=options.shapes_of(limit),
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
        outside = max(verdict.errors.values(), default=0) > verdict.tolerance
        within = f"{'not ' * outside}within {verdict.tolerance:g}"
        print(f"OK: {within}" if verdict.ok else f"FAILED: {within}; {verdict.cause}")
        if verdict.divergence:
            group = verdict.divergence.kernel
            print(f"  {group.workload}\n  from {', '.join(map(repr, group.nodes))}")
            print(f"  runs {group.implementation} {group.config} of plugin {group.plugin}")
    raise typer.Exit(0 if verdict.ok else 1)
