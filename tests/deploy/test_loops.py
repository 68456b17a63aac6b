"""Loops that stay within a program, in exports and on remote devices."""

import numpy as np
import pytest
from exports import wrapper
from frontend.models import assert_close, model_of, onnx_runtime, real

import core_compiler as cc
from core_sdk import tools
from core_sdk.export import export

TEXT = """rows = LSTM<hidden_size=8>(x, w, r)
    y = Loop(m, yes, start) <body = b (int64 i, bool go, float[4,8] v) => (bool again, float[4,8] next) {
        again = Identity(go) product = MatMul(v, table) next = Tanh(product) }>"""
FEEDS = [{"x": real(n, 1, 4), "start": real(4, 8), "m": np.array(m)} for n, m in ((5, 3), (1, 0), (30, 6))]
WEIGHTS = {"w": real(1, 32, 4), "r": real(1, 32, 8) / 2, "table": real(8, 8) / 2, "yes": True}
MODEL, LIMITS = model_of(TEXT, FEEDS[0], "rows y", free={"x": ("steps", 1, 4)}, **WEIGHTS), {"steps": 30}


def check(module):
    for feed in FEEDS:
        assert_close(module.run(feed), onnx_runtime(MODEL)(feed))


def test_an_export_runs_them(tmp_path):
    export(MODEL, "llvm", tmp_path, limits=LIMITS, compiler="cc")
    check(wrapper(tmp_path / "model.py").Model())


@pytest.mark.parametrize(
    "target",
    [
        "llvm -mtriple=aarch64-linux-gnu",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("hexagon", "acl")),
    ],
)
def test_a_remote_device_runs_them(target):
    tools.provide(target)
    check(module := cc.compile(MODEL, target, limits=LIMITS))
    only, *others = module.modules.values()
    assert only.program.plan.loops and (target == "acl" or not others)  # the library needs fixed sizes
    with pytest.raises(cc.TargetError, match="cannot be timed one by one"):
        only.executable.profile([], 1)
