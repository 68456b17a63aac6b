"""Runs compute definitions in NumPy: for folding, for packing, and as the schedules' oracle."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .. import ir
from ..dtypes import Array, DType
from ..errors import ModelError
from ..ir import Buffer, Expr
from .compute import Compute, Stage, Table

_CHUNK = 1 << 18
"""Elements in the largest temporary worth making."""

UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Evaluator:
    """Evaluates tensors over the contents of their buffers. `wide` computes float32 in float64."""

    def __init__(self, contents: Mapping[Buffer, Array], *, wide: bool = False) -> None:
        self.contents = dict(contents)
        self.wide = wide

    def numpy(self, dtype: DType) -> np.dtype[Any]:
        return (DType.FLOAT64 if self.wide and dtype is DType.FLOAT32 else dtype).numpy

    def read(self, buffer: Buffer) -> Array:
        """The buffer's elements, flat."""
        if buffer not in self.contents:
            assert isinstance(buffer, Stage | Table), f"{buffer} has no contents"
            self.contents[buffer] = (
                buffer.data if isinstance(buffer, Table) else self.compute(buffer.definition)
            )
        flat = np.ascontiguousarray(self.contents[buffer], self.numpy(buffer.dtype)).reshape(-1)
        self.contents[buffer] = flat
        return flat

    def compute(self, tensor: Compute, out: Array | None = None) -> Array:
        """The whole tensor."""
        if out is None:
            out = np.empty(tensor.shape, self.numpy(tensor.dtype))
        if tensor.reduction and 0 in tensor.extents:
            out[...] = _Box(self, {}).value(tensor.reduction.identity(tensor.dtype))
        elif out.size:
            self._fill(tensor, [range(n) for n in tensor.shape + tensor.extents], out)
        return out

    def _fill(self, tensor: Compute, box: list[range], out: Array) -> None:
        """Computes the elements within `box`, halving it until the temporaries are small."""
        index, element = tensor.formula
        factors = (element,)
        is_sum = tensor.reduction is not None and tensor.reduction.kind == "sum"
        if is_sum and isinstance(element, ir.Apply) and element.op == "mul":
            factors = element.args  # type: ignore[assignment]
        spans = [[a for a, i in enumerate(index) if i in used] for used in (set(ir.walk(f)) for f in factors)]
        widest = max(spans, key=lambda axes: math.prod(len(box[a]) for a in axes))
        divisible = [a for a in widest if a < tensor.rank and len(box[a]) > 1]
        if divisible and math.prod(len(box[a]) for a in widest) > _CHUNK:
            axis, half = divisible[0], len(box[divisible[0]]) // 2
            for part in (box[axis][:half], box[axis][half:]):
                self._fill(tensor, [*box[:axis], part, *box[axis + 1 :]], out)
            return

        scope = _Box(self, {i: (a, box[a]) for a, i in enumerate(index) if isinstance(i, ir.Var)}, len(box))
        sizes = [len(span) for span in box]
        kept, reduced = range(tensor.rank), tuple(range(tensor.rank, len(box)))
        values = [scope.value(factor) for factor in factors]
        if len(factors) == 2 and all(sizes[a] == 1 or a in spans[0] + spans[1] for a in reduced):
            result = _contract(values, list(kept), exact=max(max(-f.lo, f.hi) for f in factors) < 1 << 16)
        elif tensor.reduction:
            terms = scope.value(element)
            terms = np.broadcast_to(terms, (*terms.shape[: tensor.rank], *sizes[tensor.rank :]))
            dtype = np.float64 if tensor.dtype.is_float else out.dtype
            with np.errstate(all="ignore"):
                result = UFUNCS[tensor.reduction.kind].reduce(terms, reduced, dtype)
        else:
            result = values[0]
        with np.errstate(all="ignore"):
            out[tuple(slice(box[a].start, box[a].stop) for a in kept)] = result


def _contract(factors: list[Array], kept: list[int], *, exact: bool) -> Array:
    """Sums a product over the axes not kept. `exact`: small integers, which BLAS can multiply."""
    operands: list[Any] = []
    for factor in factors:
        axes = [a for a, n in enumerate(factor.shape) if n > 1]
        operands += [factor.squeeze().astype(np.float64 if exact else factor.dtype, copy=False), axes]
    shape = np.broadcast_shapes(*(factor.shape for factor in factors))[: len(kept)]
    with np.errstate(all="ignore"):
        result = np.einsum(*operands, [a for a in kept if shape[a] > 1], optimize=True)
    return np.reshape(result.astype(np.int64) if exact else result, shape)


class _Box:
    """Evaluates expressions at every index of a box at once; each counter has its own axis."""

    def __init__(
        self, evaluator: Evaluator, counters: Mapping[Expr, tuple[int, range]], rank: int = 0
    ) -> None:
        self.evaluator = evaluator
        self.counters = counters
        self.ones = (1,) * rank
        self.known: dict[Expr, Array] = {}

    def value(self, x: Expr) -> Array:
        if x not in self.known:
            self.known[x] = self._value(x)
        return self.known[x]

    def _value(self, x: Expr) -> Array:
        match x:
            case ir.Const():
                return np.full(self.ones, x.value, self.evaluator.numpy(x.dtype))
            case ir.Var():
                axis, span = self.counters[x]
                return np.arange(span.start, span.stop).reshape(
                    (*self.ones[:axis], -1, *self.ones[axis + 1 :])
                )
            case ir.Affine():
                return np.asarray(
                    sum(self.value(a) * f for a, f in zip(x.args, x.factors, strict=True)) + x.offset
                )
            case ir.Load():
                return self._load(x)
            case ir.Apply(op="bitcast"):
                bits = self.value(x.args[0]).astype(x.args[0].dtype.numpy)
                return ir.perform(x.op, [bits], x.dtype.numpy)
            case ir.Apply():
                return ir.perform(x.op, [self.value(arg) for arg in x.args], self.evaluator.numpy(x.dtype))
        raise ModelError(f"`{x}` cannot stand in a compute definition")

    def _load(self, load: ir.Load) -> Array:
        flat = self.evaluator.read(load.buffer)
        mask = np.True_ if load.mask is None else self.value(load.mask)
        if (view := self._strided(flat, load.index)) is not None:
            return view if mask.all() else np.where(mask, view, flat.dtype.type(0))
        if not mask.any():
            return np.zeros(self.ones, flat.dtype)
        positions = np.where(mask, self.value(load.index), 0)
        _check(positions.min(), positions.max(), flat)
        return np.where(mask, flat.take(positions), flat.dtype.type(0))

    def _strided(self, flat: Array, index: Expr) -> Array | None:
        """The elements at `index` as a view, if it is linear in the counters and stays in bounds."""
        terms, offset = ir.terms_of(index)
        if not terms.keys() <= self.counters.keys():
            return None
        shape, strides = list(self.ones), [0] * len(self.ones)
        for counter, factor in terms.items():
            axis, span = self.counters[counter]
            shape[axis], strides[axis] = len(span), factor
            offset += span.start * factor
        reach = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        if offset + sum(min(r, 0) for r in reach) < 0 or offset + sum(max(r, 0) for r in reach) >= flat.size:
            return None
        bits = flat[offset:].view(f"u{flat.itemsize}")
        return as_strided(bits, shape, [s * flat.itemsize for s in strides], writeable=False).view(flat.dtype)


def _check(first: int, last: int, flat: Array) -> None:
    if first < 0 or last >= flat.size:
        raise ModelError(
            f"a compute definition reads elements {first} to {last} of a tensor of {flat.size}; "
            "clamp the index, or protect the read with ir.guard()"
        )
