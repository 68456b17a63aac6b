"""The ops that a matrix unit runs, and the usual two ways in which their sums leave it."""

from __future__ import annotations

import numpy as np

import core_compiler as cc
from core_compiler import Array, DType, ir
from core_compiler.ir import Expr, Tensor

from .tiling import Product, transfer


def _sums(x: Tensor, weights: Tensor, *, product: Product) -> cc.Compute:
    return product.sums(x, weights)


def _layer(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    scale: Tensor,
    *,
    product: Product,
    zero: int,
    bounds: tuple[float, float],
    dtype: DType,
    shape: cc.Shape,
) -> cc.Compute:
    sums = product.sums(x, weights)

    def element(*index: Expr) -> Expr:
        *pixel, f = ir.unravel(ir.ravel(index, shape), sums.shape)
        steps = ir.unary("rint", (sums[(*pixel, f)] + bias[f]).cast(DType.FLOAT32) * scale[f])
        return ir.clamp(steps + float(zero), *map(float, bounds)).cast(dtype)

    return cc.Compute(shape, element)


SUMS = cc.Op("tiled_product", _sums, cc.Role.OPAQUE)
LAYER = cc.Op("tiled_layer", _layer, cc.Role.OPAQUE)


def _requantise(to: Array, sums: Array, bias: Array, scale: Array, zero: int, low: int, high: int) -> Array:
    steps = np.rint((sums + bias).astype(np.float32) * scale)
    return np.asarray(np.clip(steps + zero, low, high), to.dtype)


REQUANTISE = ir.Instruction("requantise", _requantise)
"""(to, sums, bias, scale, zero=, low=, high=), with a bias and a scale for each place on the last axis."""


def requantise(k: ir.Builder, w: cc.Workload, to: ir.View, sums: ir.View, first: Expr) -> None:
    """The drain of `LAYER`."""
    buffers = (x for x in w.inputs[2:] if isinstance(x, ir.Buffer))
    bias, scale = (ir.View.of(x, first, to.shape[-1:]) for x in buffers)
    low, high = map(int, w.attrs["bounds"])
    k.issue(REQUANTISE, to, sums, bias, scale, zero=w.attrs["zero"], low=low, high=high)


def store_sums(k: ir.Builder, w: cc.Workload, to: ir.View, sums: ir.View, first: Expr) -> None:
    """The drain of `SUMS`."""
    transfer(k, w.target.machine, to, sums)
