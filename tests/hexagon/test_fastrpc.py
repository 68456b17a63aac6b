"""Both sides of an export's FastRPC, built by its Makefile against a stand-in for Qualcomm's SDK.

The phone's side runs on this machine, and the DSP's under qemu.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exports import (
    AWKWARD,
    LIMITS,
    check_example,
    check_sized_example,
    check_sized_wrapper,
    lookup,
    run_example,
    sized,
    wrapper,
)
from support import random_inputs

import core_compiler as cc
from core_sdk import samples, tools
from core_sdk.export import Compiler, export
from core_sdk.remote import QEMU

STAND_IN = Path(__file__).with_name("sdk")
HEADERS = {
    "incs": ("remote.h", "HAP_power.h"),
    "incs/stddef": ("AEEStdErr.h",),
    "ipc/fastrpc/rpcmem/inc": ("rpcmem.h",),
    "rtos/qurt/computev66/include/qurt": ("qurt_hvx.h",),
}


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    root = tmp_path_factory.mktemp("sdk")

    def write(path, text):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
        (root / path).chmod(0o755)

    for folder, names in HEADERS.items():
        for name in names:
            write(f"{folder}/{name}", f'#include "{STAND_IN}/stand_in.h"')
    libraries, zig = (
        root / "ipc/fastrpc/remote/ship/android_aarch64",
        Compiler.bundled("hexagon-linux", static=True),
    )
    libraries.mkdir(parents=True)
    subprocess.run(
        ["cc", "-shared", "-fPIC", STAND_IN / "cdsprpc.c", "-o", libraries / "libcdsprpc.so"], check=True
    )
    scripts = {
        "ipc/fastrpc/qaic/bin/qaic": f'exec {sys.executable} {STAND_IN}/qaic.py "$@"',
        # qemu cannot load the DSP's library, so it becomes a program.
        "tools/Tools/bin/hexagon-clang": f"export ZIG_GLOBAL_CACHE_DIR={tools.data_dir()}/zig\n"
        f"exec {shlex.join(zig.command)} -Wall -Werror {STAND_IN}/qurt.c "
        """$(printf '%s\\n' "$@" | grep -vE '^-(mv|G0|fpic|shared|Wl)')""",
        "ndk/toolchains/llvm/prebuilt/linux-x86_64/bin/aarch64-linux-android26-clang": "exec cc "
        f'-Wall -Wextra -Werror "$@" -Wl,-rpath,{libraries}',
    }
    for path, text in scripts.items():
        write(path, f"#!/bin/sh\n{text}\n")
    return root


@pytest.fixture(scope="module")
def build(sdk, tmp_path_factory):
    def make(model, **options):
        folder = tmp_path_factory.mktemp("export")
        export(model, "hexagon", folder, name="net", **options)
        roots = [f"HEXAGON_SDK_ROOT={sdk}", f"HEXAGON_TOOLS_ROOT={sdk}/tools", f"ANDROID_NDK_HOME={sdk}/ndk"]
        subprocess.run(["make", "-s", *roots], cwd=folder / "net_fastrpc", check=True)
        return folder

    return make


@pytest.fixture(scope="module")
def folder(build):
    return build(lookup())


@pytest.fixture(autouse=True)
def phone(folder, monkeypatch):
    monkeypatch.setenv("QEMU", str(QEMU.fetch() / "usr/bin/qemu-hexagon-static"))
    monkeypatch.setenv("DSP_VERSION", "8c73")
    monkeypatch.setenv("ADSP_LIBRARY_PATH", str(folder))


def test_the_example_runs_on_the_dsp_and_gives_everything_back(folder):
    done = check_example([folder / "net_example"], folder, "net")
    assert done.stderr.split() == ["fast", "on", *["lock128", "unlock"] * 2, "idle", "off"]


@pytest.mark.slow
def test_a_quantised_network_runs_on_hvx(build, quantized, image, monkeypatch):
    model = quantized(samples.mobilenet_v2(32, width=0.25, classes=10))
    folder = build(model)
    monkeypatch.setenv("ADSP_LIBRARY_PATH", str(folder))
    caller, module = wrapper(folder / "net.py").Model(), cc.compile(model, "hexagon")
    for seed in range(2):
        np.testing.assert_array_equal(caller.run(image(model, seed))[0], module.run(image(model, seed))[0])


@pytest.mark.slow
def test_free_sizes_cross_to_the_dsp(build, monkeypatch):
    folder = build(sized(), limits=LIMITS)
    monkeypatch.setenv("ADSP_LIBRARY_PATH", str(folder))
    check_sized_example([folder / "net_example"], folder, "net")
    check_sized_wrapper(wrapper(folder / "net.py").Model())


@pytest.mark.parametrize(
    ("setting", "index", "message"),
    [
        ({}, 64, f"no such row in {AWKWARD}"),
        ({"DSP_VERSION": "65"}, 0, "the DSP is a v65; export the model with -mcpu=hexagonv65"),
        ({"ADSP_LIBRARY_PATH": "/"}, 0, "folder of libnet_rpc_skel.so (FastRPC error 0x80000406)"),
    ],
)
def test_a_problem_reaches_the_phone(folder, monkeypatch, setting, index, message):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    inputs = random_inputs(lookup()) | {"index": np.int32(index)}
    done, _ = run_example([folder / "net_example"], folder, "net", list(inputs.values()), 2)
    assert done.returncode == 1 and message in done.stderr
