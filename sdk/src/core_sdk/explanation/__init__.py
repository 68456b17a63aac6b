"""A model's kernels for people to read: as text, or as one page that needs no other file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import core_compiler as cc

from .. import samples, timing


def code(lowering: cc.Lowering, number: int, *, ir: bool, source: bool) -> dict[str, str]:
    """The "ir" and the "source" of one fused group's kernels."""
    kernels, target = lowering.scheduled[number][1].kernels, lowering.target
    texts = {"ir": "\n".join(map(str, kernels))} if ir else {}
    if source:
        codegen = target.registry.codegen(target)
        texts["source"] = "\n".join(codegen.source(kernel, target) for kernel in kernels)
    return texts


def page(title: str, lowering: cc.Lowering, module: cc.Module, *, profile: bool = False) -> str:
    """HTML for `module`, which `lowering` built. A `profile` runs it on seeded inputs."""
    import jinja2

    measured = None
    if profile:
        inputs = samples.seeded_inputs(module.inputs)
        measured = timing.profile(module, inputs, min(timing.measure(module, inputs).runs, 200))
    numbers = {group.root: n for n, (group, _) in enumerate(lowering.scheduled)}
    firsts: dict[int, int] = {}
    twins = [firsts.setdefault(id(x), n) for n, (_, x) in enumerate(lowering.scheduled)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        title=title,
        report=module.program.report,
        plugins=list(dict.fromkeys(group.plugin for group in module.program.report.groups)),
        edges=[
            (numbers[x], n)
            for n, (group, _) in enumerate(lowering.scheduled)
            for x in group.inputs
            if x in numbers
        ],
        twins=twins,
        code={n: code(lowering, n, ir=True, source=True) for n in firsts.values()},
        profile=measured,
        emulated=profile and module.device.emulated,
        roofline=measured and _Roofline.of(measured),
    )


@dataclass(frozen=True)
class _Axis:
    """Whole decades, laid over the pixels from `start` to `stop`."""

    decades: range
    start: int
    stop: int

    @classmethod
    def over(cls, values: list[float], start: int, stop: int) -> _Axis:
        low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        return cls(range(low, high + 1), start, stop)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.decades[0]) / (len(self.decades) - 1)
        return round(self.start + share * (self.stop - self.start), 1)


@dataclass(frozen=True)
class _Roofline:
    """Kernels by arithmetic for each byte moved (x) and by GFLOP/s (y)."""

    points: list[tuple[timing.KernelTime, float, float]]
    x: _Axis
    y: _Axis

    @classmethod
    def of(cls, profile: timing.Profile) -> _Roofline | None:
        points = [(k, k.gflops / k.gbytes, k.gflops) for k in profile.kernels if k.gflops and k.gbytes]
        if not points or not profile.peak_gbytes:
            return None
        peaks = profile.peak_gflops.values()
        across = [*(x for _, x, _ in points), *(peak / profile.peak_gbytes for peak in peaks)]
        up = [*(y for *_, y in points), *peaks]
        return cls(points, _Axis.over(across, 60, 780), _Axis.over(up, 340, 10))
