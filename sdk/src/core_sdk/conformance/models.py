"""Small whole models, and the blocks that they are made of."""

import core_compiler as cc
from core_compiler import ops

from .case import Draw


def layer(d: Draw, x: cc.Value, filters: int, size: int, stride: int = 1, groups: int = 1) -> cc.Value:
    weights = d.weights((size, size, x.shape[-1] // groups, filters))
    window = ops.Window.square(size, stride, size // 2)
    return ops.conv(x, weights, window=window, groups=groups) + d.constant((filters,))


def relu6(x: cc.Value) -> cc.Value:
    return ops.minimum(ops.maximum(x, 0.0), 6.0)


def inverted_residual(d: Draw, x: cc.Value, filters: int, stride: int) -> cc.Value:
    wide = x.shape[-1] * 6
    y = relu6(layer(d, relu6(layer(d, x, wide, 1)), wide, 3, stride, groups=wide))
    y = layer(d, y, filters, 1)
    return x + y if x.shape == y.shape else y


def convnet(d: Draw) -> cc.Value:
    """From a channels-first image to [1, 10] probabilities."""
    x = ops.transpose(d.input((1, 3, 20, 20)), axes=(0, 2, 3, 1))
    x = ops.pool(ops.relu(layer(d, x, 8, 3, 2)), window=ops.Window.square(3, 2, 1), kind="max")
    x = ops.reduce(inverted_residual(d, x, 8, 1), kind="sum", axes=(1, 2)) / 25.0
    return ops.softmax(ops.reshape(x, shape=(1, 8)) @ d.weights((8, 10)), axis=1)


def transformer(d: Draw) -> cc.Value:
    """One encoder block over 7 tokens, flattened to [1, 112]."""
    x = ops.gather(d.constant((20, 16)), d.input((7,), "int32", (0, 19)), axis=0)

    def dense(y: cc.Value, width: int) -> cc.Value:
        return y @ d.weights((y.shape[-1], width)) + d.constant((width,))

    def heads(y: cc.Value) -> cc.Value:
        return ops.transpose(ops.reshape(y, shape=(7, 2, 8)), axes=(1, 0, 2))

    mixed = ops.attention(*(heads(dense(x, 16)) for _ in "qkv"), scale=8**-0.5)
    x = x + dense(ops.reshape(ops.transpose(mixed, axes=(1, 0, 2)), shape=(7, 16)), 16)
    x = ops.normalize(x, axes=(1,), epsilon=1e-5) * d.constant((16,)) + d.constant((16,))
    return ops.reshape(x + dense(ops.gelu(dense(x, 32)), 16), shape=(1, 112))
