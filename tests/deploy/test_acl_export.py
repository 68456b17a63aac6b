"""acl's exports, and acl for Android. The NDK's stand-in is clang with Debian's C and C++ libraries."""

import shlex
import subprocess
from importlib.resources import files

import numpy as np
import pytest
from exports import program, run_example, symbols
from support import check_against_definition, random_inputs, relative_error

import core_compiler as cc
from core_compiler import ops
from core_plugin_acl.installation import Installation
from core_sdk.export import Compiler, export, zig

LIBRARIES, HEADERS = "usr/lib/aarch64-linux-gnu", "usr/include/aarch64-linux-gnu"

# Each run has its own buffers, and each model may be given the memory of the last.
AGAIN = b"""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int main(void) {
  void *weights = aligned_alloc(128, MODEL_WEIGHTS_BYTES);
  model_model *model = NULL;
  for (int run = 0; run < 4; run++) {
    if (run % 2 == 0) {
      model_close(model);
      fread(weights, 1, MODEL_WEIGHTS_BYTES, stdin);
      if (model_open(&model, weights, MODEL_WEIGHTS_BYTES, 1 + run / 2)) return 1;
    }
    void *x = malloc(model_tensors[0].bytes), *y = malloc(model_tensors[1].bytes);
    fread(x, 1, model_tensors[0].bytes, stdin);
    if (model_run(model, (const void *[]){x}, &y)) return 1;
    fwrite(y, 1, model_tensors[1].bytes, stdout);
  }
}
"""


def layers(seed=0):
    graph, rng, window = cc.Graph(), np.random.default_rng(seed), ops.Window.square(3)
    x = graph.input("x", (1, 12, 12, 16))
    for groups in (1, 16, 1):
        weights = rng.standard_normal((3, 3, 16 // groups, 16), np.float32)
        x = ops.relu(ops.conv(x, weights, window=window, groups=groups))
    graph.output("y", x)
    return graph


def emulator(qemu, root):
    return [
        qemu,
        "-cpu",
        "neoverse-n1",
        root / "lib/ld-linux-aarch64.so.1",
        "--library-path",
        root / LIBRARIES,
    ]


def check_example(command, folder):
    inputs = random_inputs(layers())
    done, (y,) = run_example([*command, folder / "model_example"], folder, "model", [inputs["x"]], 1)
    assert relative_error(y, layers().evaluate(inputs, wide=True)[0].ravel()) < 1e-5, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("version", ["24.11", "20.08"])
def test_an_export_takes_new_buffers_and_new_weights(acl, qemu, tmp_path, version):
    target, given, expected = cc.Target.parse(f"acl -version={version}"), b"", []
    for seed in (1, 0):
        assert version in export(layers(seed), target, tmp_path, link=not seed).notes[0]
        given += (tmp_path / "model.weights").read_bytes()
        for inputs in (random_inputs(layers(), 0), random_inputs(layers(), 1)):
            given += inputs["x"].tobytes()
            expected += layers(seed).evaluate(inputs, wide=True)
    assert "core_acl_run" in symbols(tmp_path / "model.o")[1]
    check_example(emulator(qemu, acl[version]), tmp_path)
    (tmp_path / "again.c").write_bytes(AGAIN)
    found, names = Installation.of(target.options), ("again.c", "model.h", "model.o", "model_bridge.o")
    again = program(tmp_path, found.compiler, *names, flags=found.flags)
    results = subprocess.check_output([*emulator(qemu, acl[version]), again], input=given)
    assert relative_error(np.frombuffer(results, np.float32), np.ravel(expected)) < 1e-5


@pytest.fixture(scope="module")
def android(acl, tmp_path_factory):
    """A target with a folder laid out like Arm's release, and an NDK."""
    root, folder = acl["24.11"], tmp_path_factory.mktemp("android")
    for name in ("arm_compute", "support", "half"):
        (folder / name).symlink_to(root / HEADERS / name)
    for build in ("arm64-v8a-neon", "arm64-v8.2-a-sve-neon"):
        (folder / "lib" / build).mkdir(parents=True)
        (folder / "lib" / build / "libarm_compute-static.a").symlink_to(
            root / LIBRARIES / "libarm_compute-static.a"
        )
    clang = folder / "ndk/toolchains/llvm/prebuilt/linux-x86_64/bin/clang"
    clang.parent.mkdir(parents=True)
    words = """$(printf '%s\\n' "$@" | sed '/^-lc++abi/d; s/^-lc++_static/-lstdc++/')"""
    real = shlex.join(Compiler.for_sysroot("aarch64-linux-gnu", root).command)
    clang.write_text(
        f'#!/bin/sh\n[ "$1" = --target=aarch64-linux-android28 ] && shift && exec {real} {words}\n'
    )
    clang.chmod(0o755)
    target = cc.Target.parse(f"acl -mtriple=aarch64-linux-android28 -library={folder} -ndk={folder}/ndk")
    assert Installation.of(target.options).library.parent.name == "arm64-v8a-neon"
    return target


@pytest.mark.slow
def test_android_runs_over_adb_with_nothing_put_on_the_phone(android, adb, qemu, tmp_path):
    remote = f"adb://{adb}?dir={tmp_path}&launcher={qemu}+-cpu+neoverse-n1"
    module = check_against_definition(layers(), android, remote=remote)
    assert {group.implementation for group in module.program.report.groups} == {
        "conv.acl",
        "conv.acl.depthwise",
    }


@pytest.mark.slow
def test_android_exports_one_library(android, acl, qemu, tmp_path):
    export(layers(), android, tmp_path)
    check_example(emulator(qemu, acl["24.11"]), tmp_path)
    facts = subprocess.check_output(["readelf", "-ldW", tmp_path / "libmodel.so"], text=True)
    assert "libarm_compute" not in facts and "0x4000" in facts
    assert (tmp_path / "model.cmake").exists()


@pytest.mark.slow
def test_the_bridge_compiles_against_libcxx(acl):
    source = {"bridge.cpp": files("core_plugin_acl").joinpath("bridge.cpp").read_bytes()}
    flags = ("-c", "-std=c++17", "-w", '-DCORE_ACL_VERSION="1"', f"-idirafter{acl['24.11'] / HEADERS}")
    assert b"St3__1" in Compiler(tuple(zig("c++", "-target", "aarch64-linux-musl"))).build(source, *flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give -library the folder of Arm's android-aarch64 release"),
        ("-library=.", "name its folder in -ndk or ANDROID_NDK_HOME"),
        ("-library=. -ndk=.", "is not an NDK"),
    ],
)
def test_android_says_what_it_needs(monkeypatch, options, message):
    for name in ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(cc.TargetError, match=message):
        cc.compile(layers(), f"acl -mtriple=aarch64-linux-android {options}")
