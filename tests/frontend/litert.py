"""Writes small TFLite files with LiteRT's own schema classes, and runs them with LiteRT."""

from dataclasses import dataclass
from itertools import pairwise

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass(eq=False)
class Tensor:
    number: int
    dtype: np.dtype


class Writer:
    """A model. Operands are tensors, arrays (which become constants) or None."""

    def __init__(self, model=None):
        self.model = model or schema.ModelT(version=3, operatorCodes=[], subgraphs=[], signatureDefs=[])
        self.model.buffers = self.model.buffers or [schema.BufferT()]
        self.number, self.feed = len(self.model.subgraphs), {}
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, dtype="float32", shape=(), grid=None, data=None, **fields):
        """A `grid` is a scale and a zero point, or lists of them and their axis."""
        tensors, dtype = self.graph.tensors, np.dtype(dtype)
        fields.setdefault("type", getattr(schema.TensorType, dtype.name.upper()))
        x = schema.TensorT(shape=list(shape), name=f"t{len(tensors)}", **fields)
        if grid:
            scale, zero = (np.ravel(part).tolist() for part in np.broadcast_arrays(*grid[:2]))
            x.quantization = schema.QuantizationParametersT(scale=scale, zeroPoint=zero)
            x.quantization.quantizedDimension = grid[2] if grid[2:] else 0
        if data is not None:
            x.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        tensors.append(x)
        return Tensor(len(tensors) - 1, dtype)

    def constant(self, data, grid=None):
        array = np.asarray(data)
        if not isinstance(data, np.ndarray | np.generic):
            array = array.astype("float32" if array.dtype.kind == "f" else "int32")
        return self.tensor(array.dtype, array.shape, grid, array)

    def input(self, data, grid=None, **fields):
        x = self.tensor(data.dtype, data.shape, grid, **fields)
        self.graph.inputs.append(x.number)
        self.feed[f"t{x.number}"] = data
        return x

    def op(self, kind, *operands, options=None, to=None, custom=None, **fields):
        """`options` names the table that has the `fields`. `to` lists the results, or is the only one."""
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        code.customCode = kind if number == schema.BuiltinOperator.CUSTOM else None
        to = to or self.tensor(operands[0].dtype)
        operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes))
        operator.inputs = [x.number if x else -1 for x in operands]
        operator.outputs = [x.number for x in (to if isinstance(to, list) else [to])]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        operator.customOptions = custom and list(custom)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return to

    def finish(self, *outputs):
        """The file, with these as this subgraph's outputs."""
        self.graph.outputs = [x.number for x in outputs]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def litert(content, feed, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType[kernels])
    places = [x["index"] for x in interpreter.get_input_details()]
    for place, x in zip(places, feed.values(), strict=True):
        interpreter.resize_tensor_input(place, x.shape)
    interpreter.allocate_tensors()
    for place, x in zip(places, feed.values(), strict=True):
        interpreter.set_tensor(place, x)
    interpreter.invoke()
    return [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]


def mobilenet(dtype, side=32, widths=(8, 16, 16, 24), classes=10):
    """Inverted residual blocks, as converters write them: int8 by channel, and uint8 by tensor."""
    w, rng, floats = Writer(), np.random.default_rng(0), dtype == "float32"
    offset = 128 * (dtype == "uint8")
    relu6, linear = (None, None) if floats else ((6 / 255, offset - 128), (0.04, offset + 3))

    def layer(kind, x, steps, shape, grid, **fields):
        axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
        count, weights = shape[axis], rng.integers(-127, 128, shape)
        scale = rng.uniform(0.8, 1.2, 1 if offset else count) / 70 / (weights.size / count) ** 0.5
        if floats:
            weights, bias = (
                w.constant(np.float32(weights * scale.mean())),
                np.float32(rng.normal(0, 0.2, count)),
            )
        else:
            weights = w.constant((weights + offset).astype(dtype), (scale, offset and 131, axis))
            bias = w.constant(np.int32(rng.normal(0, 0.2, count) / scale / steps[0]), (scale * steps[0], 0))
        table = kind.title().replace("_", "")
        fields |= {"fusedActivationFunction": 3 * (grid == "relu6")}
        result = w.tensor(dtype, grid=relu6 if grid == "relu6" else linear)
        return w.op(kind, x, weights, bias, options=table, to=result, **fields)

    def conv(x, steps, shape, grid, stride=1, kind="CONV_2D"):
        return layer(kind, x, steps, shape, grid, strideH=stride, strideW=stride)

    image = rng.normal(0, 1, (1, side, side, 3))
    x = w.input(np.float32(image) if floats else (image * 25 + offset).astype(int).astype(dtype), linear)
    y = conv(x, linear, (widths[0], 3, 3, 3), "linear", 2)
    for before, after in pairwise(widths):
        inner = conv(y, linear, (before * 6, 1, 1, before), "relu6")
        inner = conv(inner, relu6, (1, 3, 3, before * 6), "relu6", 1 + (before != after), "DEPTHWISE_CONV_2D")
        z = conv(inner, relu6, (after, 1, 1, before * 6), "linear")
        y = w.op("ADD", y, z, options="Add", to=w.tensor(dtype, grid=linear)) if before == after else z
    y = w.op("MEAN", y, [1, 2], options="Reducer", to=w.tensor(dtype, grid=linear))
    return w.finish(layer("FULLY_CONNECTED", y, linear, (classes, widths[-1]), "linear")), w.feed
