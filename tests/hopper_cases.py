"""Small workloads for the kernels that Hopper has for large ones, and samples of their configurations."""

import random
from functools import partial

import numpy as np
from cuda_cases import conv, matmul
from support import random_array, random_inputs

import core_compiler as cc
from core_compiler import ops
from core_plugin_cuda import flash, layouts


def windowed(image, filters, window, dtype="float16"):
    graph = cc.Graph()
    weights = cc.constant(random_array(np.random.default_rng(1), (*window.size, image[-1], filters), dtype))
    y = ops.conv(graph.input("x", image, dtype), weights, window=window)
    graph.output("y", ops.cast(y, dtype=dtype))
    return graph


def channels_first():
    graph = cc.Graph()
    x = ops.transpose(graph.input("x", (2, 40, 12, 13), "float16"), axes=(0, 2, 3, 1))
    weights = cc.constant(random_array(np.random.default_rng(1), (3, 3, 40, 64), "float16"))
    y = ops.conv(x, weights, window=ops.Window.square(3, 1, 1))
    graph.output("y", ops.cast(ops.transpose(y, axes=(0, 3, 1, 2)), dtype="float16"))
    return graph


def viewed(dtype="float16"):
    """Both operands are slices of one input, and the right one is transposed."""
    graph = cc.Graph()
    x = graph.input("x", (2, 140, 3, 288), dtype)
    a, b = (
        ops.strided_slice(x, starts=(0, 0, 0, start), steps=(1,) * 4, shape=(2, 140, 3, 144))
        for start in (0, 144)
    )
    graph.output("y", ops.transpose(a, axes=(0, 2, 1, 3)) @ ops.transpose(b, axes=(0, 2, 3, 1)))
    return graph


def causal(queries, keys, hidden=-np.inf, window=None):
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    return np.where((behind < 0) | (behind >= (window or keys)), hidden, 0).astype(np.float32)


def padding(lengths, keys, hidden):
    return np.where(np.arange(keys) < np.reshape(lengths, (-1, 1, 1, 1)), 0, hidden).astype(np.float32)


def attention(heads, queries, keys, depth, width, dtype="float16", bias=None, given=False, result=None):
    """The heads lie side by side, as a projection leaves them. A `given` bias is an input."""
    graph, shapes = cc.Graph(), {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
    operands = [
        ops.transpose(graph.input(name, (heads[0], rows, heads[1], columns), dtype), axes=(0, 2, 1, 3))
        for name, (rows, columns) in shapes.items()
    ]
    if bias is not None:
        operands.append(graph.input("bias", bias.shape, bias.dtype.name) if given else cc.constant(bias))
    y = ops.transpose(ops.attention(*operands, scale=2 * depth**-0.5), axes=(0, 2, 1, 3))
    graph.output("y", ops.cast(y, dtype=result or dtype))
    return graph, random_inputs(graph) | ({"bias": bias} if given else {})


def _with_inputs(make, *args, **options):
    graph = make(*args, **options)
    return graph, random_inputs(graph)


_LEAST = np.finfo(np.float32).min
_NOISE = random_array(np.random.default_rng(2), (2, 150, 201))
_case = partial(partial, _with_inputs)
CASES = {
    "matmul": _case(matmul, (700, 328), (328, 264), "float16"),
    "matmul-odd": _case(matmul, (391, 72), (72, 131), "bfloat16", activation=ops.gelu),
    "matmul-shallow": _case(matmul, (900, 8), (8, 70), "float16"),
    "matmul-wide": _case(matmul, (2200, 16), (16, 600), "float16"),
    "matmul-inputs": _case(matmul, (2, 270, 136), (2, 136, 200), "float16", constant=False),
    "matmul-unaligned": _case(matmul, (270, 75), (75, 64), "float16"),
    "conv-channels-first": _case(channels_first),
    "matmul-views": _case(viewed),
    "matmul-int8": _case(matmul, (300, 400), (400, 96), "uint8"),
    "conv": _case(conv, (3, 11, 13, 72), 3, 96, "float16"),
    "conv-strided": _case(conv, (5, 15, 14, 64), 1, 64, "bfloat16", stride=2),
    "conv-int8": _case(conv, (2, 12, 12, 48), 3, 40, "int8"),
    "conv-grouped": _case(conv, (2, 12, 12, 48), 1, 128, "float16", groups=2),
    "conv-uneven": _case(windowed, (3, 21, 18, 16), 72, ops.Window((2, 3), (2, 1), ((0, 1), (3, 2)), (1, 2))),
    "conv-1d": _case(windowed, (3, 400, 24), 64, ops.Window((5,), (3,), ((2, 1),), (2,))),
    "conv-3d": _case(
        windowed, (2, 5, 7, 9, 8), 64, ops.Window((2, 3, 1), (1, 1, 2), ((0, 0), (1, 1), (0, 0)), (1, 1, 1))
    ),
    "attention": partial(attention, (1, 3), 256, 384, 64, 64),
    "attention-odd": partial(attention, (2, 1), 197, 197, 40, 72, "bfloat16", result="float32"),
    "attention-thin": partial(attention, (1, 2), 130, 300, 32, 24),
    "attention-wide": partial(attention, (1, 1), 140, 170, 256, 256),
    "attention-causal": partial(attention, (1, 2), 400, 420, 128, 128, bias=causal(400, 420)),
    "attention-window": partial(
        attention, (1, 4), 400, 400, 64, 64, bias=causal(400, 400, -65504, 70).astype(np.float16), given=True
    ),
    "attention-padded": partial(
        attention, (3, 1), 130, 330, 64, 64, bias=padding([330, 100, 0], 330, _LEAST), given=True
    ),
    "attention-biased": partial(attention, (1, 2), 150, 201, 64, 64, bias=_NOISE, given=True),
}


def configurations(graph, target, count, seed=0):
    """A seeded sample."""
    selection = cc.lower(graph, target).selections[-1]
    w = selection.workload
    configs = list(flash.space(w)) if w.op == "attention" else [config for _, config in layouts.ranked(w)]
    sample = random.Random(seed).sample(configs, min(count, len(configs)))
    assert sample
    return [cc.Choice(selection.candidate.name, config) for config in sample]
