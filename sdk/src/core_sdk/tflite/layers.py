"""The operators that compute. Images are channels-last, and filters are [filter, *taps, channel]."""

import math
from typing import Any

import core_compiler as cc
from core_compiler import DType, Value, ops

from ..onnx import tensors as t
from ..onnx.operators.quantized import Quantized, biased
from ..onnx.protos import Body, Node, Port
from ..onnx.scope import Call
from ..onnx.standard import standard, standard_results
from ..onnx.table import exactly
from .table import builtin, move

_SAME_NAME = (
    *("ADD", "SUB", "MUL", "DIV", "POW", "ABS", "NEG", "SIGN", "CEIL", "FLOOR", "ROUND", "EXP", "LOG"),
    *("SQRT", "SIN", "COS", "TANH", "RELU", "ELU", "HARD_SWISH", "LOG_SOFTMAX", "BITWISE_XOR", "RANGE"),
    *("LESS", "GREATER", "EQUAL"),
)
_ALIKE = {
    **{name: name.title().replace("_", "") for name in _SAME_NAME},
    **dict(LOGISTIC="Sigmoid", PRELU="PRelu", MAXIMUM="Max", MINIMUM="Min", ADD_N="Sum", SELECT_V2="Where"),
    **dict(LESS_EQUAL="LessOrEqual", GREATER_EQUAL="GreaterOrEqual"),
    **dict(LOGICAL_AND="And", LOGICAL_OR="Or", LOGICAL_NOT="Not"),
    **dict.fromkeys(("CAST", "QUANTIZE", "DEQUANTIZE"), "Identity"),
}
"""The operators that are one of ONNX's, with the same inputs."""
_FORMULAS = {
    "RELU6": lambda x: t.clip(x, 0, 6),
    "RELU_N1_TO_1": lambda x: t.clip(x, -1, 1),
    "RELU_0_TO_1": lambda x: t.clip(x, 0, 1),
    "RSQRT": lambda x: 1 / ops.sqrt(x),
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "NOT_EQUAL": lambda a, b: ops.invert(ops.equal(a, b)),
    "FLOOR_MOD": ops.mod,
    "FLOOR_DIV": lambda a, b: ops.floor(a / b) if a.dtype.is_float else (a - ops.mod(a, b)) / b,
    "RIGHT_SHIFT": lambda a, b: ops.shift_right(a, t.clip(b, 0, 8 * a.dtype.size - 1)),
    "ATAN2": lambda y, x: _angle(y, x),
    "SELECT": lambda c, a, b: ops.where(t.per_channel(c, a.rank, 0) if c.rank == 1 < a.rank else c, a, b),
    "L2_NORMALIZATION": lambda x: x / ops.maximum(ops.sqrt(t.reduce(x * x, "sum", -1)), 1e-6),
}
_REDUCTIONS = {
    **dict(SUM="Sum", MEAN="Mean", REDUCE_PROD="Prod"),
    **dict(REDUCE_MAX="Max", REDUCE_ANY="Max", REDUCE_MIN="Min", REDUCE_ALL="Min"),
}
_ACTIVATIONS = {0: ops.copy, 1: ops.relu, 3: _FORMULAS["RELU6"], 4: ops.tanh}


def _angle(y: Value, x: Value) -> Value:
    """One over a zero tells its sign."""
    left, below = (ops.bit_or(ops.less(z, 0), ops.less(1 / z, 0)) for z in (x, y))
    slope = ops.where(ops.equal(y, 0), y, y / x)
    return ops.atan(slope) + ops.where(left, ops.where(below, -math.pi, t.full((), math.pi, y.dtype)), 0)


@builtin(*_ALIKE, quantized=True)
def alike(n: Call, *inputs: Any, **_: Any) -> Any:
    return standard(n, _ALIKE[n.op], *inputs)


@builtin(*_FORMULAS)
def formula(n: Call, *inputs: Value, **_: Any) -> Any:
    function: Any = _FORMULAS[n.op]
    return function(*inputs)


@builtin("LEAKY_RELU")
def leaky_relu(n: Call, x: Value, *, alpha: float = 0.0) -> Any:
    return standard(n, "LeakyRelu", x, alpha=alpha)


@builtin("GELU")
def gelu(n: Call, x: Value, *, approximate: int = 0) -> Any:
    return standard(n, "Gelu", x, approximate="tanh" if approximate else "none")


@builtin("SOFTMAX")
def softmax(n: Call, x: Value, *, beta: float = 1.0) -> Any:
    return standard(n, "Softmax", x * beta if beta != 1 else x)


def _stored(x: Value | Quantized) -> Value:
    return x.q if isinstance(x, Quantized) else x


def moved(n: Call, x: Any, source: int, destination: int) -> Any:
    """`tensors.move`, which keeps a quantised tensor so."""
    order = list(range(rank := _stored(x).rank))
    order.insert(destination % rank, order.pop(source))
    return standard(n, "Transpose", x, perm=order)


def window(padding: int = 0, **options: int) -> dict[str, Any]:
    """ONNX's attributes for a window's options."""
    named = {
        "strides": ("stride_d", "stride_h", "stride_w"),
        "dilations": ("dilation_d_factor", "dilation_h_factor", "dilation_w_factor"),
        "kernel_shape": ("filter_height", "filter_width"),
    }
    lists = {attr: [options[name] for name in names if name in options] for attr, names in named.items()}
    return {"auto_pad": ("SAME_UPPER", "VALID")[padding]} | {attr: x for attr, x in lists.items() if x}


@builtin("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", quantized=True)
def conv(n: Call, x: Any, weights: Any, bias: Any = None, **options: int) -> Any:
    order = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}[n.op]
    weights = standard(n, "Transpose", weights, perm=order)
    groups = _stored(x).shape[-1] // _stored(weights).shape[1]
    return moved(
        n, standard(n, "Conv", moved(n, x, -1, 1), weights, bias, group=groups, **window(**options)), 1, -1
    )


def transposed_conv(
    n: Call, x: Value, weights: Value, bias: Value | None, size: list[int], **options: int
) -> Value:
    attrs: dict[str, Any] = window(**options) | {"auto_pad": "SAME_UPPER", "output_shape": size}
    return t.move(standard(n, "ConvTranspose", t.move(x, 3, 1), t.move(weights, 3, 0), bias, **attrs), 1, 3)


@builtin("TRANSPOSE_CONV")
def transpose_conv(
    n: Call, shape: Value, weights: Value, x: Value, bias: Value | None = None, **options: int
) -> Value:
    return transposed_conv(n, x, weights, bias, n.numbers(shape)[1:3], **options)


@move("MAX_POOL_2D")
@builtin("AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(n: Call, x: Value, **options: int) -> Value:
    squares = n.op == "L2_POOL_2D"
    op = "MaxPool" if n.op == "MAX_POOL_2D" else "AveragePool"
    y = t.move(standard(n, op, t.move(x * x if squares else x, 3, 1), **window(**options)), 1, 3)
    return ops.sqrt(y) if squares else y


@builtin("FULLY_CONNECTED", quantized=True)
def dense(
    n: Call,
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    keep_num_dims: int = 0,
    weights_format: int = 0,
    **_: int,
) -> Any:
    t.expect(not weights_format, "shuffled weights are not supported")
    if not keep_num_dims and _stored(x).shape[1:] != _stored(weights).shape[1:]:
        x = standard(n, "Reshape", x, cc.constant([-1, _stored(weights).shape[1]], DType.INT64))
    y = standard(n, "MatMul", x, moved(n, weights, 0, 1))
    return (
        biased(n, y, bias, _stored(y).rank - 1)
        if isinstance(y, Quantized)
        else y + n.plain(bias)
        if bias
        else y
    )


@builtin("BATCH_MATMUL", quantized=True)
def batch_matmul(n: Call, a: Any, b: Any, *, adj_x: int = 0, adj_y: int = 0, **_: int) -> Any:
    return standard(n, "MatMul", moved(n, a, -2, -1) if adj_x else a, moved(n, b, -2, -1) if adj_y else b)


@builtin(*_REDUCTIONS, quantized=True)
def reduce(n: Call, x: Any, axes: Value, *, keep_dims: int = 0) -> Any:
    over = sorted(set(t.axes_of(n.numbers(axes), _stored(x).rank)))
    chosen = cc.constant(over, DType.INT64)
    if n.op == "MEAN" and isinstance(x, Quantized) and (x.q.rank, over) == (4, [1, 2]):
        y = moved(n, standard(n, "GlobalAveragePool", moved(n, x, -1, 1)), 1, -1)
        return y if keep_dims else standard(n, "Squeeze", y, chosen)
    return standard(n, f"Reduce{_REDUCTIONS[n.op]}", x, chosen, keepdims=keep_dims, noop_with_empty_axes=1)


@builtin("ARG_MAX", "ARG_MIN")
def arg_reduce(n: Call, x: Value, axis: Value, **_: int) -> Any:
    return standard(n, n.op.title().replace("_", ""), x, axis=n.number(axis), keepdims=0)


@builtin("CUMSUM")
def running_sum(n: Call, x: Value, axis: Value, **options: int) -> Any:
    return standard(n, "CumSum", x, axis, **options)


@builtin("TOPK_V2")
def top_k(n: Call, x: Value, count: Value) -> Any:
    return standard_results(n, "TopK", 2, x, count)


@builtin("LOCAL_RESPONSE_NORMALIZATION")
def lrn(n: Call, x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    size = 2 * min(radius, x.shape[-1]) + 1
    return t.move(
        standard(n, "LRN", t.move(x, -1, 1), size=size, bias=bias, alpha=alpha * size, beta=beta), 1, -1
    )


@builtin("RESIZE_BILINEAR")
def resize(n: Call, x: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Any:
    mode = "half_pixel" if half_pixel_centers else "align_corners" if align_corners else "asymmetric"
    return standard(
        n, "Resize", x, None, None, size, axes=[1, 2], mode="linear", coordinate_transformation_mode=mode
    )


@builtin("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(n: Call, x: Value, *inputs: Any, time_major: int = 0, **options: Any) -> Any:
    """Weights come in the order of the gates: input (which may be left out), forget, cell, output."""
    inputs = tuple(exactly(23, inputs))
    entering, recurrent = (t.move(t.concat([*filter(None, inputs[n : n + 4])], 0), 0, 1) for n in (0, 4))
    x = t.move(x, 1 - time_major, 0)
    states = [t.full((x.shape[1], size), 0, x.dtype) for size in (recurrent.shape[0], inputs[1].shape[0])]
    constants = {f"w{n}": y for n, y in enumerate([recurrent, *inputs[8:17], *inputs[19:]]) if y}
    names = [name if (name := f"w{n}") in constants else "" for n in range(14)]
    step = Node("tflite", "LSTM_STEP", n.name, ["h", "c", "x", *names], ["H", "C"], options)
    body = Body([step], [*map(Port, "hcx")], [*map(Port, "HCH")], constants)
    y = standard_results(n, "Scan", 3, *states, x @ entering, body=body, num_scan_inputs=1)[2]
    return t.move(y, 0, 1 - time_major)


@builtin("LSTM_STEP")
def lstm_step(
    n: Call,
    h: Value,
    c: Value,
    x: Value,
    recurrent: Value,
    *weights: Any,
    fused_activation_function: int,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    **_: int,
) -> tuple[Value, Value]:
    peepholes: list[Any] = [*weights[:2], None, weights[2]]
    biases, (projection, shift), scales = weights[3:7], weights[7:9], weights[9:]
    activation: Any = _ACTIVATIONS[fused_activation_function]
    sums = t.chunks(h @ recurrent + x, 1, x.shape[1] // c.shape[1])

    def gate(number: int, cell: Value) -> Value:
        y = sums[number - 4] + cell * peepholes[number] if peepholes[number] else sums[number - 4]
        y = ops.normalize(y, axes=[1], epsilon=1e-8) * scales[number] if scales[number] else y
        return activation(y + biases[2]) if number == 2 else ops.sigmoid(y + biases[number])

    kept = gate(1, c)
    c = kept * c + (gate(0, c) if len(sums) == 4 else 1 - kept) * gate(2, c)
    c = t.clip(c, -cell_clip, cell_clip) if cell_clip > 0 else c
    h = gate(3, c) * activation(c)
    if projection:
        h = h @ t.move(projection, 0, 1) + (shift or 0)
        h = t.clip(h, -proj_clip, proj_clip) if proj_clip > 0 else h
    return h, c
