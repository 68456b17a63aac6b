"""Small ONNX models written as text, and the runtimes that say what they should give."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import core_compiler as cc

onnxruntime.set_default_logger_severity(4)

TARGETS = ["llvm", "opencl"]


def model_of(text, inputs, outputs="y", opset=21, free=None, functions="", **constants):
    """A model of the nodes in `text`, typed by the arrays `inputs`. `free` replaces some shapes."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g () => () {{ {text} }} {functions}")
    for name, x in inputs.items():
        code, shape = helper.np_dtype_to_tensor_dtype(x.dtype), (free or {}).get(name, x.shape)
        model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split()))
    for name, x in constants.items():
        array = np.asarray(x)
        plain = array.dtype == np.float64 and not isinstance(x, np.ndarray | np.generic)
        model.graph.initializer.append(numpy_helper.from_array(array.astype("f") if plain else array, name))
    return model


def onnx_runtime(model, optimize=False):
    """A function from inputs to ONNX Runtime's outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return lambda inputs: session.run(None, inputs)


def assert_close(results, expected, tolerance=1e-4):
    """Within `tolerance` of each output's greatest finite element, or exactly for integers."""
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, list):
            assert_close(result, wanted, tolerance)
            continue
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, 0, tolerance * float(scale) + 1e-30)


def check(text, inputs, *arguments, target="llvm", tolerance=1e-4, **options):
    """Compares a model with ONNX Runtime on `inputs`, or on each of a list, and gives the module."""
    feeds = inputs if isinstance(inputs, list) else [inputs]
    model = model_of(text, feeds[0], *arguments, **options)
    module, oracle = cc.compile(model, target), onnx_runtime(model)
    for feed in feeds:
        assert_close(module.run(feed), oracle(feed), tolerance)
    return module


def real(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def fused_ops(module):
    return [op for group in module.program.report.groups for op in group.ops]
