"""Models of one node, in any domain."""

import numpy as np
from frontend.models import assert_close, model_of, onnx_runtime, real
from onnx import helper
from support import random_array

import core_compiler as cc

rng = np.random.default_rng(0)
f32, i32, u8 = np.float32, np.int32, np.uint8


class Constant:
    def __init__(self, array):
        self.array = np.asarray(array)


def single(op, *inputs, outputs="y", domain="com.microsoft", opset=21, free=None, **attrs):
    """A model of one node, and its inputs. An output "_" is left out."""
    names = [f"x{n}" if x is not None else "" for n, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Constant)}
    constants = {name: x.array for name, x in given.items() if isinstance(x, Constant)}
    model = model_of("", feed, outputs.replace("_", ""), opset, free, **constants)
    results = [name.strip("_") for name in outputs.split()]
    model.graph.node.append(helper.make_node(op, names, results, domain=domain, **attrs))
    return model, feed


def agree(*arguments, tolerance=1e-4, steps=1, target="llvm", **options):
    model, feed = single(*arguments, **options)
    module = cc.compile(model, target)
    for result, expected in zip(module.run(feed), onnx_runtime(model)(feed), strict=True):
        if expected.dtype.itemsize == 1:
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert np.abs(result.astype(int) - expected).max() <= steps
        else:
            assert_close([result], [expected], tolerance)
    return module


def weights(*shape, seed=1):
    return Constant(real(*shape, seed=seed) / 4)


def codes(*shape, dtype="uint8"):
    return random_array(rng, shape, dtype)
