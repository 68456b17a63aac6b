"""Small inputs that other compilers got wrong, and their kinds, on every target that runs here."""

import itertools

import numpy as np
import pytest
from frontend.models import TARGETS, assert_close, check, model_of, real

import core_compiler as cc

pytestmark = pytest.mark.parametrize("target", [*TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)])


def run(target, text, inputs, **options):
    return cc.compile(model_of(text, inputs, **options), target).run(inputs)


def test_a_window_that_starts_in_the_trailing_padding_is_dropped(target):
    text = "y = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)"
    (y,) = run(target, text, {"x": np.float32([[[1, 2, 3, 4, 5]]])}, opset=22)
    assert y.tolist() == [[[1, 3, 5]]]


def test_window_arithmetic(target):
    settings = itertools.product(("MaxPool", "AveragePool"), (2, 3), (2, 3), ([0, 1], [1, 1]), (0, 1))
    nodes = [
        f"y{n} = {op}<kernel_shape=[{k}], strides=[{s}], pads={pads}, ceil_mode={ceil}>(x)"
        for n, (op, k, s, pads, ceil) in enumerate(settings)
    ]
    outputs = " ".join(f"y{n}" for n in range(len(nodes)))
    check(" ".join(nodes), {"x": real(1, 2, 8)}, outputs, opset=22, target=target)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_automatic_padding(target, auto_pad):
    attrs = f'strides=[2,2], auto_pad="{auto_pad}"'
    text = f"y = ConvTranspose<{attrs}>(x, w) z = Conv<{attrs}>(x, w)"
    module = check(text, {"x": real(1, 1, 4, 4)}, "y z", target=target, w=real(1, 1, 3, 3))
    assert module.outputs[0].shape == (1, 1, 8, 8)


@pytest.mark.parametrize(
    ("fmod", "a", "b", "expected"),
    [(0, np.int64(-5), np.int64(3), 1), (1, np.float32(-5.5), np.float32(3), -2.5)],
)
def test_folding_agrees_with_running(target, fmod, a, b, expected):
    text = f"y = Mod<fmod={fmod}>(a, b)"
    assert run(target, text, {}, a=a, b=b) == run(target, text, {"a": a, "b": b}) == [expected]


def test_integer_division_never_traps(target):
    a, b = np.int32([-7, 7, -(2**31), 5]), np.int32([2, -2, -1, 0])
    for results in (
        run(target, "y = Div(a, b)", {}, a=a, b=b),
        run(target, "y = Div(a, b)", {"a": a, "b": b}),
    ):
        assert results[0].tolist() == [-3, -3, -(2**31), 0]


def test_negative_indices_at_run_time(target):
    inputs = {"x": np.float32([1, 2, 3, 4, 5]), "i": np.int64([-1, -3, 0])}
    assert run(target, "y = Gather(x, i)", inputs)[0].tolist() == [5, 3, 1]


@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, i)",
        "GatherElements(x, i)",
        "GatherND(x, column)",
        "ScatterElements(x, i, u)",
        "ScatterND(x, column, u)",
    ],
)
def test_an_index_out_of_range_is_an_error(target, node):
    inputs = {"x": real(5), "i": np.int64([0, 4])}
    text = f"column = Unsqueeze(i, last) y = {node}"
    module = check(text, inputs, target=target, u=real(2), last=[1])
    for index in (5, -6, 2**32, -(2**63)):
        with pytest.raises(cc.InputError, match=r"node 'y'.*out of range for an axis of size 5"):
            module.run(inputs | {"i": np.int64([0, index])})
    assert np.isfinite(module.run(inputs)[0]).all()


def test_nan_is_kept(target):
    text = "a = Relu(x) b = Clip(x, zero, six) c = Max(zero, x) d = Min(x, six) e = ReduceMax(x)"
    inputs = {"x": np.float32([np.nan, 1, -2])}
    results = run(target, text, inputs, outputs="a b c d e", zero=0.0, six=6.0)
    expected = [*[[np.nan, 1, 0]] * 3, [np.nan, 1, -2], [np.nan]]
    assert_close(results, list(map(np.float32, expected)))


def test_empty_tensors(target):
    text = """y = Slice(x, zero, five, zero, back) total = ReduceSum(y) joined = Concat<axis=0>(y, x)
        row = Unsqueeze(y, zero) column = Transpose(row) product = MatMul(row, column)"""
    constants = {"zero": [0], "five": [5], "back": [-1]}
    module = check(text, {"x": real(10)}, "y total joined product", target=target, **constants)
    assert module.outputs[0].shape == (0,)


def test_tails_under_every_configuration_of_every_schedule(target):
    inputs = {"x": np.ones(129, np.float32)}
    model = model_of("y = ReduceSum(x)", inputs)
    (selection,) = cc.lower(model, target).selections
    tried = 0
    for candidate in cc.candidates(selection.workload):
        if candidate.refusal(selection.workload):
            continue
        for config in candidate.schedule.space(selection.workload):
            choice = cc.Choice(candidate.name, config)
            module = cc.compile(model, target, choose=lambda _, choice=choice: choice)
            tried += module.program.report.groups[0].implementation == candidate.name
            assert module.run(inputs)[0].tolist() == [129]
    assert tried > 1


def test_meanings_that_changed_between_opsets(target):
    x = {"x": real(2, 3, 4)}
    for opset in (11, 13):
        check("y = Softmax(x) z = LogSoftmax<axis=1>(x)", x, "y z", opset, target=target)
    check("y = Clip<min=0.0>(x) z = Pad<pads=[0,1,0,0,0,2], value=2.0>(x)", x, "y z", 9, target=target)
    check("y = Slice<starts=[1], ends=[9], axes=[2]>(x) z, i = TopK<k=2>(x)", x, "y z i", 9, target=target)
    image, scales = {"x": real(1, 2, 5, 5)}, [1, 1, 0.6, 1.7]
    for mode in ("nearest", "linear"):
        check(f'y = Resize<mode="{mode}">(x, s)', image, opset=10, target=target, s=scales)
        check(f'y = Resize<mode="{mode}">(x, , s)', image, opset=13, target=target, s=scales)


def test_rewrites_that_hold_only_for_most_attributes(target):
    text = """padded = Pad(x, pads, one) a = Conv(padded, w)
        zeros = Pad(x, pads) b = MaxPool<kernel_shape=[3,3]>(zeros)
        shared = Conv(x, w) c = Mul(shared, two) d = Add(shared, c)
        other = Conv<pads=[1,1,1,1]>(x, w) e = Mul(other, by_column)"""
    constants = {"pads": [0, 0, 1, 1] * 2, "one": 1.0, "two": 2.0, "by_column": real(4)}
    inputs = {"x": -np.abs(real(1, 4, 4, 4))}
    check(text, inputs, "a b d e", target=target, w=real(4, 4, 3, 3), **constants)


def test_long_and_offset_reductions_keep_their_precision(target):
    x = 1000 + real(2, 300_000)
    text = "mean = ReduceMean(x, last) running = CumSum(x, last) y = LayerNormalization(x, one)"
    mean, running, y = run(target, text, {"x": x}, outputs="mean running y", last=[1], one=[1.0])
    exact = x.astype(float)
    np.testing.assert_allclose(mean, exact.mean(1, keepdims=True), 1e-6)
    np.testing.assert_allclose(running, exact.cumsum(1), 1e-5)
    np.testing.assert_allclose(
        y, (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True), 0, 1e-3
    )


def test_names_that_are_not_identifiers(target, tmp_path):
    names = ['*/ #error "x"\n', "%1", "../å é"]
    model = model_of("t = Relu(x) y = NonZero(t)", {"x": real(4)})
    first, second = model.graph.node
    model.graph.input[0].name = first.input[0] = names[1]
    first.name = first.output[0] = second.input[0] = names[0]
    model.graph.output[0].name = second.output[0] = names[2]
    cc.compile(model, target).save(tmp_path / "m.ccm")
    module = cc.load(tmp_path / "m.ccm")
    assert module.outputs[0].name == names[2]
    assert module.run({names[1]: np.float32([1, -1, 0, 2])})[0].tolist() == [[0, 3]]
