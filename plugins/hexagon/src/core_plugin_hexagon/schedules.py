"""The cpu schedules again, with 128-byte vectors, for the workloads that HVX can run.

They leave the rest, such as floats and transposes, to the same schedules on the scalar core.
"""

from __future__ import annotations

from dataclasses import replace

import core_compiler as cc
from core_compiler import ir
from core_sdk import cpu

from . import pixels
from .limits import is_wide, obstacle
from .target import VECTOR_BYTES


def _vrmpy(left: str) -> ir.Intrinsic:
    """The form with a scalar operand, which issues twice in a packet but takes unsigned vectors."""
    call = f"call <32 x i32> @hvx.dot.{left}(<32 x i32> $0, <128 x i8> $1, <128 x i8> $2)"
    return cpu.dot_intrinsic("hexagon", left, "uint8", 32, emit={"llvm": call}, features=["hvx"])


INTRINSICS = [_vrmpy("uint8"), _vrmpy("int8")]


def _on_hvx(shared: cc.Strategy) -> cc.Strategy:
    def widened(w: cc.Workload) -> cc.Workload:
        # The general schedule gives a reduction four registers' worth of lanes.
        reduces = shared.op == cc.ANY_OP and getattr(w.definition, "reduction", None)
        vector_bytes = VECTOR_BYTES // 4 if reduces else VECTOR_BYTES
        return w.on(replace(w.target.machine, vector_bytes=vector_bytes, registers=28))

    schedule = cc.Schedule(
        shared.name.replace("cpu", "hexagon"),
        lambda k, w, **config: shared.schedule(k, widened(w), **config),
        lambda w: shared.schedule.space(widened(w)),
    )

    def check(w: cc.Workload) -> str | None:
        features = w.target.machine.features
        if "hvx" not in features:
            return "HVX is switched off"
        if shared.op == cc.ANY_OP and w.op in ("conv", "matmul"):
            return "a product needs a register tile"
        if reason := shared.check(w):
            return reason
        k = ir.Builder(w.target.intrinsics)
        schedule(k, w, **next(iter(schedule.space(w))))
        if not (wide := list(filter(is_wide, k.finish()))):
            return "too few of its elements lie side by side"
        return next(filter(None, (obstacle(kernel, features) for kernel in wide)), None)

    return replace(shared, key="hexagon", schedule=schedule, check=check)


_SHARED = ("matmul.cpu", "conv.cpu", "conv.cpu.depthwise", "concat.cpu", "vectors.cpu")
STRATEGIES = [
    *(_on_hvx(strategy) for strategy in cpu.STRATEGIES if strategy.name in _SHARED),
    _on_hvx(cc.Strategy("pad", "hexagon", pixels.interleave, check=pixels.check)),
]
