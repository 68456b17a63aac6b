"""Products and sliding windows: where most schedules are, and most of their mistakes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import core_compiler as cc
from core_compiler import DType, Shape, ops

from ..algebra.packed import packed_matmul
from . import models
from .case import Case, Draw

_TYPES = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "bfloat16": ("bfloat16", "bfloat16"),
    "u8i8": ("uint8", "int8"),
    "i8i8": ("int8", "int8"),
    "u8u8": ("uint8", "uint8"),
    "int32": ("int32", "int32"),
    "float64": ("float64", "float64"),
}
_FLOATS = ("float32", "float16")
_NARROW = ("float16", "bfloat16", "u8i8")


@dataclass(frozen=True)
class _Product:
    """A matmul, or with a window a convolution. The default run has it in the `usual` types."""

    a: Shape
    b: Shape
    window: ops.Window | None = None
    groups: int = 1
    constant: bool = True
    usual: tuple[str, ...] = ("float32",)

    def __call__(self, types: str, d: Draw) -> cc.Value:
        left, right = _TYPES[types]
        a, b = d.input(self.a, left), (d.constant if self.constant else d.input)(self.b, right)
        if self.window is None:
            return ops.matmul(a, b)
        fill = 0 if a.dtype.is_float else 3
        return ops.conv(a, b, window=self.window, groups=self.groups, fill=fill)


_SAME, _HALVING, _POINT = ops.Window.square(3, 1, 1), ops.Window.square(3, 2, 1), ops.Window.square(1)
_ODD = ops.Window((2, 3), (1, 2), ((0, 1), (3, 0)), (3, 2))
_CUBE = ops.Window((2,) * 3, (1,) * 3, ((1, 0),) * 3, (1,) * 3)

_PRODUCTS = {
    "matmul.primes": _Product((13, 29), (29, 67), usual=tuple(_TYPES)),
    "matmul.tiles": _Product((32, 64), (64, 64), usual=("float32", *_NARROW)),
    "matmul.inputs": _Product((17, 23), (23, 35), constant=False, usual=("float32", "u8i8")),
    "matmul.batched": _Product((2, 3, 9, 16), (2, 3, 16, 24), constant=False, usual=_FLOATS),
    "matmul.broadcast": _Product((2, 1, 5, 7), (3, 7, 19)),
    "matmul.tokens": _Product((2, 7, 24), (24, 40), usual=()),
    "matmul.row": _Product((1, 131), (131, 70), usual=("float32", "u8i8")),
    "matmul.column": _Product((37, 45), (45, 1), constant=False),
    "matmul.one": _Product((1, 1), (1, 1), constant=False),
    "matmul.deep": _Product((3, 1031), (1031, 17)),
    "matmul.empty": _Product((3, 0), (0, 5), constant=False),
    "matmul.large": _Product((131, 96), (96, 145), usual=()),
    "conv.3x3": _Product((1, 7, 9, 5), (3, 3, 5, 19), _SAME, usual=("float32", "u8u8")),
    "conv.3x3-wide": _Product((1, 10, 9, 32), (3, 3, 32, 32), _SAME, usual=("float32", *_NARROW)),
    "conv.3x3-deep": _Product((2, 14, 13, 64), (3, 3, 64, 64), _SAME, usual=()),
    "conv.3x3-valid": _Product((2, 8, 7, 16), (3, 3, 16, 24), ops.Window.square(3)),
    "conv.stem": _Product((1, 13, 11, 3), (7, 7, 3, 16), ops.Window.square(7, 2, 3)),
    "conv.small-stem": _Product((1, 11, 13, 3), (3, 3, 3, 32), _HALVING, usual=("u8i8",)),
    "conv.pointwise": _Product((2, 5, 3, 24), (1, 1, 24, 35), _POINT, usual=("float32", "i8i8")),
    "conv.shortcut": _Product((1, 7, 7, 16), (1, 1, 16, 32), ops.Window.square(1, 2)),
    "conv.dilated": _Product((1, 7, 9, 3), (2, 3, 3, 7), _ODD),
    "conv.inputs": _Product((1, 5, 6, 7), (3, 3, 7, 9), _HALVING, constant=False),
    "conv.grouped": _Product((1, 5, 6, 12), (3, 3, 4, 18), _SAME, 3),
    "conv.depthwise": _Product((2, 7, 9, 19), (3, 3, 1, 19), _SAME, 19, usual=("float32", "u8i8")),
    "conv.depthwise-strided": _Product((1, 9, 8, 32), (3, 3, 1, 32), _HALVING, 32, usual=_FLOATS),
    "conv.depthwise-5x5": _Product((1, 6, 4, 40), (5, 5, 1, 40), ops.Window.square(5, 1, 2), 40, usual=()),
    "conv.depthwise-dilated": _Product((1, 7, 9, 8), (2, 3, 1, 8), _ODD, 8, constant=False, usual=()),
    "conv.multiplier": _Product((1, 5, 5, 3), (3, 3, 1, 6), _SAME, 3),
    "conv.one-pixel": _Product((1, 1, 1, 8), (3, 3, 8, 8), _SAME, usual=()),
    "conv.1d": _Product((2, 23, 5), (3, 5, 17), ops.Window((3,), (2,), ((1, 2),), (1,))),
    "conv.3d": _Product((1, 3, 4, 5, 2), (2, 2, 2, 2, 5), _CUBE),
}

_REQUANTISED = {"matmul": "matmul.primes", "conv": "conv.3x3", "depthwise": "conv.depthwise"}

_POOLS = {
    "max": ((2, 7, 9, 19), _HALVING, "max", ("float32", "uint8")),
    "sum": ((1, 6, 7, 35), _SAME, "sum", ("float32", "uint8")),
    "dilated": ((1, 7, 9, 5), _ODD, "max", ("float16",)),
    "wide": ((1, 9, 11, 19), ops.Window.square(7, pad=3), "max", ("float32",)),
    "global": ((2, 5, 5, 16), ops.Window.square(5), "sum", ()),
    "1d": ((1, 5, 1), ops.Window((2,), (2,), ((1, 1),), (1,)), "max", ("float32",)),
}

_ATTENTIONS = {  # leading axes, queries, keys, depth, width, the bias's shape, usual types
    "primes": ((2,), 7, 37, 13, 19, None, ("float32",)),
    "heads": ((1, 2), 32, 32, 32, 32, (1, 1, 1, 32), _FLOATS),
    "tails": ((2,), 19, 67, 64, 64, (19, 67), _FLOATS),
    "decode": ((3,), 1, 131, 16, 16, None, ()),
}


def _pool(shape: Shape, window: ops.Window, kind: str, dtype: str, d: Draw) -> cc.Value:
    negative = (-2, -1) if "float" in dtype else None  # so that padding with zeros would show
    return ops.pool(d.input(shape, dtype, negative), window=window, kind=kind)


def _attention(name: str, dtype: str, d: Draw) -> cc.Value:
    lead, queries, keys, depth, width, bias, _ = _ATTENTIONS[name]
    shapes = [(*lead, queries, depth), (*lead, keys, depth), (*lead, keys, width), bias]
    return ops.attention(*(d.input(s, dtype, (-2, 2)) for s in shapes if s), scale=depth**-0.5)


def _dense(d: Draw) -> cc.Value:
    y = ops.gelu(d.input((11, 24)) @ d.weights((24, 37)) + d.constant((37,)))
    return y + d.input((11, 37))


def _transposed(d: Draw) -> cc.Value:
    a, b = (ops.transpose(d.input(s), axes=(0, 2, 1)) for s in ((2, 19, 7), (2, 21, 19)))
    return ops.transpose(ops.relu(a @ b), axes=(0, 2, 1))


def _split_heads(d: Draw) -> cc.Value:
    x = ops.strided_slice(d.input((9, 40)), starts=(0, 3), steps=(1, 1), shape=(9, 32))
    y = ops.reshape(x @ d.weights((32, 48)) + d.constant((48,)), shape=(9, 4, 12))
    return ops.transpose(y, axes=(1, 0, 2))


def _residual(d: Draw) -> cc.Value:
    x = d.input((1, 8, 7, 16))
    return ops.relu(models.layer(d, x, 16, 3) + x)


def _channels_first(groups: int, d: Draw) -> cc.Value:
    x = ops.transpose(d.input((1, 6, 7, 9)), axes=(0, 2, 3, 1))
    return ops.transpose(models.relu6(models.layer(d, x, 6, 3, 1, groups)), axes=(0, 3, 1, 2))


def _requantised(product: str, d: Draw) -> cc.Value:
    """The scale is a power of two, so that rounding leaves no doubt."""
    total = _PRODUCTS[product]("u8i8", d)
    total = total + d.constant(total.shape[-1:], "int32", (-999, 999))
    scaled = ops.rint(ops.cast(total, dtype=DType.FLOAT32) * 2.0**-9) + 128.0
    return ops.cast(ops.minimum(ops.maximum(scaled, 0.0), 255.0), dtype=DType.UINT8)


def _rounded(d: Draw) -> cc.Value:
    y = _PRODUCTS["conv.pointwise"]("float16", d) + d.constant((35,))
    return ops.cast(ops.relu(y), dtype=DType.FLOAT16)


def _block(shape: Shape, filters: int, stride: int, d: Draw) -> cc.Value:
    return models.inverted_residual(d, d.input(shape), filters, stride)


def _packed(rows: int, d: Draw) -> cc.Value:
    weights = (
        d.constant((37, 32), "uint8"),
        d.constant((37, 2), "float32", (-0.1, 0.1)),
        d.constant((), "uint8", (8, 8)),
    )
    return packed_matmul(d.input((rows, 64)), *weights, bits=4, block=32)


def _named(name: str, dtype: str) -> str:
    return f"{name}-{dtype}".removesuffix("-float32")


def cases() -> Iterator[Case]:
    for name, product in _PRODUCTS.items():
        for types in dict.fromkeys(("float32", *_NARROW, *product.usual)):
            yield Case(_named(name, types), partial(product, types), types not in product.usual)
    for name, (shape, window, kind, usual) in _POOLS.items():
        for dtype in ("float32", "float16", "uint8", "int8"):
            build = partial(_pool, shape, window, kind, dtype)
            yield Case(_named(f"pool.{name}", dtype), build, dtype not in usual)
    for name, (*_, usual) in _ATTENTIONS.items():
        for dtype in ("float32", "float16", "bfloat16"):
            build = partial(_attention, name, dtype)
            yield Case(_named(f"attention.{name}", dtype), build, dtype not in usual)
    yield Case("packed_matmul.row", partial(_packed, 1))
    yield Case("packed_matmul.rows", partial(_packed, 11), thorough=True)
    yield Case("fused.dense", _dense)
    yield Case("fused.transposed-matmul", _transposed)
    yield Case("fused.split-heads", _split_heads)
    yield Case("fused.residual", _residual)
    yield Case("fused.channels-first", partial(_channels_first, 1))
    yield Case("fused.channels-first-depthwise", partial(_channels_first, 6))
    for name, source in _REQUANTISED.items():
        build = partial(_requantised, source)
        yield Case(f"fused.requantised-{name}", build, name == "depthwise", requantised=True)
    yield Case("fused.rounded", _rounded)
    yield Case("model.inverted-residual", partial(_block, (1, 14, 13, 16), 16, 1), cramped=True)
    yield Case("model.inverted-strided", partial(_block, (2, 15, 14, 8), 24, 2), thorough=True, cramped=True)
    for name in ("matmul.large", "matmul.deep", "conv.3x3-wide", "conv.3x3-deep"):
        build = partial(_PRODUCTS[name], "float32")
        yield Case(f"{name}-cramped", build, thorough="deep" in name, cramped=True)
    # A grid needs this much work before Winograd's algorithm pays.
    heavy = partial(_Product((1, 28, 27, 64), (3, 3, 64, 64), _SAME), "float32")
    yield Case("conv.3x3-heavy", heavy, thorough=True, cramped=True, applies=lambda m: m.execution == "grid")
    yield Case("model.convnet", models.convnet, thorough=True)
    yield Case("model.transformer", models.transformer, thorough=True)
