"""What ONNX Runtime's quantiser writes in operator form. Each becomes the graph of its QDQ form."""

from collections.abc import Iterator, Sequence
from typing import Any

from core_compiler import Value

from ... import tensors as t
from ...narrow import Narrow
from ...scope import Call
from ...standard import standard, standard_results
from ...table import exactly, microsoft
from ..quantized import Quantized, dequantize, dynamic_quantize, integer_product, plus, quantize
from .attention import projected_attention
from .fused import embed


def _operands(n: Call, inputs: Sequence[Any]) -> Iterator[Quantized]:
    """Of inputs that come in threes: integers, a scale and a zero point."""
    return (dequantize(n, *inputs[start : start + 3]) for start in range(0, len(inputs), 3))


def _requantized(n: Call, y: Any, like: Value, scale: Value, zero: Value | None = None) -> Any:
    return quantize(n, y, scale, zero or t.full((), 0, like.dtype))


@Narrow.rule("com.microsoft.QuantizeLinear")
@Quantized.rule("com.microsoft.QuantizeLinear")
@microsoft("QuantizeLinear", "DequantizeLinear")
def convert(n: Call, *inputs: Any, **attrs: Any) -> Any:
    return standard(n, n.op, *inputs, **attrs)


@microsoft("QLinearAdd", "QLinearMul")
def binary(n: Call, *inputs: Any) -> Any:
    y = standard(n, n.op.removeprefix("QLinear"), *_operands(n, inputs[:6]))
    return _requantized(n, y, inputs[0], *inputs[6:])


@microsoft(
    *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
    *("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"),
)
def unary(n: Call, x: Value, *parameters: Any, channels_last: int = 0, opset: int = 13, **attrs: Any) -> Any:
    real = dequantize(n, t.move(x, -1, 1) if channels_last else x, *parameters[:2])
    attrs = {"axis": -1, **attrs} if n.op == "QLinearSoftmax" else attrs
    y = _requantized(
        n, standard(n, n.op.removeprefix("QLinear"), real, opset=opset, **attrs), x, *parameters[2:]
    )
    return t.move(y, 1, -1) if channels_last else y


@microsoft("QLinearConcat")
def concat(n: Call, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    return t.concat([_requantized(n, x, zero, scale, zero) for x in _operands(n, inputs)], axis)


@microsoft("QLinearWhere")
def where(n: Call, condition: Value, *inputs: Value) -> Any:
    sides = (_requantized(n, x, x.q, *inputs[6:]) for x in _operands(n, inputs[:6]))
    return standard(n, "Where", condition, *sides)


@microsoft("QLinearConv")
def conv(n: Call, x: Value, *inputs: Value, channels_last: int = 0, **attrs: Any) -> Any:
    y = standard(n, "QLinearConv", t.move(x, -1, 1) if channels_last else x, *inputs, **attrs)
    return t.move(y, 1, -1) if channels_last else y


@microsoft("QGemm")
def gemm(n: Call, *inputs: Any, alpha: float = 1.0, transa: int = 0, transb: int = 0) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = exactly(9, inputs)
    y = integer_product(t.move(a, 0, transa), a_scale * alpha, a_zero, t.move(b, 0, transb), b_scale, b_zero)
    y = plus(y, bias) if bias else y
    return _requantized(n, y, a, scale, zero) if scale else y.plain(n)


@microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    n: Call,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = integer_product(a, a_scale, a_zero, b, b_scale, b_zero).plain(n)
    return t.cast(y + t.widen(bias) if bias else y, a_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(n: Call, x: Value, b: Value, b_scale: Value, *optional: Any) -> Value:
    a, a_scale, a_zero = dynamic_quantize(n, x)
    return matmul_to_float(n, a, b, a_scale, b_scale, a_zero, *optional)


@microsoft("QAttention")
def attention(n: Call, *inputs: Any, **attrs: Any) -> Any:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = exactly(9, inputs)
    return projected_attention(
        n, matmul_to_float(n, x, weights, x_scale, scale, x_zero, zero, bias), mask, past, **attrs
    )


@microsoft("QEmbedLayerNormalization")
def quantized_embed(n: Call, ids: Value, segment_ids: Value | None, *inputs: Any, **attrs: Any) -> Any:
    tables, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    real: list[Any] = [x and dequantize(n, x, *rest) for x, *rest in zip(tables, scales, zeros, strict=True)]
    words, positions, segments, scale, shift = real
    return embed(n, ids, segment_ids, words, positions, segments, scale, shift, mask, **attrs)


@microsoft("DynamicQuantizeLSTM")
def lstm(n: Call, x: Value, w: Value, r: Value, *rest: Any, **attrs: Any) -> Any:
    """The inputs and the state stay floats, where ONNX Runtime rounds them to 8 bits at each step."""

    def real(q: Value, scale: Value, zero: Value) -> Value:
        spread = (t.reshape(x, (q.shape[0], -1, 1)) for x in (zero, scale))
        return Quantized(t.move(q, 1, 2), next(spread), next(spread)).plain(n)

    return standard_results(n, "LSTM", 3, x, real(w, *rest[5:7]), real(r, *rest[7:]), *rest[:5], **attrs)
