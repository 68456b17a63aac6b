"""RISC-V, WebAssembly, 32-bit Arm and Windows. zig takes a minute over each one's C library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from exports import AWKWARD, LIMITS, check_example, check_sized_example, lookup, program, run_example, sized
from instructions import instructions
from support import check_against_definition, random_inputs, relative_error

import core_compiler as cc
from core_sdk import conformance, samples, tools
from core_sdk.export import Compiler, export
from core_sdk.remote import Emulator

WASM = "llvm -mtriple=wasm32-wasi"
RISCV, ARM = "llvm -mtriple=riscv64-linux-gnu -mattr=+v", "llvm -mtriple=armv7-linux-gnueabihf"


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (RISCV, "vfmacc.vf"),
        (WASM, "f32x4.mul"),
        (f"{WASM} -mattr=+relaxed-simd", "f32x4.relaxed_madd"),
        (ARM, ".f32\tq"),
        ("llvm -mtriple=thumbv8.1m.main-none-eabihf -mcpu=cortex-m55", "vfma.f32\tq"),
    ],
)
def test_a_product_is_vector_code(target, instruction):
    lowering = cc.lower(lookup(), target)
    codegen = lowering.target.registry.codegen(lowering.target)
    source = codegen.module(lowering.kernels, lowering.target)
    assert instruction in codegen.toolchain(lowering.target).compile(source, assembly=True).decode()


@pytest.mark.slow
@pytest.mark.parametrize("target", [RISCV, WASM, ARM])
def test_the_commands_work(target, tmp_path):
    onnx.save(samples.mobilenet_v2(32, width=0.25, classes=10), model := tmp_path / "m.onnx")
    for words in (["fetch", target], ["run", model, "-t", target], ["verify", model, "-t", target]):
        assert "emulated" in subprocess.check_output(
            [Path(sys.executable).with_name("sdk"), *words], text=True
        )
    assert conformance.check(target).emulated


@pytest.mark.slow
def test_vectors_take_a_third_of_the_instructions_on_risc_v():
    model, x = samples.mobilenet_v2(64), np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    (scalar, expected), (vector, y) = (instructions(model, f"-mattr={sign}v", x) for sign in "-+")
    assert relative_error(y, expected) < 1e-4
    assert scalar > 3 * vector


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "lacking"), [("rv64", "v"), ("max,vlen=128", "zvl256b")])
def test_risc_v_refuses_a_cpu_with_shorter_vectors(cpu, lacking):
    tools.provide(RISCV)
    with pytest.raises(cc.DeviceError, match=f"this CPU lacks {lacking},"):
        check_against_definition(lookup(), f"{RISCV},+zvl256b", remote=f"qemu://{cpu}")


@pytest.mark.slow
def test_the_example_runs_on_32_bit_arm_and_refuses_an_older_cpu(qemu, tmp_path):
    export(lookup(), f"{ARM} -mcpu=cortex-a7", tmp_path, link=False)
    example, qemu = (
        program(tmp_path, Compiler.bundled("armv7-linux-gnueabihf", static=True)),
        qemu.replace("aarch64", "arm"),
    )
    check_example([qemu, "-cpu", "cortex-a7", example], tmp_path)
    with pytest.raises(AssertionError, match="this CPU lacks vfp4"):
        check_example([qemu, "-cpu", "cortex-a9", example], tmp_path)


@pytest.mark.slow
def test_webassembly_runs_in_node_and_in_wasmtime(tmp_path, monkeypatch):
    export(lookup(), WASM, tmp_path)
    node = ["node", tmp_path / "main.mjs"]
    check_example(node, tmp_path)
    inputs = random_inputs(lookup()) | {"index": np.int32(64)}
    assert (
        f"no such row in {AWKWARD}" in run_example(node, tmp_path, "model", [*inputs.values()], 2)[0].stderr
    )
    inputs["index"] = np.zeros(2, np.int32)
    assert "Int32Array of length 1" in run_example(node, tmp_path, "model", [*inputs.values()], 2)[0].stderr
    monkeypatch.chdir(tmp_path)
    check_example([*Emulator(cc.Target.parse(WASM), "wasm32").command(), "model_example.wasm"], Path())


@pytest.mark.slow
def test_webassembly_takes_free_sizes(tmp_path):
    export(sized(), WASM, tmp_path, limits=LIMITS)
    check_sized_example(["node", tmp_path / "main.mjs"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("triple", ["x86_64-windows-gnu", "aarch64-linux-android", "aarch64-macos"])
def test_each_library_has_the_functions_for_free_sizes(tmp_path, triple):
    written = export(sized(), f"llvm -mtriple={triple}", tmp_path, limits=LIMITS).files
    (library,) = (x for x in written if x.suffix in (".dll", ".so", ".dylib"))
    assert b"run_sized" in library.read_bytes()


@pytest.mark.slow
def test_windows_gets_a_dll_and_the_example(tmp_path, monkeypatch):
    """Where Wine is installed, they also run: the example as it is, and linked against the DLL."""
    export(lookup(), "llvm -mtriple=x86_64-windows-gnu -mcpu=x86-64-v2 -num-cores=3", tmp_path)
    assert all((tmp_path / name).read_bytes()[:2] == b"MZ" for name in ("model.dll", "model_example.exe"))
    linked = program(tmp_path, Compiler.bundled("x86_64-windows-gnu"), "main.c", "model.h", "model.dll")
    assert b"model.dll" in linked.read_bytes()
    if shutil.which("wine") and os.uname().machine == "x86_64":
        monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
        monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml=")
        for example in (tmp_path / "model_example.exe", linked.rename(tmp_path / "linked.exe")):
            check_example(["wine", example], tmp_path)
