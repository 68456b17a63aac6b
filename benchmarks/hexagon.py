"""Packets for MobileNetV2 under qemu-hexagon, with HVX and without. The counts are repeatable."""

import re
from collections import Counter

from common import relative_error
from models import MODELS

import core_compiler as cc
from core_sdk import tools
from core_sdk.checking.verify import expected_outputs

RUNS = [
    ("mobilenetv2-int8", "hexagon", 0.05),
    ("mobilenetv2-int8", "hexagon -mattr=-hvx", 0.05),
    ("mobilenetv2", "hexagon", 1e-4),
]


def kind(group):
    if re.match(r"conv\(.*\], \w+\[1, 1, ", group.workload):
        return "pointwise"
    return "depthwise" if "depthwise" in group.implementation else "other"


def count(model, target, tolerance):
    """The error against ONNX Runtime, and the packets and multiply-adds of each kind of kernel."""
    inputs = model.inputs()
    module = cc.compile(model.path, target, shapes={name: x.shape for name, x in inputs.items()})
    (expected,) = expected_outputs(model.path, inputs, "onnxruntime")
    error = relative_error(module.run(inputs)[0], expected)
    assert error < tolerance, f"{model.name} on {target} is off by {error}"
    steps = module.executable.profile(module.arguments(inputs), 1)
    packets, work = Counter(), Counter()
    for group in module.program.report.groups:
        packets[kind(group)] += int(sum(steps[n] for n in group.steps))
        work[kind(group)] += group.flops // 2
    return error, packets, work


def main():
    tools.provide("hexagon")
    results = [count(MODELS[name], target, tolerance) for name, target, tolerance in RUNS]
    print("| Model | Target | Packets | Pointwise | Depthwise | Other | Error |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for (name, target, _), (error, packets, _) in zip(RUNS, results, strict=True):
        parts = " | ".join(f"{packets[x]:,}" for x in ("pointwise", "depthwise", "other"))
        print(f"| {name} | `{target}` | {packets.total():,} | {parts} | {error:.1e} |")
    # The scalar program states the model's own arithmetic, without the sums that correct signs.
    (_, hvx, _), (_, scalar, work), _ = results
    print(f"\nHVX takes {scalar.total() / hvx.total():.1f}x fewer packets.")
    print(f"Pointwise: {work['pointwise'] / hvx['pointwise']:.1f} multiply-accumulates a packet.")


if __name__ == "__main__":
    main()
