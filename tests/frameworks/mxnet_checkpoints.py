"""Run by a Python that has MXNet 1.9.1: writes checkpoints to a folder, with inputs and outputs."""

import sys
from itertools import product

import mxnet as mx
import numpy as np
from mxnet import sym
from mxnet.gluon.model_zoo import vision

rng = np.random.default_rng(0)


def ssd300(classes=21):
    """As MXNet's own example builds it, on the reduced VGG-16."""

    def convs(x, *widths, size=3, pad=1, stride=1, dilate=1):
        for filters in widths:
            window = dict(kernel=(size,) * 2, pad=(pad,) * 2, stride=(stride,) * 2, dilate=(dilate,) * 2)
            x = sym.Activation(sym.Convolution(x, num_filter=filters, **window), act_type="relu")
        return x

    def halved(x):
        return sym.Pooling(x, pool_type="max", kernel=(2, 2), stride=(2, 2), pooling_convention="full")

    def head(x, filters):
        y = sym.Convolution(x, num_filter=filters, kernel=(3, 3), pad=(1, 1))
        return sym.Flatten(sym.transpose(y, axes=(0, 2, 3, 1)))

    x = sym.Variable("data")
    for widths in ((64, 64), (128, 128), (256, 256, 256)):
        x = halved(convs(x, *widths))
    x = convs(x, 512, 512, 512)
    scale = sym.Variable("scale_gamma", shape=(1, 512, 1, 1))
    maps = [sym.broadcast_mul(scale * 20, sym.L2Normalization(x, mode="channel"))]
    x = sym.Pooling(convs(halved(x), 512, 512, 512), pool_type="max", kernel=(3, 3), pad=(1, 1))
    maps.append(convs(convs(x, 1024, pad=6, dilate=6), 1024, size=1, pad=0))
    for filters, stride, pad in ((512, 2, 1), (256, 2, 1), (256, 1, 0), (256, 1, 0)):
        maps.append(convs(convs(maps[-1], filters // 2, size=1, pad=0), filters, stride=stride, pad=pad))
    sizes = [(0.1, 0.141), (0.2, 0.272), (0.37, 0.447), (0.54, 0.619), (0.71, 0.79), (0.88, 0.961)]
    shifts, odds, anchors = [], [], []
    for x, size, count, step in zip(maps, sizes, (4, 6, 6, 6, 4, 4), (8, 16, 32, 64, 100, 300), strict=True):
        shifts.append(head(x, count * 4))
        odds.append(head(x, count * classes))
        ratios = (1, 2, 0.5, 3, 1 / 3)[: count - 1]
        anchors.append(
            sym.Flatten(sym.contrib.MultiBoxPrior(x, sizes=size, ratios=ratios, steps=(step / 300,) * 2))
        )
    odds = sym.transpose(sym.Reshape(sym.Concat(*odds), shape=(0, -1, classes)), axes=(0, 2, 1))
    parts = (
        sym.SoftmaxActivation(odds, mode="channel"),
        sym.Concat(*shifts),
        sym.Reshape(sym.Concat(*anchors), shape=(0, -1, 4)),
    )
    return sym.Group([*parts, sym.contrib.MultiBoxDetection(*parts, nms_threshold=0.45, nms_topk=400)])


def operators():
    """Each operator, over its attributes, on [2, 4, 9, 11]."""
    x = sym.Variable("data")
    outputs = [
        sym.Pooling(
            x,
            pool_type=kind,
            kernel=(3, 2),
            stride=(4, 2),
            pad=(1, 0),
            pooling_convention=end,
            count_include_pad=count,
        )
        for kind, end, count in product(("max", "avg", "sum"), ("valid", "full"), (True, False))
    ]
    outputs += [sym.L2Normalization(x, mode=mode) for mode in ("instance", "channel", "spatial")]
    outputs += [sym.LeakyReLU(x, act_type=kind) for kind in ("leaky", "elu", "prelu")]
    outputs += [sym.Activation(x, act_type=kind) for kind in ("softrelu", "tanh", "sigmoid")]
    outputs += [sym.Reshape(x, shape=shape) for shape in ((-3, -2), (0, -4, -1, 2, -3), (4, -1, 0))]
    outputs += [
        sym.Reshape(x, shape=(-1, 0), reverse=True),
        sym.BatchNorm(x),
        sym.BatchNorm(x, fix_gamma=False, axis=-1, eps=0.1),
        sym.LRN(x, nsize=3, alpha=0.5),
        sym.SoftmaxOutput(x),
        sym.SoftmaxOutput(x, multi_output=True),
        sym.log_softmax(x, axis=2, temperature=2.0),
        sym.FullyConnected(x, num_hidden=3, flatten=False, no_bias=True),
        sym.Convolution(x, num_filter=6, num_group=2, kernel=(1, 3), dilate=(1, 2), no_bias=True),
        sym.Pad(x, mode="reflect", pad_width=(0, 0, 0, 0, 1, 2, 0, 3)),
        sym.slice_axis(sym.transpose(x), axis=1, begin=-4, end=None),
        sym.split(x, num_outputs=4, squeeze_axis=True)[2],
        sym.clip(sym.add_n(x, x * x, x / 2 - 1), -0.5, 1),
        sym.contrib.MultiBoxPrior(x, sizes=(0.5,), ratios=(2, 1), offsets=(0.2, 0.7), clip=True),
    ]
    anchors = sym.contrib.MultiBoxPrior(x, sizes=(0.4,))
    inputs = sym.softmax(sym.Reshape(x, shape=(0, 0, -1)), axis=1), sym.Flatten(x), anchors
    settings = [
        {},
        dict(force_suppress=True, clip=False),
        dict(nms_topk=20, threshold=0.4),
        dict(nms_threshold=0, threshold=0.4),
    ]
    return sym.Group(outputs + [sym.contrib.MultiBoxDetection(*inputs, **more) for more in settings])


def write(folder, name, symbol, shape):
    shapes, _, states = symbol.infer_shape(data=shape)
    arrays = {}
    for key, size in zip(
        symbol.list_arguments() + symbol.list_auxiliary_states(), shapes + states, strict=True
    ):
        spread = (2 / np.prod(size[1:])) ** 0.5 if key.endswith("weight") else 1 if key == "data" else 0.1
        arrays[key] = mx.nd.array(rng.normal(key.endswith(("gamma", "var")), spread, size))
    arguments, states = (
        {key: arrays[key] for key in keys}
        for keys in (symbol.list_arguments(), symbol.list_auxiliary_states())
    )
    outputs = symbol.bind(mx.cpu(), arguments, aux_states=states, grad_req="null").forward()
    weights = {key: x for key, x in arguments.items() if not key.endswith(("data", "label"))}
    mx.model.save_checkpoint(f"{folder}/{name}", 7, symbol, weights, states)
    np.savez(f"{folder}/{name}.npz", arrays["data"].asnumpy(), *(y.asnumpy() for y in outputs))


if __name__ == "__main__":
    write(sys.argv[1], "ssd", ssd300(), (1, 3, 300, 300))
    write(sys.argv[1], "operators", operators(), (2, 4, 9, 11))
    for name in ("resnet18_v2", "mobilenetv2_0.25", "squeezenet1.1"):
        write(sys.argv[1], name, vision.get_model(name)(sym.Variable("data")), (1, 3, 224, 224))
