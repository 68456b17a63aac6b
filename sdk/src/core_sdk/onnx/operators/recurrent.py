"""RNN, GRU and LSTM. The inputs' products are one matrix product; the steps share their kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from core_compiler import DType, Value, ops

from .. import tensors as t
from ..scope import Call
from ..table import operator
from .control import steps_of
from .elementwise import ACTIVATIONS, FORMULAS

Activation = Callable[[Value], Value]

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_FUNCTIONS: dict[str, tuple[Callable[..., Value], int]] = {
    **{name.lower(): (FORMULAS[name], 0) for name in ("Relu", "Tanh", "Sigmoid")},
    **{name.lower(): (ACTIVATIONS[name], 0) for name in ("Softsign", "Softplus")},
    **{name.lower(): (ACTIVATIONS[name], 1) for name in ("LeakyRelu", "ThresholdedRelu", "Elu")},
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], 2),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, 2),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha, 2),
}
"""Each activation, and how many of alpha and beta it takes."""


def _activations(names: Sequence[str], alphas: list[float], betas: list[float]) -> Iterator[Activation]:
    for name in names:
        function, count = _FUNCTIONS[name.lower()]
        offered = [("alpha", alphas), ("beta", betas)][:count]
        yield partial(function, **{key: values.pop(0) for key, values in offered if values})


@dataclass
class _Cell:
    """One direction. Each step takes the input's share of the gates, then the state."""

    recurrence: Value
    bias: Value
    peepholes: Value | None
    functions: Sequence[Activation]
    clip: float | None = None
    linear_before_reset: int = 0
    input_forget: int = 0

    @cached_property
    def halves(self) -> list[Value]:
        """A GRU's weights and bias for its two gates, then for its new state."""
        hidden = self.recurrence.shape[0]
        spans = (0, 2 * hidden), (2 * hidden, 3 * hidden)
        return [t.narrow(x, -1, *span) for span in spans for x in (self.recurrence, self.bias)]

    def gate(self, number: int, x: Value) -> Value:
        return self.functions[number](t.clip(x, -self.clip, self.clip) if self.clip else x)

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.gate(0, h @ self.recurrence + self.bias + x)]

    def gru(self, x: Value, h: Value) -> list[Value]:
        gating, gating_bias, own, own_bias = self.halves
        split = gating.shape[1]
        z, r = t.chunks(self.gate(0, h @ gating + gating_bias + t.narrow(x, 1, 0, split)), 1, 2)
        past = (h @ own + own_bias) * r if self.linear_before_reset else (h * r) @ own + own_bias
        return [(1 - z) * self.gate(1, past + t.narrow(x, 1, split, x.shape[1])) + z * h]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        def gate(number: int, cell: Value) -> Value:
            peep = t.chunks(self.peepholes, 0, 3)[number] if self.peepholes else None
            return self.gate(0, gates[number] + cell * peep if peep else gates[number])

        gates = t.chunks(h @ self.recurrence + self.bias + x, 1, 4)
        entering = gate(0, c)
        c = (1 - entering if self.input_forget else gate(2, c)) * c + entering * self.gate(1, gates[3])
        return [gate(1, c) * self.functions[2](c), c]


@operator("RNN", "GRU", "LSTM", wide=True)
def recurrent(
    n: Call,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **attrs: Any,
) -> tuple[Value, ...]:
    x = t.move(x, layout, 0)
    (steps, batch, _), hidden, usual = x.shape, r.shape[2], _USUAL[n.op]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = list(_activations(activations or usual * 2, [*activation_alpha], [*activation_beta]))
    zeros = t.full((batch, hidden), 0, x.dtype)
    if lengths:
        n.require(t.between(lengths, 0, steps), "a sequence length is out of range")
        running = ops.less(t.iota((steps, 1, 1), 0, DType.INT32), t.unsqueeze(lengths, 1))
    outputs, finals = [], []
    for d, backward in enumerate(backwards):
        biases = t.chunks(t.at(b, 0, d) if b else t.full([2 * w.shape[1]], 0, x.dtype), 0, 2)
        shares = x @ t.move(t.at(w, 0, d), 0, 1) + biases[0]
        own = functions[d * len(usual) :]
        cell = _Cell(t.move(t.at(r, 0, d), 0, 1), biases[1], p and t.at(p, 0, d), own, **attrs)
        state = [t.at(given, layout, d) if given else zeros for given in ((h, c) if n.op == "LSTM" else (h,))]

        def step(take: Callable[..., Value], state: list[Value], _: int) -> tuple[list[Value], list[Value]]:
            new = getattr(cell, n.op.lower())(take(shares, backward), *state)
            if lengths:
                new = [ops.where(take(running, backward), *pair) for pair in zip(new, state, strict=True)]
            return new, new[:1]

        state, rows = steps_of(n, steps, len(backwards), state, step)
        y = (t.flip(rows[0], 0) if backward else rows[0]) if rows else t.full((0, batch, hidden), 0, x.dtype)
        if lengths:
            y = ops.where(running, y, 0)
            state = [ops.where(t.unsqueeze(ops.equal(lengths, 0), 1), 0, part) for part in state]
        outputs.append(y)
        finals.append(state)
    last = (t.stack(parts, layout) for parts in zip(*finals, strict=True))
    return t.move(t.stack(outputs, 1), 2, 0 if layout else 2), *last
