"""The front end against ONNX's own tests, and ONNX Runtime where those leave gaps."""

import itertools
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontend import node_tests, random_graphs
from frontend.models import TARGETS, assert_close, check, real
from support import random_array

import core_compiler as cc
from core_compiler import ops
from core_sdk import interpreter
from core_sdk.onnx import backend
from core_sdk.onnx.coverage import table


@pytest.mark.parametrize(("target", "count"), [("llvm", 120), ("opencl", 8)])
def test_a_sample_of_the_node_tests(target, count):
    names = random.Random(count).sample(sorted(node_tests.cases()), count)
    outcomes = {name: node_tests.outcome(target, name) for name in names}
    assert not {name: x for name, x in outcomes.items() if x[0] in ("wrong", "crashed")}
    assert sum(verdict == "passed" for verdict, _ in outcomes.values()) > 0.75 * count


@pytest.mark.slow
@pytest.mark.parametrize("target", [*TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_node_test(target):
    tally = node_tests.count(target, list(node_tests.cases()))
    assert tally["passed"] >= 2100
    assert not tally["wrong"] + tally["crashed"]


@pytest.mark.parametrize(("target", "seeds"), [("llvm", range(40)), ("opencl", range(100, 104))])
def test_random_graphs(target, seeds):
    for seed in seeds:
        print("seed", seed)
        random_graphs.compare(target, *random_graphs.generate(seed))


def test_the_table_of_operators_is_current():
    page = Path(__file__).parents[2] / "docs/operators.md"
    assert page.read_text() == table(), f"run: python -m core_sdk.onnx.coverage > {page}"


def test_the_standard_backend_interface():
    node, x = onnx.helper.make_node("Sub", ["a", "b"], ["y"]), real(3)
    assert_close([backend.run_node(node, [x, x * 3])["y"]], [x - x * 3])
    assert backend.supports_device("CPU")
    assert not backend.supports_device("abacus")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(rank):
    rng = random.Random(rank)

    def sizes(low, high, count=rank):
        return [rng.randint(low, high) for _ in range(count)]

    nodes, constants = [], {"b": real(6)}
    for n in range(8):
        group, strides = rng.choice([1, 2]), sizes(1, 3)
        extra = [rng.randrange(stride) for stride in strides]
        constants[f"w{n}"] = real(4, 6 // group, *sizes(1, 4))
        attrs = f"strides={strides}, dilations={sizes(1, 2)}, pads={sizes(0, 2, 2 * rank)}"
        nodes.append(f"y{n} = ConvTranspose<{attrs}, output_padding={extra}, group={group}>(x, w{n}, b)")
    check(" ".join(nodes), {"x": real(2, 4, *[5] * rank)}, " ".join(f"y{n}" for n in range(8)), **constants)


def test_transposed_convolution_multiplies_no_inserted_zeros():
    module = check("y = ConvTranspose<strides=[2,2]>(x, w)", {"x": real(1, 8, 6, 6)}, w=real(8, 4, 2, 2))
    assert max(group.flops for group in module.program.report.groups) == 2 * 36 * 8 * 4 * 4


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,j...", [(2, 1, 3, 4), (4, 2, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = {f"x{n}": real(*shape) for n, shape in enumerate(shapes)}
    node = onnx.helper.make_node("Einsum", list(inputs), ["y"], equation=equation)
    assert_close(backend.run_node(node, inputs.values()), [np.einsum(equation, *inputs.values())])


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_with_as_many_samples_as_each_region_needs(mode):
    rois = np.float32([[0, 0, 9, 9], [1.5, 2, 3, 11], [-4, -3, 5, 4], [2, 2, 2.5, 2.5]])
    feeds = [{"x": real(2, 3, 10, 10), "r": rois * n, "i": np.int64([0, 1, 1, 0])} for n in (1, 0.9, 2)]
    check(f'y = RoiAlign<mode="{mode}", output_height=3, output_width=2>(x, r, i)', feeds)


@pytest.mark.parametrize("dtype", [x for x in cc.DType if x not in ("bool", "index")])
def test_every_type(dtype):
    x = np.arange(12).reshape(3, 4).astype(dtype.numpy)
    for op, expected in [("Add", x + x), ("MatMul", (x[:, :3] @ x[:, :3]).astype(x.dtype))]:
        operand = x[:, : expected.shape[1]]
        (y,) = backend.run_node(onnx.helper.make_node(op, ["a", "b"], ["y"]), [operand, operand])
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(y.astype(float), expected.astype(float))


def procedures():
    """A graph of each op that is written as a procedure, and inputs with ties and NaNs."""
    rng, graph, inputs = np.random.default_rng(0), cc.Graph(), {}

    def given(array):
        inputs[name := f"x{len(inputs)}"] = array
        return graph.input(name, array.shape, array.dtype.name)

    results = []
    for (extent, count), descending in itertools.product([(5, 5), (70, 70), (150, 3)], [False, True]):
        keys = rng.integers(0, 20, (2, extent)).astype("f")
        results.append(
            ops.argsort(given(np.where(keys == 7, np.nan, keys)), count=count, descending=descending)
        )
    x = given(random_array(rng, (2, 5, 3), "int32"))
    results.append(ops.scan(x, kind="sum", axis=1))
    for kind, columns in (("set", 1), ("sum", 3), ("max", 1)):
        indices, updates = (rng.integers(-5, 5, (2, 9, columns)), random_array(rng, (2, 9, 3), "int32"))
        results.append(ops.scatter(x, given(indices), given(updates), kind=kind))
    corners = real(2, 20, 2)
    boxes = given(np.concatenate([corners, corners + 2], 2))
    results.append(ops.suppress(boxes, given(np.int64([20, 4])), cc.constant(0.3), limit=6))
    graph.outputs.update((f"y{n}", result) for n, result in enumerate(results))
    return graph, inputs


def test_procedures_match_their_meanings_and_stay_in_bounds():
    graph, inputs = procedures()
    expected = graph.evaluate(inputs)
    assert_close(cc.compile(graph, "llvm").run(inputs), expected)
    assert_close(interpreter.run(cc.lower(graph, "llvm"), inputs), expected)
