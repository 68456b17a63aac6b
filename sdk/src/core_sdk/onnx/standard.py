"""Lets one operator be written with ONNX's own, so that it gets their rules and their schedules."""

from dataclasses import replace
from typing import Any

from .protos import Node
from .scope import Call

_OPSET = 23


def standard(n: Call, op: str, *inputs: Any, opset: int = _OPSET, **attrs: Any) -> Any:
    """The first result of the operator `op`, on behalf of the node `n`."""
    return standard_results(n, op, 1, *inputs, opset=opset, **attrs)[0]


def standard_results(
    n: Call, op: str, count: int, *inputs: Any, opset: int = _OPSET, **attrs: Any
) -> tuple[Any, ...]:
    names = [str(number) for number in range(len(inputs) + count)]
    node = Node("", op, n.name, names[count:], names[:count], attrs)
    return Call(replace(n.scope, opsets={**n.scope.opsets, "": opset}), node).lower(list(inputs))
