"""The portable schedule on machines of any shape, and what the verifier and interpreter make of tiles."""

from dataclasses import replace

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import conformance, interpreter, npu
from core_sdk.conformance import drawn
from core_sdk.conformance.case import Sample

CASES = {case.name: case for case in drawn.cases()}
MACHINE = cc.Machine(
    scratchpads={"sums": 1024, "operands": 1024},
    dma=cc.Dma(granule=4, max_stride=64),
    matrix_unit=cc.MatrixUnit(2, 4, 8, ("sums", "operands", "operands")),
)


def accelerator(machine, take=npu.take_product):
    class Plugin:
        @cc.hookimpl
        def targets(self):
            return [cc.TargetKind("toy", (), cc.AcceleratorOptions, lambda _: machine)]

        @cc.hookimpl
        def offloads(self):
            return [cc.Offload("toy", take)]

        @cc.hookimpl
        def strategies(self):
            drains = {npu.SUMS: npu.store_sums, npu.LAYER: npu.requantise}
            return [cc.Strategy(op.name, "toy", npu.tiled("tiled.toy", x)) for op, x in drains.items()]

        @cc.hookimpl
        def codegen(self, key):
            return npu.CommandCodegen(lambda commands: repr(commands).encode()) if key == "toy" else None

    return cc.Target.parse("toy -min-ops-per-byte=0", cc.Registry(Plugin()))


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 90))]
)
def test_a_random_layer_on_a_random_machine(seed):
    rng = np.random.default_rng(seed)
    types = rng.choice(["u8i8", "i8i8", "u8u8", "float32", "float16"])
    whole = types[2:] == "i8" and rng.random() < 0.5
    left, right = (
        (str(x) for x in (rng.choice(["int8", "uint8"]), "int8")) if "8" in types else [str(types)] * 2
    )
    rows, columns, depth = (int(rng.choice(x)) for x in ([1, 3, 8], [4, 12, 16], [4, 8, 32]))
    names = [("a", "b", "c"), ("a", "b", "b"), ("a", "a", "a")][rng.integers(3)]
    machine = cc.Machine(
        scratchpads=dict.fromkeys(names, 64 << 10 if "float" in types else 24 << 10),
        dma=cc.Dma(int(rng.integers(2, 4)), int(rng.choice([1, 4])), 4096, bool(rng.integers(2))),
        matrix_unit=cc.MatrixUnit(rows, columns, depth, names, (left,), (right,)),
    )
    kind = rng.choice(["conv", "conv", "matmul"])
    sample = Sample(CASES[f"drawn.{kind}{'-layer' * whole}-{types}.{rng.integers(12)}"], seed)
    lowering = cc.lower(sample.graph, accelerator(machine, npu.take_layer if whole else npu.take_product))
    assert "tiled.toy" in [x.candidate.name for x in lowering.selections]
    assert not sample.mismatch(interpreter.run(lowering, sample.inputs)[0], machine)


def test_a_layer_arrives_whole():
    """As ONNX spells a ReLU6 between a convolution and its quantisation, on an image of one pixel."""
    graph, found = cc.Graph(), []
    weights, scales = np.arange(-6, 6, dtype=np.int8).reshape(1, 1, 3, 4), np.float32([1, 2, 3, 4]) / 64
    sums = ops.conv(graph.input("x", (1, 1, 1, 3), "uint8"), weights, window=ops.Window.square(1), fill=7)
    offset = np.int32([10, 20, 30, 40] - 7 * weights.sum((0, 1, 2))).reshape(4, 1, 1)
    real = ops.cast(ops.transpose(sums, axes=(0, 3, 1, 2)) + offset, dtype="float32") * scales[:, None, None]
    steps = ops.rint(ops.minimum(ops.maximum(real, 0.0), 6.0) / 0.125) + 5.0
    graph.output("y", ops.cast(ops.minimum(ops.maximum(steps, 0.0), 255.0), dtype="uint8"))

    def take(offer):
        found.append(npu.Layer.whole(offer))
        return "it was only looking"

    cc.lower(graph, accelerator(MACHINE, take))
    (layer,) = found
    assert (layer.input_zero, layer.output_zero, layer.bounds, layer.shape) == (7, 5, (5, 53), (1, 4, 1, 1))
    assert layer.bias.tolist() == [10, 20, 30, 40] and layer.scale.tolist() == (scales * 8).tolist()


X, OUT = ir.Buffer("x", (8, 32), "int8", "input"), ir.Buffer("out", (2, 4), "int32", "global")


def product(k, scope="operands", corner=(0, 0), rows=4, clear=True, room=4, dtype="int8"):
    tile, sums = ir.Buffer("", (room, 8), dtype, scope), ir.Buffer("", (2, 4), "int32", "sums")
    tile, sums = k.allocate(tile), ir.View.of(k.allocate(sums))
    k.issue(ir.COPY, ir.View.of(tile, None, (rows, 8)), ir.View.of(X, corner, (rows, 8)))
    if clear:
        k.issue(ir.FILL, sums, value=0)
    k.issue(ir.MULTIPLY, sums, ir.View.of(tile, None, (2, 8)), ir.View.of(tile, None, (4, 8)))
    k.issue(ir.COPY, ir.View.of(OUT), sums)


def run(machine=MACHINE, **changes):
    k, x = ir.Builder(), np.arange(256).reshape(8, 32).astype(np.int8)
    product(k, **changes)
    ir.verify((kernels := k.finish())[0], machine)
    (found,) = interpreter.run_kernels(kernels, {X: x}, [OUT])
    np.testing.assert_array_equal(found, x[:2, :8].astype(int) @ x[:4, :8].T)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"scope": "operand"}, "no memory 'operand' to allocate. Did you mean 'operands'"),
        ({"scope": "global"}, "no memory 'global' to allocate"),
        ({"scope": "sums"}, r"int8\[2, 8\] tiles in operands"),
        ({"room": 200}, "needs 1664 bytes of operands, and the machine allows 1024"),
        ({"corner": (0, 2)}, "in 4 bytes"),
        ({"corner": (5, 0)}, "reaches elements 160 to 263 of x"),
        ({"dtype": "uint8"}, "one shape and type"),
        ({"machine": replace(MACHINE, dma=cc.Dma(axes=1))}, "at most 1 axes"),
        ({"machine": replace(MACHINE, dma=cc.Dma(max_stride=16))}, "strides of at most 16"),
        ({"machine": replace(MACHINE, matrix_unit=None)}, "no matrix unit"),
        ({"rows": 3}, r"reads operands\d\[3, 0\], which nothing has written"),
        ({"clear": False}, "which nothing has written"),
    ],
)
def test_a_mistake_with_tiles_is_caught(changes, words):
    run()
    with pytest.raises(cc.ScheduleError, match=words):
        run(**changes)


def test_a_buffer_of_an_unknown_scope_is_no_argument():
    k, stray = ir.Builder(), ir.Buffer("stray", (4,), "float32", "scratchpad")
    k.store(stray, 0, 1.0)
    with pytest.raises(cc.ScheduleError, match="stray is used outside the block that allocates it"):
        ir.verify(k.finish()[0], cc.Machine())


def test_the_suite_blames_a_wrong_offload_and_an_accelerator_that_takes_nothing(monkeypatch):
    roomy = replace(MACHINE, scratchpads=dict.fromkeys(MACHINE.scratchpads, 1 << 16), dma=cc.Dma())
    wrong = accelerator(roomy, lambda offer: npu.take_product(offer) + 1)
    failures = conformance.run(wrong, only=["matmul.primes-i8i8"], device=False).failures
    assert failures and all("suspect what take() gives" in x.problem for x in failures)
    monkeypatch.setattr(conformance.suite, "CASES", conformance.CASES[:1])
    monkeypatch.setattr(drawn, "_DRAWS", 1)
    (failure,) = conformance.run(accelerator(roomy, lambda _: "never"), device=False).failures
    assert "no case reached" in failure.problem
