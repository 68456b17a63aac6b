"""The input of a first convolution: planes of bytes become one padded word for each pixel.

`vrmpy` takes four channels at once. The shared schedule would gather them a byte at a time.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import core_compiler as cc
from core_compiler import DType, ir, ops

from .fixedpoint import BYTES
from .target import VECTOR_BYTES


def _pad_first(value: cc.Value, _: Mapping[cc.Value, int]) -> cc.Value | None:
    if value.op is not ops.conv or value.rank != 4 or value.attrs["groups"] > 1:
        return None
    (x, weights), window = value.inputs, value.attrs["window"]
    if x.dtype not in BYTES or not 0 < x.shape[-1] < 4:
        return None
    none, spare = (0, 0), (0, 4 - x.shape[-1])
    return value.with_inputs(
        ops.pad(x, value.attrs["fill"], pads=(none, *window.pads, spare)),
        ops.pad(weights, cc.constant(0, weights.dtype), pads=(none, none, spare, none)),
        window=replace(window, pads=(none, none)),
    )


def pad_pixels(graph: cc.Graph, target: cc.Target, _: cc.Precision | None) -> cc.Graph:
    return graph.rewrite(_pad_first) if "hvx" in target.machine.features else graph


def check(w: cc.Workload) -> str | None:
    pads = w.attrs["pads"]
    if w.dtype not in BYTES or w.shape[3:] != (4,) or pads[0] != (0, 0) or pads[3][0]:
        return "it does not fill up an image's pixels to four bytes"
    constant = w.attrs["mode"] == "constant" and cc.scalar(w.group.anchor.inputs[1]) is not None
    return None if constant and min(map(min, pads)) >= 0 else "it does not only add a constant"


@cc.schedule("pad.hexagon.pixels")
def interleave(k: ir.Builder, w: cc.Workload) -> None:
    x, fill = w.inputs[0], w.inputs[1][(0,) * w.inputs[1].rank]
    (_, height, width, channels), (_, (top, _), (left, right), _) = x.shape, w.attrs["pads"]
    for image, y in k.parallel(*w.shape[:2]):

        def write(pixel: ir.Expr | int, byte: ir.Expr, value: ir.Expr) -> None:
            w.store(k, (image, y, *ir.unravel(pixel * 4 + byte, w.shape[2:])), value)

        def border(start: int, count: int) -> None:
            for byte in k.vectors(count * 4, VECTOR_BYTES):
                write(start, byte, fill)

        with k.when(ir.inside([y - top], [height])):
            row = k.assume(y - top, 0, height - 1)
            border(0, left)
            for start, count in k.tiles(width, VECTOR_BYTES // 4):
                planes = [x[image, row, start + ir.lane(count), c] for c in range(channels)]
                words = ir.const(0, DType.INT32)
                for plane in reversed(planes + [fill] * (4 - channels)):
                    words = words << 8 | plane.cast(DType.UINT8).cast(DType.INT32)
                write(left + start, ir.lane(count * 4), ir.bitcast(words, w.dtype))
            border(left + width, right)
        with k.otherwise():
            border(0, w.shape[2])
