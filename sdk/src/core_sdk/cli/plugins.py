"""`sdk targets`, `doctor`, `new-target` and `test`."""

from __future__ import annotations

import shlex
from json import loads
from pathlib import Path
from typing import Annotated, Literal

import typer

import core_compiler as cc

from . import options, output


def targets(json: options.Json = False) -> None:
    """List the installed targets. This imports no toolchain and probes no device."""
    registry = cc.Registry.installed()
    kinds = [
        {
            "name": kind.name,
            "plugin": ", ".join(x.distribution or x.name for x in registry.owners(kind.name)),
            "summary": kind.summary,
            "keys": [kind.name, *kind.keys],
            "options": [f"-{name.replace('_', '-')}" for name in kind.options.model_fields],
            "devices": kind.devices,
            "tags": dict(kind.tags),
        }
        for kind in cc.targets()
    ]
    known = (x for _, x in registry.collect("targets") if isinstance(x, cc.KnownTarget))
    broken = {x.name: x.problem for x in registry.plugins.values() if x.problem}
    absent = {x.name: x.distribution for x in known if x.name not in {*registry.kinds, *broken}}
    if json:
        output.print_json({"targets": kinds, "not_installed": absent, "broken": broken})
        return
    for kind in kinds:
        print(f"{kind['name']} ({kind['plugin']})  {kind['summary']}".rstrip())
        for label in ("keys", "options", "devices", "tags"):
            if kind[label]:
                print(f"    {label:8}{' '.join(kind[label])}")
    for name, distribution in absent.items():
        print(f"{name}: not installed; it comes with {distribution}")
    for name, problem in broken.items():
        print(f"{name}: broken; {problem}")


def doctor(json: options.Json = False) -> None:
    """Check every plugin, toolchain and device, and say how to mend what is wrong."""
    from ..checking.doctor import diagnose

    with output.working("Trying each target"):
        found = diagnose()
    if json:
        output.print_json(found, ok=found.ok)
    else:
        headings = ("plugin", "distribution", "version", f"API (the core has {found.api})", "state")
        output.table(headings, map(_plugin_row, found.plugins))
        print()
        devices = ((x.kind, (x.device or "none") + " (emulated)" * x.emulated) for x in found.targets)
        output.table(("target", "device"), devices)
        print()
        for finding in found.findings:
            print(f"{'error' if finding.fatal else 'warning'}: {finding}")
        if not found.findings:
            print("Nothing is wrong.")
    raise typer.Exit(0 if found.ok else 1)


def _plugin_row(x: cc.Plugin) -> tuple[object, ...]:
    api = "{} to {}".format(*x.api) if isinstance(x.api, tuple) and len(x.api) > 1 else "unknown"
    return x.name, x.distribution, x.version, api, "broken" if x.problem else "loaded"


def new_target(
    name: Annotated[str, typer.Argument(help="Lower-case letters, digits and underscores.")],
    extends: Annotated[
        Literal["llvm"] | None, typer.Option(help="Adds a device to a kind, and inherits the rest.")
    ] = None,
    library: Annotated[
        bool, typer.Option("--library", help="Hands chosen ops to a vendor's C library.")
    ] = False,
    accelerator: Annotated[
        bool, typer.Option("--accelerator", help="Runs quantised layers on a matrix unit beside a host.")
    ] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Runs grids of threads, through your dialect and driver.")
    ] = False,
) -> None:
    """Write a working plugin for a new target into ./core-plugin-NAME."""
    from .scaffold import scaffold

    flags = {"extends": extends, "library": library, "accelerator": accelerator, "gpu": gpu}
    shapes = [shape for shape, given in flags.items() if given] or ["kind"]
    if len(shapes) > 1:
        raise typer.BadParameter(f"choose --{shapes[0]} or --{shapes[1]}, not both")
    folder = scaffold(name, shapes[0], Path())
    print(f"Wrote {folder}. Next:\n  pip install -e {shlex.quote(f'./{folder}')}\n  sdk test {name}")


def test(
    target: Annotated[str, typer.Argument(help="A kind with its options, in quotes, or a tag.")],
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Every type and shape, and more configurations.")
    ] = False,
    case: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only these cases, such as 'conv.*'.")
    ] = None,
    schedule: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this schedule, in every configuration.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="JSON", help="Only this configuration of --schedule.")
    ] = None,
    device: Annotated[
        bool, typer.Option(help="Without a device, kernels are interpreted and compiled.")
    ] = True,
    remote: options.Remote = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Run the conformance suite on a target."""
    from .. import conformance

    try:
        settings = None if config is None else dict(loads(config))
    except (ValueError, TypeError):
        raise typer.BadParameter("it must be a JSON object", param_hint="--config") from None
    if settings is not None and schedule is None:
        raise typer.BadParameter("it goes with --schedule", param_hint="--config")
    with output.working("Checking the descriptor and the device") as say:
        outcome = conformance.run(
            target,
            thorough=thorough,
            only=case or (),
            schedule=schedule,
            config=settings,
            seed=seed,
            remote=remote,
            device=device,
            progress=lambda done, total: say(f"{done} of {total} trials done"),
        )
    if json:
        output.print_json(outcome, ok=outcome.ok)
    else:
        print(outcome)
    raise typer.Exit(0 if outcome.ok else 1)
