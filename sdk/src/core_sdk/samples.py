"""Seeded ONNX models and inputs, for the demo and for tests. Nothing is downloaded.

Each model has one input, "x", and one output, "y".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import core_compiler as cc
from core_compiler import Array, Shape

if TYPE_CHECKING:
    import onnx


def seeded_inputs(specs: Sequence[cc.TensorSpec], seed: int = 0) -> dict[str, Array]:
    """Normal floats, any bytes, and 0 or 1 for wider integers, which are often indices or masks.

    A free size is at its limit.
    """
    rng = np.random.default_rng(seed)

    def draw(shape: Shape, dtype: cc.DType) -> Array:
        if dtype.is_float:
            return np.asarray(rng.standard_normal(shape, np.float32), dtype.numpy)
        low, high = dtype.limits if dtype.size == 1 else (0, 1)
        return np.asarray(rng.integers(low, high, shape, dtype.numpy, endpoint=True))

    if free := [spec.name for spec in specs if -1 in spec.shape and not spec.sizes]:
        raise cc.InputError(
            f"the sizes of {', '.join(map(repr, free[:3]))} are free, so no data can be made up; "
            "fix them with --shape, bound them with --limit, or give arrays with --input"
        )
    return {spec.name: draw(cc.bounds(spec.sizes or spec.shape), spec.dtype) for spec in specs}


class _Net:
    """Writes nodes as a framework's exporter would: channels first, batch norms left in."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[tuple[str, tuple[str, ...], str, dict[str, Any]]] = []
        self.constants: dict[str, Array] = {}

    def node(self, op: str, *inputs: str, **attrs: Any) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append((op, inputs, name, attrs))
        return name

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def uniform(self, shape: Shape, low: float, high: float) -> str:
        return self.constant(self.rng.random(shape, np.float32) * (high - low) + low)

    def weights(self, shape: Shape, fan_in: int, gain: float = 1) -> str:
        bound = math.sqrt(3 * gain / fan_in)
        return self.uniform(shape, -bound, bound)

    def conv(self, x: str, channels: int, filters: int, size: int, stride: int = 1, groups: int = 1) -> str:
        shape = (filters, channels // groups, size, size)
        weights = self.weights(shape, math.prod(shape[1:]), gain=1.5)
        y = self.node("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        ranges = ((0.8, 1.2), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2))
        return self.node("BatchNormalization", y, *(self.uniform((filters,), *r) for r in ranges))

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, self.constant(0), self.constant(6))

    def dense(self, x: str, width: int, outputs: int) -> str:
        y = self.node("MatMul", x, self.weights((width, outputs), width))
        return self.node("Add", y, self.uniform((outputs,), -0.1, 0.1))

    def classify(self, x: str, channels: int, classes: int) -> str:
        return self.dense(self.node("Flatten", self.node("GlobalAveragePool", x)), channels, classes)

    def finish(self, title: str, shape: Shape, result: str, result_shape: Shape) -> onnx.ModelProto:
        from onnx import TensorProto, helper, numpy_helper

        nodes = [
            helper.make_node(op, inputs, ["y" if name == result else name], name, **attrs)
            for op, inputs, name, attrs in self.nodes
        ]
        graph = helper.make_graph(
            nodes,
            title,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, result_shape)],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


_MOBILENET = (  # expansion, filters, repeats, stride
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(size: int = 224, *, width: float = 1.0, classes: int = 1000) -> onnx.ModelProto:
    net = _Net()

    def scaled(filters: int) -> int:
        return max(round(filters * width / 8) * 8, 8)

    channels = scaled(32)
    x = net.relu6(net.conv("x", 3, channels, 3, 2))
    for expansion, filters, repeats, stride in _MOBILENET:
        for repeat in range(repeats):
            wide = channels * expansion
            y = net.relu6(net.conv(x, channels, wide, 1)) if expansion > 1 else x
            y = net.relu6(net.conv(y, wide, wide, 3, 1 if repeat else stride, groups=wide))
            channels = scaled(filters)
            y = net.conv(y, wide, channels, 1)
            x = net.node("Add", x, y) if repeat else y
    x = net.classify(net.relu6(net.conv(x, channels, scaled(1280), 1)), scaled(1280), classes)
    return net.finish("MobileNetV2", (1, 3, size, size), x, (1, classes))


def resnet18(size: int = 224, *, width: int = 64, classes: int = 1000) -> onnx.ModelProto:
    net, channels = _Net(), width
    x = net.node("Relu", net.conv("x", 3, width, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for filters in (width << stage for stage in range(4) for _ in range(2)):
        stride = filters // channels
        y = net.node("Relu", net.conv(x, channels, filters, 3, stride))
        shortcut = net.conv(x, channels, filters, 1, stride) if stride > 1 else x
        x = net.node("Relu", net.node("Add", net.conv(y, filters, filters, 3), shortcut))
        channels = filters
    x = net.classify(x, channels, classes)
    return net.finish("ResNet-18", (1, 3, size, size), x, (1, classes))


def encoder(tokens: int = 128, *, width: int = 384, heads: int = 12, layers: int = 2) -> onnx.ModelProto:
    """The layers of a BERT, from embeddings to embeddings."""
    net, x = _Net(), "x"

    def split(y: str, order: list[int]) -> str:
        shape = net.constant([1, tokens, heads, width // heads], np.int64)
        return net.node("Transpose", net.node("Reshape", net.dense(y, width, width), shape), perm=order)

    def add_and_normalise(y: str, z: str) -> str:
        scale, bias = net.uniform((width,), 0.8, 1.2), net.uniform((width,), -0.1, 0.1)
        return net.node("LayerNormalization", net.node("Add", y, z), scale, bias)

    for _ in range(layers):
        scores = net.node("MatMul", split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]))
        shares = net.node("Softmax", net.node("Div", scores, net.constant((width // heads) ** 0.5)))
        y = net.node("Transpose", net.node("MatMul", shares, split(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        y = net.node("Reshape", y, net.constant([1, tokens, width], np.int64))
        x = add_and_normalise(x, net.dense(y, width, width))
        y = net.node("Gelu", net.dense(x, width, 4 * width))
        x = add_and_normalise(x, net.dense(y, 4 * width, width))
    return net.finish("encoder", (1, tokens, width), x, (1, tokens, width))
