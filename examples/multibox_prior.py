"""An op of your own, inside a VGG SSD-300 detector, on any target.

    python examples/multibox_prior.py opencl llvm

`multibox_prior` has a compute definition and nothing else: no schedule, and no word of any target.
The weights are random.
"""

import math
import sys
from itertools import pairwise

import numpy as np

import core_compiler as cc
from core_compiler import ir, ops


@cc.op
def multibox_prior(features, *, sizes, ratios):
    """The corners of the default boxes around each pixel of a feature map, as [1, boxes, 4]."""
    _, height, width, _ = features.shape
    shapes = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = [(s * math.sqrt(r) * height / width / 2, s / math.sqrt(r) / 2) for s, r in shapes]
    reach = cc.Table([(-x, -y, x, y) for x, y in halves], "float32")

    def corner(_, box, side):
        row, column, shape = ir.unravel(box, (height, width, len(shapes)))
        x, y = (column.cast("float32") + 0.5) / width, (row.cast("float32") + 0.5) / height
        return ir.where((side % 2).eq(0), x, y) + reach[shape, side]

    return cc.Compute((1, height * width * len(shapes), 4), corner)


def ssd300(classes=21, thinning=1):
    """Gives each default box, each box as the network moves it, and the scores of its classes.

    `thinning` divides the number of channels.
    """
    rng = np.random.default_rng(0)

    def conv(x, filters, size=3, stride=1, pad=1, dilation=1):
        shape = (size, size, x.shape[-1], filters)
        weights = rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[:3]))
        y = ops.conv(x, weights, window=ops.Window.square(size, stride, pad, dilation))
        return y + rng.standard_normal(filters, np.float32) * 0.1

    def layers(x, *widths, **window):
        for filters in widths:
            x = ops.relu(conv(x, filters // thinning, **window))
        return x

    def halved(x):
        window = ops.Window((2, 2), (2, 2), ((0, x.shape[1] % 2),) * 2, (1, 1))
        return ops.pool(x, window=window, kind="max")

    graph = cc.Graph()
    x = graph.input("image", (1, 300, 300, 3))
    for widths in ((64, 64), (128, 128), (256, 256, 256)):
        x = halved(layers(x, *widths))
    x = layers(x, 512, 512, 512)
    maps = [ops.normalize(x, axes=(3,), epsilon=1e-10, center=False)]
    x = ops.pool(layers(halved(x), 512, 512, 512), window=ops.Window.square(3, 1, 1), kind="max")
    maps.append(layers(layers(x, 1024, pad=6, dilation=6), 1024, size=1, pad=0))
    for filters, stride, pad in ((512, 2, 1), (256, 2, 1), (256, 1, 0), (256, 1, 0)):
        x = layers(maps[-1], filters // 2, size=1, pad=0)
        maps.append(layers(x, filters, stride=stride, pad=pad))

    priors, offsets, scores = [], [], []
    scales = pairwise((0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05))
    for x, (small, large), count in zip(maps, scales, (4, 6, 6, 6, 4, 4), strict=True):
        sizes, ratios = (small, math.sqrt(small * large)), (1, 2, 1 / 2, 3, 1 / 3)[: count - 1]
        priors.append(multibox_prior(x, sizes=sizes, ratios=ratios))
        boxes = priors[-1].shape[1]
        offsets.append(ops.reshape(conv(x, count * 4), shape=(1, boxes, 4)))
        scores.append(ops.reshape(conv(x, count * classes), shape=(1, boxes, classes)))
    defaults = ops.concat(*priors, axis=1)
    graph.output("priors", defaults)
    graph.output("boxes", defaults + ops.concat(*offsets, axis=1) * 0.1)
    graph.output("scores", ops.softmax(ops.concat(*scores, axis=1), axis=2))
    return graph


if __name__ == "__main__":
    graph = ssd300()
    image = np.random.default_rng(1).random((1, 300, 300, 3), np.float32)
    for target in sys.argv[1:] or ["llvm"]:
        _, boxes, scores = cc.compile(graph, target).run({"image": image})
        best = scores[0].max(axis=1).argmax()
        print(f"{target}: of {boxes.shape[1]} boxes, the surest is {boxes[0, best].round(4)}")
