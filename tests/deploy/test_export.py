"""Exported models, used from C as a deployer would."""

import ctypes
import json
import multiprocessing
import subprocess
import sys

import numpy as np
import onnx
import pytest
from exports import AWKWARD, STRICT, check_example, lookup, program, run_example, symbols, wrapper
from support import random_inputs, relative_error

import core_compiler as cc
from core_sdk import samples
from core_sdk.checking import verify
from core_sdk.cli import main
from core_sdk.export import Compiler, export


def test_the_example_agrees_with_onnx_runtime(tmp_path, capsys):
    model, folder = samples.mobilenet_v2(32, width=0.25, classes=10), tmp_path / "out"
    onnx.save(model, tmp_path / "2 mobile-net.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "2 mobile-net.onnx"), "-o", str(folder), "--json"])
    name = json.loads(capsys.readouterr().out)["name"]
    assert name == "model_2_mobile_net"
    x = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    done, (y,) = run_example([folder / f"{name}_example"], folder, name, [x], 1)
    assert done.returncode == 0
    assert relative_error(y, verify.expected_outputs(model, {"x": x}, "onnxruntime")[0][0]) < 1e-4
    assert getattr(ctypes.CDLL(str(folder / f"lib{name}.so")), f"{name}_run")


@pytest.mark.parametrize(
    ("triple", "cpu", "old", "new", "feature"),
    [
        ("aarch64-linux-gnu", "cortex-a76", "cortex-a72", "cortex-a76", "lse"),
        ("aarch64-linux-gnu", "neoverse-v1", "neoverse-n1", "max", "complxnum"),
        pytest.param("x86_64-linux-gnu", "haswell", "Nehalem", "max", "fma", marks=pytest.mark.slow),
        pytest.param("x86_64-linux-gnu", "skylake-avx512", "max", None, "avx512f", marks=pytest.mark.slow),
    ],
)
def test_the_example_runs_on_its_cpu_and_refuses_an_older(tmp_path, qemu, triple, cpu, old, new, feature):
    export(lookup(), f"llvm -mtriple={triple} -mcpu={cpu}", tmp_path, link=False)
    example = program(tmp_path, Compiler.bundled(triple, static=True))
    emulator = qemu.replace("qemu-aarch64", f"qemu-{triple.partition('-')[0]}")
    with pytest.raises(AssertionError, match=f"this CPU lacks {feature}, "):
        check_example([emulator, "-cpu", old, example], tmp_path)
    if new:
        check_example([emulator, "-cpu", new, example], tmp_path)


@pytest.mark.parametrize(
    ("triple", "magic"),
    [
        ("armv7-linux-gnueabihf", b"\x7fELF\x01"),
        ("arm64-apple-macos", b"\xcf\xfa\xed\xfe"),
        ("aarch64-macos", b"\xcf\xfa\xed\xfe"),
        ("arm64-ios15.0", b"\xcf\xfa\xed\xfe"),
        ("x86_64-w64-windows-gnu", b"\x64\x86"),
        ("x86_64-w64-mingw32", b"\x64\x86"),
        ("aarch64-windows", b"\x64\xaa"),
    ],
)
def test_other_triples(tmp_path, triple, magic):
    export(lookup(), f"llvm -mtriple={triple}", tmp_path, link=False)
    assert (tmp_path / "model.o").read_bytes().startswith(magic)


def test_a_model_for_one_core_needs_no_threads(tmp_path):
    graph = lookup()
    export(graph, "llvm -num-cores=1", tmp_path, compiler=STRICT)
    assert symbols(tmp_path / "model.o")[1] <= {"calloc", "free", "memset", "memcpy"}
    inputs = random_inputs(graph) | {"index": np.int32(0)}
    _, (y, _) = run_example([tmp_path / "model_example"], tmp_path, "model", list(inputs.values()), 2)
    assert relative_error(y, graph.evaluate(inputs)[0].ravel()) < 1e-5


def test_a_failed_check_fails_the_run_and_names_stay_text(tmp_path):
    graph, example = lookup(), [tmp_path / "model_example"]
    export(graph, "llvm", tmp_path, compiler=STRICT)
    inputs = random_inputs(graph) | {"index": np.int32(64)}
    done, outputs = run_example(example, tmp_path, "model", list(inputs.values()), 2)
    assert (done.returncode, done.stderr, outputs) == (1, f"no such row in {AWKWARD}\n", [])
    assert f"input {AWKWARD}: 24576 bytes" in subprocess.run(example, capture_output=True, text=True).stderr


TWO_MODELS = b"""
#include <stdio.h>
#include "one.h"
#include "two.h"
static char first[ONE_WEIGHTS_BYTES + 1] __attribute__((aligned(128)));
static char second[TWO_WEIGHTS_BYTES] __attribute__((aligned(128)));
static float x[64 * 96], y[64 * 80], row[80], z[64 * 80];
static void load(const char *path, void *data, size_t size) {
  FILE *file = fopen(path, "rb");
  if (fread(data, 1, size, file) != size) puts("short");
  fclose(file);
}
static void count(void *steps, size_t step) { *(size_t *)steps = step; }
int main(void) {
  one_model *one;
  two_model *two;
  int index = 3;
  size_t steps = 0;
  load("one.weights", first + 1, ONE_WEIGHTS_BYTES);
  load("two.weights", second, TWO_WEIGHTS_BYTES);
  load("x.bin", x, sizeof x);
  puts(one_open(&one, first + 1, ONE_WEIGHTS_BYTES, 1));
  puts(one_open(&one, first + 1, ONE_WEIGHTS_BYTES - 1, 1));
  puts(two_open(&two, first + 1, TWO_WEIGHTS_BYTES, 1));
  one_close(one);
  load("one.weights", first, ONE_WEIGHTS_BYTES);
  for (int threads = -1; threads < 5; threads++) {
    if (one_open(&one, first, ONE_WEIGHTS_BYTES, threads)) return 1;
    if (two_open(&two, second, TWO_WEIGHTS_BYTES, threads)) return 1;
    one_trace(one, count, &steps);
    if (one_run(one, (const void *[]){x, &index}, (void *[]){y, row})) return 1;
    if (two_run(two, (const void *[]){y}, (void *[]){z})) return 1;
    one_close(one);
    two_close(two);
  }
  printf("%zu steps\\n", steps);
  return !fwrite(z, sizeof z, 1, stderr);
}
"""


def test_two_models_live_in_one_program(tmp_path):
    one, two = lookup(), cc.Graph()
    two.output("z", two.input("y", (64, 80)) @ np.random.default_rng(1).random((80, 80), np.float32))
    export(one, "llvm", tmp_path, name="one", link=False)
    assert "was kept" in export(two, "llvm", tmp_path, name="two", link=False).notes[0]
    parts = {x.name: x.read_bytes() for x in tmp_path.glob("*.[ho]")} | {"both.c": TWO_MODELS}
    (tmp_path / "both").write_bytes(Compiler.given(STRICT).build(parts, "-lm", "-pthread"))
    (tmp_path / "both").chmod(0o755)
    inputs = random_inputs(one) | {"index": np.int32(3)}
    inputs[AWKWARD].tofile(tmp_path / "x.bin")
    done = subprocess.run(["./both"], cwd=tmp_path, capture_output=True, check=True)
    assert done.stdout.decode().splitlines() == [
        "the weights must lie at a multiple of 128 bytes",
        *["the weights are damaged, or belong to another export"] * 2,
        f"{len(cc.compile(one, 'llvm').program.plan.steps)} steps",
    ]
    (z,) = two.evaluate({"y": one.evaluate(inputs)[0]}, wide=True)
    assert relative_error(np.frombuffer(done.stderr, np.float32), z.ravel()) < 1e-5


def test_nothing_is_lost_by_a_bad_export(tmp_path):
    export(lookup(), "llvm", tmp_path, compiler="cc")
    (tmp_path / "mine.h").write_text("the user's own")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, error, message in [
        ({"target": "opencl"}, cc.TargetError, "opencl cannot export"),
        ({"name": "../up"}, cc.InputError, "cannot begin C names"),
        ({"name": "sem"}, cc.InputError, "cannot begin C names"),
        ({"name": "mine"}, cc.FileError, r"mine\.h is not from an export"),
        ({"folder": tmp_path / "mine.h"}, cc.FileError, "is not a folder"),
        ({"compiler": "no-such-cc"}, cc.DeviceError, "cannot run no-such-cc"),
        ({"compiler": ""}, cc.InputError, "is not a compiler's command"),
        ({"compiler": "cc", "target": "llvm -mtriple=arm64-apple-macos"}, cc.DeviceError, "could not build"),
    ]:
        with pytest.raises(error, match=message):
            export(lookup(1), **{"target": "llvm", "folder": tmp_path} | options)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    export(lookup(1), "llvm", tmp_path, link=False)
    assert not (tmp_path / "libmodel.so").exists()  # it held the earlier model


def test_the_users_own_files_are_kept(tmp_path):
    (tmp_path / "model.py").write_text("the user's own")
    for _ in range(2):
        assert "model.py differs" in export(lookup(), "llvm", tmp_path, link=False).notes[0]
    assert (tmp_path / "model.py").read_text() == "the user's own"


def test_the_python_wrapper(tmp_path):
    graph = lookup()
    export(graph, "llvm -num-cores=2", tmp_path, compiler="cc")
    model, inputs = wrapper(tmp_path / "model.py").Model(), random_inputs(graph) | {"index": 7}
    expected = graph.evaluate(inputs | {"index": np.int32(7)}, wide=True)

    def check(given=inputs):
        assert max(map(relative_error, model.run(given), expected)) < 1e-5

    check()
    check(inputs | {AWKWARD: np.asfortranarray(inputs[AWKWARD])})
    for changes, message in [
        ({"index": 64}, "no such row"),
        ({"index": 1.5}, "must be int32"),
        ({"index": np.int64(1)}, "must be int32"),
        ({AWKWARD: inputs[AWKWARD][1:]}, r"not \(63, 96\)"),
        ({"extra": 0}, "the inputs are"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.run(inputs | changes)
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    alone = "import model, sys; model.Model(); sys.exit(any('core_' in name for name in sys.modules))"
    subprocess.run([sys.executable, "-c", alone], cwd=tmp_path, check=True)
