"""A quantised MobileNet from a .tflite file reaches each accelerator, under its emulator."""

import numpy as np
import pytest
from frontend.litert import litert, mobilenet

import core_compiler as cc
from core_sdk import tools

dtypes = pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.slow)])


def layers_on(target, dtype, widths=(16, 16, 32)):
    """Checks it against LiteRT, and gives the groups that hold a product."""
    content, feed = mobilenet(dtype, 16, widths, 16)
    module = cc.compile(content, target)
    (result,), (expected,) = module.run(feed), litert(content, feed)
    assert np.abs(result.astype(int) - expected).max() <= 2
    return module.program.report


def products(report):
    return [group for group in report.groups if any("conv" in op or "matmul" in op for op in group.ops)]


@dtypes
@pytest.mark.slow
def test_hvx(dtype):
    tools.provide("hexagon")
    report = layers_on("hexagon", dtype)
    assert len(products(report)) >= 8 and all(".hexagon" in x.implementation for x in products(report))
    assert not any("rint" in group.ops for group in report.groups)


@dtypes
@pytest.mark.slow
@pytest.mark.usefixtures("acl")
def test_arm_compute_library(dtype):
    assert sum(".acl" in group.implementation for group in layers_on("acl", dtype).groups) >= 8


@dtypes
def test_vta(dtype):
    report = layers_on({"kind": "vta", "host": "llvm -num-cores=1", "min_ops_per_byte": 0}, dtype)
    assert report.history.share > 0.6  # the depthwise layers stay on the host
