"""The layers of language models that keep a state of fixed size, in place of some of their attention."""

from typing import Any

from core_compiler import Value, ops

from ... import tensors as t
from ...scope import Call
from ...standard import standard, standard_results
from ...table import microsoft

_OPSET = 29
"""In which ONNX has a LinearAttention of its own."""


@microsoft("CausalConvWithState")
def causal_conv(
    n: Call,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Value, Value]:
    t.expect(x.rank == 3 and not state_window, "it takes one spatial axis, and keeps one state")
    axis, kept = 1 if channels_last else 2, (weights.shape[2] - 1) * dilation
    whole = t.concat([past, x], axis) if past else t.pad(x, {axis: (kept, 0)})
    y = standard(
        n, "Conv", t.move(whole, axis, 2), weights, bias, group=weights.shape[0], dilations=[dilation]
    )
    y = t.move(y if activation == "none" else y * ops.sigmoid(y), 2, axis)
    return y, t.narrow(whole, axis, x.shape[axis], whole.shape[axis])


@microsoft("LinearAttention")
def linear_attention(n: Call, *inputs: Any, state_window: int = 0, **attrs: Any) -> Any:
    t.expect(not state_window, "it keeps one state")
    return standard_results(n, "LinearAttention", 2, *inputs, opset=_OPSET, **attrs)


@microsoft("LinearAttentionGate", wide=True)
def gates(n: Call, a: Value, shift: Value, scale: Value, b: Value | None = None) -> tuple[Value, ...]:
    return standard(n, "Softplus", a + shift) * scale, *([ops.sigmoid(b)] if b else [])


@microsoft("GatedRMSNorm", wide=True)
def gated_norm(
    n: Call, x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    heads = t.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    y = t.reshape(ops.normalize(heads, axes=[x.rank], epsilon=epsilon, center=False) * scale, x.shape)
    return y * (ops.sigmoid(gate) if activation == "sigmoid" else gate * ops.sigmoid(gate))


@microsoft("GatedAdd")
def gated_add(n: Call, x: Value, y: Value, gate: Value) -> Value:
    return x + y * gate
