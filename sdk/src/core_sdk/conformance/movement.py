"""Ops that move elements. Each is tried in float32, and when thorough in every other size."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import core_compiler as cc
from core_compiler import Shape, ops

from .case import Case, Draw


def _pad(mode: str, t: str, d: Draw) -> cc.Value:
    return ops.pad(d.input((3, 5, 19), t), d.input((), t), pads=((0, 1), (4, -1), (2, 3)), mode=mode)


def _reshape(t: str, d: Draw) -> cc.Value:
    return ops.reshape(ops.transpose(d.input((6, 35), t), axes=(1, 0)), shape=(10, 21))


def _slice(whole: Shape, t: str, d: Draw, **attrs: Shape) -> cc.Value:
    return ops.strided_slice(d.input(whole, t), **attrs)


def _gather_rows(t: str, d: Draw) -> cc.Value:
    return ops.gather(d.constant((11, 19), t), d.input((2, 3), "int64", (-11, 10)), axis=0)


def _gather_negative(t: str, d: Draw) -> cc.Value:
    return ops.gather(d.input((5,), t), d.given(np.array([-1, -3, 0], np.int32)), axis=0)


def _measure(d: Draw) -> cc.Value:
    return ops.measure(d.input((), "int32", (0, 0)), sizes=(3, 0, 70000), shape=(3,))


def _gather_elements(t: str, d: Draw) -> cc.Value:
    return ops.gather_elements(d.input((5, 7), t), d.input((4, 19), "int64", (-7, 6)), axis=1)


_MOVES: dict[str, Callable[[str, Draw], cc.Value]] = {
    "reshape.across": _reshape,
    "transpose.matrix": lambda t, d: ops.transpose(d.input((37, 67), t), axes=(1, 0)),
    "transpose.image": lambda t, d: ops.transpose(d.input((2, 3, 5, 17), t), axes=(0, 2, 3, 1)),
    "broadcast.columns": lambda t, d: ops.broadcast(d.input((5, 1), t), shape=(2, 5, 19)),
    "strided_slice.backwards": partial(_slice, (7, 41), starts=(1, 40), steps=(2, -2), shape=(3, 21)),
    "strided_slice.empty": partial(_slice, (10,), starts=(0,), steps=(-1,), shape=(0,)),
    **{f"pad.{mode}": partial(_pad, mode) for mode in ("constant", "edge", "reflect", "wrap")},
    "concat.channels": lambda t, d: ops.concat(*(d.input((2, 3, n), t) for n in (5, 0, 17, 1)), axis=2),
    "concat.rows": lambda t, d: ops.concat(d.input((2, 33), t), d.constant((3, 33), t), axis=0),
    "gather.rows": _gather_rows,
    "gather.negative": _gather_negative,
    "gather.out-of-range": lambda t, d: ops.gather(d.input((3, 7), t), d.input((19,), "int32"), axis=1),
    "gather_elements.columns": _gather_elements,
    "update.rows": lambda t, d: ops.update(
        d.input((2, 9, 19), t), d.input((2, 3, 19), t), d.input((2,), "int32", (0, 6)), axis=1
    ),
}
_ALSO = {"transpose.matrix": "uint8", "concat.channels": "int8", "pad.constant": "float16"}


def cases() -> Iterator[Case]:
    for name, build in _MOVES.items():
        yield Case(name, partial(build, "float32"))
        for dtype in ("bool", "int8", "uint8", "float16", "int64"):
            yield Case(f"{name}-{dtype}", partial(build, dtype), thorough=_ALSO.get(name) != dtype)
    yield Case("arange", lambda d: ops.arange(d.input((), "int32", (-99, 99)), count=37))
    yield Case("measure", _measure)
