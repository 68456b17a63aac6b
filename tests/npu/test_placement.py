"""Regions, delegates and what `explain` says of them, on an accelerator that is a CPU in disguise."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import check_against_definition, random_inputs

import core_compiler as cc
from core_compiler import ops
from core_sdk import conformance

WEIGHTS = np.random.default_rng(0).standard_normal((32, 32), np.float32) / 6
TAKEN = (ops.matmul, ops.relu, ops.add)


def take(offer):
    return None if offer.value.op in TAKEN else f"it has no {offer.value.op}"


def vendor_compiler(graph, target):
    with tempfile.TemporaryDirectory() as folder:
        cc.compile(graph, "llvm -num-cores=1").save(Path(folder, "blob"))
        return Path(folder, "blob").read_bytes()


class Runtime(cc.Device):
    def __init__(self, spoil):
        self.spoil, self.loads = spoil, 0

    def load(self, program):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "blob").write_bytes(program.artifact.files["delegate"])
            inner, spoil = cc.load(Path(folder, "blob")).executable, self.spoil
        self.loads += 1

        class Loaded(cc.Executable):
            def run(self, inputs):
                return spoil(inner.run(inputs))

        return Loaded()


def accelerator(options="", take=take, delegate=vendor_compiler, spoil=lambda results: results):
    class Plugin:
        @cc.hookimpl
        def targets(self):
            return [cc.TargetKind("toy", options=cc.AcceleratorOptions)]

        @cc.hookimpl
        def offloads(self):
            return [cc.Offload("toy", take, delegate)]

        @cc.hookimpl
        def device(self, key):
            return Runtime(spoil) if key == "toy" else None

    return cc.Target.parse(f"toy -host='llvm -num-cores=1' {options}", cc.Registry(Plugin()))


def network():
    graph = cc.Graph()
    first = ops.relu(graph.input("x", (8, 32)) @ WEIGHTS).label("first")
    second = (first @ WEIGHTS).label("second")
    squashed = ops.tanh(second).label("squash")
    graph.output("y", (squashed @ WEIGHTS + first).label("third"))
    graph.output("island", ops.relu(ops.exp(graph.input("z", (100,))).label("grow")).label("lonely"))
    return graph


def test_regions_form_and_explain_says_where_and_why(tmp_path):
    graph, target = network(), accelerator()
    module = check_against_definition(graph, target)
    plan, text = module.program.plan, module.explain()
    assert [x.name for x in plan.regions] == [f"region {n} on {'toy' if n % 2 else 'llvm'}" for n in range(4)]
    assert len(plan.regions[1].writes) == 2
    assert "on llvm, since it has no tanh:\n    'squash' (tanh)" in text
    assert "100 operations are not worth copying 800 bytes" in text
    assert "each run copies 3,072 bytes to the accelerator and 3,072 back" in text
    assert "100.0% of the multiply-accumulates" in text

    module.save(tmp_path / "saved.ccm")
    loaded = cc.load(tmp_path / "saved.ccm", registry=target.registry)
    batches = [random_inputs(graph, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, results in zip(batches, pool.map(loaded.run, batches), strict=True):
            np.testing.assert_array_equal(results[0], module.run(inputs)[0])
    assert loaded.explain() == text and loaded.device.loads == 2


@pytest.mark.parametrize("seed", range(6))
def test_any_graph_survives_any_cut(seed):
    rng, graph = np.random.default_rng(seed), cc.Graph()
    values = [graph.input(name, (4, 32)) for name in "ab"]
    makers = [lambda a, _: a @ WEIGHTS, lambda a, _: ops.tanh(a), lambda a, _: ops.relu(a), ops.add, ops.mul]
    for _ in range(12):
        values.append(rng.choice(makers)(*(values[n] for n in rng.integers(len(values), size=2))))
    for n, value in enumerate([*values[-3:], values[-1], values[0], cc.constant([1.0])]):
        graph.output(f"y{n}", value)
    graph.require(ops.less(values[-2], 1e9), "it is too large")
    check_against_definition(graph, accelerator(f"-min-ops-per-byte={seed % 2 * 2}"))


def test_a_replacement_leaves_its_primitives_to_the_host():
    doubled = cc.Op("doubled", lambda x: cc.Compute(x.shape, lambda *i: x[i] * 2.0), cc.Role.OPAQUE)
    seen = []

    def take(offer):
        offer.require(offer.value.op is ops.exp and offer.next and offer.next.op is ops.log, "no")
        offer.extend()
        return doubled(offer.value.inputs[0] * 4.0) / 8.0

    def delegate(graph, target):
        seen.extend(x.op.name for x in graph.values())
        return vendor_compiler(graph, target)

    graph = cc.Graph()
    graph.output("y", ops.log(ops.exp(graph.input("x", (5,)))))
    module = check_against_definition(graph, accelerator("-min-ops-per-byte=0", take, delegate))
    assert seen == ["input", "doubled"] and len(module.program.plan.regions) == 3


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda results: [x[:1] for x in results], "its device gave")],
)
def test_a_device_that_fails_is_named_with_its_region(spoil, words):
    graph = network()
    with pytest.raises(cc.DeviceError, match=rf"region 1 on toy \('first' to 'second'\) failed: {words}"):
        cc.compile(graph, accelerator(spoil=spoil)).run(random_inputs(graph))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"take": lambda offer: True}, "must give None, a reason or a value"),
        ({"take": lambda offer: offer.missing}, "offload of toy failed on `matmul"),
        ({"delegate": lambda *_: 7}, "the delegate failed on region 1"),
    ],
)
def test_a_plugins_mistake_is_named(changes, words):
    with pytest.raises(cc.PluginError, match=words):
        cc.compile(network(), accelerator(**changes))


@pytest.mark.parametrize(("host", "words"), [("toy", "needs a host itself"), ("lvm", "-host of toy.*'llvm'")])
def test_a_bad_host(host, words):
    with pytest.raises(cc.TargetError, match=words):
        cc.compile(network(), f"toy -host={host}", registry=accelerator().registry)


def test_a_pass_shows_and_can_be_declined():
    def rule(value, _):
        return ops.maximum(value.inputs[0], 0.0) if value.op is ops.relu else None

    class Meddler:
        @cc.hookimpl
        def passes(self):
            return [cc.Pass("meddle", "lower", lambda graph, *_: graph.rewrite(rule), key="cpu")]

    def explained(target):
        return cc.compile(network(), target, registry=cc.Registry(Meddler())).explain()

    assert "pass meddle changed the graph: +2 maximum, -2 relu" in explained("llvm")
    declined = explained("llvm -decline=meddle")
    assert "pass meddle is declined" in declined and "maximum" not in declined
    with pytest.raises(cc.TargetError, match="Did you mean 'meddle'"):
        explained("llvm -decline=medle")


def test_free_sizes_stay_free_on_the_host():
    graph, n = cc.Graph(), cc.Size.free("n", 9)
    rows, fixed = graph.input("rows", (n, 32)), graph.input("fixed", (8, 32))
    product = (fixed + ops.reduce(ops.tanh(rows), kind="sum", axes=(0,))) @ WEIGHTS
    count = graph.count(
        "count", ops.reduce(ops.cast(ops.less(0.0, product), dtype="int32"), kind="sum", axes=(0, 1)) / 64, 4
    )
    graph.output("whole", ops.tanh(product) @ WEIGHTS)
    top = ops.strided_slice(graph.outputs["whole"], starts=(0, 0), steps=(1, 1), shape=(count, 32))
    graph.output("top", top @ WEIGHTS)
    graph.output("scaled", rows * ops.reduce(product, kind="max", axes=(0,)))
    module, host = cc.compile(graph, accelerator()), cc.compile(graph, "llvm -num-cores=1")
    assert "since its size is counted from data" in module.explain() and len(module.program.plan.regions) == 5
    for length in (0, 3, 9):
        rng = np.random.default_rng(length)
        inputs = {"rows": rng.random((length, 32), np.float32), "fixed": rng.random((8, 32), np.float32)}
        for found, right in zip(module.run(inputs), host.run(inputs), strict=True):
            np.testing.assert_allclose(found, right, 1e-4, 1e-5, strict=True)
        assert module.executable.run(module.arguments(inputs))[2].shape == (9, 32)


def test_a_free_size_that_the_target_wants_is_compiled_for():
    text = """<ir_version: 9, opset_import: ["": 20]>
        g (float[n, 32] x, float[32, 32] w) => (float[n, 32] y) { y = MatMul(x, w) }"""
    module = cc.compile(onnx.parser.parse_model(text), accelerator())
    for rows in (20, 30):
        (y,) = module.run({"x": np.eye(rows, 32, dtype=np.float32), "w": WEIGHTS})
        np.testing.assert_array_equal(y, WEIGHTS[:rows])
    assert module.explain().count("offloaded to toy") == 2 and "the offload of toy needs" in module.explain()


def test_the_suite_catches_a_device_that_is_wrong_only_under_threads():
    kept = {}

    def through_one_buffer(results):
        kept["results"] = results
        time.sleep(0.02)
        return kept["results"]

    (failure,) = conformance.run(
        accelerator(spoil=through_one_buffer), only=["drawn.matmul-float32.0", "device.own*"]
    ).failures
    assert "is right alone, and wrong from 4 threads at once" in failure.problem


@pytest.mark.parametrize("hosted", [False, True])
def test_state_and_loops_work_beside_what_is_offloaded(hosted):
    class Library:
        @cc.hookimpl
        def offloads(self):
            return [cc.Offload("library", lambda offer: None if offer.value.op is ops.matmul else "no")]

    text = """<ir_version: 9, opset_import: ["": 20]>
        g (float[8, 32] x, float[32, 32] w, int64 turns, float[n, 32] past)
        => (float[8, 32] y, float[m, 32] now) {
            rows = MatMul(x, w)
            now = Concat<axis = 0>(past, rows)
            y = Loop<body = b (int64 i, bool c, float[8, 32] v) => (bool d, float[8, 32] u) {
                d = Identity(c) u = MatMul(v, w) }>(turns, "", rows) }"""
    target = accelerator() if hosted else cc.Target.parse("llvm -device=library", cc.Registry(Library()))
    session = cc.compile(onnx.parser.parse_model(text), target, state={"past": "now"}).session()
    x = np.eye(8, 32, dtype=np.float32)
    for turns in (1, 2):
        (y,) = session.run({"x": x, "w": WEIGHTS, "turns": np.array(turns)})
        np.testing.assert_allclose(y, x @ np.linalg.matrix_power(WEIGHTS, turns + 1), 1e-3, 1e-5)
