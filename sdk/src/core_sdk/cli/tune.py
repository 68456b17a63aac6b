"""`sdk tune`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from . import options, output

if TYPE_CHECKING:
    from ..tuning import Progress

_HEADINGS = ("kernel", ">uses", ">tried", ">untuned", ">best", "with")


def tune(
    model: options.Model,
    records: Annotated[Path, typer.Option(help="The file to append trials to, and to resume from.")],
    target: options.Target = options.DEFAULT_TARGET,
    trials: Annotated[int | None, typer.Option(min=1, help="How many more trials to run.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="How long to search.")] = None,
    search: Annotated[
        Literal["guided", "random", "exhaustive"] | None,
        typer.Option(help="How to pick candidates.", show_default="guided, if XGBoost is installed"),
    ] = None,
    patience: Annotated[
        int | None, typer.Option(min=1, help="Leaves a kernel after this many trials with no gain.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds after which a trial has failed.")] = 60,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler with devices.")
    ] = None,
    shape: options.Shapes = None,
    limit: options.Limits = None,
    precision: options.Precision = None,
    remote: options.Remote = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Searches for faster configurations of a model's kernels on the real device."""
    from .. import tuning

    if trials is None and seconds is None and search != "exhaustive":
        raise typer.BadParameter("give a budget with --trials or --seconds")
    options.require_model(model, "tuning compiles it many ways")
    options.check_destination(records, model)
    with output.working(f"Compiling {model.name}") as say:
        try:
            result = tuning.tune(
                model,
                target,
                records,
                trials=trials,
                seconds=seconds,
                search=search,
                patience=patience,
                seed=seed,
                shapes=options.shapes_of(shape),
                limits=options.shapes_of(limit),
                precision=precision,
                remote=remote,
                cluster=cluster,
                timeout=timeout,
                report=lambda progress: say(_live(progress)),
            )
        except KeyboardInterrupt:
            sys.exit(f"interrupted; the finished trials are in {records}, and the same command resumes")
    if json:
        output.print_json(result)
        return
    output.table(_HEADINGS, _rows(result))
    measured = "" if result.measured_gain is None else f", measured {result.measured_gain:.2f}x"
    print(f"{_summary(result)}{measured}\nApply them with --records {records}")


def _rows(progress: Progress) -> list[tuple[object, ...]]:
    """The tasks, the one that takes most of the model's time first."""

    def shown(time: float | None) -> str:
        return "-" if time is None else output.duration(time, progress.unit)

    tasks = sorted(progress.tasks, key=lambda task: -task.count * (task.best or 0))
    return [
        (x.workload, x.count, f"{x.trials}/{x.candidates}", shown(x.untuned), shown(x.best), x.schedule)
        for x in tasks
    ]


def _summary(progress: Progress) -> str:
    trials = f"{progress.trials} trials, {progress.failures} failed"
    return f"{trials}; whole-model gain: estimated {progress.estimated_gain:.2f}x"


def _live(progress: Progress) -> str:
    lines = ["{3:>10} -> {4:>10} {2:>9}  {0}".format(*row) for row in _rows(progress)[:20]]
    return "\n".join([_summary(progress), *lines])
