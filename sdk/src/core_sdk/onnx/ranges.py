"""Types to compute in, so that a result that fits its own type does not overflow on the way."""

from collections.abc import Sequence
from typing import Any

from core_compiler import DType, Value, ops

from . import tensors as t
from .schemas import Schema

_SAFE_IN_HALF = {"Attention", "GroupedMatMul", "Pack", "SequenceMap", "Unpack"}
"""Functions that only move elements, or whose sums are those of matrix products."""


def as_real(x: Value) -> Value:
    """As float32 if that holds every value of its type, or else as float64."""
    return t.cast(x, DType.FLOAT32 if x.dtype.size < 4 or x.dtype is DType.FLOAT32 else DType.FLOAT64)


def saturated(x: Value, dtype: DType) -> Value:
    """A cast in which a float beyond the range of an integer gives its end, and NaN gives 0."""
    if not (x.dtype.is_float and dtype.is_integer):
        return t.cast(x, dtype)
    low, high = dtype.limits
    inside = ops.bit_and(ops.less(float(low), x), ops.less(x, float(high)))
    end = ops.where(ops.less(0, x), t.full((), high, dtype), t.full((), low, dtype))
    return ops.where(ops.bit_or(inside, t.is_nan(x)), t.cast(ops.where(inside, x, 0), dtype), end)


def average(x: Value, count: Value, *axes: int) -> Value:
    """The sum along `axes` over `count`. That of integers is exact, and rounds towards zero."""
    wide = t.cast(x, DType.INT64) if x.dtype.is_integer and x.dtype.size < 8 else t.widen(x)
    count = t.cast(count, wide.dtype)
    if x.dtype.is_float or x.dtype.size < 8:
        return t.cast(t.reduce(wide, "sum", *axes) / count, x.dtype)
    rest = t.reduce(ops.rem(x, count), "sum", *axes)
    whole, rest = t.reduce(x / count, "sum", *axes) + rest / count, ops.rem(rest, count)
    over, under = (t.all_of(ops.less(0, a), ops.less(b, 0)) for a, b in ((whole, rest), (rest, whole)))
    return whole - t.cast(over, x.dtype) + t.cast(under, x.dtype)


def promoted(op: str, inputs: Sequence[Any]) -> list[Any]:
    """The inputs for one of ONNX's function bodies, with all floats of one type, which is not a half.

    The bodies are written as if for float32: they round after every node, and hold float32 constants.
    """
    if op == "CenterCropPad":  # its body sets the shape that is asked for beside an int64 one
        return [inputs[0], t.cast(inputs[1], DType.INT64)]
    floats = {x.dtype for x in inputs if isinstance(x, Value) and x.dtype.is_float}
    if op in _SAFE_IN_HALF and (len(floats) < 2 or op == "SequenceMap"):
        return list(inputs)
    wide = DType.FLOAT64 if DType.FLOAT64 in floats else DType.FLOAT32
    return [t.cast(x, wide) if isinstance(x, Value) and x.dtype.is_float else x for x in inputs]


def restored(schema: Schema, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
    """The results of such a body, in the types that the operator gives for its true `inputs`."""
    given = zip(schema.inputs, inputs, strict=False)
    types = {formal.type_str: x.dtype for formal, x in given if isinstance(x, Value)}
    first = next((dtype for dtype in types.values() if dtype.is_float), None)
    wanted = {n: types.get(formal.type_str, first) for n, formal in enumerate(schema.outputs)}
    return tuple(
        t.cast(y, dtype) if isinstance(y, Value) and y.dtype.is_float and (dtype := wanted.get(n)) else y
        for n, y in enumerate(results)
    )
