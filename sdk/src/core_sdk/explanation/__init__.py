"""A model's kernels for people to read: as text, or as one page that needs no other file."""

from __future__ import annotations

from pathlib import Path

import core_compiler as cc

from .. import samples
from ..checking import timing
from .roofline import Roofline


def code(lowering: cc.Lowering, number: int, *, ir: bool, source: bool) -> dict[str, str]:
    """The "ir" and the "source" of one fused group's kernels."""
    selection = lowering.scheduled[number][1]
    kernels, target = selection.kernels, selection.workload.target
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
        measured = timing.profile(module, inputs, timing.measure(module, inputs).runs)
    groups = [group for group, _ in lowering.scheduled]
    numbers = {group.root: n for n, group in enumerate(groups)}
    if isinstance(lowering, cc.Placement):
        writers: dict[int, int] = {}
        for part in lowering.parts:
            graph = (part.lowering or part).graph
            numbers |= {
                x: writers[n] for x, n in zip(graph.inputs.values(), part.reads, strict=True) if n in writers
            }
            writers |= {
                n: numbers[x] for x, n in zip(graph.results, part.writes, strict=True) if x in numbers
            }
    edges = [(numbers[x], n) for n, group in enumerate(groups) for x in group.inputs if x in numbers]
    firsts: dict[int, int] = {}
    twins = [firsts.setdefault(id(x), n) for n, (_, x) in enumerate(lowering.scheduled)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        title=title,
        report=module.program.report,
        plugins=list(dict.fromkeys(group.plugin for group in module.program.report.groups)),
        edges=edges,
        twins=twins,
        code={n: code(lowering, n, ir=True, source=True) for n in firsts.values()},
        profile=measured,
        emulated=profile and module.device.emulated,
        roofline=measured and Roofline.of(measured),
    )
