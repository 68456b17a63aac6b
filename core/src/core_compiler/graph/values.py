"""Values, each the result of one op. What a value computes never changes."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..dtypes import Array, DType, Shape
from ..errors import ModelError, ScheduleError
from ..ir import Buffer, Index, Tensor
from ..sizes import Size, Undecided, bounds, describe, free_in, resolve
from .compute import Compute, Procedure, viewed
from .evaluator import Evaluator

ValueLike: TypeAlias = "Value | ArrayLike"
Definition: TypeAlias = Callable[..., Compute | Procedure]

_KEPT_BYTES = 1 << 16
"""Folded constants up to this size are remembered. Larger ones are recomputed, to save memory."""

_MAX_AXES = 32
_MAX_BYTES = 1 << 40


class Role(Enum):
    """How an op fuses with its neighbours."""

    ELEMENTWISE = auto()
    """Reads its inputs, broadcast, at the index that it writes."""
    VIEW = auto()
    """Only renumbers one input, so it costs its readers nothing but address arithmetic."""
    GATHER = auto()
    """Has no reduction, and reads its inputs anywhere."""
    REDUCTION = auto()
    """Leads a kernel, and reads each input element once, so it can compute them as it goes."""
    ANCHOR = auto()
    """Leads a kernel: views fuse into its loads, and elementwise ops into its stores."""
    OPAQUE = auto()
    """Fuses with nothing: its inputs and result are plain buffers, as a library call needs."""


@dataclass(frozen=True, eq=False)
class Op:
    """An operation, given by `define(*tensors, **attrs)`. Calling it adds a value to a graph.

    A one-to-one view also has `forward(index, source_shape, **attrs)`, the place to which it moves
    an element, which lets it fuse into the store of the kernel before it. An op that `folds` gives a
    constant for constants. One that is `in_place` has the memory of its first operand for its result.
    """

    name: str
    define: Definition
    role: Role = Role.ANCHOR
    forward: Callable[..., Index] | None = None
    folds: bool = True
    in_place: bool = False

    def __call__(self, *inputs: ValueLike, **attrs: Any) -> Value:
        typed = [x.dtype for x in inputs if isinstance(x, Value)]
        like = next((dtype for dtype in typed if dtype is not DType.BOOL), None)
        values = tuple(x if isinstance(x, Value) else _operand(x, like) for x in inputs)
        found = _inferred(self, values, attrs)
        return Value(self, values, found.attrs, found.shape, found.dtype)

    def __repr__(self) -> str:
        return self.name


def op(define: Definition) -> Op:
    """Decorates a compute definition, making an op that runs on every target."""
    return Op(define.__name__, define)


def _freeze(attr: Any) -> Any:
    if isinstance(attr, np.ndarray | np.generic):
        attr = attr.tolist()
    return tuple(map(_freeze, attr)) if type(attr) in (list, tuple, range) else attr


def _operand(x: ArrayLike, like: DType | None) -> Value:
    if isinstance(x, Size):
        size = PRIMITIVES["measure"](constant(0, DType.INT64), sizes=(x,), shape=())
        return size if like in (None, DType.INT64) else PRIMITIVES["cast"](size, dtype=like)
    return constant(x, like if type(x) in (int, float) else None)


class Inferred(NamedTuple):
    """What a definition says for operands of given types. `attrs` have their defaults filled in."""

    shape: Shape
    dtype: DType
    attrs: Mapping[str, Any]
    margins: tuple[Size, ...]
    """It holds only while none of these is negative."""
    reads_sizes: bool
    """Whether an element depends on a free size, beyond there being such an element."""


_margins: ContextVar[list[Size] | None] = ContextVar("margins", default=None)


def require(condition: object, problem: str) -> None:
    """For definitions. A comparison of free sizes that only a run can decide is left to each run."""
    if isinstance(condition, Undecided):
        if (margins := _margins.get()) is not None:
            margins.append(condition.margin)
    elif not condition:
        raise ModelError(problem)


def _inferred(op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Inferred:
    frozen = tuple(sorted((key, _freeze(attr)) for key, attr in attrs.items()))
    return _infer(op, tuple((x.shape, x.dtype) for x in inputs), frozen, repr(frozen))


@lru_cache(maxsize=4096)
def _infer(
    op: Op, types: tuple[tuple[Shape, DType], ...], given: tuple[tuple[str, Any], ...], _spelling: str
) -> Inferred:
    """`_spelling` tells 0 from -0.0."""
    parameters = inspect.signature(op.define).parameters.values()
    attrs = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}
    attrs |= dict(given)
    margins: list[Size] = []
    outer = _margins.set(margins)
    try:
        result = op.define(*(viewed(Buffer("x", *kind, "input"), kind[0]) for kind in types), **attrs)
        for size in result.shape:
            require(size >= 0, f"the result would have shape {describe(result.shape)}")
        reads = any(free_in((types, given))) and (isinstance(result, Procedure) or result.reads_sizes)
        return Inferred(result.shape, result.dtype, attrs, tuple(margins), reads)
    except (ModelError, ScheduleError) as error:
        operands = ", ".join(f"{dtype}{describe(shape)}" for shape, dtype in types)
        raise ModelError(f"{op.name}({operands}): {error}") from None
    finally:
        _margins.reset(outer)


def _leaf() -> Compute:
    raise AssertionError("inputs and constants have no definition")


INPUT = Op("input", _leaf, Role.OPAQUE, folds=False)
CONSTANT = Op("constant", _leaf, Role.OPAQUE)

PRIMITIVES: dict[str, Op] = {}
"""The ops of `ops`, by name."""


def _operator(name: str, *, swapped: bool = False) -> Callable[[Value, ValueLike], Value]:
    def apply(self: Value, other: ValueLike) -> Value:
        return PRIMITIVES[name](*((other, self) if swapped else (self, other)))

    return apply


class Value:
    """A tensor in a graph. `origin` names the model's nodes that it came from.

    A value that depends on no input `is_constant`. It is folded when its `array` is asked for,
    from the same definitions that kernels are made from. Its shape may hold free sizes.
    """

    __slots__ = ("_array", "attrs", "dtype", "inputs", "is_constant", "op", "origin", "shape")
    __array_ufunc__ = None

    def __init__(
        self, op: Op, inputs: tuple[Value, ...], attrs: Mapping[str, Any], shape: Shape, dtype: DType
    ) -> None:
        self.op, self.inputs, self.attrs, self.shape, self.dtype = op, inputs, attrs, shape, dtype
        self.is_constant: bool = op.folds and all(x.is_constant for x in inputs) and not any(self.free)
        self.origin: tuple[str, ...] = ()
        self._array: Array | None = None
        if len(shape) > _MAX_AXES or math.prod(filter(None, bounds(shape))) * dtype.size > _MAX_BYTES:
            raise ModelError(f"`{self}` is beyond the limits of a tensor: 32 axes and 1 TiB")

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swapped=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def free(self) -> Iterator[Size]:
        """The free sizes that its definition may use."""
        return free_in((self.shape, *(x.shape for x in self.inputs), *self.attrs.values()))

    @property
    def home(self) -> Value:
        """The value whose memory holds this one."""
        return self.inputs[0].home if self.op.in_place else self

    @property
    def inferred(self) -> Inferred:
        return _inferred(self.op, self.inputs, self.attrs)

    @property
    def reads_sizes(self) -> bool:
        return any(self.free) and self.inferred.reads_sizes

    def array(self) -> Array:
        """The elements of a constant. Do not write to them."""
        if not self.is_constant:
            raise ModelError(f"{self} depends on the model's inputs, where a constant is needed")
        return evaluate([self], {})[0] if self._array is None else self._array

    def discard(self) -> None:
        """Lets go of a constant's elements. Only for a graph that nothing will read again."""
        self._array = None

    def define(self, operands: Sequence[Tensor]) -> Compute | Procedure:
        """This value's definition, over tensors that stand for its inputs."""
        definition = self.op.define(*operands, **self.attrs)
        definition.dtype = self.dtype
        return definition

    def with_inputs(self, *inputs: Value, **attrs: Any) -> Value:
        """The same op on other inputs, with some attributes changed."""
        if inputs == self.inputs and not attrs:
            return self
        value = self.op(*inputs, **{**self.attrs, **attrs})
        value.origin = self.origin
        return value

    def twin(self, inputs: tuple[Value, ...]) -> Value:
        """A value of its own that is equal to this one, on inputs that are equal to this one's."""
        value = Value(self.op, inputs, self.attrs, self.shape, self.dtype)
        value.origin, value._array = self.origin, self._array
        return value

    def label(self, *origin: str) -> Value:
        """Gives an origin to this value and to those before it that have none."""
        for value in topological([self], lambda v: bool(v.origin) or v.op in (INPUT, CONSTANT)):
            if not value.origin and value.op not in (INPUT, CONSTANT):
                value.origin = origin
        return self

    def __repr__(self) -> str:
        return f"{self.op.name}: {self.dtype}{describe(self.shape)}"


def _can_change(array: Array) -> bool:
    base = array.base
    if array.flags.writeable or base is None:
        return array.flags.writeable
    return _can_change(base) if isinstance(base, np.ndarray) else not getattr(base, "readonly", True)


def constant(data: ArrayLike, dtype: DType | str | None = None, *, copy: bool = True) -> Value:
    """A constant value. Python floats become float32.

    An array that could still be written is copied. With `copy=False` the caller vouches that it will not be.
    """
    array = np.asarray(data, DType(dtype).numpy if dtype else None)
    if copy and (array is data or array.base is not None) and _can_change(array):
        array = array.copy()
    if dtype is None and not isinstance(data, np.ndarray | np.generic) and array.dtype == np.float64:
        array = array.astype(np.float32)
    elif type(data) is float and not DType(array.dtype.name).is_float and array != data:
        raise ModelError(f"{data} is not a value of {dtype}; cast the other operand")
    value = Value(CONSTANT, (), {}, array.shape, DType(array.dtype.name))
    value._array = array
    return value


def topological(roots: Iterable[Value], is_leaf: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """The roots and what they depend on, up to and including leaves, inputs first."""
    order: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if value in order:
            continue
        if ready or is_leaf(value):
            order[value] = None
        else:
            stack += [(value, True), *((x, False) for x in reversed(value.inputs))]
    return list(order)


def evaluate(
    roots: Sequence[Value],
    known: Mapping[Value, Array],
    *,
    wide: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """Runs the compute definitions in NumPy, with the free `sizes`. `wide` computes float32 in float64."""
    arrays = dict(known)
    order = topological(roots, lambda v: v in known or v._array is not None)
    readers = Counter(x for value in order for x in value.inputs) + Counter(roots)
    for value in order:
        if value in known:
            continue
        if value._array is not None:
            arrays[value] = value._array
            continue
        exact = _resolved(value, sizes) if sizes else value
        contents = {
            Buffer("x", like.shape, x.dtype, "input"): arrays[x]
            for x, like in zip(value.inputs, exact.inputs, strict=True)
        }
        definition = exact.define(list(contents))
        if isinstance(definition, Procedure):
            arrays[value] = definition.meaning(*contents.values())
        else:
            arrays[value] = Evaluator(contents, wide=wide).compute(definition)
        if value.is_constant and value.nbytes <= _KEPT_BYTES and not wide:
            value._array = arrays[value]
        for x in value.inputs:
            readers[x] -= 1
            if not readers[x]:
                del arrays[x]
    return [arrays[root] for root in roots]


def _resolved(value: Value, sizes: Mapping[str, int]) -> Value:
    """The same op on stand-ins for its inputs, with numbers for the free sizes."""
    inputs = tuple(Value(INPUT, (), {}, resolve(x.shape, sizes), x.dtype) for x in value.inputs)
    attrs = {name: resolve(attr, sizes) for name, attr in value.attrs.items()}
    return Value(value.op, inputs, attrs, resolve(value.shape, sizes), value.dtype)
