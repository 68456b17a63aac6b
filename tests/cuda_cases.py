"""Small workloads for CUDA's own schedules."""

from functools import partial

import numpy as np
from support import random_array, relative_error

import core_compiler as cc
from core_compiler import ops
from core_plugin_cuda.tiling import Tiling


def _constant(shape, dtype):
    return cc.constant(random_array(np.random.default_rng(1), shape, dtype))


def _finished(graph, y, dtype, activation=ops.relu):
    """Adds a bias, a residual and an activation, and stores floats in the operands' type."""
    y = activation(y + _constant(y.shape[-1:], y.dtype) + graph.input("r", y.shape, y.dtype))
    graph.output("y", ops.cast(y, dtype=dtype) if y.dtype.is_float else y)
    return graph


def matmul(a, b, dtype, constant=True, activation=ops.relu):
    graph, weights = cc.Graph(), "int8" if dtype == "uint8" else dtype
    right = _constant(b, weights) if constant else graph.input("b", b, weights)
    return _finished(graph, graph.input("a", a, dtype) @ right, dtype, activation)


def conv(image, size, filters, dtype, stride=1, groups=1, fill=0):
    graph = cc.Graph()
    weights = _constant((size, size, image[-1] // groups, filters), dtype)
    window = ops.Window.square(size, stride, size // 2)
    y = ops.conv(graph.input("x", image, dtype), weights, window=window, groups=groups, fill=fill)
    return _finished(graph, y, dtype)


def attention(heads, queries, keys, depth, width, dtype, bias=None):
    graph = cc.Graph()
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
    operands = [graph.input(name, (heads, *shape), dtype) for name, shape in shapes.items()]
    operands += [graph.input("bias", bias)] if bias else []
    graph.output("y", ops.attention(*operands, scale=depth**-0.5))
    return graph


CASES = {
    "matmul-fp32": partial(matmul, (37, 256), (256, 40), "float32"),
    "matmul-fp32-odd": partial(matmul, (5, 129), (129, 7), "float32"),
    "matmul-fp32-batched": partial(matmul, (2, 20, 64), (2, 64, 32), "float32", constant=False),
    "matmul-fp16": partial(matmul, (70, 512), (512, 64), "float16"),
    "matmul-fp16-odd": partial(matmul, (33, 129), (129, 19), "float16", constant=False),
    "matmul-fp16-gelu": partial(matmul, (16, 8), (8, 32), "float16", activation=ops.gelu),
    "matmul-fp16-sigmoid": partial(matmul, (16, 8), (8, 32), "float16", activation=ops.sigmoid),
    "matmul-fp16-column": partial(matmul, (3, 1), (1, 1), "float16"),
    "matmul-bf16": partial(matmul, (130, 96), (96, 48), "bfloat16"),
    "matmul-int8": partial(matmul, (40, 512), (512, 32), "uint8"),
    "conv-fp32": partial(conv, (1, 7, 6, 32), 3, 24, "float32"),
    "conv-fp32-stem": partial(conv, (1, 9, 9, 3), 5, 16, "float32", stride=2),
    "conv-fp16": partial(conv, (2, 6, 5, 64), 3, 32, "float16"),
    "conv-fp16-stem": partial(conv, (1, 13, 13, 3), 7, 16, "float16", stride=2),
    "conv-bf16-grouped": partial(conv, (1, 5, 5, 48), 3, 32, "bfloat16", groups=2),
    "conv-int8-filled": partial(conv, (1, 6, 6, 32), 3, 16, "int8", fill=3),
    "attention-masked": partial(attention, 2, 32, 64, 32, 32, "float16", bias=(1, 64)),
    "attention-odd": partial(attention, 1, 19, 75, 24, 10, "float16", bias=(19, 75)),
    "attention-thin": partial(attention, 1, 1, 1, 1, 1, "float16", bias=(1, 1)),
    "attention-bf16": partial(attention, 1, 20, 50, 64, 64, "bfloat16"),
}


def unbiased():
    """A product that is rounded as it is, in a tiling whose last steps overlap."""
    graph = cc.Graph()
    y = graph.input("a", (360, 512), "float16") @ _constant((512, 1536), "float16")
    graph.output("y", ops.cast(y, dtype="float16"))
    return graph, cc.Choice("matmul.cuda", Tiling("wgmma", 64, 96, 64, 16, 96, 12, 1, 1)._asdict())


def configurations(graph, target, count):
    """The workload's first choice, then a seeded sample that takes each unit and split in turn."""
    selection = cc.lower(graph, target).selections[-1]
    assert selection.candidate.plugin == "cuda"
    first, *rest = selection.candidate.schedule.space(selection.workload)
    kinds = {}
    for n in np.random.default_rng(0).permutation(len(rest)):
        kind = rest[n].get("unit"), rest[n].get("split", 1) > 1, rest[n].get("slices", 1) > 1
        kinds.setdefault(kind, []).append(rest[n])
    ranked = sorted((n, kind) for kind, alike in kinds.items() for n in range(len(alike)))
    configs = [first, *(kinds[kind][n] for n, kind in ranked[: count - 1])]
    return [cc.Choice(selection.candidate.name, config) for config in configs]


def lower(graph, target, choice):
    lowering = cc.lower(graph, target, choose=lambda _: choice)
    assert lowering.selections[-1].config == choice.config, lowering.selections[-1].fates
    return lowering


def assert_right(graph, inputs, result):
    (expected,) = graph.evaluate(inputs, wide=True)
    halves = {x.dtype for x in graph.inputs.values() if x.dtype.is_half}
    tolerance = {"float16": 1e-3, "bfloat16": 8e-3}[halves.pop()] if halves else 1e-6
    assert relative_error(result, expected) <= tolerance * graph.outputs["y"].dtype.is_float
