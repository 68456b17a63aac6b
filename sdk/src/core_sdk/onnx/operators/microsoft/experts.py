"""Mixtures of experts, as two dense products. Each is computed, and those not chosen weigh nothing."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from ....algebra.packed import packed_matmul
from ... import tensors as t
from ...narrow import unpacked
from ...scope import Call
from ...standard import standard
from ...table import exactly, microsoft

Product = Callable[[Value], Value]


def _shares(logits: Value, given: Value | None, count: int, normalize: int) -> tuple[Value, Value]:
    """Which experts each token chooses, and their weights."""
    best = t.unsqueeze(t.argsort(logits, 1, count, descending=True), 1)
    chosen = t.squeeze(t.reduce(ops.equal(best, t.iota((1, logits.shape[1], 1), 1)), "max", 2), 2)
    shares = ops.where(chosen, t.widen(given) if given else ops.softmax(t.widen(logits), axis=1), 0)
    return chosen, shares / t.reduce(shares, "sum", 1) if normalize else shares


def _mixture(
    n: Call,
    x: Value,
    routing: tuple[Value, Value | None],
    products: tuple[Product, Product],
    biases: tuple[Value | None, Value | None],
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
) -> Value:
    t.expect(not use_sparse_mixer, "the sparse mixer is not supported")
    outer, experts = x.shape[:-1], routing[0].shape[1]
    found = _shares(*routing, k, normalize_routing_weights)
    chosen, shares = (t.reshape(y, (*outer, experts, 1)) for y in found)
    y = products[0](x)
    y = t.reshape(y, (*outer, experts, y.shape[-1] // experts))
    y = y + t.widen(biases[0]) if biases[0] else y
    if activation_type == "swiglu":
        t.expect(swiglu_fusion, "SwiGLU's two products must be fused")
        woven = [t.select(y, {-1: range(first, y.shape[-1], 2)}) for first in range(2)]
        gate, linear = woven if swiglu_fusion == 1 else t.chunks(y, -1, 2)
        gate, linear = ops.minimum(gate, swiglu_limit), t.clip(linear, -swiglu_limit, swiglu_limit)
        y = gate * ops.sigmoid(gate * activation_alpha) * (linear + activation_beta)
    elif activation_type == "gelu":
        y = standard(n, "Gelu", y, approximate="tanh")
    else:
        y = {"relu": ops.relu(y), "silu": y * ops.sigmoid(y), "identity": y}[activation_type]
    y = products[1](t.cast(t.merge(ops.where(chosen, y * shares, 0), len(outer), y.rank), x.dtype))
    return t.cast(y + t.matmul(t.squeeze(shares, -1), t.widen(biases[1])) if biases[1] else y, x.dtype)


def _joined(weights: Value, second: bool) -> Value:
    """[experts, outputs, inputs] as one matrix: the experts' outputs side by side, or else their inputs."""
    return t.merge(t.move(weights, 0, 1), 1, 3) if second else t.merge(weights, 0, 2)


@microsoft("MoE")
def mixture(n: Call, x: Value, logits: Value, *inputs: Any, **attrs: Any) -> Value:
    first, first_bias, second, second_bias = exactly(4, inputs)
    up, down = (t.move(_joined(w, last), 0, 1) for w, last in ((first, False), (second, True)))
    products = partial(t.matmul, b=up), partial(t.matmul, b=down)
    return _mixture(n, x, (logits, None), products, (first_bias, second_bias), **attrs)


@microsoft("QMoE")
def quantized_mixture(
    n: Call,
    x: Value,
    logits: Value,
    *inputs: Any,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = 0,
    accuracy_level: int = 0,
    **attrs: Any,
) -> Value:
    given, bits = exactly(13, inputs), expert_weight_bits
    t.expect(
        quant_type == "int" and weights_prepacked < 1, "it takes integer weights that are not rearranged"
    )
    t.expect(not given[6], "a third product is not supported")

    def product(codes: Value, scales: Value, zeros: Value | None, second: bool) -> Product:
        blocked = scales if scales.rank == 3 else t.unsqueeze(scales, 2)
        if zeros:
            zeros = t.narrow(unpacked(zeros, bits), -1, 0, scales.shape[-1])
            zeros = _joined(t.reshape(zeros, blocked.shape), second)
        operands = (
            _joined(codes, second),
            _joined(blocked, second),
            zeros or cc.constant(1 << bits - 1, DType.UINT8),
        )
        return lambda a: packed_matmul(
            a, *operands, bits=bits, block=codes.shape[2] * 8 // bits // blocked.shape[2]
        )

    products = product(given[0], given[1], given[9], False), product(given[3], given[4], given[10], True)
    return _mixture(n, x, (logits, given[12]), products, (given[2], given[5]), **attrs)
