"""What the definitions of the primitive ops share."""

from collections.abc import Callable, Sequence

import numpy as np

from ...dtypes import Shape
from ...errors import ModelError
from ...ir import Expr, Index, Tensor
from ..values import PRIMITIVES, Definition, Op, Role


def primitive(role: Role, forward: Callable[..., Index] | None = None) -> Callable[[Definition], Op]:
    """Decorates the definition of a primitive op."""

    def register(define: Definition) -> Op:
        return PRIMITIVES.setdefault(define.__name__, Op(define.__name__, define, role, forward))

    return register


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def require_axes(x: Tensor, axes: Sequence[int]) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < x.rank for axis in axes)
    require(valid, f"axes {list(axes)} must ascend, from 0 to {x.rank - 1}")


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError("the shapes do not broadcast together") from None


def broadcast_index(index: Sequence[Expr | int], shape: Shape) -> tuple[Expr | int, ...]:
    """Where an `index` of a broadcast result reads a tensor of `shape`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if n == 1 else i for i, n in zip(trailing, shape, strict=True))


def replaced(
    index: Sequence[Expr | int], axes: Sequence[int], parts: Sequence[Expr | int]
) -> tuple[Expr | int, ...]:
    """`index` with `parts` at `axes`."""
    changes = dict(zip(axes, parts, strict=True))
    return tuple(changes.get(axis, i) for axis, i in enumerate(index))
