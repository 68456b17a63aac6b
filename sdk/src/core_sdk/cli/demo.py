"""`sdk demo`."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass
from typing import Annotated

import typer

import core_compiler as cc

from . import options, output

_TOLERANCE = 1e-4


@dataclass
class _Result:
    target: str
    device: str
    emulated: bool
    compile_seconds: float
    run_seconds: float | None
    error: float


def demo(
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="Repeatable.", show_default="each with a device here"),
    ] = None,
    size: Annotated[int, typer.Option(min=1, max=1024, help="The image's height and width.")] = 224,
    json: options.Json = False,
) -> None:
    """Compile a seeded MobileNetV2 for each local device, check it, and time it."""
    from .. import samples
    from ..checking import verify

    chosen, passed_over = (list(map(cc.Target.parse, target)), {}) if target else _local()
    if not chosen:
        reasons = "".join(f"; {name}: {why.rstrip('.')}" for name, why in passed_over.items())
        raise cc.TargetError(f"no installed target has a device here{reasons}. See `sdk targets`")
    results, failed = [], {}
    with output.working("Running the reference") as say:
        model = samples.mobilenet_v2(size)
        inputs = samples.seeded_inputs([cc.TensorSpec("x", (1, 3, size, size), cc.DType.FLOAT32)])
        reference = verify.best_reference(model)
        (expected,) = verify.expected_outputs(model, inputs, reference)
        for each in chosen:
            say(f"Compiling and timing for {each}")
            try:
                results.append(_trial(model, each, inputs, expected))
            except cc.Error as error:
                failed[str(each)] = str(error)
    ok = not failed and all(result.error <= _TOLERANCE for result in results)
    if json:
        report = {"results": results, "failed": failed, "passed_over": passed_over}
        output.print_json(report, ok=ok, reference=reference)
    else:
        print(f"MobileNetV2 with seeded weights, 1x3x{size}x{size}, fp32, checked by {reference}\n")
        output.table(("target", ">compile", ">run", ">error", "", "device"), map(_row, results))
        for name, why in passed_over.items():
            print(f"{name} was passed over: {why}")
        for name, why in failed.items():
            print(f"error: {name}: {why}", file=sys.stderr)
    raise typer.Exit(0 if ok else 1)


def _trial(model: object, target: cc.Target, inputs: dict[str, cc.Array], expected: cc.Array) -> _Result:
    """Compiles past the cache, so that the time is a real one. A wrong result is not timed."""
    from ..checking import agreement, timing

    start = time.perf_counter()
    module = cc.Module(cc.lower(model, target).build(), target)
    compiled, device = time.perf_counter() - start, module.device
    error = agreement.relative_error(module.run(inputs)[0], expected)
    timed = error <= _TOLERANCE and not device.emulated
    median = timing.measure(module, inputs).median if timed else None
    return _Result(str(target), device.description, device.emulated, compiled, median, error)


def _row(x: _Result) -> tuple[str, ...]:
    untimed = "emulated" if x.emulated else ""
    run = output.duration(x.run_seconds) if x.run_seconds else untimed
    verdict = "right" if x.error <= _TOLERANCE else "WRONG"
    return x.target, output.duration(x.compile_seconds), run, f"{x.error:.0e}", verdict, x.device


def _local() -> tuple[list[cc.Target], dict[str, str]]:
    """The kinds whose device is real and here, and why each of the others is left out."""
    chosen, passed_over = [], {}
    for kind in cc.targets():
        try:
            target = cc.Target.parse(kind.name)
            if target.registry.device(target).emulated:
                passed_over[kind.name] = f"it is emulated; `sdk demo -t {kind.name}` runs it"
            else:
                chosen.append(target)
        except cc.Error as error:
            passed_over[kind.name] = str(error)
    return chosen, passed_over
