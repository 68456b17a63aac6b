"""Reductions, and the ops that are made of them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import core_compiler as cc
from core_compiler import Shape, ops

from .case import Case, Draw

_ROWS = {"rows": ((5, 131), (1,)), "columns": ((2, 13, 37), (1,)), "image": ((2, 5, 7, 19), (1, 2))}
_MORE = {
    "all": ((7, 11, 13), (0, 1, 2)),
    "apart": ((3, 4, 17), (0, 2)),
    "one": ((19, 1), (1,)),
    "short": ((67, 3), (1,)),
    "long": ((2, 4099), (1,)),
    "whole-vectors": ((8, 256), (1,)),
}
_USUAL = (
    "sum-rows", "sum-columns", "sum-image", "sum-all", "sum-one", "sum-long", "sum-apart", "max-rows",
    "min-columns", "prod-rows", "sum-rows-int32", "sum-image-float16", "max-columns-uint8",
    "min-all-bool",
)  # fmt: skip


def _reduce(kind: str, shape: Shape, axes: Shape, dtype: str, d: Draw) -> cc.Value:
    within = (0.9, 1.1) if kind == "prod" and "float" in dtype else None
    return ops.reduce(d.input(shape, dtype, within), kind=kind, axes=axes)


def _on(op: cc.Op, shape: Shape, dtype: str, attrs: dict[str, Any], d: Draw) -> cc.Value:
    return op(d.input(shape, dtype, (-5, 5)), **attrs)


def _with_nan(d: Draw) -> cc.Value:
    x = d.array((4, 37), "float32")
    x[0, 0] = x[1, 20] = x[2, 36] = np.nan
    return d.given(x)


def _masked(d: Draw) -> cc.Value:
    """Scores that overflow unless their peak is taken off, most of them masked out."""
    x = d.array((3, 70), "float32", (500, 505))
    x[0, :66], x[1, 3:] = -np.inf, -np.inf
    return ops.softmax(d.given(x), axis=1)


def _ones(d: Draw) -> cc.Value:
    return ops.reduce(d.given(np.ones(129, np.float32)), kind="sum", axes=(0,))


def _far_from_zero(d: Draw) -> cc.Value:
    return ops.normalize(d.input((3, 200), within=(99, 101)), axes=(1,), epsilon=1e-5)


def _layer_norm(d: Draw) -> cc.Value:
    x = ops.normalize(d.input((2, 3, 96)) + d.input((2, 3, 96)), axes=(2,), epsilon=1e-5)
    return x * d.constant((96,)) + d.constant((96,))


def _distance(d: Draw) -> cc.Value:
    gap = d.input((6, 53)) - d.constant((53,))
    return ops.sqrt(ops.reduce(gap * gap, kind="sum", axes=(1,)))


def cases() -> Iterator[Case]:
    for label, (shape, axes) in (_ROWS | _MORE).items():
        for kind in ("sum", "max", "min", "prod"):
            for dtype in ("float32", "float16", "int32", "uint8", "bool"):
                name = f"{kind}-{label}-{dtype}".removesuffix("-float32")
                if name in _USUAL or dtype == "float32" or (label in _ROWS and kind != "prod"):
                    build = partial(_reduce, kind, shape, axes, dtype)
                    yield Case(f"reduce.{name}", build, thorough=name not in _USUAL)
    yield Case("reduce.129-ones", _ones, exhaustive=True)
    yield Case("reduce.empty", partial(_reduce, "sum", (3, 0), (1,), "float32"))
    yield Case("reduce.nan", lambda d: ops.reduce(_with_nan(d), kind="max", axes=(1,)))
    yield Case("fused.distance", _distance)

    yield Case("arg_reduce.nan", lambda d: ops.arg_reduce(_with_nan(d), kind="max", axis=1))
    ties = {"kind": "min", "axis": 0, "last": True}
    yield Case("arg_reduce.ties", partial(_on, ops.arg_reduce, (29, 5), "int32", ties))

    for label, (shape, axes) in (_ROWS | _MORE).items():
        for dtype in ("float32", "float16", "bfloat16"):
            name = f"{label}-{dtype}".removesuffix("-float32")
            rare = name not in ("rows", "columns", "image", "short", "rows-float16")
            attrs = {"axes": axes, "epsilon": 1e-5}
            yield Case(f"normalize.{name}", partial(_on, ops.normalize, shape, dtype, attrs), rare)
            if len(axes) == 1:
                build = partial(_on, ops.softmax, shape, dtype, {"axis": axes[0]})
                yield Case(f"softmax.{name}", build, rare)
    yield Case("softmax.log", partial(_on, ops.softmax, (3, 37), "float32", {"axis": 1, "log": True}))
    yield Case("softmax.masked", _masked)
    rms = {"axes": (1,), "epsilon": 1e-6, "center": False}
    yield Case("normalize.rms", partial(_on, ops.normalize, (3, 64), "float32", rms))
    yield Case("normalize.offset", _far_from_zero)
    yield Case("fused.layer-norm", _layer_norm)
