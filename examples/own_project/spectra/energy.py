"""The op, and a schedule for it."""

import operator

import core_compiler as cc
from core_compiler import ir


@cc.op
def energy(frames):
    """The sum of squares of each row."""
    count, length = frames.shape
    return cc.Compute((count,), lambda i, r: frames[i, r] * frames[i, r], cc.Reduction("sum", (length,)))


def check(w):
    (frames,) = w.inputs
    whole = frames.dtype == "float32" and frames.shape[1] % 16 == 0
    return None if whole else "it takes float32 frames of whole vectors"


@cc.schedule("energy.spectra")
def vectorised(k, w):
    (frames,) = w.inputs
    for (i,) in k.parallel(*w.shape):
        totals = k.register(0.0, 16)
        for r in k.vectors(frames.shape[1], 16):
            k.set(totals, ir.fma(frames[i, r], frames[i, r], totals))
        w.store(k, i, ir.fold_lanes(operator.add, totals))
