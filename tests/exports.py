"""What the tests of exported models share."""

import importlib.util
import re
import subprocess
from functools import cache

import numpy as np
import onnx
import pytest
from frontend.models import assert_close, model_of, onnx_runtime, real
from onnxruntime import quantization
from support import random_inputs, relative_error

import core_compiler as cc
from core_compiler import ops

STRICT = "cc -std=c99 -Wall -Wextra -Werror -pedantic"
AWKWARD = 'a "name" */ \\ %s\n??/ é ${name}'


def lookup(seed=0):
    """A model with weights, two inputs, two outputs and a check."""
    graph, rng = cc.Graph(), np.random.default_rng(seed)
    x, index = graph.input(AWKWARD, (64, 96)), graph.input("index", (), "int32")
    graph.require(ops.less(index, 64), f"no such row in {AWKWARD}")
    y = ops.relu(x @ rng.standard_normal((96, 80), np.float32))
    graph.output("y", y)
    graph.output("row", ops.gather(y, index, axis=0))
    return graph


def run_example(command, folder, name, inputs, outputs):
    """Gives the finished process, and the bytes of each output."""
    paths = [folder / f"{n}.bin" for n in range(len(inputs) + outputs)]
    for path, array in zip(paths, inputs, strict=False):
        array.tofile(path)
    done = subprocess.run([*command, folder / f"{name}.weights", *paths], capture_output=True, text=True)
    return done, [np.fromfile(path, np.float32) for path in paths[len(inputs) :] if path.exists()]


def symbols(path):
    """The global names that an ELF file defines, and those that it needs."""
    table = subprocess.check_output(["readelf", "-sW", path], text=True)
    found = re.findall(r"(?:GLOBAL|WEAK) +\w+ +(\w+) (\S+)", table)
    return {n for at, n in found if at != "UND"}, {n for at, n in found if at == "UND"}


def check_example(command, folder, name="model"):
    """Runs the example of an export of `lookup`."""
    graph = lookup()
    inputs = random_inputs(graph) | {"index": np.int32(7)}
    done, outputs = run_example(command, folder, name, list(inputs.values()), 2)
    assert done.returncode == 0, done.stderr
    for found, expected in zip(outputs, graph.evaluate(inputs, wide=True), strict=True):
        assert relative_error(found, expected.ravel()) < 1e-5
    return done


LIMITS = {"batch": 4, "length": 40}


@cache
def sized():
    """A model with two free sizes, one that follows from them, and one that depends on the data."""
    text = "a = MatMul(x, w) y = Slice(a, zero, far, one, two) b = Relu(y) z = NonZero(b)"
    numbers = {"zero": [0], "one": [1], "two": [2], "far": [2**40]}
    inputs, free = {"x": real(1, 1, 8)}, {"x": ("batch", "length", 8)}
    return model_of(text, inputs, outputs="y z", free=free, w=real(8, 8), **numbers)


def sized_inputs(batch, length):
    return {"x": real(batch, length, 8)}


def check_sized_example(command, folder, name="model"):
    inputs, paths = sized_inputs(2, 5), [folder / x for x in ("x.bin", "y.bin", "z.bin")]
    inputs["x"].tofile(paths[0])
    done = subprocess.run(
        [*command, folder / f"{name}.weights", "2", "5", *paths], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    expected = onnx_runtime(sized())(inputs)
    assert_close(
        [np.fromfile(p, y.dtype).reshape(y.shape) for p, y in zip(paths[1:], expected, strict=True)], expected
    )
    return done


def check_sized_wrapper(model):
    for shape in ((4, 40), (1, 1), (3, 7), (2, 0)):
        assert_close(model.run(inputs := sized_inputs(*shape)), onnx_runtime(sized())(inputs))
    with pytest.raises(ValueError, match="'length' is past its limit of 40"):
        model.run(sized_inputs(1, 41))
    with pytest.raises(ValueError, match=r"must have shape \(1, 2, 8\)"):
        model.run({"x": real(1, 2, 9)})


def program(folder, compiler, *names, flags=()):
    """Links some of a folder's files, by default those of the example."""
    parts = {name: (folder / name).read_bytes() for name in names or ("main.c", "model.h", "model.o")}
    (folder / "program").write_bytes(compiler.build(parts, *flags))
    (folder / "program").chmod(0o755)
    return folder / "program"


def wrapper(path):
    """An export's Python module."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def quantized(model, folder, activations="QUInt8"):
    """A model of one image, quantised by ONNX Runtime."""
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]

    class Calibration(quantization.CalibrationDataReader):
        batches = ({"x": np.random.default_rng(n).standard_normal(shape, np.float32)} for n in range(1, 4))

        def get_next(self):
            return next(self.batches, None)

    paths, kind = (folder / "float.onnx", folder / "int8.onnx"), quantization.QuantType[activations]
    onnx.save(model, paths[0])
    quantization.quantize_static(*paths, Calibration(), activation_type=kind, per_channel=True)
    return onnx.load(paths[1])
