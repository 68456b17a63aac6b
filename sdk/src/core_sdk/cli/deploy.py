"""`sdk export` and `sdk fetch`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from . import options, output


def export(
    model: options.Model,
    target: options.Target = options.DEFAULT_TARGET,
    out: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder to write.", show_default="MODEL")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Begins each file's and function's name.", show_default="MODEL")
    ] = None,
    compiler: Annotated[
        str | None,
        typer.Option("--cc", metavar="COMMAND", help="A C compiler to link with.", show_default="zig"),
    ] = None,
    link: Annotated[bool, typer.Option(help="Also links a shared library and the example.")] = True,
    shape: options.Shapes = None,
    limit: options.Limits = None,
    state: options.State = None,
    precision: options.Precision = None,
    records: options.Records = None,
    json: options.Json = False,
) -> None:
    """Write a model as an object file with a C API, which needs no Python."""
    from ..export import export

    options.require_model(model, "an export is compiled another way")
    if compiler is not None and not link:
        raise typer.BadParameter("--cc is for linking, which --no-link turns off")
    with output.working(f"Exporting {model.name} (the first link for a triple takes a minute)"):
        exported = export(
            model,
            target,
            out or Path(model.stem),
            name=name,
            compiler=compiler,
            link=link,
            shapes=options.shapes_of(shape),
            limits=options.shapes_of(limit),
            state=options.state_of(state),
            precision=precision,
            records=records,
        )
    if json:
        output.print_json(vars(exported) | {"files": list(map(str, exported.files))})
        return
    output.table(("file", ">bytes"), ((x, f"{x.stat().st_size:,}") for x in exported.files))
    for note in exported.notes:
        print(note)


def fetch(
    targets: Annotated[list[str], typer.Argument(help="Targets, each quoted.", show_default=False)],
) -> None:
    """Download the emulator and libraries that a target needs to run on this machine."""
    from .. import tools

    def announce(bundle: tools.Bundle) -> None:
        print(f"Fetching {bundle.summary} into {bundle.path}", file=sys.stderr)

    for target in targets:
        print(f"Preparing {target}; the first link for a triple takes a minute", file=sys.stderr)
        device = tools.provide(target, announce)
        print(f"{target} is ready: it runs on {device.description}{' (emulated)' * device.emulated}.")
