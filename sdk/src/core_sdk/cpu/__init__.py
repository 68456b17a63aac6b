"""Portable schedules for CPUs, sized by the machine's vectors, registers and caches."""

import core_compiler as cc

from . import attention, bottleneck, depthwise, packed, pools, procedures, product, rows, vectors, winograd
from .bands import find_bands
from .halves import keep_halves
from .signs import match_signs
from .tile import Dot, Tile, dot_intrinsic
from .transposes import detach_transposes

__all__ = ["PASSES", "STRATEGIES", "Dot", "Tile", "dot_intrinsic"]

STRATEGIES = [
    cc.Strategy("matmul", "cpu", product.matmul, check=product.check),
    cc.Strategy("conv", "cpu", product.conv, check=product.check),
    cc.Strategy("conv", "cpu", winograd.winograd, priority=5, check=winograd.check),
    cc.Strategy("conv", "cpu", depthwise.depthwise, priority=5, check=depthwise.check),
    cc.Strategy("packed_matmul", "cpu", packed.schedule, check=packed.check),
    cc.Strategy("bottleneck", "cpu", bottleneck.schedule),
    cc.Strategy("attention", "cpu", attention.attention, check=attention.check),
    cc.Strategy("banded_attention", "cpu", attention.attention, check=attention.check),
    cc.Strategy("softmax", "cpu", rows.softmax, check=rows.check),
    cc.Strategy("normalize", "cpu", rows.normalize, check=rows.check),
    cc.Strategy("pool", "cpu", pools.separable, check=pools.check),
    cc.Strategy("scan", "cpu", procedures.scan, check=procedures.check_scan),
    cc.Strategy("argsort", "cpu", procedures.top, check=procedures.check_top),
    cc.Strategy("select_boxes", "cpu", procedures.select_boxes),
    cc.Strategy("roi_align", "cpu", procedures.roi_align),
    cc.Strategy("concat", "cpu", vectors.concat),
    cc.Strategy(cc.ANY_OP, "cpu", vectors.vectors, priority=-10, check=vectors.has_formula),
]
PASSES = [
    cc.Pass("signs.cpu", "lower", match_signs, key="cpu"),
    cc.Pass("bands.cpu", "lower", find_bands, key="cpu"),
    cc.Pass("halves.cpu", "lower", keep_halves, key="cpu"),
    cc.Pass("bottlenecks.cpu", "lower", bottleneck.fuse_bottlenecks, key="cpu", priority=-10),
    cc.Pass("transposes.cpu", "lower", detach_transposes, key="cpu", priority=-20),
]
