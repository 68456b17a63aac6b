"""Portable schedules for grid machines."""

from collections.abc import Callable

import core_compiler as cc

from ..algebra.winograd import refusal as winograd_refusal
from . import (
    attention,
    contraction,
    elementwise,
    normalization,
    reductions,
    rows,
    scans,
    separable,
    sorts,
    suppression,
    windows,
    winograd,
)
from .separable import fuse_separable

__all__ = ["STRATEGIES", "fuse_separable"]


def _offer(
    op: str,
    schedule: cc.Schedule,
    check: Callable[[cc.Workload], str | None] = lambda _: None,
    priority: int = 0,
) -> cc.Strategy:
    def on_a_gpu(w: cc.Workload) -> str | None:
        machine = w.target.machine
        return "the device is a CPU" if "cpu" in machine.features else check(w)

    return cc.Strategy(op, "gpu", schedule, priority, on_a_gpu)


def _winograd_refusal(w: cc.Workload) -> str | None:
    return winograd_refusal(w) or (None if winograd.wins(w) else "a direct product should be faster")


STRATEGIES = [
    _offer("matmul", contraction.matmul),
    _offer("conv", contraction.conv),
    _offer("conv", winograd.conv, _winograd_refusal, priority=1),
    _offer("conv", windows.depthwise, windows.refusal, priority=2),
    _offer("separable_conv", separable.schedule),
    _offer("pool", windows.pool, windows.refusal),
    _offer("attention", attention.attention, attention.refusal),
    _offer("reduce", reductions.reduce, rows.refusal),
    _offer("softmax", reductions.softmax, rows.refusal),
    _offer("normalize", normalization.normalize, rows.refusal),
    _offer("compact", elementwise.compact),
    _offer("scan", scans.scan),
    _offer("argsort", sorts.argsort),
    _offer("scatter", sorts.scatter, sorts.scatter_refusal),
    _offer("suppress", suppression.suppress),
    _offer(cc.ANY_OP, elementwise.transpose, elementwise.transpose_refusal, priority=-1),
    _offer(cc.ANY_OP, elementwise.elementwise, elementwise.refusal, priority=-2),
]
