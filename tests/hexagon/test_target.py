"""The target's options, its limits, and the conformance suite."""

import numpy as np
import pytest
from support import sample_of_cases

import core_compiler as cc
from core_compiler import ops
from core_plugin_llvm.toolchain import _known_names
from core_sdk import cli, conformance

FLOATS = "hexagon -mcpu=hexagonv68 -mattr=+hvx-qfloat"


def assembly(graph, target):
    lowering = cc.lower(graph, target)
    codegen = lowering.target.registry.codegen(lowering.target)
    source = codegen.module(lowering.kernels, lowering.target)
    return codegen.toolchain(lowering.target).compile(source, assembly=True).decode()


def dense():
    graph = cc.Graph()
    graph.output("y", ops.relu(graph.input("a", (8, 16)) @ graph.input("b", (16, 64))))
    return graph


def test_a_sample_conforms():
    assert conformance.check("hexagon", only=sample_of_cases()).ok


@pytest.mark.slow
def test_sdk_test_passes(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["test", "hexagon"])
    report = capsys.readouterr().out
    assert "emulated" in report and "conv.hexagon.depthwise (" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["hexagon", "hexagon -mattr=-hvx", *(f"qcom/hexagon-v{n}" for n in (73, 81))]
)
def test_the_thorough_suite_passes(target):
    conformance.check(target, thorough=target == "hexagon")


def test_every_version_that_llvm_knows_compiles():
    graph = cc.Graph()
    graph.output("y", graph.input("a", (8, 16), "uint8") @ np.ones((16, 64), np.int8))
    versions = _known_names("hexagon-unknown-linux-musl")[0] - {"generic"}
    assert {"hexagonv5", "hexagonv75", "hexagonv81"} <= versions
    for cpu in versions:
        has_hvx = not cpu.endswith(("5", "t")) or cpu in ("hexagonv65", "hexagonv75")
        assert ("vrmpy(v" in assembly(graph, f"hexagon -mcpu={cpu}")) == has_hvx, cpu


def test_keys():
    assert cc.Target.parse("hexagon -mtriple=hexagon").keys == ("hexagon", "cpu")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("-mcpu=hexagonv61", "hexagonv66"),
        ("-mcpu=hexagonv67t -mattr=+hvx", "hexagonv67t takes no"),
        ("-mattr=+hvx-length64b", r"takes no -mattr=\+hvx-length64b; use .*\+hvx-length128b"),
        ("-mattr=+hvxv68", "hexagonv66 takes no"),
        ("-mattr=-hvx,+hvxv66", "both off and on"),
        ("-mattr=+hvx-qfloat", "from v68 on"),
        ("-mcpu=hexagonv73 -mattr=+hvxv66,+hvx-qfloat", "from v68 on"),
    ],
)
def test_impossible_options_are_refused(options, problem):
    with pytest.raises(cc.TargetError, match=problem):
        cc.Target.parse(f"hexagon {options}")


def test_a_model_too_large_for_32_bit_pointers_is_refused():
    graph = cc.Graph()
    graph.output("y", ops.relu(graph.input("x", (2**15, 2**14))))
    with pytest.raises(cc.TargetError, match="has room for"):
        cc.compile(graph, "hexagon")


def test_floats_are_scalar_by_default_and_explain_says_why():
    assert "vmpy" not in assembly(dense(), "hexagon -mcpu=hexagonv73")
    assert "-mattr=+hvx-qfloat" in cc.compile(dense(), "hexagon").explain()


def test_hvx_floats_compile_but_are_not_emulated():
    assert ".qf32 = vmpy(" in assembly(dense(), FLOATS)
    module = cc.compile(dense(), FLOATS)
    assert "only ever compiled and interpreted" in module.explain()
    with pytest.raises(cc.DeviceError, match="qemu cannot run HVX floating point"):
        _ = module.executable


def test_hvx_floats_are_right_in_the_interpreter():
    cases = ["fused.dense", "fused.residual", "conv.depthwise*", "pool.*", "add.*"]
    outcome = conformance.check(FLOATS, only=cases, device=False)
    assert {"matmul.hexagon", "conv.hexagon.depthwise", "vectors.hexagon"} <= set(outcome.schedules)
