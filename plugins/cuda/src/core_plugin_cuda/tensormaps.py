"""Copies of whole tiles by the copy engine, which finds, pads and swizzles them as a tensor map says.

The device makes each map when it knows the buffer's address, and passes it after the buffers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import core_compiler as cc
from core_compiler import Array, DType, ir, ops
from core_compiler.ir import Builder, Expr, Tensor

from .intrinsics import CHUNK, ordered, shared
from .rings import count
from .tiles import Swizzled, pointer


class TensorMap(NamedTuple):
    """In elements of `size` bytes, and with the innermost axis first, as the driver takes it."""

    size: int
    shape: cc.Shape
    strides: cc.Shape
    start: int
    width: int
    rows: int
    """Of the panel that one copy fills."""
    lower: cc.Shape = ()
    upper: cc.Shape = ()
    steps: cc.Shape = ()
    """For an image: how far from its edges the first and last windows start, and how far apart all do."""

    def places(self, at: Sequence[int]) -> list[Array]:
        """For each axis, the coordinates of the panel's elements."""
        columns, rows = at[0] + np.arange(self.width), np.arange(self.rows)[:, None]
        if not self.steps:
            return [columns, at[1] + rows, np.asarray(at[2])]
        places, taps = [columns], at[len(self.shape) :]
        for axis, (low, high, step) in enumerate(zip(self.lower, self.upper, self.steps, strict=True), 1):
            windows = (self.shape[axis] + high - low - 1) // step + 1
            rows, window = np.divmod(rows + (at[axis] - low) // step, windows)
            places.append(low + window * step + taps[axis - 1])
        return [*places, at[len(self.shape) - 1] + rows]

    def panel(self, source: Array, at: Sequence[int]) -> Array:
        places = np.stack(np.broadcast_arrays(*self.places(at)), -1)
        inside = ((places >= 0) & (places < self.shape)).all(-1)
        panel = np.zeros(inside.shape, source.dtype)
        panel[inside] = source[self.start + places[inside] @ self.strides]
        lanes, chunks = CHUNK // self.size, np.arange(panel.size * self.size // CHUNK)
        return np.ravel(panel.reshape(-1, lanes)[chunks ^ chunks // 8 % (self.width // lanes)])


@dataclass(frozen=True, eq=False)
class TileCopy(ir.Intrinsic):
    """Takes where to, the buffer, a signal, whether this block is the one to ask, and coordinates."""

    map: TensorMap | None = None


def _tile_copy(
    name: str, dtype: DType, blocks: int, coordinates: int, template: Callable[[str], str],
    read: Callable[[Array, list[int]], Array], tensor_map: TensorMap | None = None,
) -> TileCopy:  # fmt: skip
    """With several `blocks`, all make the same call, and one asks for a copy that reaches them all."""

    def meaning(destination: Array, source: Array, signal: Array, _asks: bool, *at: int) -> None:
        tile = read(source, [int(x) for x in at])
        destination[np.arange(tile.size)] = tile
        count(signal, nbytes=tile.nbytes)

    params = (f"{dtype}*", f"{dtype}*", "uint64*", "bool", *["int32"] * coordinates)
    emit = {"cuda": "if ($3) " + template(".multicast::cluster" * (blocks > 1))}
    return TileCopy(name, "cuda", params, None, emit, meaning, features=frozenset(["wgmma"]), map=tensor_map)


def _mapped(name: str, dtype: DType, tensor_map: TensorMap, blocks: int) -> TileCopy:
    rank, taps = len(tensor_map.shape), len(tensor_map.steps)
    at = [f'"r"(${4 + n})' if n < rank else f'"h"((unsigned short)${4 + n})' for n in range(rank + taps)]
    names = [f"%{3 + n}" for n in range(rank + taps)]
    ending = f", {{{', '.join(names[rank:])}}}" * bool(taps) + f", {(1 << blocks) - 1}" * (blocks > 1)

    def template(multicast: str) -> str:
        text = (
            f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.{'im2col' if taps else 'tile'}"
            f".mbarrier::complete_tx::bytes{multicast} [%0], [%1, {{{', '.join(names[:rank])}}}], [%2]"
        )
        return ordered(f"{text}{ending};", shared("$0"), f'"l"(&{name})', shared("$2"), *at)

    return _tile_copy(name, dtype, blocks, rank + taps, template, tensor_map.panel, tensor_map)


def packed_copy(dtype: DType, size: int, blocks: int) -> TileCopy:
    """For `size` elements that are already the image of a tile."""

    def template(multicast: str) -> str:
        text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} [%0], [%1], "
        text += f"{size * dtype.size}, [%2]" + f", {(1 << blocks) - 1}" * (blocks > 1)
        return ordered(f"{text};", shared("$0"), '"l"($1)', shared("$2"))

    return _tile_copy("copy_packed", dtype, blocks, 0, template, lambda source, _: source[np.arange(size)])


class Strided(NamedTuple):
    """A view of a buffer that a tensor map can describe. `start` may depend on the block's place."""

    buffer: ir.Buffer
    shape: cc.Shape
    strides: cc.Shape
    start: Expr

    @classmethod
    def of(cls, shape: cc.Shape, element: Callable[..., Expr]) -> Strided | None:
        index = ir.counters(shape)
        load = element(*index)
        if not isinstance(load, ir.Load) or load.mask is not None or load.buffer.size >= 2**31:
            return None
        terms, lanes = ir.terms_of(load.index)[0], CHUNK // load.dtype.size
        strides = tuple(terms.get(i, 0) if n > 1 else lanes for i, n in zip(index, shape, strict=True))
        start = load.index - sum((i * stride for i, stride in zip(index, strides, strict=True)), 0)
        if strides[-1] != 1 or min(strides) <= 0 or math.gcd(*strides[:-1], ir.multiple_of(start)) % lanes:
            return None
        if any(isinstance(x, ir.Load) or (isinstance(x, ir.Var) and x in index) for x in ir.walk(start)):
            return None
        return cls(load.buffer, shape, strides, start)


def windows(x: Tensor, window: ops.Window) -> Strided | None:
    """An image whose pixels under a tap, for a run of windows, the copy engine can collect."""
    reach = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}.get(len(window.size), 0)
    fits = max(*window.spans, *(abs(pad) for pads in window.pads for pad in pads)) < reach
    plain = max(window.strides) <= 8 and min(map(min, window.pads)) >= 0
    return Strided.of(x.shape, lambda *index: x[index]) if fits and plain else None


class Source:
    """Copies tiles of a view: a matrix, or under a `window`, a row for each of its places in an image."""

    def __init__(
        self, name: str, view: Strided, layout: Swizzled, blocks: int = 1, window: ops.Window | None = None
    ) -> None:
        self.view, self.layout, self.window = view, layout, window
        dtype, first = view.buffer.dtype, ir.terms_of(view.start)[1]
        shape, strides, corners = view.shape[::-1], view.strides[::-1], []
        if window:
            last = [after - span + 1 for (_, after), span in zip(window.pads, window.spans, strict=True)]
            corners = [tuple(x)[::-1] for x in ([-before for before, _ in window.pads], last, window.strides)]
        else:  # One more axis, as finely divided as need be, reaches any matrix of a batch.
            first = first if (view.start - first).lo >= 0 <= first else 0
            stride = ir.multiple_of(view.start - first) or CHUNK * strides[1]
            self.matrix = (view.start - first) // stride
            shape, strides = (*shape, self.matrix.hi + 1), (*strides, stride)
        tensor_map = TensorMap(dtype.size, shape, strides, first, layout.width, layout.rows, *corners)
        self.intrinsic = _mapped(f"{name}_map", dtype, tensor_map, blocks)

    def copy(
        self, k: Builder, to: ir.Address, signal: ir.Address, row: Expr, column: Expr | int,
        tap: Sequence[Expr] = (), asks: Expr | bool = True,
    ) -> None:  # fmt: skip
        """Starts to copy the tile whose first element is at `row` and `column`."""
        view, layout, window = self.view, self.layout, self.window
        if window:
            image, *place = ir.unravel(row, (view.shape[0], *window.output(view.shape[1:-1])))
            offsets = [t * dilation for t, dilation in zip(tap, window.dilations, strict=True)]
            at = [*window.source(place, [0] * len(place))[::-1], image, *offsets[::-1]]
        else:
            at = [row, self.matrix]
        for first in range(0, layout.columns, layout.width):
            panel = pointer(to.buffer, to.index + first * layout.rows)
            coordinates = (x.cast(DType.INT32) for x in ir.as_index((column + first, *at)))
            k.call(self.intrinsic, panel, pointer(view.buffer, 0), signal, asks, *coordinates)


def maps_of(kernel: ir.Kernel) -> dict[str, tuple[ir.Buffer, TensorMap]]:
    """By the names of their parameters."""
    found = {}
    for x in kernel.exprs:
        if isinstance(x, ir.Call) and isinstance(x.intrinsic, TileCopy) and x.intrinsic.map:
            assert isinstance(x.args[1], ir.Address)
            found[x.intrinsic.name] = x.args[1].buffer, x.intrinsic.map
    return dict(sorted(found.items()))
