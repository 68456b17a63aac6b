"""What the llvm target makes of triples, CPUs and the machines that it runs on."""

import subprocess
import sys

import pytest

import core_compiler as cc
import core_plugin_llvm
from core_compiler import ops
from core_plugin_llvm import Toolchain, host, toolchain
from core_plugin_llvm.triples import normalized
from core_sdk.export import export

PI_4, PI_5 = [0x887, 0], [0x119FFF, 0]
"""AT_HWCAP and AT_HWCAP2, as Linux gives them on a Cortex-A72 and a Cortex-A76."""
LISTED = {"neon": True, "fp-armv8": True, "crc": True}


@pytest.fixture
def become(monkeypatch):
    """Has this machine describe itself as another."""

    def pretend(triple, cpu, listed, capabilities):
        monkeypatch.setattr(toolchain.llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(toolchain.llvm, "get_host_cpu_name", lambda: cpu)
        monkeypatch.setattr(toolchain.llvm, "get_host_cpu_features", lambda: listed)
        monkeypatch.setattr(host, "_capabilities", lambda: capabilities)
        Toolchain.host.cache_clear()
        return Toolchain.host()

    yield pretend
    Toolchain.host.cache_clear()


@pytest.mark.parametrize(
    ("triple", "cpu", "listed", "capabilities", "present"),
    [
        ("arm64-apple-darwin24.0.0", "apple-m1", {}, [0, 0], {"dotprod"}),
        ("arm64-apple-darwin24.0.0", "apple-m2", {}, [0, 0], {"dotprod", "i8mm", "bf16"}),
        ("aarch64-unknown-linux-gnu", "cortex-a72", LISTED, PI_4, set()),
        ("aarch64-unknown-linux-gnu", "generic", LISTED, PI_5, {"dotprod"}),
        ("aarch64-unknown-linux-gnu", "cortex-x4", LISTED, [0x119FFF, 0x6000], {"dotprod", "i8mm", "bf16"}),
    ],
)
def test_an_arm_host_knows_its_features(become, triple, cpu, listed, capabilities, present):
    this, asked = become(triple, cpu, listed, capabilities), {"dotprod", "i8mm", "bf16", "sve"}
    assert this.machine(1).vector_bytes == 16
    assert this.features & asked == this.implied(asked) == present
    assert {f"-{name}" for name in asked - present} <= set(this.attributes)


def test_a_pi_4_refuses_the_module_of_a_pi_5(become):
    graph = cc.Graph()
    graph.output("y", ops.relu(graph.input("x", (8,))))
    program = cc.compile(graph, "raspberry-pi/5-aarch64").program
    become("aarch64-unknown-linux-gnu", "cortex-a72", LISTED, PI_4)
    with pytest.raises(cc.DeviceError, match=r"lacks: .*dotprod"):
        core_plugin_llvm.HostDevice().load(program)


@pytest.mark.parametrize(
    ("options", "sve"),
    [
        ("-mcpu=cortex-a710", False),
        ("-mcpu=cortex-x4", False),
        ("-mcpu=cortex-x4 -mattr=+sve2", True),
        ("-mcpu=neoverse-v1", True),
    ],
)
def test_a_phone_has_no_sve_unless_it_is_asked_for(options, sve):
    features = cc.Target.parse(f"llvm -mtriple=aarch64-linux-android {options}").machine.features
    assert {"dotprod", "i8mm"} <= features
    assert any(name in features for name in ("sve", "sve2")) == sve


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("aarch64-linux-gnu", "aarch64-unknown-linux-gnu"),
        ("x86_64-pc-linux-musl", "x86_64-pc-linux-musl"),
        ("arm-none-linux-gnueabihf", "armv7-none-linux-gnueabihf"),
        ("aarch64-android29", "aarch64-unknown-linux-android29"),
        ("x86_64-w64-mingw32", "x86_64-w64-windows-gnu"),
        ("amd64-windows-msvc", "x86_64-unknown-windows-msvc"),
        ("arm64-darwin", "arm64-apple-darwin"),
        ("aarch64-macos14.0", "aarch64-apple-macos14.0"),
        ("arm64-apple-ios17.0-simulator", "arm64-apple-ios17.0-simulator"),
        ("armv7em-none-eabi", "thumbv7em-unknown-none-eabi"),
        ("armv8.1m.main-eabihf", "thumbv8.1m.main-unknown-none-eabihf"),
        ("aarch64-elf", "aarch64-unknown-none-elf"),
        ("wasm32-wasip1", "wasm32-unknown-wasip1"),
        ("riscv64gc-unknown-linux-gnu", "riscv64-unknown-linux-gnu"),
    ],
)
def test_triples_as_people_write_them(written, meant):
    assert normalized(written) == normalized(meant) == meant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-mtriple=x86_64-windos-gnu", "names no system that is known"),
        ("-mtriple=aarch64-apple", "names no system that is known"),
        ("-mtriple=s390x-linux-gnu", "does not support the architecture"),
        ("-mtriple=aarch64_be-linux-gnu", "does not support the architecture"),
        ("-mtriple=wasm32-wasi -num-cores=2", "runs on one thread"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, message):
    with pytest.raises(cc.TargetError, match=message):
        _ = cc.Target.parse(f"llvm {options}").machine


def test_a_plugin_adds_an_architecture(monkeypatch, tmp_path):
    row = core_plugin_llvm.Architecture((core_plugin_llvm.VectorUnit("vsx", 16, 64),), defaults=("+vsx",))
    monkeypatch.setitem(core_plugin_llvm.ARCHITECTURES, "powerpc64le", row)
    target, graph = cc.Target.parse("llvm -mtriple=powerpc64le-linux-gnu"), cc.Graph()
    assert (target.machine.vector_bytes, target.machine.registers) == (16, 64)
    graph.output("y", graph.input("a", (8, 16)) @ graph.input("b", (16, 32)))
    export(graph, target, tmp_path, link=False)
    assert "PowerPC64" in subprocess.check_output(["readelf", "-h", tmp_path / "model.o"], text=True)


def test_the_toolchain_imports_without_fork():
    script = "import os, random, logging; del os.register_at_fork; import core_plugin_llvm.toolchain"
    subprocess.run([sys.executable, "-c", script], check=True)
