"""The `gpu` schedules against their definitions, in the interpreter, which also finds races."""

import random
from itertools import islice

import numpy as np
import pytest
from support import random_array, random_inputs, relative_error

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import gpu, interpreter, plugin

SHUFFLE = ir.Intrinsic(
    "shuffle_xor",
    "warps",
    ("float32", "int32"),
    "float32",
    {},
    lambda values, masks: values[np.arange(32) ^ masks],
    collective=32,
)


def grid(name, **limits):
    sizes = {"cores": 16, "registers": 255, "max_threads": 1024, "shared_bytes": 48 << 10} | limits
    return cc.TargetKind(name, ("gpu",), describe=lambda _: cc.Machine("grid", warp=32, **sizes))


class Grids:
    CORE_API = (1, 1)

    @cc.hookimpl
    def targets(self):
        tiny = grid("tiny", cores=1, registers=64, max_threads=32, shared_bytes=8 << 10)
        return [grid("plain"), grid("warps"), grid("large", cores=132), tiny]

    @cc.hookimpl
    def intrinsics(self):
        return [SHUFFLE]


REGISTRY = cc.Registry(plugin, Grids(), discover=False)


def model(build, *shapes, dtype="float32"):
    graph = cc.Graph()
    graph.output("y", build(*(graph.input(f"x{n}", s, dtype) for n, s in enumerate(shapes))))
    return graph


def weights(*shape, dtype="float32"):
    return cc.constant(random_array(np.random.default_rng(1), shape, dtype))


def conv(shape, filters, size, stride=1, pad=0, groups=1, dtype="float32", **attrs):
    w = weights(size, size, shape[-1] // groups, filters, dtype=dtype)
    window = ops.Window.square(size, stride, pad)

    def build(x):
        y = ops.conv(x, w, window=window, groups=groups, **attrs)
        return ops.relu(y + weights(filters, dtype=y.dtype))

    return model(build, shape, dtype=dtype)


def stem(x):
    x = ops.transpose(x, axes=(0, 2, 3, 1))
    return ops.conv(x, weights(5, 5, 3, 8), window=ops.Window.square(5, 2, 2))


def transposed(x):
    return ops.transpose(x, axes=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def attend(*operands):
    return ops.attention(*operands, scale=0.25)


CASES = {
    "matmul.gpu": [
        model(lambda a: ops.relu(a @ weights(200, 36) + weights(36)), (45, 200)),
        model(lambda a: a @ weights(301, 10), (1, 301)),
        model(lambda a, b: a @ transposed(b), (3, 17, 20), (3, 19, 20)),
        model(lambda a, b: transposed(a) @ b, (33, 12), (33, 1)),
        model(ops.matmul, (20, 64), (64, 24), dtype="float16"),
        model(ops.matmul, (20, 66), (66, 7), dtype="int8"),
    ],
    "conv.gpu": [
        conv((2, 7, 6, 16), 20, 3, pad=1),
        conv((1, 9, 9, 12), 14, 3, stride=2, groups=2),
        conv((1, 5, 5, 6), 8, 3, pad=1, dtype="uint8", fill=3),
        conv((1, 5, 5, 8), 8, 1, dtype="bfloat16"),
        model(stem, (1, 3, 12, 11)),
    ],
    "conv.gpu.winograd": [conv((2, 7, 9, 12), 10, 3, pad=1), conv((1, 6, 6, 8), 8, 3)],
    "conv.gpu.depthwise": [
        conv((2, 7, 9, 8), 8, 3, pad=1, groups=8),
        conv((1, 9, 7, 6), 12, 3, stride=2, groups=6),
        conv((1, 5, 5, 16), 16, 3, pad=1, groups=16, dtype="float16"),
        conv((1, 9, 8, 2), 2, 7, pad=3, groups=2),
        conv((1, 5, 6, 8), 16, 3, pad=1, groups=2, dtype="float16"),
        conv((1, 5, 5, 6), 4, 3, stride=2, pad=1, groups=2, dtype="uint8", fill=3),
    ],
    "pool.gpu": [
        model(lambda x: ops.pool(x, window=ops.Window.square(3, 2, 1), kind="max"), (2, 9, 7, 4)),
        model(lambda x: ops.pool(x, window=ops.Window((2,), (2,), ((0, 0),), (1,)), kind="sum"), (2, 11, 3)),
    ],
    "reduce.gpu": [
        model(lambda x: ops.reduce(x, kind="sum", axes=(1, 2)) * 0.5, (2, 7, 7, 24)),
        model(lambda x: ops.reduce(x, kind="max", axes=(0, 2)), (3, 5, 129)),
        model(lambda x: ops.reduce(x, kind="sum", axes=(0,)), (20001,), dtype="int32"),
        model(lambda x: ops.reduce(ops.less(x, 3.0), kind="min", axes=(1,)), (5, 300)),
    ],
    "softmax.gpu": [
        model(lambda x: ops.softmax(x, axis=1), (5, 197)),
        model(lambda x: ops.softmax(x, axis=1, log=True), (2, 21, 12)),
    ],
    "normalize.gpu": [
        model(lambda x: ops.normalize(x, axes=(1,), epsilon=1e-5) * weights(384), (5, 384)),
        model(lambda x: ops.normalize(x, axes=(1, 3), epsilon=1e-5, center=False), (2, 9, 3, 2)),
        model(lambda x: ops.relu(ops.normalize(x, axes=(1, 3), epsilon=1e-5)), (1, 3000, 2, 6)),
        model(lambda x: ops.normalize(x, axes=(1,), epsilon=1e-5), (1, 2100, 12)),
        model(lambda x: ops.normalize(x, axes=(1,), epsilon=1e-5, center=False), (1, 2100, 12)),
    ],
    "attention.gpu": [
        model(attend, (2, 21, 16), (2, 70, 16), (2, 70, 32), (1, 1, 70)),
        model(attend, (3, 5, 6), (1, 9, 6), (1, 9, 7)),
        model(attend, (9, 8), (33, 8), (33, 8), (9, 33), dtype="float16"),
    ],
    "transpose.gpu": [model(lambda x: ops.transpose(x, axes=(0, 3, 1, 2)) + 1.0, (2, 5, 7, 33))],
    "elementwise.gpu": [
        model(lambda a, b: ops.sigmoid(a) * b, (7, 12), (12,)),
        model(lambda a, b: ops.concat(a, b, axis=1), (7, 4), (7, 8)),
        model(lambda a, b: a + b, (301, 12), (301, 1)),
    ],
}


def workload_of(graph, kind):
    (group,) = cc.fuse(graph)
    return cc.Workload(group, cc.Target.parse(kind, REGISTRY))


def run(workload, name, config, graph, inputs):
    (candidate,) = (c for c in cc.candidates(workload) if c.name == name)
    kernels = cc.build_kernels(workload, candidate.schedule, config)
    known = {graph.inputs[key]: array for key, array in inputs.items()}
    arrays = [known[x] if x in known else x.array() for x in workload.group.inputs]
    return interpreter.run_selection(cc.Selection(workload, candidate, config, kernels), arrays)


def space(workload, name):
    return next(c for c in cc.candidates(workload) if c.name == name).schedule.space(workload)


@pytest.mark.parametrize("samples", [0, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "n"), [(name, n) for name in CASES for n in range(len(CASES[name]))])
def test_configurations_agree_with_the_definition(name, n, samples):
    graph = CASES[name][n]
    inputs = random_inputs(graph)
    (expected,) = graph.evaluate(inputs, wide=True)
    for kind, first, others in (("warps", 1, samples), ("plain", 0, samples + 1), ("tiny", 1, samples)):
        workload = workload_of(graph, kind)
        configs = list(islice(space(workload, name), 2000))
        if name == "transpose.gpu":
            configs = configs[-1:] if kind == "tiny" else configs
        for config in configs[:first] + random.Random(n).sample(configs, min(others, len(configs))):
            result = run(workload, name, config, graph, inputs)
            assert relative_error(result, expected) < 1e-5, (kind, config)


def test_attention_passes_over_masked_keys_and_keeps_nan():
    graph = model(attend, (3, 8), (40, 8), (40, 8), (3, 40))
    inputs = random_inputs(graph)
    inputs["x3"][0, :35] = -np.inf
    inputs["x3"][1, 7] = np.nan
    config = {"rows": 1, "team": 8, "threads": 32, "keys": 16}
    result = run(workload_of(graph, "warps"), "attention.gpu", config, graph, inputs)
    np.testing.assert_allclose(result, graph.evaluate(inputs)[0], atol=1e-5)
    assert np.isnan(result).any(axis=1).tolist() == [False, True, False]


def chosen(graph, kind="large"):
    selection = cc.dispatch(workload_of(graph, kind))
    return selection.candidate.name, selection.config


def test_a_small_grid_splits_its_sums_and_a_large_one_does_not():
    _, small = chosen(model(ops.matmul, (49, 4608), (4608, 512)))
    _, large = chosen(model(ops.matmul, (4096, 4096), (4096, 4096)))
    assert small["slices"] * small["splits"] >= 8
    assert large["splits"] == 1 and large["rows"] * large["columns"] >= 4096


def test_a_few_long_rows_are_normalised_in_pieces():
    def config(*shape):
        return chosen(model(lambda x: ops.normalize(x, axes=(1,), epsilon=1e-5), shape))[1]

    assert config(2, 1 << 20)["splits"] >= 64 and config(1, 2100, 12)["splits"] > 1
    assert "splits" not in config(4096, 8192) | config(1, 4096)


def test_blocks_take_more_as_the_work_grows():
    _, small = chosen(model(ops.relu, (64, 512)))
    _, large = chosen(model(ops.relu, (4096, 4096)))
    assert "turns" not in small and large["lanes"] * large["threads"] * large["turns"] >= 4096
    _, wide = chosen(conv((16, 28, 28, 192), 192, 7, pad=3, groups=192))
    assert wide["height"] * wide["width"] >= 14


def test_winograd_is_chosen_only_where_it_wins():
    assert chosen(conv((32, 28, 28, 128), 128, 3, pad=1))[0] == "conv.gpu.winograd"
    assert chosen(conv((1, 8, 8, 8), 32, 3, pad=1))[0] == "conv.gpu"


def lowered(graph):
    """The groups of a graph after every pass, once the interpreter has found them right."""
    target = cc.Target.parse("plain", REGISTRY)
    lowering = cc.Lowering(gpu.fuse_separable(cc.optimize(graph, target), target, None), target)
    inputs = random_inputs(graph)
    expected = graph.evaluate(inputs, wide=True)
    for result, wanted in zip(interpreter.run(lowering, inputs), expected, strict=True):
        assert relative_error(result, wanted) < 1e-5
    return [group.anchor.op.name for group, _ in lowering.scheduled]


@pytest.mark.parametrize("shared", [False, True])
def test_a_depthwise_convolution_joins_the_pointwise_one_that_alone_reads_it(shared):
    def build(x):
        y = ops.conv(x, weights(3, 3, 1, 12), window=ops.Window.square(3, 2, 1), groups=12)
        y = ops.minimum(ops.relu(weights(12) - y), 6.0)
        z = ops.conv(y, weights(1, 1, 12, 12), window=ops.Window.square(1))
        return z + (y if shared else weights(12))

    assert lowered(model(build, (2, 9, 7, 12))) == (["conv"] * 2 if shared else ["separable_conv"])


def test_the_products_for_queries_keys_and_values_are_merged():
    def build(x):
        def heads(seed):
            right = cc.constant(random_array(np.random.default_rng(seed), (12, 16)))
            y = ops.reshape(x @ right + weights(16) * float(seed), shape=(9, 2, 8))
            return ops.transpose(y, axes=(1, 0, 2))

        return attend(heads(2), heads(3), heads(4))

    assert lowered(model(build, (9, 12))) == ["matmul", "attention"]
