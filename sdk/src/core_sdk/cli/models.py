"""`sdk compile`, `run` and `bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options, output

if TYPE_CHECKING:
    from core_compiler import Array

    from ..checking.timing import Profile

_FIGURES = ("min", "mean", "max")


def compile(
    model: options.Model,
    target: options.Target = options.DEFAULT_TARGET,
    out: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write.", show_default="MODEL.ccm")
    ] = None,
    shape: options.Shapes = None,
    limit: options.Limits = None,
    state: options.State = None,
    precision: options.Precision = None,
    records: options.Records = None,
    json: options.Json = False,
) -> None:
    """Compile a model into a file that `sdk run` and `cc.load` open."""
    out = out or Path(f"{model.stem}.ccm")
    if out.suffix.lower() != ".ccm":
        raise typer.BadParameter(f"name it NAME.ccm, not {out}", param_hint="--output")
    options.check_destination(out, model, records)
    module = options.module_of(model, target, shape, precision, records, limits=limit, state=state)
    module.save(out)
    size = out.stat().st_size
    if json:
        facts = {"file": str(out), "bytes": size, "target": str(module.target)}
        output.print_json(facts | {"inputs": module.inputs, "outputs": module.outputs})
    else:
        print(f"{out}: compiled for {module.target}, {size / 1e6:.1f} MB")


def run(
    model: options.ModelOrModule,
    target: options.OptionalTarget = None,
    inputs: options.Inputs = None,
    out: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz, .safetensors, .npy or .pb file to write.")
    ] = None,
    shape: options.Shapes = None,
    limit: options.Limits = None,
    precision: options.Precision = None,
    records: options.Records = None,
    remote: options.Remote = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from ..checking import tensorfiles

    if out:
        tensorfiles.format_of(out)
        # In NAME=FILE, either part may hold an equals sign.
        files = [Path(x.split("=", n)[-1]) for x in inputs or () for n in range(x.count("=") + 1)]
        options.check_destination(out, model, records, *files)
    module = options.module_of(model, target, shape, precision, records, remote, limit)
    results = module.run(options.inputs_of(inputs, module.inputs, seed))
    arrays = dict(tensorfiles.named(module.outputs, results))
    if out:
        tensorfiles.write(out, arrays)
    summaries, device = [_summary(name, array) for name, array in arrays.items()], module.device
    if json:
        output.print_json({"outputs": summaries}, device=device.description, emulated=device.emulated)
        return
    source = "" if inputs else f", with inputs from seed {seed}"
    print(f"Ran on {device.description}{' (emulated)' * device.emulated}{source}.")
    rows = ((x["name"], f"{x['dtype']}{x['shape']}", *(f"{x[k]:.6g}" for k in _FIGURES)) for x in summaries)
    output.table(("output", "type", *(f">{figure}" for figure in _FIGURES)), rows)


def _summary(name: str, array: Array) -> dict[str, Any]:
    import numpy as np

    values = array.astype(np.float64) if array.size else np.array(np.nan)
    with np.errstate(all="ignore"):
        figures = {key: float(getattr(values, key)()) for key in _FIGURES}
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), **figures}


def bench(
    model: options.ModelOrModule,
    target: options.OptionalTarget = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also times each kernel, against measured peaks.")
    ] = False,
    repeats: Annotated[
        int | None, typer.Option(min=1, help="Runs to time.", show_default="a second's worth")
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
    """Time a model."""
    from ..checking import timing

    module = options.module_of(model, target, shape, precision, records, remote, limit)
    arrays = options.inputs_of(inputs, module.inputs, seed)
    whole = timing.measure(module, arrays, repeats)
    kernels = timing.profile(module, arrays, whole.runs) if profile else None
    if json:
        output.print_json(whole, target=str(module.target), profile=kernels)
        return
    if kernels:
        _print_profile(kernels)
    times = (output.duration(x, whole.unit) for x in (whole.median, whole.fastest, whole.slowest))
    print(f"{module.target} on {whole.device}")
    print("median {}, fastest {}, slowest {}, of {} run(s)".format(*times, whole.runs))
    if whole.emulated:
        print(output.EMULATED)


def _print_profile(profile: Profile) -> None:
    total = sum(kernel.time for kernel in profile.kernels) or 1
    rated = profile.peak_gbytes is not None
    rows = []
    for x in sorted(profile.kernels, key=lambda kernel: -kernel.time):
        rates = [f"{x.gflops:.1f}", f"{x.compute_share:.0%}"] if x.gflops is not None else ["", ""]
        rates += [f"{x.gbytes:.1f}", f"{x.memory_share:.0%}"] if x.gbytes is not None else ["", ""]
        spent = (output.duration(x.time, profile.unit), f"{x.time / total:.1%}")
        rows.append((x.number, *spent, *rates * rated, x.implementation, x.workload))
    headings = (">GFLOP/s", ">of peak", ">GB/s", ">of peak") * rated
    output.table((">kernel", ">time", ">share", *headings, "schedule", "workload"), rows)
    if rated:
        peaks = "".join(f"{rate:.0f} GFLOP/s in {x}, " for x, rate in profile.peak_gflops.items())
        print(f"\nMeasured peaks: {peaks}{profile.peak_gbytes:.0f} GB/s from memory.")
        print("A kernel can pass 100% by saving arithmetic, or by working from a cache.")
    print()
