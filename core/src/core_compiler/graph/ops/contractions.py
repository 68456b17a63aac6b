"""Products and sliding windows. Images are channels-last: [batch, *spatial, channels].

Products are summed, and returned, in the operands' `DType.accumulator`: float32 for the half types
and int32 for narrow integers, which may differ in sign from each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ... import ir
from ...dtypes import Shape
from ...ir import Expr, Tensor
from ...sizes import bound
from ..compute import Compute, Reduction
from ..values import Role
from .base import agreed, broadcast_index, broadcast_shape, primitive, require
from .reductions import beside, exponentials, widened


@dataclass(frozen=True)
class Window:
    """A window of `size` taps that slides over the spatial axes, padded by (before, after)."""

    size: Shape
    strides: Shape
    pads: tuple[tuple[int, int], ...]
    """For each spatial axis, as the other fields are."""
    dilations: Shape
    """The distance between neighbouring taps; 1 is dense."""

    @classmethod
    def square(cls, size: int, stride: int = 1, pad: int = 0, dilation: int = 1) -> "Window":
        """A window that is alike in two dimensions."""
        return cls((size,) * 2, (stride,) * 2, ((pad, pad),) * 2, (dilation,) * 2)

    def __post_init__(self) -> None:
        ranks = {len(self.size), len(self.strides), len(self.pads), len(self.dilations)}
        require(len(ranks) == 1, "a window needs a size, stride, pads and dilation for each axis")
        require(min((1, *self.size, *self.strides, *self.dilations)) > 0, f"{self} must be positive")

    @property
    def spans(self) -> Shape:
        """The extent from the first tap to the last."""
        return tuple((n - 1) * d + 1 for n, d in zip(self.size, self.dilations, strict=True))

    def output(self, spatial: Shape) -> Shape:
        """The places that it takes along each spatial axis of an input of these sizes."""
        require(len(spatial) == len(self.size), f"the window has {len(self.size)} spatial axes")
        axes = zip(spatial, self.pads, self.spans, self.strides, strict=True)
        return tuple((n + sum(pads) - span) // stride + 1 for n, pads, span, stride in axes)

    def source(self, place: Sequence[Expr], tap: Sequence[Expr | int]) -> list[Expr]:
        """The input position under a `tap` of the window at an output `place`."""
        axes = zip(place, tap, self.strides, self.dilations, self.pads, strict=True)
        return [p * stride + t * dilation - pads[0] for p, t, stride, dilation, pads in axes]

    def read(
        self, x: Tensor, pixel: Sequence[Expr], tap: Sequence[Expr | int], channel: Expr, fill: float
    ) -> Expr:
        """The input under a tap for the output `pixel` (batch, *place), or `fill` in the padding."""
        source = self.source(pixel[1:], tap)
        # With no padding after it, only an output that is past its own size looks past a free one.
        ends = [n if after > 0 else bound(n) for n, (_, after) in zip(x.shape[1:-1], self.pads, strict=True)]
        return ir.guard(ir.inside(source, ends), x[(pixel[0], *source, channel)], fill)


def product(a: Expr, b: Expr) -> Expr:
    return a.cast(a.dtype.accumulator) * b.cast(b.dtype.accumulator)


@primitive(Role.ANCHOR)
def matmul(a: Tensor, b: Tensor) -> Compute:
    """[..., M, K] times [..., K, N]; the leading axes broadcast."""
    require(min(a.rank, b.rank) >= 2, problem := "it takes [..., M, K] and [..., K, N]")
    depth = agreed(a.shape[-1], b.shape[-2], problem=problem)

    def term(*index: Expr) -> Expr:
        *batch, i, j, r = index
        left = a[(*broadcast_index(batch, a.shape[:-2]), i, r)]
        return product(left, b[(*broadcast_index(batch, b.shape[:-2]), r, j)])

    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Compute(shape, term, Reduction("sum", (depth,)))


@primitive(Role.ANCHOR)
def conv(x: Tensor, weights: Tensor, *, window: Window, groups: int = 1, fill: float = 0) -> Compute:
    """Weights are [*window.size, channels / groups, filters]. The padding holds `fill`."""
    require(x.rank == weights.rank and weights.shape[:-2] == window.size, "the weights must fit the window")
    channels, filters = weights.shape[-2:]
    problem = f"the channels and filters do not make {groups} group(s)"
    require(groups > 0 and filters % groups == 0, problem)
    agreed(channels * groups, x.shape[-1], problem=problem)

    def term(*index: Expr) -> Expr:
        (*pixel, f), (*tap, c) = index[: x.rank], index[x.rank :]
        group = f // max(filters // groups, 1) if groups > 1 else 0
        return product(window.read(x, pixel, tap, group * channels + c, fill), weights[(*tap, c, f)])

    shape = (x.shape[0], *window.output(x.shape[1:-1]), filters)
    return Compute(shape, term, Reduction("sum", (*window.size, channels)))


@primitive(Role.ANCHOR)
def pool(x: Tensor, *, window: Window, kind: Literal["max", "sum"]) -> Compute:
    """The greatest or the sum of each window's elements. The padding takes no part."""
    require(kind in ("max", "sum"), f"{kind!r} is not a kind of pooling")
    fill = x.dtype.limits[0] if kind == "max" else 0

    def term(*index: Expr) -> Expr:
        (*pixel, channel), tap = index[: x.rank], index[x.rank :]
        element = window.read(x, pixel, tap, channel, fill)
        return element.cast(x.dtype.accumulator) if kind == "sum" else widened(element)

    shape = (x.shape[0], *window.output(x.shape[1:-1]), x.shape[-1])
    return Compute(shape, term, Reduction(kind, window.size))


@primitive(Role.ANCHOR)
def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float) -> Compute:
    """softmax(scale * q @ k.T + bias) @ v, for q [..., S, D], k [..., T, D] and v [..., T, E]."""
    require(min(q.rank, k.rank, v.rank) >= 2, problem := "each key needs a value")
    agreed(k.shape[-2], v.shape[-2], problem=problem)
    keys = Compute((*k.shape[:-2], k.shape[-1], k.shape[-2]), lambda *i: k[(*i[:-2], i[-1], i[-2])])
    products = matmul.define(q, keys)
    shape = broadcast_shape(products.shape, bias.shape if bias else ())
    for pair in zip(shape[-2:], products.shape[-2:], strict=True):
        agreed(*pair, problem="the bias must broadcast to the scores")
    scores = Compute(
        shape, lambda *i: beside(products, i) * scale + (widened(beside(bias, i)) if bias else 0)
    )
    shifted, total = exponentials(scores, len(shape) - 1)
    weights = Compute(shape, lambda *i: ir.unary("exp", shifted[i]) * (1 / beside(total, i)))
    result = matmul.define(weights.stage.live, v)
    assert isinstance(result, Compute)
    return result
