"""What ONNX Runtime's optimisers fuse, taken apart again: the compiler does its own fusing."""

from collections.abc import Sequence
from typing import Any

from core_compiler import DType, Value, ops

from ... import tensors as t
from ...scope import Call
from ...standard import standard
from ...table import microsoft, operator
from ..windows import channels_first, channels_last, convolve

_SETTINGS = {"Clip": ("min", "max"), "Selu": ("alpha", "gamma")}
"""The attributes that a fused activation's numbers stand for, where not alpha and beta."""


def _plus(x: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        x += term
    return x


@microsoft("Gelu", "BiasGelu", "FastGelu", wide=True)
def gelu(n: Call, x: Value, bias: Value | None = None) -> Any:
    return standard(n, "Gelu", _plus(x, bias), approximate="tanh" if "Fast" in n.op else "none")


@microsoft("GemmFastGelu")
def gemm_gelu(n: Call, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return t.cast(gelu(n, t.matmul(x, weights), bias and t.widen(bias)), x.dtype)


@microsoft("QuickGelu", wide=True)
def quick_gelu(n: Call, x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(x * alpha if alpha != 1 else x)


@microsoft("BiasSplitGelu", wide=True)
def split_gelu(n: Call, x: Value, bias: Value) -> Value:
    left, right = t.chunks(x + bias, -1, 2)
    return left * ops.gelu(right)


@microsoft("BiasAdd", wide=True)
def bias_add(n: Call, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@microsoft("FusedConv")
def fused_conv(
    n: Call,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **attrs: Any,
) -> Value:
    y = convolve(x, weights, group=group, **attrs)
    y = _plus(y, bias and t.per_channel(t.widen(bias), y.rank), skip and t.widen(skip))
    settings = zip(_SETTINGS.get(activation, ("alpha", "beta")), activation_params, strict=False)
    return t.cast(_activated(n, y, activation, dict(settings)), x.dtype)


def _activated(n: Call, x: Value, activation: str, settings: dict[str, Any]) -> Any:
    return standard(n, activation, x, **settings) if activation else x


@microsoft("NhwcConv")
def nhwc_conv(n: Call, x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    return channels_last(standard(n, "Conv", channels_first(x), channels_first(weights), bias, **attrs))


@microsoft("NhwcMaxPool")
def nhwc_max_pool(n: Call, x: Value, **attrs: Any) -> Value:
    return channels_last(standard(n, "MaxPool", channels_first(x), **attrs))


@microsoft("FusedGemm")
def fused_gemm(n: Call, *inputs: Value, activation: str = "", **attrs: Any) -> Any:
    settings = {name[11:]: attrs.pop(name) for name in list(attrs) if name.startswith("activation_")}
    return _activated(n, standard(n, "Gemm", *inputs, **attrs), activation, settings)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    n: Call,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
) -> Value:
    def arranged(x: Value, batch: int, flipped: int) -> Value:
        x = t.move(x, 0, -2) if batch else x
        return t.move(x, -1, -2) if flipped and x.rank > 1 else x

    y = t.matmul(arranged(a, transbatcha, transa), arranged(b, transbatchb, transb))
    return t.cast(y * alpha if alpha != 1 else y, a.dtype)


def _statistics(x: Value, axes: Sequence[int], epsilon: float, center: bool) -> tuple[Value, Value]:
    """The mean, and one over the deviation. They cost nothing unless they are read."""
    mean = t.mean(x, *axes)
    spread = x - mean if center else x
    inverse = 1 / ops.sqrt(t.mean(spread * spread, *axes) + epsilon)
    return t.cast(mean if center else t.full(mean.shape, 0, x.dtype), DType.FLOAT32), t.cast(
        inverse, DType.FLOAT32
    )


@operator("SimplifiedLayerNormalization")
def rms_normalization(
    n: Call, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, ...]:
    y = standard(n, "RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    if not any(n.node.outputs[1:]):
        return (y,)
    return y, _statistics(t.widen(x), range(t.axis_of(axis, x.rank), x.rank), epsilon, center=False)[1]


@microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_normalization(
    n: Call, x: Value, skip: Value, scale: Value, *optional: Value | None, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    center = n.op == "SkipLayerNormalization"
    shift, bias = (*(() if center else (None,)), *optional, None, None)[:2]
    total = _plus(t.widen(x), bias and t.widen(bias), t.widen(skip))
    y = ops.normalize(total, axes=[x.rank - 1], epsilon=epsilon, center=center)
    y = _plus(y * t.widen(scale), shift and t.widen(shift))
    wanted = any(n.node.outputs[1:3])
    statistics = _statistics(total, [-1], epsilon, center) if wanted else (None, None)
    return t.cast(y, x.dtype), *statistics, t.cast(total, x.dtype)


@microsoft("EmbedLayerNormalization")
def embed(
    n: Call,
    ids: Value,
    segment_ids: Value | None,
    words: Any,
    positions: Any,
    segments: Any,
    scale: Any,
    shift: Any,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    """The tables may be quantised."""

    def rows(table: Any, at: Value) -> Value:
        n.require(ops.less_equal(0, at), "an index is negative")
        return t.widen(n.plain(standard(n, "Gather", table, at)))

    total = rows(words, ids) + rows(positions, position_ids or t.iota(ids.shape, 1))
    total = total + rows(segments, segment_ids) if segment_ids else total
    scale, shift = n.plain(scale), n.plain(shift)
    y = ops.normalize(total, axes=[2], epsilon=epsilon) * t.widen(scale) + t.widen(shift)
    counts = t.full(ids.shape[:1], 0, DType.INT32)
    if mask:
        counts = t.squeeze(t.reduce(t.cast(ops.equal(mask, 1), DType.INT32), "sum", 1), 1)
    return t.cast(y, scale.dtype), counts, t.cast(total, scale.dtype)


@microsoft("GroupNorm", "SkipGroupNorm", wide=True)
def group_normalization(
    n: Call,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    axis = -1 if channels_last else 1
    if skip and skip.rank == 2:
        skip = t.move(t.unsqueeze(skip, 2, 3), 1, axis)
    total = _plus(x, skip, bias and t.per_channel(bias, x.rank, axis))
    y = standard(
        n, "GroupNormalization", t.move(total, axis, 1), scale, shift, num_groups=groups, epsilon=epsilon
    )
    y = t.move(y, 1, axis)
    return y * ops.sigmoid(y) if activation else y, total


@operator(*(f"com.microsoft.nchwc.{op}" for op in ("ReorderInput", "ReorderOutput", "Conv", "Upsample")))
@operator(*(f"com.microsoft.nchwc.{at}{op}Pool" for at in ("", "Global") for op in ("Max", "Average")))
def blocked_layout(n: Call, *inputs: Value, **attrs: Any) -> None:
    t.expect(
        False,
        "its weights were rearranged for the vectors of one CPU, which the file does not name; compile "
        "the original model, or save it with graph_optimization_level = ORT_ENABLE_EXTENDED",
    )
