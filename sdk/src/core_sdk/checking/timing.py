"""Times a module, and sets each of its kernels against what the target is measured to reach."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import Array, ops

from ..samples import seeded_inputs

_PRODUCTS = ("matmul", "conv", "attention")
_LONG_ENOUGH = 0.01
"""Seconds. A graph that measures a peak grows until it takes this long."""


@dataclass(frozen=True)
class Timing:
    """Whole runs. On an `emulated` device these say nothing of the real one's speed."""

    device: str
    emulated: bool
    unit: str
    runs: int
    median: float
    fastest: float
    slowest: float


@dataclass(frozen=True)
class KernelTime:
    """One fused group. The rates, and their shares of the peaks, need seconds on a real device."""

    number: int
    workload: str
    implementation: str
    time: float
    gflops: float | None = None
    gbytes: float | None = None
    compute_share: float | None = None
    memory_share: float | None = None


@dataclass(frozen=True)
class Profile:
    unit: str
    kernels: list[KernelTime]
    peak_gflops: dict[str, float]
    """By the types of a product's operands."""
    peak_gbytes: float | None


def measure(module: cc.Module, inputs: Mapping[str, Array], repeats: int | None = None) -> Timing:
    """After a first run to warm up: `repeats` runs, or else as many as take about a second."""
    module.run(inputs)
    device, run = module.device, partial(module.run, inputs)
    if repeats is None and device.emulated:
        repeats = 1
    elif repeats is None:
        repeats = min(max(int(1 / timeit.timeit(run, number=1)), 3), 2000)
    if isinstance(module, cc.DynamicModule):  # the host takes part, so only its clock will do
        unit, times = "s", timeit.repeat(run, repeat=repeats, number=1)
    else:
        unit = module.executable.unit
        times = module.executable.time(module.arguments(inputs), repeats)
    summary = statistics.median(times), min(times), max(times)
    return Timing(device.description, device.emulated, unit, repeats, *summary)


def profile(module: cc.Module, inputs: Mapping[str, Array], repeats: int) -> Profile:
    steps = module.executable.profile(module.arguments(inputs), min(repeats, 200))
    groups, unit = module.program.report.groups, module.executable.unit
    rated = unit == "s" and not module.device.emulated
    peaks = {x: peak_gflops(module, x) for x in sorted(set(map(_types, groups)))} if rated else {}
    bandwidth = peak_gbytes(module) if rated else None
    kernels = []
    for number, group in enumerate(groups):
        taken = sum(steps[step] for step in group.steps)
        rates: tuple[float, ...] = ()
        if bandwidth and taken:
            gflops, gbytes = group.flops / taken / 1e9, group.nbytes / taken / 1e9
            rates = (gflops, gbytes, gflops / peaks[_types(group)], gbytes / bandwidth)
        kernels.append(KernelTime(number, group.workload, group.implementation, taken, *rates))
    return Profile(unit, kernels, peaks, bandwidth)


def _types(group: cc.GroupReport) -> str:
    """The operand types of the product whose peak a group is held to."""
    if set(_PRODUCTS).isdisjoint(group.ops):
        return "float32"
    return " x ".join(dict.fromkeys(group.dtypes[:2]))


def peak_gflops(module: cc.Module, types: str) -> float:
    """The best rate of a square product by constant weights, on the module's target and device."""
    left, right = (types.split(" x ") * 2)[:2]

    def product(graph: cc.Graph, n: int) -> cc.Value:
        (weights,) = seeded_inputs([cc.TensorSpec("w", (n, n), cc.DType(right))]).values()
        return graph.input("x", (n, n), left) @ weights

    return max(_rates(module, product, (384, 768, 1536, 3072, 6144), lambda group: group.flops))


def peak_gbytes(module: cc.Module) -> float:
    """The rate of summing, or adding to, a tensor that is too large for the caches."""

    def summed(graph: cc.Graph, rows: int) -> cc.Value:
        return ops.reduce(graph.input("x", (rows, 4096)), kind="sum", axes=(1,))

    def shifted(graph: cc.Graph, rows: int) -> cc.Value:
        return graph.input("x", (rows, 4096)) + 1.0

    machine = module.target.machine
    room = min(machine.max_buffer_bytes, machine.max_total_bytes // 4)
    sizes = [rows for rows in (256, 4096, 16384) if rows * 4096 * 4 <= room] or [room // 16384]
    return max(_rates(module, x, sizes, lambda group: group.nbytes)[-1] for x in (summed, shifted))


def _rates(
    module: cc.Module,
    build: Callable[[cc.Graph, int], cc.Value],
    sizes: Iterable[int],
    work: Callable[[cc.GroupReport], int],
) -> list[float]:
    """Billions of `work` a second, for growing sizes."""
    rates = []
    for size in sizes:
        graph = cc.Graph()
        graph.output("y", build(graph, size))
        probe = cc.compile(graph, module.target, remote=module.remote)
        arguments = [np.ones(x.shape, x.dtype.numpy) for x in probe.inputs]
        probe.executable.run(arguments)
        seconds = sum(probe.executable.profile(arguments, 9))
        rates.append(sum(map(work, probe.program.report.groups)) / seconds / 1e9)
        if seconds > _LONG_ENOUGH:
            break
    return rates
