"""Exports for Android. No bionic is here, so they run on musl and glibc, which have the same functions."""

import os
import re
import subprocess

import pytest
from exports import check_example, lookup, program, symbols

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk.export import Compiler, android, export

ARM64 = "llvm -mtriple=aarch64-linux-android26"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("android")
    assert not export(lookup(), f"{ARM64} -num-cores=3", folder, name="net").notes
    return folder


def test_the_library_is_ready_for_an_app(folder):
    facts = subprocess.check_output(["readelf", "-hldnW", folder / "libnet.so"], text=True)
    assert re.search(r"ELF64.*little endian.*DYN .*AArch64", facts, re.DOTALL)
    assert set(re.findall(r"LOAD .* (0x\w+)\n", facts)) == {"0x4000"}
    assert set(re.findall(r"NEEDED.*\[(.*)\]", facts)) <= {"libc.so", "libm.so"}
    assert "soname: [libnet.so]" in facts and "TEXTREL" not in facts
    assert re.search(r"Android .*data: 1a 00 00 00", facts)
    defined, needed = symbols(folder / "libnet.so")
    assert defined == {"net_open", "net_run", "net_trace", "net_close"}
    assert needed <= set(android.BIONIC["libc.so"])


def test_the_cmake_file_links_an_app(folder, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.10)", "project(app NONE)", f"include({folder}/net.cmake)"]
    lines += ["get_target_property(place net::net IMPORTED_LOCATION)", 'message("${place}")']
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))

    def configure(abi):
        command = ["cmake", "-S.", f"-B{abi}", f"-DANDROID_ABI={abi}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert configure("arm64-v8a").stderr.strip() == str(folder / "libnet.so")
    assert "is for arm64-v8a" in configure("x86_64").stderr


def test_the_example_runs(folder, qemu):
    check_example([qemu, folder / "net_example"], folder, "net")


PHONE = rb"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <dlfcn.h>
static char speeds[8][8] = {"1800000", "1800000", "1800000", "1800000",
                            "2500000", "2500000", "2500000", "3000000"};
int sched_getaffinity(int thread, size_t size, long *mask) { return *mask = atoi(getenv("ALLOWED")), 0; }
int sched_setaffinity(int thread, size_t size, long *mask) { return printf("%ld\n", *mask), 0; }
FILE *fopen(const char *path, const char *mode) {
  int cpu;
  char last;
  if (sscanf(path, "/sys/devices/system/cpu/cpu%d/cpufreq/cpuinfo_max_fre%c", &cpu, &last) == 2)
    return fmemopen(speeds[cpu], 7, "r");
  return ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, "fopen"))(path, mode);
}
"""


@pytest.mark.parametrize(
    ("threads", "allowed", "masks"),
    [(2, 0xFF, [0xF0]), (4, 0xFF, [0xF0] * 3), (5, 0xFF, []), (2, 0x3F, [0x30]), (2, 0x0F, [])],
)
def test_workers_keep_to_the_fastest_cores(tmp_path, monkeypatch, threads, allowed, masks):
    triple = f"{os.uname().machine}-linux-android"
    export(lookup(), f"llvm -mtriple={triple} -num-cores={threads}", tmp_path, link=False)
    (tmp_path / "phone.c").write_bytes(PHONE)
    names = ("main.c", "model.h", "model.o", "phone.c")
    example = program(tmp_path, Compiler.given("cc -D_GNU_SOURCE"), *names, flags=["-pthread", "-ldl"])
    monkeypatch.setenv("ALLOWED", str(allowed))
    assert list(map(int, check_example([example], tmp_path).stdout.split())) == masks


@pytest.mark.parametrize(
    "triple", ["aarch64-linux-android", pytest.param("armv7a-linux-androideabi", marks=pytest.mark.slow)]
)
def test_every_function_links(triple, tmp_path):
    graph = cc.Graph()
    for dtype in ("float32", "float64"):
        x = graph.input(dtype, (9,), dtype)
        for name in sorted(set(ir.MATH_FUNCTIONS) & set(dir(ops))):
            graph.output(f"{name} {dtype}", getattr(ops, name)(x))
        graph.output(f"both {dtype}", ops.sin(x) + ops.cos(x) + ops.power(x, x + 1))
        a, b = (ops.cast(y, dtype="int64") for y in (x, x + 2))
        graph.output(f"whole {dtype}", ops.cast(ops.div(a, b), dtype="float16"))
    export(graph, f"llvm -mtriple={triple}", tmp_path, link=False)
    code = {"model.o": (tmp_path / "model.o").read_bytes()}
    (tmp_path / "libmodel.so").write_bytes(android.shared_library(code, triple, "libmodel.so"))
    assert {"asinhf", "pow"} <= symbols(tmp_path / "libmodel.so")[1]


def test_a_level_that_is_too_old_is_refused(tmp_path):
    with pytest.raises(cc.TargetError, match="must be 21 or later"):
        export(lookup(), "llvm -mtriple=aarch64-linux-android19", tmp_path)
