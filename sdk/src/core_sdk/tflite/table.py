"""TFLite's operators join the ONNX front end's table, in a domain of their own.

A lowering takes the inputs, and then the fields of the operator's options. Its results are cast or
quantised afterwards, to the types that the file states.
"""

from collections.abc import Callable
from typing import TypeVar

from ..onnx.operators.quantized import Quantized
from ..onnx.table import Lowering, operator

_L = TypeVar("_L", bound=Lowering)

MOVES: set[str] = set()
"""The operators that only pick elements, and so are given a quantised tensor's integers.

They are also told the `fill` that stands for zero.
"""


def builtin(*names: str, quantized: bool = False) -> Callable[[_L], _L]:
    """With `quantized`, the lowering is given `Quantized` tensors as they are."""
    kinds = [f"tflite.{name}" for name in names]
    return lambda lowering: operator(*kinds)(Quantized.rule(*kinds * quantized)(lowering))


def move(*names: str) -> Callable[[_L], _L]:
    MOVES.update(names)
    return builtin(*names)
