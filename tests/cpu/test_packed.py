"""Products with packed weights, against NumPy on the unpacked ones."""

import numpy as np
import pytest
from support import relative_error

import core_compiler as cc
from core_sdk import interpreter
from core_sdk.algebra.packed import packed_matmul

TARGETS = ["llvm -num-cores=1", "llvm -mcpu=haswell -num-cores=3", "llvm -mcpu=x86-64 -num-cores=1"]


def rounded(a, block):
    blocks = np.split(a, range(block, a.shape[-1], block), -1)
    peaks = [np.maximum(abs(x).max(-1, keepdims=True), np.float32(1e-30)) for x in blocks]
    return np.concatenate(
        [np.rint(x * (127 / p)) * (p / 127) for x, p in zip(blocks, peaks, strict=True)], -1
    )


def product(rng, rows, depth, columns, bits, block, zeros, rounds):
    """A graph, and the function that it should be."""
    shape = (columns, -(-depth // block))
    codes = rng.integers(0, 1 << bits, (columns, shape[1] * block), np.uint8)
    scales = rng.standard_normal(shape).astype(np.float32)
    zeros = {
        "one": np.uint8(1 << bits - 1),
        "bytes": rng.integers(0, 1 << bits, shape, np.uint8),
        "floats": rng.uniform(0, 1 << bits, shape).astype(np.float32),
    }[zeros]
    octets = (codes.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    centred = codes.reshape(*shape, block) - np.float64(zeros)[..., None]
    weights = (centred * scales[..., None]).reshape(columns, -1)[:, :depth]
    graph = cc.Graph()
    operands = graph.input("a", (*rows, depth)), *map(cc.constant, (octets, scales, zeros))
    graph.output("y", packed_matmul(*operands, bits=bits, block=block, rounds=rounds) + 1)
    return graph, lambda a: (rounded(a, block) if rounds else a) @ weights.T + 1


@pytest.mark.parametrize("seed", range(18))
def test_any_blocks_and_rows(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    free = (cc.Size.free("batch", 2), cc.Size.free("length", 80))
    rows, depth = free if seed % 4 == 0 else pick((), (1,), (2, 5), (67,)), pick(32, 72, 200)
    kind = pick(4, 4, 8, 2), pick(16, 32, 48, 128), pick("one", "bytes", "floats"), seed % 2 == 0
    graph, meaning = product(rng, rows, depth, pick(5, 48, 100), *kind)
    module = cc.compile(graph, TARGETS[seed % 3])
    assert "runs packed_matmul.cpu" in module.explain()
    for shape in [(1, 1), (2, 7), (2, 39), (1, 0)] if rows is free else [rows]:
        a = rng.standard_normal((*shape, depth)).astype(np.float32)
        assert relative_error(module.run({"a": a})[0], meaning(a)) < 1e-5
        assert relative_error(graph.evaluate({"a": a})[0], meaning(a)) < 1e-5


@pytest.mark.parametrize("target", TARGETS)
def test_rounding_keeps_zeros_and_spreads_a_nan_only_along_its_row(target):
    rng = np.random.default_rng(0)
    graph, meaning = product(rng, (3,), 64, 20, 4, 32, "one", True)
    a = rng.standard_normal((3, 64)).astype(np.float32)
    a[0], a[1, 40] = 0, np.nan
    (y,) = cc.compile(graph, target).run({"a": a})
    assert (y[0] == 1).all() and np.isnan(y[1]).all() and relative_error(y[2], meaning(a)[2]) < 1e-5


@pytest.mark.parametrize(("half", "spoilt"), [("float16", False), ("bfloat16", False), ("bfloat16", True)])
def test_weights_that_a_half_type_holds_take_half_the_room(half, spoilt):
    rng, graph = np.random.default_rng(0), cc.Graph()
    weights = rng.standard_normal((192, 100)).astype(cc.DType(half).numpy).astype(np.float32)
    weights[-1, -1] += 1e-5 * spoilt
    graph.output("y", graph.input("a", (2, 100)) @ cc.ops.transpose(cc.constant(weights), axes=(1, 0)))
    module, a = cc.compile(graph, TARGETS[0]), rng.standard_normal((2, 100), np.float32)
    assert relative_error(module.run({"a": a})[0], np.float64(a) @ weights.T) < 1e-6
    assert (sum(x.nbytes for x in module.program.constants) < 0.6 * weights.nbytes) != spoilt


@pytest.mark.parametrize("rounds", [False, True])
def test_the_interpreter_finds_no_fault(rounds):
    rng = np.random.default_rng(1)
    graph, meaning = product(rng, (cc.Size.free("rows", 20),), 72, 50, 4, 32, "bytes", rounds)
    a = rng.standard_normal((13, 72), np.float32)
    assert relative_error(interpreter.run(cc.lower(graph, TARGETS[0]), {"a": a})[0], meaning(a)) < 1e-5
