import json
import subprocess
import sys

import pytest

import core_compiler as cc

PI = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72", "num-cores": 4}


@pytest.mark.parametrize(
    "spec",
    [
        "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -num-cores=4",
        "  llvm -mtriple aarch64-linux-gnu --mcpu='cortex-a72' -num_cores 4",
        "raspberry-pi/4b-aarch64",
        {"tag": "raspberry-pi/4b-aarch64"},
        PI,
        json.dumps(PI),
    ],
)
def test_every_spelling_gives_the_same_target(spec):
    target = cc.Target.parse(spec)
    assert target == cc.Target.parse(PI) == cc.Target.parse(str(target)) == cc.Target.parse(target.to_dict())
    assert target.options.num_cores == 4


def test_a_tag_takes_further_options():
    assert cc.Target.parse("raspberry-pi/4b-aarch64 -num-cores=1").options.num_cores == 1


def test_keys_run_from_the_device_through_the_kind_to_its_defaults():
    assert cc.Target.parse("llvm -device=vta").keys == ("vta", "llvm", "cpu")
    assert cc.Target.parse("llvm -keys=a,b").keys == ("llvm", "a", "b")


def test_a_bare_flag_is_true():
    class Options(cc.Options):
        fast_path: bool = False

    class Plugin:
        @cc.hookimpl
        def targets(self):
            return [cc.TargetKind("toy", options=Options)]

    assert cc.Target.parse("toy -fast-path -device=x", cc.Registry(Plugin())).options.fast_path


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lvm", "Did you mean 'llvm'"),
        ("llvm -mpcu=haswell", "Did you mean '-mcpu'"),
        ("llvm -mcpu=haswel", "Did you mean 'haswell'"),
        ("llvm -mattr=+avx512ff", "Did you mean 'avx512f'"),
        ("llvm -mtriple=nonsense", "architecture of nonsense"),
        ("llvm -mtriple=mips64-linux-gnu", "architecture of mips64"),
        ("llvm -mcpu=pentium3", "64-bit code"),
        ("llvm -mattr=-sse2", "sse2"),
        ("llvm -num-cores=0", "-num-cores"),
        ("llvm -mcpu=a -mcpu=b", "twice"),
        ("llvm haswell", "-key=value"),
        ("llvm -mcpu='", "cannot read"),
        ("{", "cannot read"),
        ("", "names no kind"),
        (7, "a string or a dict"),
    ],
)
def test_a_mistake_names_the_way_out(spec, message):
    with pytest.raises(cc.TargetError, match=message):
        _ = cc.Target.parse(spec).machine


@pytest.mark.parametrize(
    ("options", "vector_bytes", "present", "absent"),
    [
        ("-mcpu=x86-64", 16, "sse2", "avx"),
        ("-mcpu=haswell", 32, "fma", "avx512f"),
        ("-mcpu=cascadelake", 64, "avx512vnni", "avx512bf16"),
        ("-mcpu=cascadelake -mattr=-avx512f", 32, "avx2", "avx512vnni"),
        ("-mtriple=aarch64-linux-gnu -mcpu=cortex-a72", 16, "neon", "dotprod"),
        ("-mtriple=aarch64-linux-gnu -mcpu=cortex-a76", 16, "dotprod", "i8mm"),
    ],
)
def test_features_come_from_the_toolchain(options, vector_bytes, present, absent):
    triple = "" if "triple" in options else "-mtriple=x86_64-linux-gnu"
    machine = cc.Target.parse(f"llvm {triple} {options}").machine
    assert machine.vector_bytes == vector_bytes
    assert present in machine.features
    assert absent not in machine.features


def test_listing_targets_imports_no_toolchain():
    script = "import sys, core_compiler as cc; assert cc.targets(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "llvmlite", "pyopencl", "pycuda", "cuda", "onnx"} & set(modules)
