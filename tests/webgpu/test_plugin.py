"""The webgpu target, on a GPU or else on Mesa's software Vulkan."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontend import random_graphs
from onnxruntime import quantization
from support import check_against_definition

import core_compiler as cc
import core_plugin_webgpu
from core_compiler import ops
from core_sdk import conformance, samples, tools
from core_sdk.checking.verify import verify
from core_sdk.conformance import free
from core_sdk.driver import mesa

PORTABLE = "webgpu -portable"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def gpu(private_cache):
    return tools.provide("webgpu")


def applied(op, target, *arrays):
    graph = cc.Graph()
    inputs = {f"x{n}": array for n, array in enumerate(arrays)}
    graph.output("y", op(*(graph.input(name, x.shape, x.dtype.name) for name, x in inputs.items())))
    return cc.compile(graph, target).run(inputs)[0]


def test_the_device_keeps_its_contract_at_the_default_limits():
    assert conformance.check(PORTABLE, only=["de*", "cast.*", "div.*", "where.*"]).passed["device"] > 8


@pytest.mark.slow
@pytest.mark.parametrize("target", [PORTABLE, "webgpu"])
def test_conformance(target):
    outcome = conformance.check(target)
    assert all("float64" in name for name in outcome.inapplicable)


@pytest.mark.parametrize("seeds", [range(2), slow(range(2, 60))])
def test_random_graphs_agree_with_onnx_runtime(seeds):
    for seed in seeds:
        random_graphs.compare(PORTABLE if seed % 2 else "webgpu", *random_graphs.generate(seed))


@pytest.mark.slow
def test_an_int8_resnet_verifies_at_the_default_limits(tmp_path):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(samples.resnet18(), tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", Calibration(), per_channel=True
    )
    verdict = verify(tmp_path / "int8.onnx", PORTABLE)
    assert verdict.ok, verdict


def test_special_values_and_exact_quotients():
    edges = [0, -0.0, 1, -1, 3, -2.5, 49, 7, 1e30, 1e-30, np.inf, -np.inf, np.nan]
    a, b = np.array(list(product(edges, repeat=2)), np.float32).T.copy()

    def every(a, b):
        differs = ops.cast(ops.cast(a, dtype="bool"), dtype="float32")
        results = (ops.maximum(a, b), ops.minimum(a, b), ops.rem(a, b), ops.power(a, b), a / b, differs)
        return ops.concat(*results, axis=0)

    with np.errstate(all="ignore"):
        expected = np.concatenate([np.maximum(a, b), np.minimum(a, b), np.fmod(a, b), a**b, a / b, a != 0])
    np.testing.assert_allclose(applied(every, PORTABLE, a, b), expected, 2e-5, 1e-37)
    whole = np.arange(1, 4000, dtype=np.float32)
    np.testing.assert_array_equal(applied(ops.div, PORTABLE, whole * 41, whole), 41)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_masked_loads_whose_constant_addresses_stray(dtype):
    class Plugin:
        @cc.hookimpl
        def strategies(self):
            whole = lambda k, w: w.store(k, cc.ir.lane(8), w.definition[cc.ir.lane(8)])  # noqa: E731
            return [cc.Strategy("pad", "webgpu", cc.Schedule("pad.whole", whole))]

    x, target = np.arange(1, 4).astype(dtype), cc.Target.parse(PORTABLE, cc.Registry(Plugin()))
    padded = applied(lambda x: ops.pad(x, 0, pads=((2, 3),)), target, x)
    np.testing.assert_array_equal(padded, np.pad(x, (2, 3)))


def test_the_source_leaves_a_driver_no_room_with_nan_or_negative_remainders():
    """NVIDIA's turns a select by a plain comparison into a max that drops NaN, and takes `%` as unsigned."""
    graph = cc.Graph()
    graph.output("y", ops.relu(graph.input("x", (1,))))
    graph.output("z", ops.rem(graph.input("a", (1,), "int32"), graph.input("b", (1,), "int32")))
    module = cc.compile(graph, PORTABLE)
    relu, rem = (code.decode().partition("_ = &")[2] for code in module.program.artifact.files.values())
    assert str(0x7F80_0000) in relu and "%" not in rem
    y, z = module.run({"x": [np.nan], "a": [-7], "b": [3]})
    assert np.isnan(y[0]) and z[0] == -1


def test_int64_keeps_all_of_its_bits():
    a, b = np.random.default_rng(0).integers(1, 2**63, (2, 50)) >> np.array([[0], [30]])
    np.testing.assert_array_equal(applied(lambda a, b: a / b - a * b, PORTABLE, a, b), a // b - a * b)


def test_more_blocks_than_a_launch_may_have():
    x = np.arange(70_000 * 2, dtype=np.float32)

    def one_thread_a_block(k, w):
        for block, _ in k.grid(x.size, 1):
            w.store(k, block, w.inputs[0][block] + 1)

    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("add", "webgpu", cc.Schedule("add.narrow", one_thread_a_block))]

    target = cc.Target.parse(PORTABLE, cc.Registry(Plugin()))
    np.testing.assert_array_equal(applied(lambda x: x + 1.0, target, x), x + 1)


def test_subgroups_and_halves_are_used_where_the_adapter_has_them(gpu):
    graph = cc.Graph()
    graph.output("y", ops.softmax(graph.input("x", (8, 256), "float16"), axis=1))
    sources = {}
    for target in ("webgpu", PORTABLE):
        module = check_against_definition(graph, target, 2e-3)
        sources[target] = b"".join(module.program.artifact.files.values())
    assert (b"subgroupShuffleXor" in sources["webgpu"]) == ("subgroup" in gpu.gpu.features)
    assert (b"f16>" in sources["webgpu"]) == ("shader-f16" in gpu.gpu.features)
    assert b"subgroup" not in sources[PORTABLE] and b"f16" not in sources[PORTABLE]


def test_a_module_for_another_gpu_is_refused_when_loaded(gpu):
    graph = cc.Graph()
    graph.output("y", graph.input("x", (4,)) * 2.0)
    module = cc.compile(graph, PORTABLE)
    program, artifact = module.program, module.program.artifact
    with pytest.raises(cc.DeviceError, match="needs subgroups-64"):
        gpu.load(replace(program, artifact=replace(artifact, info={"features": ["subgroups-64"]})))
    with pytest.raises(cc.DeviceError, match="WebGPU failed while loading"):
        gpu.load(
            replace(
                program, plan=replace(program.plan, outputs=(cc.TensorSpec("y", (1 << 40,), cc.DType.INT8),))
            )
        )
    assert module.run({"x": [1, 2, 3, 4]})[0].tolist() == [2, 4, 6, 8]


def test_a_loop_that_the_driver_cuts_short_fails_the_run(gpu):
    @cc.op
    def counted(x):
        def build(k, out):
            total = k.register(0.0)
            for _ in k.range(x[0].cast("int32").cast("index")):
                k.set(total, total + 1)
            k.store(out, 0, total)

        return cc.Procedure((1,), "float32", build, lambda x: x)

    graph = cc.Graph()
    graph.output("y", counted(graph.input("x", (1,))))
    module = cc.compile(graph, PORTABLE)
    for count in (3, 65_534, 65_535, 65_536, 70_000, 60_000):
        try:
            assert module.run({"x": [count]})[0] == count
        except cc.DeviceError as error:
            assert gpu.cuts_loops and count > 65_000 and "cuts short" in str(error)


def test_a_wrong_adapter_lists_those_that_there_are(gpu):
    with pytest.raises(cc.DeviceError, match="no GPU fits") as error:
        _ = cc.Target.parse("webgpu -adapter=nonesuch").machine
    assert gpu.description in str(error.value)


FORK = """
import gc, os, signal, core_compiler as cc
graph = cc.Graph()
graph.output("y", graph.input("x", (2,)) + 1.0)
module = cc.compile(graph, "webgpu")
module.run({"x": [1, 2]})
if not os.fork():
    signal.alarm(60)
    try:
        module.run({"x": [1, 2]})
    except cc.DeviceError as error:
        print(error, flush=True)
    del module
    gc.collect()
    os._exit(0)
print(os.wait()[1], module.run({"x": [3, 4]})[0])
"""


def test_a_forked_child_is_refused_at_once():
    child, parent = subprocess.check_output([sys.executable, "-c", FORK], text=True).splitlines()
    assert "was forked" in child and parent == "0 [4. 5.]"


def test_the_plugin_stays_small():
    files = Path(core_plugin_webgpu.__file__).parent.glob("*.py")
    assert sum(len(file.read_text().splitlines()) for file in files) < 250


def test_a_fetched_driver_loads_with_the_libraries_that_the_system_lacks(tmp_path):
    for name, needs in (("c", ""), ("b", "c"), ("a", "bc")):
        calls = "".join(f"int {x}(void);" for x in needs) + f"int {name}(void) {{ return 1"
        (tmp_path / "x.c").write_text(calls + "".join(f" + {x}()" for x in needs) + "; }")
        flags = [f"-Wl,-soname,lib{name}-of-test.so", "-L.", *(f"-l{x}-of-test" for x in needs)]
        subprocess.run(["cc", "-shared", "-fPIC", "x.c", *flags, "-o", f"lib{name}-of-test.so"], cwd=tmp_path)
    mesa._load(tmp_path / "liba-of-test.so")
    assert ctypes.CDLL("liba-of-test.so").a() == 4
    with pytest.raises(cc.DeviceError, match="cannot load Mesa"):
        mesa._load(tmp_path / "x.c")


@pytest.mark.slow
def test_free_sizes(gpu):
    assert free.check(cc.Target.parse("webgpu"), gpu) is None
