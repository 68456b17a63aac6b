"""The suite passes a sound target, and catches each fault that is planted in one."""

import shlex
from dataclasses import replace

import pytest

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import conformance, host
from core_sdk.cfamily import CDialect
from core_sdk.checking import verify
from core_sdk.conformance.case import Sample


def plugin(schedule=None, codegen=host.CCodegen, device=host.HostDevice, check=lambda _: None):
    class Planted:
        @cc.hookimpl
        def targets(self):
            return [cc.TargetKind("planted", (), host.HostOptions, host.describe_host)]

        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("matmul", "planted", schedule, check=check)] if schedule else []

        @cc.hookimpl
        def codegen(self, key):
            return codegen() if key == "planted" else None

        @cc.hookimpl
        def device(self, key, target):
            return device(target) if key == "planted" else None

    return Planted()


def dot(k, w, i, j, depth=None):
    a, b = w.inputs
    total = k.register(0.0)
    for r in k.range(b.shape[0] if depth is None else depth):
        k.set(total, total + a[i, r] * b[r, j])
    return total


def wrong_tail(k, w):
    for i, j in k.parallel(*w.shape):
        w.store(k, (i, j), dot(k, w, i, j, w.inputs[1].shape[0] // 4 * 4))


def missed_store(k, w):
    for i, j in k.parallel(w.shape[0], w.shape[1] // 8 * 8):
        w.store(k, (i, j), dot(k, w, i, j))


def overrun(k, w):
    for i, j in k.parallel(w.shape[0], -(-w.shape[1] // 8) * 8):
        w.store(k, (i, j), dot(k, w, i, ir.minimum(j, w.shape[1] - 1)), mask=j <= w.shape[1])


def race(k, w):
    scratch = k.workspace((1,), "float32")
    for i, j in k.parallel(*w.shape):
        k.store(scratch, 0, dot(k, w, i, j))
        w.store(k, (i, j), scratch[0])


def test_llvm_conforms_and_every_schedule_of_it_is_reached():
    outcome = conformance.check("llvm")
    assert not outcome.unreached and "default" in outcome.schedules


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
def test_llvm_conforms_thoroughly(target):
    conformance.check(target, thorough=True)


def test_every_primitive_has_a_case_in_the_default_run():
    graphs = (Sample(case, 0).graph for case in conformance.CASES if not case.thorough)
    assert not ops.PRIMITIVES.keys() - {x.op.name for graph in graphs for x in graph.values()}
    assert len({case.name for case in conformance.CASES}) == len(conformance.CASES)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (wrong_tail, "elements are wrong"),
        (missed_store, "out[0, 64] is never written"),
        (overrun, "out of bounds at 871"),
        (race, "there is a race"),
    ],
)
def test_a_fault_in_a_schedule_is_caught_and_can_be_repeated(sdk, install, fault, words):
    install(plugin(cc.Schedule("matmul.planted", fault)))
    result = sdk("test", "planted", "--case", "matmul.primes", "--case", "matmul.tiles", "--json")
    failure = result.json["failures"][0]
    assert (result.status, failure["case"]) == (1, "matmul.primes") and words in failure["problem"]
    assert failure["kernels"] == [
        "matmul(float32[13, 29], float32[29, 67]) -> float32[13, 67] by matmul.planted()"
    ]
    assert fault is wrong_tail or failure["problem"].startswith(f"{__file__}:")
    again = sdk(*shlex.split(failure["command"])[1:])
    assert again.status == 1 and words in again.out


def test_a_schedule_that_the_verifier_refuses_fails_unless_it_is_only_too_big(install):
    def build(k, w, extra):
        k.local((1 << 20,), "float32")
        for i, j in k.nest(w.shape[0], w.shape[1] + extra):
            w.store(k, (i, j), dot(k, w, i, j))

    install(plugin(cc.Schedule("matmul.planted", build, lambda _: [{"extra": 1}])))
    (failure,) = conformance.run("planted", only=["matmul.primes"], device=False).failures
    assert "passed over as illegal" in failure.problem and "it reaches elements" in failure.problem
    install(plugin(cc.Schedule("matmul.planted", build, lambda _: [{"extra": 0}])))
    assert conformance.run("planted", only=["matmul.primes"], device=False).ok


def test_a_configuration_that_dispatch_never_picks_is_tried(sdk, install):
    def build(k, w, broken):
        for i, j in k.parallel(*w.shape):
            w.store(k, (i, j), dot(k, w, i, j) + float(broken))

    space = [{"broken": False}, {"broken": True}]
    install(plugin(cc.Schedule("matmul.planted", build, lambda _: space)))
    (failure,) = conformance.run("planted", only=["matmul.primes"]).failures
    again = sdk(*shlex.split(failure.command)[1:])
    assert "matmul.planted(broken=True)" in again.out and "0 passed, 1 failed" in again.out


@pytest.mark.parametrize(
    ("emitted", "words"),
    [
        ("(($0)[1] = 0, ($0)[0] = $1)", "overrun: it wrote bytes 3484 to 3487"),
        ("(($0)[-1] = ($0)[-1] == ($0)[-1] ? ($0)[-1] : 0, ($0)[0] = $1)", "overrun: it wrote bytes -4"),
        ("($1 < 0 ? 0 : (($0)[0] = $1))", "were never written"),
        ("this is not C", "error"),
    ],
)
def test_code_that_differs_from_its_meaning_is_caught_on_the_device(install, emitted, words):
    put = ir.Intrinsic(
        "put", "planted", ("float32*", "float32"), None, {"c": emitted}, lambda to, x: to.put(0, x)
    )

    def build(k, w):
        for i, j in k.nest(*w.shape):
            k.call(put, w.output.address((i, j)), dot(k, w, i, j))

    install(plugin(cc.Schedule("matmul.planted", build)))
    outcome = conformance.run("planted", only=["matmul.primes", "add.float32"])
    (failure,) = outcome.failures
    assert failure.case == "matmul.primes" and words in failure.problem
    assert outcome.passed["add"] == 1


def test_a_wrong_function_in_a_dialect_is_caught(install):
    class Sloppy(CDialect):
        def function(self, name, args, dtype, lanes):
            return super().function(name.replace("rint", "round"), args, dtype, lanes)

    install(plugin(codegen=lambda: host.CCodegen(Sloppy())))
    outcome = conformance.run("planted", only=["rint.*", "floor.*"])
    assert [failure.case for failure in outcome.failures] == ["rint.float32"]


def test_a_device_that_reuses_its_outputs_is_caught(install):
    class Thrifty(host.HostExecutable):
        kept = None

        def run(self, inputs):
            outputs = super().run(inputs)
            self.kept = self.kept or outputs
            for old, new in zip(self.kept, outputs, strict=True):
                old[...] = new
            return list(self.kept)

    class Device(host.HostDevice):
        def load(self, program):
            return Thrifty(program, 1)

    install(plugin(device=Device))
    with pytest.raises(AssertionError, match=r"FAILED device\.results_outlive_later_runs"):
        conformance.check("planted", only=["device.results*"])


def test_a_target_fails_if_no_case_reaches_its_own_code(install, monkeypatch):
    monkeypatch.setattr(conformance.suite, "CASES", conformance.CASES[:1])
    install(plugin(cc.Schedule("matmul.planted", race), check=lambda _: "never"))
    outcome = conformance.run("planted", device=False)
    assert outcome.unreached == ["matmul.planted"]
    assert [failure.case for failure in outcome.failures] == ["reach"]


def test_a_module_is_refused_by_a_processor_without_its_features(install):
    install(plugin())
    graph = cc.Graph()
    graph.output("y", graph.input("x", (3,)) + 1.0)
    module = cc.compile(graph, "planted")
    artifact = module.program.artifact
    alien = replace(artifact, info=artifact.info | {"features": ["warp_drive"]})
    with pytest.raises(cc.DeviceError, match="needs warp_drive"):
        module.device.load(replace(module.program, artifact=alien))


def test_verify_names_the_first_kernel_that_diverges(sdk, install, model):
    def build(k, w):
        for index in k.parallel(*w.shape):
            w.store(k, index, cc.default_schedule.element(k, w.definition, index) * 1.01)

    def widening(w):
        return None if w.shape[-1] == 64 else "only the feed-forward layer"

    install(plugin(cc.Schedule("matmul.planted", build), check=widening))
    verdict = sdk("verify", model, "-t", "planted", "--json")
    kernel = verdict.json["divergence"]["kernel"]
    assert verdict.status == 1 and kernel["implementation"] == "matmul.planted"
    assert any(node.startswith("gelu") for node in kernel["nodes"])
    assert "is the first to diverge" in sdk("verify", model, "-t", "planted").out


def test_the_wide_tolerance_of_a_quantised_model_hides_no_wrong_kernel(install):
    def build(k, w):
        for index in k.parallel(*w.shape):
            w.store(k, index, cc.default_schedule.element(k, w.definition, index) * 1.01)

    install(plugin(cc.Schedule("matmul.planted", build)))
    graph = cc.Graph()
    x = graph.input("x", (8, 8))
    graph.output("y", x @ x)
    graph.output("steps", ops.cast(x, dtype="int8"))
    assert verify.verify(graph, "llvm").ok
    verdict = verify.verify(graph, "planted")
    assert max(verdict.errors.values()) < verdict.tolerance and verdict.divergence


def test_verify_tells_a_wrong_pass_from_a_wrong_kernel(sdk, install, model):
    def rule(value, _):
        return ops.relu(value.inputs[0]) if value.op is ops.gelu else None

    class Hasty:
        @cc.hookimpl
        def passes(self):
            return [cc.Pass("hasty", "lower", lambda graph, *_: graph.rewrite(rule))]

    install(Hasty())
    assert "a graph pass" in sdk("verify", model).out
