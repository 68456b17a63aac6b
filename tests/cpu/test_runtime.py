"""The thread pool and the process that hosts it."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import random_array

import core_compiler as cc
from core_compiler import ops

RNG = np.random.default_rng(0)
WEIGHTS = [random_array(RNG, (96, 96)) / 10 for _ in range(4)]


def layers(target="llvm -num-cores=4", rows=100):
    graph = cc.Graph()
    x = graph.input("x", (rows, 96))
    for weights in WEIGHTS:
        x = ops.relu(x @ weights)
    graph.output("y", x)
    return cc.compile(graph, target)


def is_right(module, seed=0):
    x = y = random_array(np.random.default_rng(seed), module.inputs[0].shape)
    for weights in WEIGHTS:
        y = np.maximum(np.einsum("ik,kj->ij", y, weights), 0)
    return np.allclose(module.run({"x": x})[0], y, atol=1e-4)


def status(field):
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field))
    return int(line.split()[1])


def test_one_module_from_eight_threads_beside_others():
    modules = [layers(), layers(), layers("llvm -num-cores=3")]
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda n: is_right(modules[n % 5 % 3], n), range(400)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_module_works_after_fork():
    module = layers()
    assert is_right(module)
    if not (child := os.fork()):
        os._exit(0 if is_right(module) and is_right(layers(rows=50)) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert is_right(module)


def test_workers_sleep_when_idle_and_respect_affinity():
    script = f"""
import os, sys, time
from pathlib import Path
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
sys.path[:0] = {[str(Path(__file__).parents[1]), str(Path(__file__).parent)]}
from test_runtime import is_right, layers, status
before = status("Threads")
assert is_right(layers("llvm")) and status("Threads") == before
assert is_right(layers("llvm -num-cores=3")) and status("Threads") == before + 2
deadline = time.monotonic() + 60
states = lambda: [(task / "stat").read_text().split()[2] for task in Path("/proc/self/task").iterdir()]
while states().count("R") > 1:
    assert time.monotonic() < deadline
    time.sleep(0.01)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_modules_load_however_the_address_space_is_cut_up(tmp_path):
    """Holes of one page lie 4 GiB apart, so sections that were mapped one by one would be out of reach."""
    graph = cc.Graph()
    graph.output("y", ops.exp(graph.input("x", (64,))))
    cc.compile(graph, "llvm -num-cores=1").save(tmp_path / "m.ccm")
    script = """
import mmap, sys, numpy as np, core_compiler as cc
from core_compiler.runtime.mapping import _libc
reserve = lambda size: _libc().mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
kept, start = [cc.load(sys.argv[1])], reserve(64 << 32)
for bits in range(37, 11, -1):  # Linux takes the highest gap that fits, so fill those above
    while (found := reserve(1 << bits)) > start:
        pass
    _libc().munmap(found, 1 << bits)
for n in range(64):
    _libc().munmap(start + (n << 32), mmap.PAGESIZE)
for _ in range(8):
    kept.append(cc.load(sys.argv[1]))
    assert np.allclose(kept[-1].run({"x": np.ones(64, "f")})[0], np.e)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.ccm"], check=True)


def growth(action, times):
    """Of resident kilobytes and of threads, after as many again to warm up."""
    for _ in range(2):
        gc.collect()
        before = status("VmRSS"), status("Threads")
        for _ in range(times):
            action()
    gc.collect()
    return status("VmRSS") - before[0], status("Threads") - before[1]


def test_memory_and_threads_stay_flat_over_100000_runs():
    module, inputs = layers(rows=2), {"x": random_array(RNG, (2, 96))}
    kilobytes, threads = growth(lambda: module.run(inputs), 100_000)
    assert kilobytes < 1000
    assert threads <= 0


@pytest.mark.parametrize("cycles", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_and_threads_stay_flat_over_compile_and_drop_cycles(cycles):
    kilobytes, threads = growth(lambda: is_right(layers(rows=2)), cycles)
    assert kilobytes < 1000 + 8 * cycles
    assert threads <= 0
