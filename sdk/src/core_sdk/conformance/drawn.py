"""Layers of random shapes, of which a run keeps those that reach the target's own code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import core_compiler as cc
from core_compiler import DType, ops

from .case import Case, Draw

_TYPES = {
    "u8i8": ("uint8", "int8"),
    "i8i8": ("int8", "int8"),
    "u8u8": ("uint8", "uint8"),
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "bfloat16": ("bfloat16", "bfloat16"),
}
_DRAWS = 12


def _size(d: Draw, turn: int) -> int:
    """Even turns fill whole tiles, for a target that takes nothing else. Odd ones have tails."""
    return int(d.rng.choice([16, 32, 64]) if turn % 2 == 0 else d.rng.integers(1, 70))


def _weights(d: Draw, shape: cc.Shape, dtype: str) -> cc.Value:
    return d.weights(shape, dtype) if DType(dtype).is_float else d.constant(shape, dtype)


def _matmul(d: Draw, left: str, right: str, turn: int) -> cc.Value:
    rows, depth, columns = (_size(d, turn) for _ in range(3))
    return d.input((rows * (1 + turn % 3 * 2), depth), left) @ _weights(d, (depth, columns), right)


def _conv(d: Draw, left: str, right: str, turn: int, depthwise: bool = False) -> cc.Value:
    def pair(*choices: int) -> tuple[int, int]:
        first, second = map(int, d.rng.choice(choices, 2))
        return first, second if turn % 2 else first

    size, dilations = pair(1, 2, 3, 3, 3, 5), pair(1, 1, 1, 2)
    pads = tuple(pair(0, n // 2, n // 2, n - 1) for n in size)
    window = ops.Window(size, pair(1, 1, 2, 3), pads, dilations)
    channels, filters = int(d.rng.integers(1, 9)) if turn % 4 == 3 else _size(d, turn), _size(d, turn)
    x = d.input((pair(1, 2)[0], *(n + int(d.rng.integers(9)) for n in window.spans), channels), left)
    weights = _weights(d, (*size, 1, channels) if depthwise else (*size, channels, filters), right)
    fill = 0 if x.dtype.is_float else int(d.array((), left))
    return ops.conv(x, weights, window=window, groups=channels if depthwise else 1, fill=fill)


_PRODUCTS: dict[str, Callable[..., cc.Value]] = {
    "matmul": _matmul,
    "conv": _conv,
    "depthwise": partial(_conv, depthwise=True),
}


def _finished(d: Draw, sums: cc.Value) -> cc.Value:
    """The rest of a layer, back to its input's type. The scales are powers of two, which round exactly."""
    (x, weights), filters = sums.inputs, sums.shape[-1:]
    if x.dtype.is_float:
        return ops.cast(ops.relu(sums + d.constant(filters)), dtype=x.dtype)
    depth, (low, high) = math.prod(weights.shape[:-1]), x.dtype.limits
    centre = weights.array().reshape(depth, -1).sum(0) * (low + high + 1) // 2
    total = sums + (d.array(filters, "int32", (-999, 999)) - centre).astype("int32")
    scale = 2.0 ** -(d.array(filters, "int32", (7, 8)) + depth.bit_length() // 2)
    steps = ops.rint(ops.cast(total, dtype=DType.FLOAT32) * scale.astype("float32")) + float(low + 100)
    least = low + int(d.rng.choice([0, 100]))
    return ops.cast(ops.minimum(ops.maximum(steps, float(least)), float(high)), dtype=x.dtype)


def _layer(kind: str, types: str, whole: bool, turn: int, d: Draw) -> cc.Value:
    sums = _PRODUCTS[kind](d, *_TYPES[types], turn)
    return _finished(d, sums) if whole else sums


def _network(types: str, turn: int, d: Draw) -> cc.Value:
    """Layers that feed each other, a result that is read twice, and an op between that few targets take."""
    (left, right), channels = _TYPES[types], _size(d, turn)

    def layer(x: cc.Value, size: int) -> cc.Value:
        weights = _weights(d, (size, size, channels, channels), right)
        return _finished(d, ops.conv(x, weights, window=ops.Window.square(size, 1, size // 2)))

    first = layer(d.input((1, 6, 5, channels), left), 3)
    second = layer(first, 1)
    turned = ops.gather(second, d.constant((6,), "int32", (0, 5)), axis=1)
    return ops.concat(layer(ops.maximum(turned, first), 3), second, axis=3)


def _rounds_exactly(machine: cc.Machine) -> bool:
    """Where a layer may be a step out, later ones spread that step."""
    return "fixed-point-requantisation" not in machine.features


def cases() -> Iterator[Case]:
    """Every kind comes once before any comes again."""
    for turn, types in product(range(_DRAWS), _TYPES):
        for kind, whole in product(_PRODUCTS, (True, False)):
            name = f"drawn.{kind}{'-layer' * whole}-{types}.{turn}"
            yield Case(name, partial(_layer, kind, types, whole, turn), requantised=whole and "8" in types)
        network = Case(f"drawn.network-{types}.{turn}", partial(_network, types, turn))
        yield replace(network, applies=_rounds_exactly) if "8" in types else network
