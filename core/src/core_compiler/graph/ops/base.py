"""What the definitions of the primitive ops share."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from ... import ir
from ...dtypes import Shape
from ...ir import Expr, Index, Tensor
from ...sizes import bound, bounds, is_free
from ..compute import Compute
from ..values import PRIMITIVES, Definition, Op, Role, require as require


def primitive(role: Role, forward: Callable[..., Index] | None = None) -> Callable[[Definition], Op]:
    """Decorates the definition of a primitive op."""

    def register(define: Definition) -> Op:
        return PRIMITIVES.setdefault(define.__name__, Op(define.__name__, define, role, forward))

    return register


def require_axes(x: Tensor, axes: Sequence[int]) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < x.rank for axis in axes)
    require(valid, f"axes {list(axes)} must ascend, from 0 to {x.rank - 1}")


def agreed(*sizes: int, problem: str) -> int:
    """The one size that all these must be. Of several spellings, that with the least bound."""
    chosen = sizes[0] if len(set(sizes)) == 1 else min(sizes, key=_plainness)
    for size in set(sizes) - {chosen}:
        require(size <= chosen, problem)
        require(size >= chosen, problem)
    return chosen


def _plainness(size: int) -> tuple[object, ...]:
    return is_free(size), bound(size), len(repr(size)), repr(size)


def broadcast_shape(*shapes: Shape) -> Shape:
    """A free size is taken to equal what it meets, unless its bound is 1, which spreads."""
    problem, result = "the shapes do not broadcast together", []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        wide = [n for n in sizes if bound(n) != 1] or [n for n in sizes if n != 1] or [1]
        result.append(size := agreed(*wide, problem=problem))
        for n in sizes:
            require(n == 1 or n in wide or n * bound(size) >= size, problem)
    return tuple(result[::-1])


def moved(x: Tensor, shape: Shape, source: Callable[..., Sequence[Expr | int]], *others: int) -> Compute:
    """`x` at `source(*index)`. Where an element past a free size might lie outside `x`, it is not read."""

    def inside(index: Index) -> Expr:
        return ir.inside(ir.as_index(source(*index)), bounds(x.shape))

    if is_free(*shape, *x.shape, *others) and not ir.is_const(inside(ir.counters(shape)), 1):
        return Compute(shape, lambda *i: ir.guard(inside(i), x[source(*i)]))
    return Compute(shape, lambda *i: x[source(*i)])


def broadcast_index(index: Sequence[Expr | int], shape: Shape) -> tuple[Expr | int, ...]:
    """Where an `index` of a broadcast result reads a tensor of `shape`."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if bound(n) == 1 else i for i, n in zip(trailing, shape, strict=True))


def replaced(
    index: Sequence[Expr | int], axes: Sequence[int], parts: Sequence[Expr | int]
) -> tuple[Expr | int, ...]:
    """`index` with `parts` at `axes`."""
    changes = dict(zip(axes, parts, strict=True))
    return tuple(changes.get(axis, i) for axis, i in enumerate(index))
