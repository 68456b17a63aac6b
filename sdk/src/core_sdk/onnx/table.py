"""The table of lowerings: how each ONNX operator is written with the primitive ops.

A lowering takes the node's `Call`, then its inputs by position (None where one is left out), then
its attributes by their lower-case names, with the defaults of the model's opset filled in. What
was an attribute in one opset and an input in another is thus one parameter.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from core_compiler import DType, Value

from .tensors import cast, expect, widen

if TYPE_CHECKING:
    from .scope import Call

Lowering: TypeAlias = Callable[..., Any]
_L = TypeVar("_L", bound=Lowering)

OPERATORS: dict[str, Lowering] = {}


def operator(*names: str, wide: bool = False) -> Callable[[_L], _L]:
    """Registers a lowering. `wide` computes half types in float32, so that they round only once."""

    def register(lowering: _L) -> _L:
        OPERATORS.update(dict.fromkeys(names, _widened(lowering) if wide else lowering))
        return lowering

    return register


def microsoft(*names: str, wide: bool = False) -> Callable[[_L], _L]:
    """`operator`, in ONNX Runtime's domain, which has no schemas here: the lowering states the defaults."""
    return operator(*(f"com.microsoft.{name}" for name in names), wide=wide)


def exactly(count: int, inputs: Sequence[Any]) -> list[Any]:
    """The inputs of an operator that takes `count`, with None for those left off the end."""
    expect(not any(inputs[count:]), f"it has inputs beyond the {count} that are supported")
    return [*inputs, *[None] * count][:count]


def _widened(lowering: Lowering) -> Lowering:
    @wraps(lowering)
    def lower(n: object, *inputs: Value | None, **attrs: Any) -> Any:
        def narrowed(x: Value) -> Value:
            return cast(x, dtype) if dtype.is_half and x.dtype is DType.FLOAT32 else x

        dtype = next(filter(None, inputs)).dtype
        results = lowering(n, *(x and widen(x) for x in inputs), **attrs)
        return narrowed(results) if isinstance(results, Value) else tuple(map(narrowed, results))

    return lower


class Deferred(ABC):
    """A tensor kept in a cheaper form than a plain value, for the operators that can use it so.

    A rule is a lowering that is given such tensors as they are. Where there is none, or it returns
    NotImplemented, the operator's ordinary lowering gets them `plain`.
    """

    rules: ClassVar[dict[str, Lowering]]
    companions: ClassVar[tuple[type, ...]] = ()
    """The other forms that its rules understand."""

    def __init_subclass__(cls) -> None:
        cls.rules = {}

    @classmethod
    def rule(cls, *names: str) -> Callable[[_L], _L]:
        def register(lowering: _L) -> _L:
            cls.rules.update(dict.fromkeys(names, lowering))
            return lowering

        return register

    @property
    @abstractmethod
    def parts(self) -> tuple[Value, ...]:
        """The values that it is made of."""

    @abstractmethod
    def plain(self, n: Call) -> Value:
        """The tensor itself."""
