"""Free sizes: one program of many ops, run at several sizes with NaN in all that lies past them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import core_compiler as cc
from core_compiler import Value, ops

from ..checking.agreement import mismatch, tolerance
from ..checking.probe import Probe
from .case import Draw
from .models import layer

_BATCH, _LENGTH = cc.Size.free("batch", 3), cc.Size.free("length", 70)
_HEIGHT, _WIDTH = cc.Size.free("height", 12), cc.Size.free("width", 19)
_RUNS = ((3, 70, 12, 19), (1, 1, 1, 1), (2, 37, 7, 10), (2, 0, 5, 0), (0, 9, 3, 3))


def _cases(d: Draw) -> Iterator[tuple[str, Value]]:
    def given(name: str, *shape: int) -> Value:
        x = d.graph.input(name, shape)  # past its size, this reads as zeros
        return ops.where(ops.equal(x, 0), np.nan, x)

    tokens, image = given("tokens", _BATCH, _LENGTH, 32), given("image", _BATCH, _HEIGHT, _WIDTH, 16)
    across = ops.transpose(tokens, axes=(0, 2, 1))
    heads = ops.transpose(ops.reshape(tokens, shape=(_BATCH, _LENGTH, 2, 16)), axes=(0, 2, 1, 3))
    yield "matmul by weights", ops.relu(tokens @ d.weights((32, 40)) + d.constant((40,)))
    yield "matmul with free columns", tokens @ across
    yield "matmul with a free sum", across @ tokens
    yield "attention", ops.attention(heads, heads, heads, scale=0.25)
    yield "softmax", ops.softmax(across, axis=2)
    yield "normalize", ops.normalize(tokens, axes=(2,), epsilon=1e-5)
    yield "normalize over free axes", ops.normalize(image, axes=(1, 2), epsilon=1e-2)
    yield "reduce", ops.reduce(tokens, kind="sum", axes=(1,))
    yield "scan", ops.scan(tokens, kind="sum", axis=1)
    yield "concat", ops.concat(tokens, ops.negate(tokens), axis=1)
    yield "reshape", ops.reshape(image, shape=(_BATCH, _HEIGHT * _WIDTH, 16))
    yield "conv", layer(d, image, 16, 3)
    yield "conv with a stride", layer(d, image, 24, 3, 2)
    yield "depthwise conv", layer(d, image, 16, 3, groups=16)
    yield "pool", ops.pool(image, window=ops.Window.square(3, 2, 1), kind="max")


def check(target: cc.Target, device: cc.Device, rank: int = 0) -> str | None:
    """What is wrong, if anything, when each workload takes the candidate of this rank that accepts it."""

    def choose(w: cc.Workload) -> cc.Choice | None:
        willing = [c for c in cc.candidates(w) if not c.refusal(w)]
        candidate = willing[min(rank, len(willing) - 1)]
        return next((cc.Choice(candidate.name, config) for config in candidate.schedule.space(w)), None)

    draw = Draw(np.random.default_rng(0))
    graph = draw.graph
    for name, value in _cases(draw):
        graph.output(name, value)
    lowering = cc.lower(graph, target, choose=choose if rank else None)
    probe, problems = Probe(lowering), []
    for batch, length, height, width in _RUNS:
        shapes = {"tokens": (batch, length, 32), "image": (batch, height, width, 16)}
        inputs = {name: draw.array(shape, "float32") for name, shape in shapes.items()}
        found = lowering.run_by(lambda arrays: probe.results(device, arrays), inputs)
        for (name, x), ours, right in zip(
            graph.outputs.items(), found, graph.evaluate(inputs, wide=True), strict=True
        ):
            if problem := mismatch(ours, right, x.dtype, tolerance({x.dtype})):
                sources = set(cc.topological([lowering.graph.outputs[name]]))
                names = dict.fromkeys(
                    s.candidate.name for group, s in lowering.scheduled if group.root in sources
                )
                problems.append(f"{name} of shape {right.shape}, by {', '.join(names)}: {problem}")
        problems += [problem for _, problem in probe.overruns()]
        if problems:
            return "\n".join([*problems[:5], "what lies past a free size holds NaN; see `Workload.live`"])
    return None
