"""The arguments and options that commands share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import core_compiler as cc

from . import output

if TYPE_CHECKING:
    from core_compiler import Array

DEFAULT_TARGET = "llvm"

Model = Annotated[Path, typer.Argument(help="A model, such as an ONNX file.", show_default=False)]
ModelOrModule = Annotated[Path, typer.Argument(help="A model, or a compiled .ccm file.", show_default=False)]
Target = Annotated[str, typer.Option("--target", "-t", help="A kind with its options, a tag, or JSON.")]
OptionalTarget = Annotated[
    str | None,
    typer.Option("--target", "-t", help="What to compile a model for.", show_default=DEFAULT_TARGET),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1,3,224,224", help="Fixes an input's shape, or a free size. Repeatable."
    ),
]
Limits = Annotated[
    list[str] | None,
    typer.Option(
        "--limit",
        metavar="NAME=512",
        help="The most that a free size, or an input's shape, will be. Repeatable.",
    ),
]
State = Annotated[
    list[str] | None,
    typer.Option(
        "--state", metavar="INPUT=OUTPUT", help="An output that feeds an input in a session. Repeatable."
    ),
]
Precision = Annotated[
    Literal["fp16", "bf16"] | None, typer.Option(help="Multiplies in this type, and sums in fp32.")
]
Records = Annotated[Path | None, typer.Option(help="Tuning records to apply.")]
Remote = Annotated[str | None, typer.Option(metavar="URL", help="A device on another machine.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="An .npy, .npz, .safetensors or .pb file. Repeatable. Without one, inputs are seeded.",
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="The seed for generated data.")]
Json = Annotated[bool, typer.Option("--json", help="Prints JSON.")]


def shapes_of(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        parts = [part.strip() for part in sizes.split(",")] if sizes else []
        if not name or name in shapes or not all(part.isdecimal() for part in parts):
            problem = f"give each name once, as NAME=512 or NAME=1,3,224,224, not {text!r}"
            raise typer.BadParameter(problem, param_hint="--shape or --limit")
        shapes[name] = tuple(map(int, parts))
    return shapes


def state_of(texts: Sequence[str] | None) -> dict[str, str]:
    state = {fed: feeding for fed, _, feeding in (text.partition("=") for text in texts or ())}
    if len(state) < len(texts or ()) or not all(state.values()):
        raise typer.BadParameter("give each input once, as INPUT=OUTPUT", param_hint="--state")
    return state


def inputs_of(files: Sequence[str] | None, specs: Sequence[cc.TensorSpec], seed: int) -> dict[str, Array]:
    from .. import samples
    from ..checking import tensorfiles

    if files:
        return tensorfiles.gather(files, [spec.name for spec in specs])
    return samples.seeded_inputs(specs, seed)


def is_compiled(path: Path, *compile_options: object) -> bool:
    """Whether `path` is a saved module, to which no option for compiling can apply."""
    compiled = path.suffix.lower() == ".ccm"
    if compiled and any(compile_options):
        raise typer.BadParameter(f"{path} is compiled already; drop the options for compiling it")
    return compiled


def require_model(path: Path, reason: str) -> None:
    if is_compiled(path):
        raise typer.BadParameter(
            f"{path} is compiled already, and {reason}; give the model that it came from"
        )


def module_of(
    path: Path,
    target: str | None,
    shapes: Sequence[str] | None,
    precision: cc.Precision | None,
    records: Path | None,
    remote: str | None = None,
    limits: Sequence[str] | None = None,
    state: Sequence[str] | None = None,
) -> cc.Module:
    """A saved module, loaded, or a model, compiled."""
    if is_compiled(path, target, shapes, limits, state, precision, records):
        return cc.load(path, remote=remote)
    target, fixed = DEFAULT_TARGET if target is None else target, shapes_of(shapes)
    with output.working(f"Compiling {path.name}"):
        return cc.compile(
            path,
            target,
            shapes=fixed,
            limits=shapes_of(limits),
            state=state_of(state),
            precision=precision,
            records=records,
            remote=remote,
        )


def check_destination(destination: Path, *sources: Path | None) -> None:
    """Refuses, before any work is done, to write over something that the command reads."""
    try:
        cc.spare(cc.Registry.installed().files_of(*filter(None, sources)), destination)
    except cc.FileError as error:
        raise typer.BadParameter(str(error)) from None
    if not destination.parent.is_dir():
        raise cc.FileError(f"cannot write {destination}: there is no folder {destination.parent}")
