"""Operators that ONNX has since taken in, or has dropped, and that ONNX Runtime still runs."""

from collections.abc import Sequence
from typing import Any

from core_compiler import Value, ops

from ... import tensors as t
from ...scope import Call
from ...standard import standard
from ...table import microsoft, operator
from ..reductions import mean_variance_normalization


@microsoft("Trilu", "GatherND", "GridSample", "ExpandDims")
def adopted(n: Call, *inputs: Value, **attrs: Any) -> Any:
    return standard(n, "Unsqueeze" if n.op == "ExpandDims" else n.op, *inputs, opset=16, **attrs)


@microsoft("Range")
def arange(n: Call, start: Value, limit: Value, delta: Value | None = None) -> Any:
    return standard(n, "Range", start, limit, delta or t.full((), 1, start.dtype))


@operator("DynamicSlice")
def dynamic_slice(n: Call, *inputs: Value) -> Any:
    return standard(n, "Slice", *inputs)


@operator("Affine", wide=True)
def affine(n: Call, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@operator("Scale", "ImageScaler", wide=True)
def scale(n: Call, x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    return x * scale + t.along(bias, 1, x.rank, x.dtype) if bias else x * scale


@operator("ScaledTanh", wide=True)
def scaled_tanh(n: Call, x: Value, *, alpha: float, beta: float) -> Value:
    return ops.tanh(x * beta) * alpha


@operator("ParametricSoftplus", wide=True)
def parametric_softplus(n: Call, x: Value, *, alpha: float, beta: float) -> Any:
    return standard(n, "Softplus", x * beta) * alpha


@operator("Crop")
def crop(n: Call, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return t.narrow(t.narrow(x, 2, top, top + height), 3, left, left + width)


@operator("MeanVarianceNormalization", wide=True)
def standardize(
    n: Call, x: Value, *, across_channels: int = 0, normalize_variance: int = 1, **attrs: Any
) -> Any:
    """Before opset 9 it had these two flags in place of its axes."""
    if n.opset >= 9:
        return mean_variance_normalization(n, x, **attrs)
    over = [axis for axis in range(x.rank) if axis != 1 or across_channels]
    return ops.normalize(x, axes=over, epsilon=0.0) if normalize_variance else x - t.mean(x, *over)


@microsoft("CDist", wide=True)
def distances(n: Call, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    t.expect(metric in ("sqeuclidean", "euclidean"), f"the metric {metric!r} is not supported")
    apart = t.unsqueeze(a, 1) - b
    squares = t.squeeze(t.reduce(apart * apart, "sum", 2), 2)
    return ops.sqrt(squares) if metric == "euclidean" else squares
