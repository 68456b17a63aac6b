"""The target, the code generator and DLPack, as far as they go without a GPU."""

import ctypes
import gc
import multiprocessing
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_cases import CASES, lower, matmul

import core_compiler as cc
from core_compiler import ir
from core_plugin_cuda import costs, device, dlpack, driver, transfers
from core_plugin_cuda.codegen import cubin
from core_plugin_cuda.tiling import Tiling
from core_sdk import conformance


@pytest.fixture
def fresh_driver():
    yield driver
    driver._initialised.cache_clear()


def source(graph, schedule):
    """The kernel of a one-op graph under a schedule, and its function's text."""
    target = cc.Target.parse("cuda -arch=sm_90")
    (kernel,) = cc.build_kernels(cc.lower(graph, target).selections[0].workload, schedule, {})
    text = target.registry.codegen(target).source(kernel, target)
    return kernel, text.partition("__global__")[2]


def scaling():
    graph = cc.Graph()
    graph.output("y", graph.input("x", (200,)) * cc.constant(np.arange(200, dtype=np.float32)))
    return graph


def test_the_target_inherits_the_portable_schedules():
    assert cc.Target.parse("nvidia/h100").keys == ("cuda", "gpu")


def test_an_unknown_architecture_is_refused_with_the_known_ones():
    with pytest.raises(cc.TargetError, match="Did you mean 'sm_90'"):
        cc.Target.parse("cuda -arch=sm_90a")


def test_without_a_driver_it_says_what_to_install_and_guesses_nothing(fresh_driver, monkeypatch):
    def absent(_):
        raise RuntimeError("libcuda.so.1 was not found")

    monkeypatch.setattr(fresh_driver.api, "cuInit", absent)
    graph = CASES["matmul-fp32-odd"]()
    with pytest.raises(cc.DeviceError, match=r"no NVIDIA driver.*-arch=sm_90"):
        cc.compile(graph, "cuda")
    module = cc.compile(graph, "cuda -arch=sm_80")
    with pytest.raises(cc.DeviceError, match=r"install a driver.*\[gpu\]"):
        _ = module.executable


def test_without_pycuda_it_names_the_extra(fresh_driver, monkeypatch):
    monkeypatch.setattr(fresh_driver.api, "cuInit", lambda _: (0,))
    monkeypatch.setattr(fresh_driver.api, "cuDriverGetVersion", lambda: (0, 13000))
    monkeypatch.setitem(sys.modules, "pycuda", None)
    with pytest.raises(cc.DeviceError, match=r"needs pycuda.*\[gpu\]"):
        fresh_driver.pycuda()


def test_a_forked_child_is_refused_before_it_calls_the_driver(fresh_driver, monkeypatch):
    monkeypatch.setattr(fresh_driver.api, "cuInit", lambda _: (0,))
    monkeypatch.setattr(fresh_driver.api, "cuDriverGetVersion", lambda: (0, 13000))
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=SimpleNamespace(init=lambda: None)))
    fresh_driver.pycuda()

    def child():
        with pytest.raises(cc.DeviceError, match=r"forked.*spawn"):
            driver.Gpu(0, "", 90, 1, 1, 1, context=None).__enter__()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and not driver.is_inherited()


def test_a_module_that_needs_more_shared_memory_than_the_gpu_has_is_refused(monkeypatch):
    monkeypatch.setattr(costs, "_SPACE", None)
    graph, config = matmul((256, 1024), (1024, 256), "float16"), Tiling("mma", 128, 128, 64, 64, 64, 4, 1, 1)
    program = lower(graph, "cuda -arch=sm_80", cc.Choice("matmul.cuda", config._asdict())).build()
    monkeypatch.setattr(device, "gpu", lambda _: driver.Gpu(0, "A10", 86, 72, 1 << 34, 99 << 10, None))
    with pytest.raises(cc.DeviceError, match=r"131,200 bytes of shared memory.*101,376.*-arch=sm_86"):
        device.CudaDevice(0).load(program)


def test_a_failed_driver_call_is_named():
    def cuExample():  # noqa: N802
        return (driver.api.CUresult.CUDA_ERROR_INVALID_VALUE,)

    with pytest.raises(cc.DeviceError, match="cuExample failed with CUDA_ERROR_INVALID_VALUE"):
        driver.call(cuExample)


def test_a_kernel_that_does_not_compile_is_rejected_with_the_log():
    with pytest.raises(cc.KernelRejectedError, match=r"k_broken.*undeclared_name"):
        cubin("k_broken", "__global__ void f() { undeclared_name(); }", ("-arch=sm_80",))


def test_weights_load_before_the_wait_and_the_arguments_keep_their_order():
    kernel, text = source(scaling(), cc.default_schedule.default)
    assert [p.name for p in kernel.params] == ["in0", "in1", "out"]
    signature, body = text.split("{\n", 1)
    assert "(const float *in0, const float *__restrict__ in1, float *out" in signature
    before, after = body.split("await_inputs();", 1)
    assert "in1[" in before and "in0[" not in before
    assert after.count("await_inputs();") == 1, "the threads past the end must wait too"


def test_a_kernel_that_reads_nothing_still_waits_before_it_writes():
    @cc.schedule("mul.ones")
    def ones(k, w):
        for i in k.range(200):
            w.store(k, i, ir.const(1, "float32"))

    _, text = source(scaling(), ones)
    assert text.index("await_inputs();") < text.index("for (")


@pytest.mark.parametrize("arch", ["sm_86", "sm_100", "sm_120"])
def test_other_architectures_compile(arch):
    module = cc.compile(CASES["matmul-fp16"](), f"cuda -arch={arch}")
    assert module.program.report.groups[0].implementation == "matmul.cuda"


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_conformance_suite_passes_in_the_interpreter(arch):
    outcome = conformance.check(f"cuda -arch={arch}", device=False)
    assert outcome.ok, outcome


def device_array(host, released):
    """An array that claims to be on GPU 0. Nothing here reads through its pointer but `fetch`."""

    def fetch(shape, pointer):
        return np.frombuffer(ctypes.string_at(pointer, host.nbytes), host.dtype).reshape(shape)

    spec = cc.TensorSpec("x", host.shape, cc.DType(host.dtype.name))
    return spec, dlpack.DeviceArray(spec.shape, spec.dtype, host.ctypes.data, 0, fetch, released.append)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_a_device_array_lives_as_long_as_its_capsule(dtype):
    host, released = np.arange(6).reshape(2, 3).astype(cc.DType(dtype).numpy), []
    spec, array = device_array(host, released)
    np.testing.assert_array_equal(array, host)
    resident = dlpack.adopt(spec, array, 0)
    assert resident.pointer == host.ctypes.data
    del array
    gc.collect()
    assert not released
    del resident
    assert released == [{dlpack.DEFAULT_STREAM}]


def test_only_fitting_device_arrays_are_adopted():
    host = np.zeros((2, 3), np.float32)
    spec, array = device_array(host, [])
    assert dlpack.adopt(spec, host, 0) is None
    for wanted, gpu, problem in [
        (cc.TensorSpec("x", (3, 2), spec.dtype), 0, "must have shape"),
        (cc.TensorSpec("x", (2, 3), cc.DType.INT32), 0, "must be int32, not float32"),
        (spec, 1, "is on GPU 0"),
    ]:
        with pytest.raises(cc.InputError, match=problem):
            dlpack.adopt(wanted, array, gpu)


def test_a_result_takes_anothers_memory_only_when_no_view_of_that_is_left():
    results = transfers.Results(cc.DType.BFLOAT16)
    view = results.new((4, 6)).T[0].view(np.uint16)
    address, second = view.ctypes.data, results.new((4, 6))
    assert second.flags.writeable and not np.shares_memory(view, second)
    del view
    assert results.new((4, 6)).ctypes.data == address
