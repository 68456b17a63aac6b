"""What a new target gets: C, run on the same pool of threads as llvm's code."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import core_compiler as cc
from core_sdk import host

WEIGHTS = np.arange(-64, 64, dtype=np.float32).reshape(8, 16)


class Toy:
    @cc.hookimpl
    def targets(self):
        return [cc.TargetKind("toy", ("cpu",), host.HostOptions, host.describe_host)]

    @cc.hookimpl
    def codegen(self, key):
        return host.CCodegen() if key == "toy" else None

    @cc.hookimpl
    def device(self, key, target):
        return host.HostDevice(target) if key == "toy" else None


REGISTRY = cc.Registry(Toy())


@pytest.fixture(scope="module")
def program():
    graph = cc.Graph()
    graph.output("y", cc.ops.relu(graph.input("x", (4000, 8)) @ WEIGHTS))
    return cc.compile(graph, "toy -num-cores=5", registry=REGISTRY).program


def is_right(executable, seed=0):
    x = np.random.default_rng(seed).integers(-9, 9, executable.program.plan.inputs[0].shape).astype("f")
    return np.array_equal(executable.run([x])[0], np.maximum(np.einsum("ik,kj->ij", x, WEIGHTS), 0))


def threads():
    return set(Path("/proc/self/task").iterdir())


def test_its_threads_are_started_once_for_all_runs_and_modules(program):
    before = threads()
    assert program.artifact.info["brief"] and not program.artifact.info["serial"]
    assert is_right(host.HostExecutable(program, 5))
    pool = threads() - before
    assert all(is_right(host.HostExecutable(program, 5), n) for n in range(20))
    assert len(pool) == 4 and threads() - before == pool


def test_modules_run_at_once_and_time_each_step(program):
    executables = [host.HostExecutable(program, 3) for _ in range(3)]
    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(lambda n: is_right(executables[n % 3], n), range(200)))
    times = executables[0].profile([np.ones((4000, 8), "f")], 3)
    assert len(times) == len(program.plan.steps) and min(times) > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_pool_of_its_own(program):
    executable = host.HostExecutable(program, 3)
    assert is_right(executable)
    if not (child := os.fork()):
        os._exit(0 if is_right(executable) and len(threads()) >= 3 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_module_of_version_1_runs():
    module = cc.load(Path(__file__).parents[1] / "core/stored/module-1-host.ccm", registry=REGISTRY)
    assert is_right(module.executable)


@pytest.mark.parametrize("target", ["toy", "llvm"])
def test_a_run_of_free_sizes_allocates_only_what_is_live(target):
    graph = cc.Graph()
    graph.output("y", cc.ops.relu(graph.input("x", (cc.Size.free("n", 1 << 20), 8)) @ WEIGHTS))
    module = cc.compile(graph, target, registry=REGISTRY)
    module.run({"x": np.ones((1, 8), "f")})
    tracemalloc.start()
    for rows in (1, 7, 300):
        x = np.arange(rows * 8, dtype="f").reshape(rows, 8)
        np.testing.assert_array_equal(module.run({"x": x})[0], np.maximum(x @ WEIGHTS, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
