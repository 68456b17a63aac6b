"""The `sdk` command.

A command is a function whose parameters use the types in `options`. Its module imports nothing
heavy at the top, so that `sdk targets` answers at once.
"""

import re
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

import core_compiler as cc

from . import demo, deploy, diagnose, models, plugins, tune

app = typer.Typer(
    help="Compile, run and inspect models, and make and test targets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PANELS = {
    "Getting started": (demo.demo, plugins.targets, plugins.doctor),
    "Models": (models.compile, models.run, models.bench, diagnose.explain, diagnose.verify, tune.tune),
    "Deploying": (deploy.export, deploy.fetch),
    "Writing a target": (plugins.new_target, plugins.test),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"core-sdk {metadata.version('core-sdk')}")
        raise typer.Exit


@app.callback()
def _sdk(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Prints the version.")
    ] = False,
) -> None:
    pass


def _check_quotes(args: Sequence[str]) -> None:
    """A target's options have one dash and a long name, as none of the command's has."""
    for flag, target, word in zip(args, args[1:], args[2:], strict=False):
        if flag in ("-t", "--target") and re.fullmatch(r"-[^-oi][\w-]+(=.*)?", word):
            print(f'error: put the target in quotes: {flag} "{target} {word}"', file=sys.stderr)
            sys.exit(2)


def main(args: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a failure, or with 2 for bad usage."""
    _check_quotes(sys.argv[1:] if args is None else args)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)
            app(args, prog_name="sdk")
    except cc.Error as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: there is not enough memory; use smaller inputs or a narrower precision")
