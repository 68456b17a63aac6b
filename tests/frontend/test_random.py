"""Random operators: their distributions, and that no two draws repeat each other."""

import numpy as np
import pytest
from frontend.models import TARGETS, assert_close, model_of
from scipy import stats

import core_compiler as cc
from core_sdk.checking.verify import verify
from core_sdk.onnx.operators.randomness import threefry

ZEROS = np.zeros((50, 400), "f")


def draw(text, outputs="y", target="llvm", seed=0, x=ZEROS, **options):
    module = cc.compile(model_of(text, {"x": x}, outputs, **options), target)
    return module.run({"x": x, "random_seed": seed})


@pytest.mark.parametrize("target", ["llvm", pytest.param("opencl", marks=pytest.mark.slow)])
def test_the_generator_gives_its_authors_known_answers(target):
    """From Random123's kat_vectors."""
    words = np.uint32([[0] * 4, [2**32 - 1] * 4, [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]]).T
    graph = cc.Graph()
    inputs = [graph.input(name, (3,), "uint32") for name in "abcd"]
    for word in range(2):
        graph.output(str(word), threefry(*inputs, word=word))
    results = cc.compile(graph, target).run(dict(zip("abcd", words, strict=True)))
    expected = [[0x6B200159, 0x1CB996FC, 0xC4923A9C], [0x99BA4EFE, 0xBB002BE7, 0x483DF7A0]]
    np.testing.assert_array_equal(results, expected)


@pytest.mark.parametrize(
    ("text", "dtype", "law"),
    [
        ("RandomNormalLike<mean=3.0, scale=2.0>(x)", "float32", stats.norm(3, 2)),
        ("RandomNormal<shape=[50, 400], dtype=11>()", "float64", stats.norm()),
        ("RandomUniformLike<low=-1.0, high=4.0, dtype=11>(x)", "float64", stats.uniform(-1, 5)),
        ("RandomUniform<shape=[50, 400], dtype=10>()", "float16", stats.uniform()),
    ],
)
def test_distributions(text, dtype, law):
    (y,) = draw(f"y = {text}")
    assert (y.shape, y.dtype) == (ZEROS.shape, dtype)
    assert stats.kstest(y.ravel().astype(float), law.cdf).pvalue > 1e-3
    assert law.support()[0] <= y.min() and y.max() < law.support()[1]


def test_choices():
    odds = np.float32([0.1, 0, 0.6, 0.3])
    (y,) = draw("y = Bernoulli<dtype=9>(x)", x=np.tile(odds, (20_000, 1)))
    np.testing.assert_allclose(y.mean(0), odds, 0.06)
    (y,) = draw("l = Log(x) y = Multinomial<sample_size=20000>(l)", x=np.stack([odds, odds[::-1] * 9]))
    np.testing.assert_allclose([np.bincount(row) / 20_000 for row in y], [odds, odds[::-1]], 0.06)


def test_every_target_draws_the_same():
    first, second = (draw("y = RandomNormalLike(x)", target=target, seed=7)[0] for target in TARGETS)
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_nodes_calls_iterations_and_seeds_draw_afresh():
    functions = '<domain: "local", opset_import: ["": 21]> noise (x) => (y) { y = RandomUniformLike(x) }'
    text = """a = RandomUniformLike(x) b = RandomUniformLike(x) c = local.noise(x) d = local.noise(x)
        e = Loop(three, ) <body = g (int64 i, bool go) => (bool on, float[9] r) {
            on = Identity(go) r = local.noise(x) }>
        f = Scan(e) <num_scan_inputs=1, body = g (float[9] s) => (float[9] r) { r = RandomUniformLike(s) }>"""
    text = text.replace("Loop(three, )", 'Loop(three, "")')
    runs = [
        draw(text, "a b c d e f", seed=n, x=ZEROS[0, :9], functions=functions, three=3) for n in (0, 1, 0)
    ]
    numbers = [np.concatenate([x.ravel() for x in run]) for run in runs]
    assert len({*numbers[0], *numbers[1]}) == 2 * 10 * 9
    np.testing.assert_array_equal(numbers[0], numbers[2])


@pytest.mark.parametrize("free", [None, {"x": ["rows", 400]}])
def test_each_run_is_fresh_and_a_seed_attribute_repeats_them(free, tmp_path):
    text, feed = "a = RandomUniformLike(x) b = RandomUniformLike<seed=5.0>(x)", {"x": ZEROS}
    module = cc.compile(model_of(text, feed, "a b", free=free), "llvm")
    assert [x.name for x in module.inputs] == ["x"]
    first, second = module.run(feed), module.run(feed)
    module.save(tmp_path / "module")
    again = cc.load(tmp_path / "module").run(feed)
    assert [np.array_equal(*pair) for pair in zip(first, second, strict=True)] == [False, False]
    assert [np.array_equal(*pair) for pair in zip(first, again, strict=True)] == [False, True]
    assert_close(module.run(feed | {"random_seed": 3}), draw(text, "a b", seed=3))


def test_it_is_verified_against_the_definitions():
    verdict = verify(model_of("r = RandomNormalLike(x) y = Add(x, r)", {"x": ZEROS}), "llvm")
    assert verdict.ok and verdict.reference == "definitions"
