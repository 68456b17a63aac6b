"""The front of a model of sound: a real Fourier transform, and what is done with its result."""

from dataclasses import dataclass
from typing import Any

import core_compiler as cc
from core_compiler import Value, ops

from ..onnx import tensors as t
from ..onnx.scope import Call
from ..onnx.standard import standard
from ..onnx.table import OPERATORS, Deferred
from .table import builtin


@dataclass(frozen=True)
class Complex(Deferred):
    real: Value
    imaginary: Value

    @property
    def parts(self) -> tuple[Value, ...]:
        return self.real, self.imaginary

    def plain(self, n: Call) -> Value:
        raise cc.ModelError("it does not take complex numbers; take their parts or magnitudes first")


@builtin("RFFT2D")
def transform(n: Call, x: Value, lengths: Value) -> Complex:
    high, wide = (t.at(lengths, 0, axis) for axis in range(2))
    y = standard(n, "DFT", t.unsqueeze(x, -1), wide, cc.constant(-2), onesided=1)
    if (n.number(high), x.shape[-2]) != (1, 1):
        y = standard(n, "DFT", y, high, cc.constant(-3))
    return Complex(t.at(y, -1, 0), t.at(y, -1, 1))


@Complex.rule("tflite.REAL", "tflite.IMAG", "tflite.COMPLEX_ABS")
@builtin("REAL", "IMAG", "COMPLEX_ABS")
def part(n: Call, x: Complex) -> Value:
    if n.op == "COMPLEX_ABS":
        return ops.sqrt(x.real * x.real + x.imaginary * x.imaginary)
    return x.real if n.op == "REAL" else x.imaginary


@Complex.rule(*(f"tflite.{op}" for op in ("RESHAPE", "SQUEEZE", "TRANSPOSE", "SLICE", "STRIDED_SLICE")))
def rearrange(n: Call, x: Complex, *others: Value, **options: Any) -> Complex:
    return Complex(*(OPERATORS[n.node.kind](n, side, *others, **options) for side in x.parts))


@Complex.rule("tflite.SHAPE")
def shape_of(n: Call, x: Complex, **_: int) -> Any:
    return standard(n, "Shape", x.real)
