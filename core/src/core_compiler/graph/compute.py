"""Compute definitions: the one statement of what an op means."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .. import ir
from ..dtypes import Array, DType, Shape
from ..ir import Buffer, Builder, Expr, Index, Tensor
from ..memo import cached_property
from ..sizes import bounds, is_free

ReductionKind: TypeAlias = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class Reduction:
    """Combines an element's values over further indices, of these `extents`."""

    kind: ReductionKind
    extents: Shape

    def identity(self, dtype: DType) -> Expr:
        least, greatest = dtype.limits
        return ir.const({"sum": 0, "prod": 1, "max": least, "min": greatest}[self.kind], dtype)

    def combine(self, total: Expr, term: Expr) -> Expr:
        if self.kind == "sum" and isinstance(term, ir.Apply) and term.op == "mul":
            return ir.fma(term.args[0], term.args[1], total)
        return ir.binary({"sum": "add", "prod": "mul"}.get(self.kind, self.kind), total, term)


class Compute(Tensor):
    """A tensor given by a formula: `element(*index)`, or with a reduction, `element(*index, *r)`.

        Compute((m, n), lambda i, j, r: a[i, r] * b[r, j], Reduction("sum", (depth,)))

    Indexing a plain formula substitutes it. Indexing a reduction reads its `stage`, so that a
    definition can have several steps and none is repeated.

    The shape and the extents may hold free sizes. Past a free extent, a term is the reduction's identity.
    """

    def __init__(
        self, shape: Iterable[int], element: Callable[..., Expr], reduction: Reduction | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.element = element
        self.reduction = reduction
        self._known: dict[Index, Expr] = {}
        self._source: Compute | None = None

    @property
    def live(self) -> Compute:
        """The tensor with its free sizes, if this one has their bounds in their place."""
        return self._source or self

    @cached_property
    def bounded(self) -> Compute:
        """The tensor with each free size's bound in its place. What lies past the size is anything."""
        if not is_free(*self.shape, *self.extents):
            return self
        reduction = self.reduction and Reduction(self.reduction.kind, bounds(self.extents))
        whole = Compute(bounds(self.shape), lambda *i: self.term(ir.as_index(i)), reduction)
        whole._source, whole.dtype = self, self.dtype
        return whole

    @property
    def extents(self) -> Shape:
        """The extents of the reduction, if any."""
        return self.reduction.extents if self.reduction else ()

    @cached_property
    def formula(self) -> tuple[Index, Expr]:
        """A symbolic index, reduction indices included, and the element there."""
        index = ir.counters(self.shape + self.extents)
        return index, self.element(*index)

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        dtype = self.formula[1].dtype
        return DType.INT64 if dtype is DType.INDEX else dtype

    @cached_property
    def stage(self) -> Stage:
        return self._source.stage if self._source else Stage(self.bounded)

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The buffers that the formula loads from."""
        loads = (x for x in ir.walk(self.formula[1]) if isinstance(x, ir.Load))
        return tuple(dict.fromkeys(load.buffer for load in loads))

    @cached_property
    def reads_sizes(self) -> bool:
        """Whether an element depends on a free size."""
        own = is_free(*self.extents) or any(isinstance(x, ir.Free) for x in ir.walk(self.formula[1]))
        return own or any(x.definition.reads_sizes for x in self.reads if isinstance(x, Stage))

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that must be filled at run time before this tensor, in order."""
        direct = [b for b in self.reads if isinstance(b, Stage) and b.scope != "constant"]
        return tuple(dict.fromkeys(s for b in direct for s in (*b.definition.stages, b)))

    def term(self, index: Index) -> Expr:
        """`element(*index)`, in this tensor's dtype."""
        if index not in self._known:
            term = self.element(*index).cast(self.dtype)
            if self.reduction and is_free(*self.extents):
                counts = ir.inside(index[self.rank :], self.extents)
                term = ir.where(counts, term, self.reduction.identity(self.dtype))
            self._known[index] = term
        return self._known[index]

    def at(self, index: Index) -> Expr:
        return self.stage.at(index) if self.reduction else self.term(index)


class Stage(Buffer):
    """The memory that holds a `Compute`.

    If the formula reads only constants, the compiler fills it, once; this is how weights are
    packed. Otherwise it is workspace, which a kernel must fill.
    """

    def __init__(self, definition: Compute) -> None:
        scope: Literal["constant", "global"] = "constant" if is_constant(definition) else "global"
        super().__init__("stage", definition.shape, definition.dtype, scope)
        self.definition = definition

    @property
    def live(self) -> Tensor:
        """The buffer under its definition's free sizes."""
        return viewed(self, self.definition.live.shape)


class Table(Buffer):
    """Literal data for a definition or a schedule to index."""

    def __init__(self, values: ArrayLike, dtype: DType | str) -> None:
        self.data: Array = np.array(values, DType(dtype).numpy, order="C")
        super().__init__("table", self.data.shape, dtype, "constant")


class Procedure(Tensor):
    """A definition that no formula can give, such as a sort: portable loop IR and a NumPy meaning.

    `build(k, out)` writes the result to the buffer `out`. `meaning` takes the op's inputs as arrays.
    """

    def __init__(
        self,
        shape: Iterable[int],
        dtype: DType | str,
        build: Callable[[Builder, Buffer], None],
        meaning: Callable[..., Array],
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = DType(dtype)
        self.build = build
        self.meaning = meaning


def viewed(tensor: Tensor, shape: Shape) -> Tensor:
    """The same elements under another shape, which has free sizes for bounds or the other way about."""
    if tensor.shape == shape:
        return tensor
    view = Compute(shape, lambda *i: tensor[i])
    view.dtype = tensor.dtype
    return view


def is_constant(tensor: Tensor) -> bool:
    """Whether every element is known at compile time."""
    if isinstance(tensor, Compute):
        return all(buffer.scope == "constant" for buffer in tensor.reads) and not tensor.reads_sizes
    return isinstance(tensor, Buffer) and tensor.scope == "constant"


def strides_of(tensor: Tensor) -> Shape | None:
    """The element strides of a tensor that is a plain view of a buffer, or else None."""
    index = ir.counters(tensor.shape)
    load = tensor.at(index)
    if not isinstance(load, ir.Load) or load.mask is not None:
        return None
    terms, _ = ir.terms_of(load.index)
    return tuple(terms.get(i, 0) for i in index) if terms.keys() <= set(index) else None
