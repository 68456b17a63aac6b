"""The vta plugin on our simulator, and on the driver that $VTA_DRIVER names, such as Apache's simulator."""

import gc
import os
import subprocess

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import check_against_definition

import core_compiler as cc
from core_compiler import ops
from core_plugin_vta import assembler
from core_sdk import conformance, samples
from core_sdk.checking import verify

DRIVERS = [None, *filter(None, [os.environ.get("VTA_DRIVER")])]
slow = pytest.mark.slow


@pytest.fixture(params=DRIVERS)
def vta(request):
    return cc.Target.parse({"kind": "vta", "host": "llvm -num-cores=1", "driver": request.param})


def layer(image=(1, 30, 30, 48), filters=80, size=3, weights=None):
    graph, shape = cc.Graph(), (size, size, image[3], filters)
    weights = (
        np.random.default_rng(0).integers(-128, 128, shape) if weights is None else np.full(shape, weights)
    )
    window = ops.Window.square(size, 1, size // 2)
    graph.output(
        "y", ops.conv(graph.input("x", image, "int8"), weights.astype(np.int8), window=window, fill=-3)
    )
    return graph


@pytest.mark.parametrize(
    "only", [["drawn.conv-?8i8.3", "drawn.*-u8u8.1", "device.own*"], pytest.param((), marks=slow)]
)
def test_it_conforms(vta, only):
    assert conformance.check(vta, only=only).schedules["product.vta"] >= 8


@pytest.mark.parametrize(("size", "width"), [(32, 16), pytest.param(224, 64, marks=slow)])
def test_a_quantised_resnet_verifies(vta, tmp_path, size, width):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": np.random.default_rng(1).standard_normal((1, 3, size, size), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    path = tmp_path / "resnet.onnx"
    onnx.save(samples.resnet18(size, width=width), path)
    quantization.quantize_static(path, path, Calibration(), per_channel=True)
    verdict = verify.verify(path, vta)
    assert verdict.ok and verdict.emulated, verdict
    assert cc.compile(path, vta).program.report.history.share > 0.99


@pytest.mark.parametrize(("channels", "weight"), [(16, 0), (16, 15), (16, 16), (496, -128), (512, -128)])
def test_the_greatest_sums_fit_their_parts(vta, channels, weight):
    module = cc.compile(layer((1, 2, 8, channels), 32, 1, weight), {**vta.to_dict(), "min_ops_per_byte": 0})
    for x in (-128, 127):
        (y,) = module.run({"x": np.full((1, 2, 8, channels), x, np.int8)})
        assert module.program.report.history.share == 1 and (y == x * weight * channels).all()


def test_a_layer_that_needs_many_tiles(vta):
    assert "runs product.vta" in check_against_definition(layer(), vta).explain()


@pytest.mark.parametrize("pair", [(0, 1), (1, 0), (1, 2), (2, 1)])
def test_the_simulator_notices_any_kind_of_missing_token(monkeypatch, pair):
    wait = assembler._Stream._wait
    monkeypatch.setattr(assembler._Stream, "_wait", lambda self, *x: x[:2] == pair or wait(self, *x))
    with pytest.raises((AssertionError, cc.DeviceError)):
        check_against_definition(layer(), "vta")


def test_verify_names_the_region_that_is_wrong(monkeypatch):
    shift = assembler._Stream.shift
    monkeypatch.setattr(assembler._Stream, "shift", lambda self, sums, bits: shift(self, sums, bits - 1))
    assert "region 1 on vta" in verify.verify(layer((1, 4, 4, 16)), "vta").cause


def test_weights_are_copied_once_and_freed_with_their_module():
    module = cc.compile(layer((1, 4, 4, 16)), "vta")
    inputs = samples.seeded_inputs(module.inputs)
    module.run(inputs)
    with module.device.driver() as driver:
        written, write, held = [], driver.write, len(driver._dram)
        driver.write = lambda address, data: (written.append(len(data)), write(address, data))
    module.run(inputs)
    assert written == [module.program.report.history.regions[1].bytes_in]
    cc.Module(module.program, module.target, device=lambda: module.device).run(inputs)
    gc.collect()
    with module.device.driver() as driver:
        assert len(driver._dram) == held


FAULTY = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static char dram[1 << 20], *next = dram;
void *VTADeviceAlloc(void) { return dram; }
void VTADeviceFree(void *device) {}
void *VTAMemAlloc(size_t n, int cached) { char *p = next; next += (n + 255) / 256 * 256; return p; }
void VTAMemFree(void *p) {}
unsigned VTAMemGetPhyAddr(char *p) { return p - dram; }
void VTAMemCopyFromHost(void *to, void *from, size_t n) { memcpy(to, from, n); }
void VTAMemCopyToHost(void *to, void *from, size_t n) { memcpy(to, from, n); }
void VTAFlushCache(void *p, unsigned address, int n) {}
void VTAInvalidateCache(void *p, unsigned address, int n) {}
int VTADeviceRun(void *device, unsigned address, unsigned count, unsigned wait) {
  if (!unlink("abort")) { puts("a check failed"); fflush(stdout); abort(); }
  return !unlink("hang");
}
"""


def test_a_driver_that_fails_is_an_error_and_the_next_run_starts_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "faulty.so"], input=FAULTY.encode(), check=True
    )
    module = cc.compile(layer((1, 4, 4, 16)), "vta -driver=faulty.so")
    inputs = samples.seeded_inputs(module.inputs)
    for fault, words in (("abort", "died with status -6. a check failed"), ("hang", "timed out")):
        (tmp_path / fault).touch()
        with pytest.raises(cc.DeviceError, match=f"region 1 on vta failed: .*{words}"):
            module.run(inputs)
        assert module.run(inputs)[0].shape == (1, 4, 4, 80) and not module.device.emulated
    for path, words in (("absent.so", "cannot open"), ("libm.so.6", "VTADeviceAlloc")):
        with pytest.raises(cc.DeviceError, match=f"{words}.*-driver must name a library"):
            cc.compile(layer((1, 4, 4, 16)), f"vta -driver={path}").run(inputs)


@slow
@pytest.mark.parametrize("seed", range(4))
def test_random_layers_of_real_sizes(vta, seed):
    rng, graph = np.random.default_rng(seed), cc.Graph()
    for n in range(6):
        size, strides, dilations = (
            tuple(map(int, rng.choice(x, 2))) for x in ([1, 3, 7, 11], [1, 2, 4], [1, 1, 3])
        )
        window = ops.Window(size, strides, tuple((taps // 2, taps // 3) for taps in size), dilations)
        channels, filters = map(int, rng.choice([1, 3, 20, 64, 300], 2))
        image = (int(rng.integers(1, 3)), *(span + int(rng.integers(30)) for span in window.spans), channels)
        x = graph.input(f"x{n}", image, str(rng.choice(["int8", "uint8"])))
        weights = rng.integers(0, 256, (*size, channels, filters)).astype(rng.choice(["int8", "uint8"]))
        graph.output(f"y{n}", ops.conv(x, weights, window=window, fill=5))
    module = check_against_definition(graph, {**vta.to_dict(), "min_ops_per_byte": 0})
    assert module.program.report.history.share == 1
