"""The operators of classification networks. Each takes its inputs, then attributes with MXNet's defaults."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import core_compiler as cc
from core_compiler import Value, ops

LOSSES = ("SoftmaxOutput", "Softmax")
"""Their second input is a label, which only training reads."""


def _last(x: Value) -> Value:
    """The primitives are channels-last. The compiler cancels these transposes against each other."""
    return ops.transpose(x, axes=(0, *range(2, x.rank), 1))


def _first(x: Value) -> Value:
    return ops.transpose(x, axes=(0, x.rank - 1, *range(1, x.rank - 1)))


def _along(vector: Value, x: Value, axis: int = 1) -> Value:
    return ops.reshape(vector, shape=(vector.size, *[1] * (x.rank - 1 - axis % x.rank)))


def _window(
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    pad: Sequence[int] = (),
    dilate: Sequence[int] = (),
    layout: str = "NC",
) -> ops.Window:
    if not layout.startswith("NC"):
        raise cc.ModelError(f"the layout {layout} is not supported")
    ones = (1,) * len(kernel)
    pads = tuple((n, n) for n in pad or [0] * len(kernel))
    return ops.Window(tuple(kernel), tuple(stride) or ones, pads, tuple(dilate) or ones)


def convolution(
    x: Value, w: Value, b: Value | None = None, *, num_group: int = 1, no_bias: int = 0, **window: Any
) -> Value:
    filters = ops.transpose(w, axes=(*range(2, w.rank), 1, 0))
    y = ops.conv(_last(x), filters, window=_window(**window), groups=num_group)
    return _first(ops.cast(y + ops.cast(b, dtype=y.dtype) if b else y, dtype=x.dtype))


def dense(x: Value, w: Value, b: Value | None = None, *, flatten: int = 1, no_bias: int = 0) -> Value:
    y = ops.cast((reshape(x, shape=(0, -1)) if flatten else x) @ ops.transpose(w, axes=(1, 0)), dtype=x.dtype)
    return y + b if b else y


def pooling(
    x: Value,
    *,
    pool_type: str = "max",
    global_pool: int = 0,
    pooling_convention: str = "valid",
    count_include_pad: int = 1,
    kernel: Sequence[int] = (),
    **attrs: Any,
) -> Value:
    kind = {"max": "max", "avg": "sum", "sum": "sum"}[pool_type]
    stated = _window(kernel or x.shape[2:], **attrs)
    if global_pool:
        y = ops.reduce(x, kind=kind, axes=range(2, x.rank))
        return ops.cast(y / math.prod(x.shape[2:]) if pool_type == "avg" else y, dtype=x.dtype)
    full = {"valid": 0, "full": 1}[pooling_convention]
    axes = zip(x.shape[2:], stated.size, stated.strides, stated.pads, strict=True)
    overhangs = [(size - n - 2 * pad) % stride * full for n, size, stride, (pad, _) in axes]

    def pooled(y: Value, pads: Sequence[tuple[int, int]]) -> Value:
        more = tuple((before, after + extra) for (before, after), extra in zip(pads, overhangs, strict=True))
        return ops.pool(y, window=ops.Window(stated.size, stated.strides, more, stated.dilations), kind=kind)

    y = pooled(_last(x), stated.pads)
    if pool_type == "avg":
        counted = stated.pads if count_include_pad else [(0, 0)] * len(overhangs)
        sizes = [n + sum(pads) for n, pads in zip(x.shape[2:], counted, strict=True)]
        ones = ops.broadcast(cc.constant(1, y.dtype), shape=(1, *sizes, 1))
        y /= pooled(ones, [(0, 0)] * len(sizes) if count_include_pad else stated.pads)
    return _first(ops.cast(y, dtype=x.dtype))


def batch_norm(
    x: Value,
    *statistics: Value,
    eps: float = 1e-3,
    fix_gamma: int = 1,
    axis: int = 1,
    output_mean_var: int = 0,
) -> Value:
    gamma, beta, mean, variance = (_along(vector, x, axis) for vector in statistics)
    factor = (1 if fix_gamma else gamma) / ops.sqrt(variance + eps)
    return ops.cast(ops.cast(x, dtype=factor.dtype) * factor + (beta - mean * factor), dtype=x.dtype)


def l2_normalization(x: Value, *, mode: str = "instance", eps: float = 1e-10) -> Value:
    axes = {"instance": range(1, x.rank), "channel": [1], "spatial": range(2, x.rank)}[mode]
    count = math.prod(x.shape[axis] for axis in axes)
    return ops.normalize(x, axes=axes, epsilon=eps / count, center=False) / math.sqrt(count)


def local_response(
    x: Value, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2
) -> Value:
    squares = reshape(x * x, shape=(0, 0, -1))
    sums = ops.pool(squares, window=_window([nsize], pad=[nsize // 2]), kind="sum")
    return x * ops.power(ops.reshape(sums, shape=x.shape) * (alpha / nsize) + knorm, -beta)


def activation(x: Value, *, act_type: str) -> Value:
    if act_type == "softrelu":
        return ops.relu(x) + ops.log1p(ops.exp(ops.negate(ops.absolute(x))))
    return {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": ops.tanh}[act_type](x)


def leaky(
    x: Value, gamma: Value | None = None, *, act_type: str = "leaky", slope: float = 0.25, **bounds: float
) -> Value:
    below = {"leaky": x * slope, "elu": ops.expm1(x) * slope, "prelu": gamma and x * _along(gamma, x)}[
        act_type
    ]
    return ops.where(ops.less(0, x), x, below or x)


def softmax(x: Value, *, axis: int = -1, temperature: float = 1, log: bool = False) -> Value:
    return ops.softmax(x / temperature, axis=axis % x.rank, log=log)


def softmax_output(
    x: Value, *, multi_output: int = 0, mode: str = "instance", preserve_shape: int = 0, **training: Any
) -> Value:
    if multi_output or mode == "channel" or preserve_shape:
        return softmax(x, axis=-1 if preserve_shape and not multi_output else 1)
    return ops.reshape(softmax(reshape(x, shape=(0, -1))), shape=x.shape)


def reshape(x: Value, *, shape: Sequence[int], reverse: int = 0) -> Value:
    """0 keeps a size, -1 is inferred, -2 keeps the rest, -3 joins two and -4 splits one in two."""
    order = -1 if reverse else 1
    old, codes, sizes = iter(x.shape[::order]), iter(shape[::order]), list[int]()
    for code in codes:
        if code == -2:
            sizes += old
        elif code == -4:
            whole, a, b = next(old, 1), next(codes, 1), next(codes, 1)
            sizes += [whole // b if a == -1 else a, whole // a if b == -1 else b]
        else:
            size = next(old, 1)
            sizes.append(size * next(old, 1) if code == -3 else code or size)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    return ops.reshape(x, shape=sizes[::order])


def narrow(x: Value, *, axis: int, begin: int = 0, end: int | None = None) -> Value:
    spans = [range(n)[begin:end] if a == axis % x.rank else range(n) for a, n in enumerate(x.shape)]
    return ops.strided_slice(x, starts=[s.start for s in spans], steps=[1] * x.rank, shape=[*map(len, spans)])


def split(x: Value, *, num_outputs: int, axis: int = 1, squeeze_axis: int = 0) -> list[Value]:
    size, axis = x.shape[axis] // num_outputs, axis % x.rank
    parts = [narrow(x, axis=axis, begin=start, end=start + size) for start in range(0, x.shape[axis], size)]
    return [ops.reshape(y, shape=x.shape[:axis] + x.shape[axis + 1 :]) if squeeze_axis else y for y in parts]


def pad(x: Value, *, pad_width: Sequence[int], mode: str = "constant", constant_value: float = 0) -> Value:
    return ops.pad(x, constant_value, pads=[*zip(pad_width[::2], pad_width[1::2], strict=True)], mode=mode)


def dropout(x: Value, *, mode: str = "training", **training: Any) -> Value:
    if mode != "training":
        raise cc.ModelError("dropping at random is for training")
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Convolution": convolution,
    "FullyConnected": dense,
    "Pooling": pooling,
    "BatchNorm": batch_norm,
    "L2Normalization": l2_normalization,
    "LRN": local_response,
    "Activation": activation,
    "LeakyReLU": leaky,
    "softmax": softmax,
    "log_softmax": functools.partial(softmax, log=True),
    **dict.fromkeys((*LOSSES, "SoftmaxActivation"), softmax_output),
    "Reshape": reshape,
    "Flatten": lambda x: reshape(x, shape=(0, -1)),
    "transpose": lambda x, axes=(): ops.transpose(x, axes=axes or range(x.rank)[::-1]),
    "Concat": lambda *parts, dim=1: ops.concat(*parts, axis=dim % parts[0].rank),
    "slice_axis": narrow,
    "SliceChannel": split,
    "Pad": pad,
    "Dropout": dropout,
    "Cast": lambda x, dtype: ops.cast(x, dtype=cc.DType(dtype)),
    "clip": lambda x, a_min, a_max: ops.minimum(ops.maximum(x, a_min), a_max),
    **dict.fromkeys(("_copy", "BlockGrad"), lambda x: x),
    **dict.fromkeys(("add_n", "ElementWiseSum", "_Plus"), lambda *terms: functools.reduce(ops.add, terms)),
    **{name: ops.PRIMITIVES[name] for name in ("relu", "sigmoid", "tanh", "exp", "sqrt")},
    **{
        f"{form}_{op}": op
        for form in ("elemwise", "broadcast")
        for op in (ops.add, ops.sub, ops.mul, ops.div)
    },
    **{
        f"_{name}_scalar": lambda x, scalar, is_int=0, op=op: op(x, scalar)
        for name, op in dict(plus=ops.add, minus=ops.sub, mul=ops.mul, div=ops.div).items()
    },
}
