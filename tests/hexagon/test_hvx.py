"""HVX code and fixed-point arithmetic, on seeded random layers."""

import re

import numpy as np
import pytest
from support import random_array, random_inputs

import core_compiler as cc
from core_compiler import DType, ir, ops
from core_sdk import conformance
from core_sdk.conformance import Case

BYTES = ["uint8", "int8"]


def real(x):
    return ops.cast(x, dtype=DType.FLOAT32)


def quantize(steps, dtype, zero=3.0):
    low, high = map(float, DType(dtype).limits)
    return ops.cast(ops.minimum(ops.maximum(ops.rint(steps) + zero, low), high), dtype=dtype)


def fixed_point(graph, inputs):
    """The outputs after the target's passes, which must have left no rounding of floats."""
    lowered = cc.optimize(graph, cc.Target.parse("hexagon"))
    assert not any(value.op is ops.rint for value in lowered.values())
    return lowered.evaluate(inputs)


@pytest.mark.parametrize("dtype", BYTES)
def test_requantisation_is_within_one_step_at_any_scale(dtype):
    rng, graph = np.random.default_rng(0), cc.Graph()
    x, y = graph.input("x", (4000, 8), "int32"), graph.input("y", (4000, 8))
    a, b = (graph.input(name, (4000, 8), dtype) for name in "ab")
    for exponent in range(-34, 6):
        scales = np.float32(rng.uniform(-1, 1, 8) * 2.0**exponent)
        scale = float(abs(scales[0]))
        graph.output(f"product {exponent}", quantize(real(x) * scales, dtype))
        graph.output(f"input {exponent}", quantize(y / scale, dtype))
        graph.output(f"sum {exponent}", quantize(ops.relu(real(a) * 0.7 + real(b)) * scale, dtype))
    inputs = random_inputs(graph)
    inputs["x"] = rng.integers(-(2**31), 2**31, x.shape, np.int32) >> rng.integers(0, 31, x.shape, np.int32)
    inputs["x"][:2] = [[-(2**31)], [2**31 - 1]]
    inputs["y"] *= np.float32(2.0 ** rng.integers(-40, 20, y.shape))
    inputs["y"][0] = [np.inf, -np.inf, 0, -0.0, 1e-45, -1e-45, 3e38, -3e38]
    gaps = np.abs(np.array(fixed_point(graph, inputs), int) - graph.evaluate(inputs))
    assert gaps.max() <= 1 and gaps.mean() < 1e-4


@pytest.mark.parametrize("scale", [0.5, 0.375, 2.0**-9, 5 * 2.0**-12, 1.5])
def test_exact_ties_go_to_the_even_step(scale):
    graph = cc.Graph()
    x, a = graph.input("x", (8192,), "int32"), graph.input("a", (8192,), "int8")
    graph.output("product", quantize(real(x) * scale, "int8"))
    graph.output("sum", quantize((real(a) * 0.5 + real(a)) * scale, "int8"))
    inputs = random_inputs(graph) | {"x": np.arange(-4096, 4096, dtype=np.int32)}
    np.testing.assert_array_equal(fixed_point(graph, inputs), graph.evaluate(inputs))


def random_layer(d):
    """A quantised layer of awkward sizes. Its scale is a power of two, so its result is exact."""
    rng = d.rng
    dtype, weights = rng.choice(BYTES, 2).tolist()
    size, stride, height = (int(rng.integers(1, n)) for n in (4, 3, 4))
    width, channels, filters = (int(rng.integers(1, n)) for n in (40, 70, 70))
    kind = rng.choice(["dense", "image", "depthwise", "max", "sum", "matmul", "add"])
    window, fill = ops.Window.square(size, stride, size // 2), int(rng.integers(0, 128))
    x = d.input((1, height, width, channels), dtype)
    if kind == "image":
        x = ops.transpose(d.input((2, channels % 3 + 1, height, width), dtype), axes=(0, 2, 3, 1))
    if kind in ("dense", "image"):
        w = d.constant((size, size, x.shape[-1], filters), weights)
        y = ops.conv(x, w, window=window, fill=fill)
    elif kind == "depthwise":
        w = d.constant((size, size, 1, channels), weights)
        y = ops.conv(x, w, window=window, groups=channels, fill=fill)
    elif kind == "matmul":
        y = x @ (d.constant if size > 1 else d.input)((channels, filters), weights)
    elif kind == "add":
        return quantize(real(x) * 0.75 + real(d.input(x.shape, dtype)) * 0.5, dtype)
    else:
        return ops.pool(x, window=window, kind=str(kind))
    y = quantize(real(y + d.constant(y.shape[-1:], "int32", (-999, 999))) * 2.0**-9, dtype)
    return [y, ops.transpose(y, axes=(0, 3, 1, 2)), ops.exp(real(y) * 0.01)][rng.integers(3)]


def random_formula(d):
    """Integer arithmetic, with the changes of width and the comparisons on which LLVM stumbles."""
    rng, size = d.rng, int(d.rng.integers(5, 100))
    arithmetic = [ops.add, ops.sub, ops.mul, ops.minimum, ops.maximum, ops.bit_xor, ops.shift_right]
    y = d.input((3, size), str(rng.choice([*BYTES, "int32"])))
    for _ in range(3):
        y = ops.cast(y, dtype=str(rng.choice([*BYTES, "int32", "int32"])))
        x = d.input([(3, size), (size,), (3, 1)][rng.integers(3)], y.dtype, (-9, 200))
        if rng.integers(4):
            y = arithmetic[rng.integers(len(arithmetic))](y, x)
        else:
            y = ops.where(ops.bit_or(ops.less(y, x), ops.equal(x, 7)), x, y)
    return ops.reduce(y, kind="max", axes=(1,)) if rng.integers(4) == 0 else y


COUNTS = [25, pytest.param(300, marks=pytest.mark.slow)]
SHIFTED_PRODUCT, NARROW_POOLS = 158, (4, 43, 135)
"""Draws that LLVM miscompiles, unless the plugin steers around it."""


@pytest.mark.parametrize("count", COUNTS)
def test_random_formulas_are_exact(count):
    cases = [Case(f"formula.{n}", random_formula) for n in {*range(count), SHIFTED_PRODUCT}]
    outcome = conformance.check("hexagon", only=["formula.*"], extra=cases)
    assert outcome.schedules["vectors.hexagon"] > count / 3


@pytest.mark.parametrize("count", COUNTS)
def test_random_layers_are_exact_and_stay_inside_their_buffers(count):
    cases = [Case(f"layer.{n}", random_layer) for n in range(count)]
    outcome = conformance.check("hexagon", only=["layer.*"], extra=cases)
    wanted = {"conv.hexagon", "conv.hexagon.depthwise", "matmul.hexagon", "pad.hexagon.pixels"}
    assert wanted <= set(outcome.schedules)


def test_short_vectors_are_exact_on_the_scalar_core(monkeypatch):
    monkeypatch.setattr("core_sdk.cpu.vectors.lanes_to_reduce", lambda machine, dtype: 4)
    cases = [Case(f"layer.{n}", random_layer) for n in NARROW_POOLS]
    conformance.check("hexagon", only=["layer.*"], extra=cases)


@pytest.mark.parametrize(("start", "alignment"), [(128, 128), (64, 64), (4, 4), (1, 1)])
def test_only_proved_alignment_is_declared(start, alignment):
    """The hardware would drop the low bits of the address, or fault; qemu does not always."""
    graph = cc.Graph()
    x = graph.input("x", (512,), "int32")
    part = ops.strided_slice(x, starts=(start,), shape=(256,), steps=(1,))
    graph.output("y", part + 1)
    lowering = cc.lower(graph, "hexagon")
    (load,) = (x for x in lowering.kernels[0].exprs if isinstance(x, ir.Load))
    assert ir.alignment(load.buffer, load.index) == min(alignment * 4, 128)
    source = lowering.target.registry.codegen(lowering.target).source(*lowering.kernels, lowering.target)
    assert re.findall(r"call .* @hvx\.(load\S*)\(", source) == ["load.128" if start % 32 == 0 else "load"]
    array = random_array(np.random.default_rng(0), (512,), "int32")
    (found,) = cc.compile(graph, "hexagon").run({"x": array})
    np.testing.assert_array_equal(found, array[start : start + 256] + 1)


def test_a_schedule_that_hvx_cannot_run_is_rejected_before_llvm_sees_it():
    def reverse(k, w):
        w.store(k, ir.lane(32), w.inputs[0][31 - ir.lane(32)])

    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("copy", "hexagon", cc.Schedule("copy.mine", reverse))]

    graph = cc.Graph()
    graph.output("y", graph.input("x", (32,), "int32"))
    report = cc.compile(graph, "hexagon", registry=cc.Registry(Plugin())).explain()
    assert "rejected by the toolchain: its vectors would not lie whole in memory" in report
