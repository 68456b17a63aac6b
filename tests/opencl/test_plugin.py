"""Choosing a device, the driver's refusals and failures, and the caches."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from support import check_against_definition, random_inputs, sample_of_cases

import core_compiler as cc
from core_compiler import ir, ops
from core_plugin_opencl import codegen, platforms, programs
from core_sdk import conformance, samples


def product(rows=24):
    graph = cc.Graph()
    graph.output("y", ops.relu(graph.input("a", (rows, 40)) @ graph.input("b", (40, 32))))
    return graph


@pytest.fixture(scope="module")
def module():
    return cc.compile(product(), "opencl")


def test_a_sample_conforms():
    assert conformance.check("opencl", only=sample_of_cases()).ok


@pytest.mark.slow
@pytest.mark.parametrize("target", ["opencl", "opencl -schedules=gpu", "opencl -device=mali"])
def test_conformance(target):
    outcome = conformance.check(target)
    assert outcome.ok, outcome


def test_a_family_adds_its_key_and_its_defaults():
    target = cc.Target.parse("opencl -device=intel_graphics")
    assert target.keys == ("intel_graphics", "opencl", "gpu")
    assert cc.Target.parse("opencl -schedules=cpu").keys == ("opencl", "cpu", "gpu")
    assert "cpu" not in target.machine.features
    assert cc.Target.parse("opencl -device=mali").machine.default_threads == 64


def test_limits_come_from_the_device_and_can_only_be_lowered():
    target = cc.Target.parse("opencl -max-num-threads=1000000")
    device = platforms.choose(target.options)
    assert target.machine.max_threads == device.max_work_group_size
    assert target.machine.max_buffer_bytes == device.max_mem_alloc_size
    small = "opencl -schedules=gpu -max-num-threads=16 -max-shared-memory-per-block=4096"
    module = check_against_definition(product(), small)
    assert module.program.report.groups[0].implementation == "matmul.gpu"
    assert max(step.threads for step in module.program.plan.steps) <= 16


class Platform:
    def __init__(self, name, *devices):
        self.name = name
        self.devices = [SimpleNamespace(name=n, vendor=n, type=kind) for n, kind in devices]

    def get_devices(self):
        return self.devices


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "NVIDIA A"),
        ("-device=intel_graphics", "Intel Arc"),
        ("-platform=0", "Some CPU"),
        ("-platform=cuda -cl-device=1", "NVIDIA B"),
        ("-platform=intel", "Intel Arc"),
        ("-cl-device=xeon", "Intel Xeon"),
    ],
)
def test_a_gpu_is_preferred_unless_the_user_chooses(monkeypatch, options, expected):
    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    present = [
        Platform("Portable", ("Some CPU", cpu)),
        Platform("CUDA", ("NVIDIA A", gpu), ("NVIDIA B", gpu)),
        Platform("Intel", ("Intel Xeon", cpu), ("Intel Arc", gpu)),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: present)
    assert platforms.choose(cc.Target.parse(f"opencl {options}").options).name == expected


@pytest.mark.parametrize("wish", ["-platform=9", "-cl-device=nonesuch"])
def test_a_wrong_choice_lists_the_devices(wish):
    with pytest.raises(cc.DeviceError, match=f"fits {wish}. Choose from: -platform=0 -cl-device=0"):
        cc.compile(product(), f"opencl {wish}")


def test_without_a_platform_the_message_says_how_to_get_one(monkeypatch):
    def none():
        raise cl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(cl, "get_platforms", none)
    with pytest.raises(cc.DeviceError, match=r"no OpenCL device.*pyopencl\[pocl\]"):
        cc.compile(product(), "opencl")


def test_a_kernel_that_the_driver_refuses_falls_to_the_next_candidate(monkeypatch):
    first = cc.lower(product(), "opencl -schedules=gpu").kernels[0].threads
    monkeypatch.setattr(codegen, "refusal", lambda _, n, __: "too many" if n == first else None)
    module = check_against_definition(product(), "opencl -schedules=gpu")
    assert module.program.plan.steps[0].threads != first


def test_a_module_for_a_roomier_device_is_refused_when_loaded(module):
    plan = module.program.plan
    steps = tuple(replace(step, threads=1 << 20) for step in plan.steps)
    with pytest.raises(cc.DeviceError, match=r"cannot run kernel k_matmul.*the driver allows"):
        module.device.load(replace(module.program, plan=replace(plan, steps=steps)))


def test_a_build_failure_shows_the_log_and_names_the_kernel():
    broken = ir.Intrinsic("broken", "opencl", (), "float32", {"opencl": "no_such_name"}, float)

    def build(k, w):
        for index in k.parallel(*w.shape):
            w.store(k, index, k.call(broken))

    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("softmax", "opencl", cc.Schedule("softmax.broken", build))]

    graph = product()
    graph.output("z", ops.softmax(graph.outputs["y"], axis=1))
    with pytest.raises(cc.DeviceError, match=r"(?s)kernel k_softmax_\d+.*no_such_name"):
        cc.compile(graph, "opencl", registry=cc.Registry(Plugin()))


def test_running_out_of_memory_is_a_clear_error(module):
    plan = module.program.plan
    huge = replace(
        module.program, plan=replace(plan, outputs=(cc.TensorSpec("y", (1 << 48,), cc.DType.INT8),))
    )
    with pytest.raises(cc.DeviceError, match="ran out of memory while loading"):
        module.device.load(huge)
    with pytest.raises(cc.TargetError, match="has room for"):
        cc.compile(product(rows=1 << 32), "opencl")


def test_a_run_only_copies_launches_and_synchronises_once(module, monkeypatch):
    inputs = random_inputs(product())
    expected = module.run(inputs)
    executable, calls = module.executable, []
    queue = module.device._queue
    with monkeypatch.context() as patch:
        patch.setattr(cl, "Buffer", None)
        patch.setattr(cl.Kernel, "set_arg", None)
        patch.setattr(cl.CommandQueue, "finish", lambda _, f=queue.finish: calls.append(f()))
        np.testing.assert_array_equal(module.run(inputs), expected)
    assert len(calls) == 1
    assert len(executable.profile(module.arguments(inputs), 2)) == len(module.program.plan.steps)
    assert min(executable.time(module.arguments(inputs), 2)) > 0


def test_threads_share_a_module(module):
    cases = [random_inputs(product(), seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, (y,) in zip(cases, pool.map(module.run, cases), strict=True):
            np.testing.assert_allclose(y, np.maximum(inputs["a"] @ inputs["b"], 0), atol=1e-4)


def test_binaries_are_cached_by_device_and_a_damaged_one_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path))
    device, built = platforms.choose(cc.Target.parse("opencl").options), []
    real = cl.Program

    def spy(context, *args):
        built.append("source" if len(args) == 1 else "binary")
        return real(context, *args)

    monkeypatch.setattr(cl, "Program", spy)
    monkeypatch.setattr(programs, "keeps_its_own_cache", lambda _: False)
    source = "__kernel void k(__global int *x) { *x = 1; }"
    programs.build(device, source)
    programs.build(device, source)
    (file,) = (tmp_path / "opencl").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    programs.build(device, source)
    monkeypatch.setattr(programs, "identity", lambda _: "another driver")
    programs.build(device, source)
    assert built == ["source", "binary", "source", "source"]


def test_a_saved_module_runs_in_a_process_with_no_cache(module, tmp_path):
    module.save(tmp_path / "m.ccm")
    script = (
        "import core_compiler as cc, numpy as np; m = cc.load('m.ccm');"
        "print(m.run({x.name: np.ones(x.shape, 'float32') for x in m.inputs})[0].sum())"
    )
    environment = os.environ | {"CORE_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert float(printed) == 24 * 32 * 40


def test_empty_tensors_and_scalars():
    graph = cc.Graph()
    graph.output("none", graph.input("a", (0, 3)) + 1.0)
    assert cc.compile(graph, "opencl").run(random_inputs(graph))[0].shape == (0, 3)
    graph.output("one", graph.input("b", ()) * 2.0)
    check_against_definition(graph, "opencl")


def test_a_strategy_for_a_family_sees_every_convolution():
    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("conv", "mali", cc.Schedule("conv.mali", cc.default_schedule.default))]

    def implementations(registry):
        target = cc.Target.parse("opencl -device=mali", registry)
        return {s.candidate.name for s in cc.lower(samples.mobilenet_v2(32, width=0.1), target).selections}

    assert "separable_conv.gpu" in implementations(None)
    convolutions = {name for name in implementations(cc.Registry(Plugin())) if "conv" in name}
    assert convolutions == {"conv.mali"}


FORK = """
import os, signal, core_compiler as cc
graph = cc.Graph()
graph.output("y", graph.input("x", (2,)) + 1.0)
module = cc.compile(graph, "opencl")
module.run({"x": [1, 2]})
if not os.fork():
    signal.alarm(60)
    for use in (lambda: module.run({"x": [1, 2]}), lambda: cc.compile(graph, "opencl")):
        try:
            use()
        except cc.DeviceError as error:
            print(error)
    del module
    raise SystemExit
print(os.wait()[1], module.run({"x": [3, 4]})[0])
"""


def test_without_a_home_it_runs_and_a_forked_child_is_refused_at_once(tmp_path):
    (home := tmp_path / "home").write_text("a file, so that no folder can be made in it")
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {"HOME": str(home)}
    *child, parent = subprocess.check_output(
        [sys.executable, "-c", FORK], env=environment, text=True
    ).splitlines()
    assert len(child) == 2 and all('get_context("spawn")' in line for line in child)
    assert parent == "0 [4. 5.]"


def test_a_kernel_keeps_to_the_bytes_of_arguments_that_the_driver_takes():
    graph, target = cc.Graph(), cc.Target.parse("opencl")
    graph.output("y", ops.concat(*(graph.input(f"x{n}", (1,)) for n in range(300)), axis=0))
    steps = check_against_definition(graph, target).program.plan.steps
    assert max(16 * len(step.args) for step in steps) <= platforms.choose(target.options).max_parameter_size


def test_fma_is_asked_for_only_where_it_is_fast():
    source = codegen.OpenCLCodegen().source(
        cc.lower(product(), "opencl").kernels[0], cc.Target.parse("opencl")
    )
    preprocess = partial(subprocess.check_output, input=source, text=True)
    assert "fma(" not in preprocess(["cc", "-E", "-"])
    assert "fma(" in preprocess(["cc", "-E", "-DFP_FAST_FMAF", "-"])
