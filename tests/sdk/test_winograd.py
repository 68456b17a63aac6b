"""Winograd's method gives way where it would do harm, on CPUs and on grids, and only there."""

from itertools import islice

import numpy as np
import pytest
from frontend.models import assert_close, model_of, onnx_runtime, real
from numpy.lib.stride_tricks import sliding_window_view

import core_compiler as cc
from core_compiler import ops
from core_sdk import interpreter, samples
from core_sdk.algebra import winograd
from core_sdk.algebra.exactness import DirectConv, keep_direct

SIDE, CHANNELS, FILTERS = (23, 26), 69, 99
WEIGHTS = real(3, 3, CHANNELS, FILTERS) / 24
GRID = "opencl -schedules=gpu"
WAYS = [
    ("llvm -num-cores=1", {"height": 6, "fused": True}, 1),
    ("llvm -num-cores=1 -mcpu=haswell", {"height": 4, "fused": False}, 2),
    pytest.param("llvm -num-cores=1 -mcpu=x86-64", {"height": 2}, 1, marks=pytest.mark.slow),
    (GRID, {"size": 4}, 1),
    pytest.param(GRID, {"size": 2}, 1, marks=pytest.mark.slow),
    pytest.param("opencl", {"height": 4}, 1, marks=pytest.mark.slow),
    *(pytest.param("cuda", {"size": size}, 1, marks=pytest.mark.gpu) for size in (2, 4)),
]
SLOW_GRID = pytest.param(*WAYS[3], marks=pytest.mark.slow)


@pytest.fixture
def always_worthwhile(monkeypatch):
    monkeypatch.setattr("core_sdk.gpu.winograd.wins", lambda _: True)
    monkeypatch.setattr("core_plugin_cuda.winograd._TRANSFORMS", -100)


def convolution(weights=WEIGHTS, then=lambda y: y, side=SIDE, dilation=1, dtype="float32"):
    graph, window = cc.Graph(), ops.Window.square(3, pad=dilation, dilation=dilation)
    x = graph.input("x", (1, *side, weights.shape[2]), dtype)
    graph.output("y", then(ops.conv(x, cc.constant(weights, dtype), window=window)))
    return graph


def forcing(wanted):
    def choose(workload):
        if workload.op != "conv":
            return None
        candidate = next(
            c for c in cc.candidates(workload) if "winograd" in c.name and not c.refusal(workload)
        )
        configs = islice(candidate.schedule.space(workload), 5000)
        return cc.Choice(candidate.name, next(c for c in configs if wanted.items() <= c.items()))

    return choose


def direct(x, weights, dilation=1):
    padded = np.pad(x[0].astype(float), [(dilation, dilation)] * 2 + [(0, 0)])
    windows = sliding_window_view(padded, (2 * dilation + 1,) * 2, (0, 1))[..., ::dilation, ::dilation]
    with np.errstate(all="ignore"):
        return np.tensordot(windows, weights.astype(float), ([3, 4, 2], [0, 1, 2]))[None]


def assert_each_is_right(result, x, weights=WEIGHTS, dilation=1, tolerance=1e-3):
    """Each output against the terms of its own window, so that a window of zeros must give zero."""
    exact, scale = direct(x, weights, dilation), np.sqrt(direct(x.astype(float) ** 2, weights**2.0, dilation))
    finite = np.isfinite(scale)
    np.testing.assert_array_equal(result[~finite], exact[~finite])
    held = finite & (scale < 3e37)  # beyond, a float32 sum may overflow on the way
    assert (np.abs(result[held] - exact[held]) <= tolerance * scale[held]).all()


def uneven_images(shape, seed=0):
    rng = np.random.default_rng(seed)

    def pixel():
        return (0, *(rng.choice([0, n - 1, rng.integers(n), rng.integers(n)]) for n in shape[1:3]))

    for value in (10, 30, 100, 1e3, -9999, 1e9, -3.4e38, np.inf, -np.inf, np.nan):
        for channels in (slice(None), -1):
            x = rng.standard_normal(shape, np.float32)
            for _ in range(4):
                x[(*pixel(), channels)] = value
            yield x
    for scale in (0, 1e-30, 1e-6):
        for size in (3, 4, 9):
            x = np.maximum(rng.standard_normal(shape, np.float32), 0)
            for _, top, left in (pixel() for _ in range(5)):
                x[0, max(top - size + 1, 0) : top + 1, max(left - size + 1, 0) : left + 1] *= scale
            yield x
    x = rng.standard_normal(shape, np.float32)
    yield from (x * np.float32(scale) for scale in (0, 1e-30, 1e30, 1e37))
    yield x * (rng.random((*shape[:3], 1)) < 0.03)
    yield x * np.float32(10) ** rng.integers(-9, 9, (*shape[:3], 1)).astype("f")
    x[..., 5] = 3e37
    yield x


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(("target", "config", "dilation"), WAYS)
def test_an_output_bears_no_error_from_beyond_its_window(target, config, dilation):
    module = cc.compile(convolution(dilation=dilation), target, choose=forcing(config))
    assert "winograd" in module.program.report.groups[0].implementation
    for x in uneven_images((1, *SIDE, CHANNELS)):
        assert_each_is_right(module.run({"x": x})[0], x, dilation=dilation)


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(("target", "config", "_"), [WAYS[0], *WAYS[3:]])
def test_a_channel_counts_by_its_weights(target, config, _):
    """One whose data is huge and whose weights are tiny must not hide a bad pixel in another."""
    sizes = np.ones(CHANNELS, np.float32)
    sizes[:2] = 1e9, 1e-9
    weights, x = WEIGHTS / sizes[:, None], real(1, *SIDE, CHANNELS) * sizes
    x[0, 3, 3, 1], x[0, 15, 15, 2] = 1, 1e8
    (y,) = cc.compile(convolution(weights), target, choose=forcing(config)).run({"x": x})
    assert_each_is_right(y, x, weights)


def test_bfloat16_keeps_infinities_in_their_windows():
    graph, x = convolution(WEIGHTS[:, :, :64], dtype="bfloat16"), real(1, *SIDE, 64)
    x[0, 5, 5, 0], x[0, 10:15, 10:15] = np.inf, 0
    x, weights = (a.astype(cc.DType.BFLOAT16.numpy) for a in (x, WEIGHTS[:, :, :64]))
    (y,) = cc.compile(graph, "llvm -num-cores=1", choose=forcing({"height": 2})).run({"x": x})
    assert_each_is_right(y, x, weights.astype(float), tolerance=0.1)


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(
    ("target", "channels"),
    [pytest.param("cuda -arch=sm_90", 136, marks=pytest.mark.slow), ("cuda -arch=sm_80", 8)],
)
def test_in_the_interpreter(target, channels):
    weights = real(3, 3, channels, 12)
    graph = convolution(weights, side=(7, 10))
    lowering, x = cc.lower(graph, target, choose=forcing({"size": 4})), real(1, 7, 10, channels)
    x[0, 1, 1, -1], x[0, 4:, 7:] = 1e9, 0
    assert_each_is_right(*interpreter.run(lowering, {"x": x}), x, weights)


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(("target", "config", "_"), [WAYS[0], SLOW_GRID, WAYS[-1]])
def test_ordinary_data_is_never_summed_directly(target, config, _, monkeypatch):
    """The same bits come out if no tile may be, at any border."""
    x = np.maximum(real(1, *SIDE, CHANNELS), 0)
    (guarded,) = cc.compile(convolution(), target, choose=forcing(config)).run({"x": x})
    monkeypatch.setattr(winograd, "is_even", lambda *_: cc.ir.as_expr(True))
    (free,) = cc.compile(convolution(), target, choose=forcing(config)).run({"x": x})
    np.testing.assert_array_equal(guarded, free)


def gives_way(graph):
    return any(isinstance(value.op, DirectConv) for value in keep_direct(graph).values())


def changed(index, value):
    weights = WEIGHTS.copy()
    weights[index] = value
    return weights


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (np.ones_like(WEIGHTS), True),
        (np.rint(WEIGHTS * 1e5), True),
        (np.rint(WEIGHTS * 64) / 1024, True),
        (changed(np.s_[..., 7], 0.25), True),
        (changed(np.s_[0, 0, :, 7], 0), True),
        (changed(np.s_[:, :, 30:, 7], 0), True),
        (changed(np.s_[0, 0, 0, 0], 1e9), True),
        (changed(np.s_[0, 0, 0, 0], np.inf), True),
        (WEIGHTS, False),
        (WEIGHTS.astype(cc.DType.BFLOAT16.numpy), False),
        (WEIGHTS * (real(*WEIGHTS.shape, seed=1) > 0), False),
        (WEIGHTS * np.float32(10) ** real(CHANNELS, 1) * np.float32(10) ** real(FILTERS), False),
        (changed(np.s_[..., 7], 0), False),
        (changed(np.s_[:, :, 20:], 0), False),
    ],
)
def test_by_the_weights(weights, expected):
    assert gives_way(convolution(weights)) == expected


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda y: ops.equal(y + 1, 0), True),
        (lambda y: ops.less(0, ops.transpose(ops.relu(y), axes=(0, 3, 1, 2))), True),
        (lambda y: ops.where(ops.less(y, 1), 0.0, 1.0), True),
        (lambda y: ops.cast(y * 255, dtype="uint8"), True),
        (lambda y: 9 / (y + 1e-8), True),
        (lambda y: ops.floor(ops.pool(y, window=ops.Window.square(2), kind="max")), True),
        (lambda y: ops.where(ops.less(y, 0), y * 0.1, y), False),
        (lambda y: y * ops.sigmoid(y) / 6, False),
        (lambda y: y / ops.sqrt(ops.reduce(y * y, kind="sum", axes=[3])), False),
    ],
)
def test_by_what_reads_the_result(then, expected):
    assert gives_way(convolution(then=then)) == expected


@pytest.mark.parametrize(
    "target",
    ["llvm", pytest.param(GRID, marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_three_layers_of_an_inpainting_mask(target):
    mask = np.ones((1, 64, 48, 48), np.float32)
    mask[:, :, 11:32, 13:35] = 0
    layers = (f"n{n} = Conv<pads=[1,1,1,1]>(m{n}, w) m{n + 1} = Clip(n{n}, zero, one)" for n in range(3))
    model = model_of(" ".join(layers), {"m0": mask}, "n2", w=np.ones((64, 64, 3, 3), "f"), zero=0.0, one=1.0)
    assert_close(cc.compile(model, target).run({"m0": mask}), onnx_runtime(model)({"m0": mask}), 0)


def test_an_ordinary_network_keeps_it():
    lowering = cc.lower(samples.resnet18(112, width=32), "llvm -mcpu=haswell")
    assert not any(isinstance(value.op, DirectConv) for value in lowering.graph.values())
    assert "conv.cpu.winograd" in {selection.candidate.name for selection in lowering.selections}


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(("target", "config", "dilation"), [WAYS[1], SLOW_GRID, WAYS[-1]])
def test_free_sizes(target, config, dilation):
    """What a larger image has left beyond the edge reaches nothing."""
    graph, window = cc.Graph(), ops.Window((3, 3), (1, 1), ((dilation, 0), (1, dilation)), (dilation,) * 2)
    sizes = cc.Size.free("n", 3), cc.Size.free("h", 60, least=5), cc.Size.free("w", 70, least=5)
    graph.output("y", ops.conv(graph.input("x", (*sizes, CHANNELS)), WEIGHTS, window=window))
    module = cc.compile(graph, target, choose=forcing(config))
    assert any("winograd" in group.implementation for group in module.program.report.groups)
    module.run({"x": np.full((3, 60, 70, CHANNELS), np.nan, "f")})
    for shape in [(1, 5, 5), (2, 23, 9), (3, 8, 70), (0, 7, 7)]:
        x = real(*shape, CHANNELS)
        x[:, -3:, -3:] = 0
        (result,), (expected,) = module.run({"x": x}), graph.evaluate({"x": x}, wide=True)
        np.testing.assert_allclose(result, expected, atol=2e-4)
        np.testing.assert_array_equal(result == 0, expected == 0)
