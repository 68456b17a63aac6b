"""What an index gives an expression for: formulas, and memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..dtypes import DType, Shape
from ..errors import ScheduleError
from ..sizes import bounds
from . import affine
from .nodes import Address, Expr, Index, IndexLike, Load, intern


class Tensor:
    """Anything that gives an expression for an index: `tensor[i, j]`."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def __getitem__(self, index: IndexLike) -> Expr:
        return self.at(self.checked(index))

    def at(self, index: Index) -> Expr:
        raise NotImplementedError

    def checked(self, index: IndexLike) -> Index:
        """`index` as one index expression for each axis."""
        parts = affine.as_index(index)
        if len(parts) != len(self.shape):
            raise ScheduleError(f"{len(parts)} indices were given for shape {self.shape}")
        return parts


class Buffer(Tensor):
    """Row-major memory. Along an axis of a free size it has room for the bound.

    "input" and "constant" buffers are read-only. "global" ones outlive a kernel, "shared" ones
    belong to a block of threads, and "local" ones to a thread or task. Any other scope is one of the
    machine's scratchpads.
    """

    view_of: Buffer | None = None
    """The buffer whose memory this one sees as words, on a machine that lacks that one's type."""

    def __init__(self, name: str, shape: Iterable[int], dtype: DType | str, scope: str) -> None:
        self.name = name
        self.shape = bounds(shape)
        self.dtype = DType(dtype)
        self.scope = scope

    @property
    def base(self) -> Buffer:
        """The buffer that owns the memory."""
        return self.view_of or self

    @property
    def readonly(self) -> bool:
        return self.scope in ("input", "constant")

    def at(self, index: Index) -> Expr:
        return self.flat(affine.ravel(index, self.shape))

    def flat(self, offset: Expr | int) -> Expr:
        """The element at a position counted from the buffer's start."""
        return intern(Load, self, affine.as_index(offset)[0], None)

    def address(self, index: IndexLike | None = None) -> Address:
        """A pointer to an element, by default the first."""
        parts = self.checked((0,) * self.rank if index is None else index)
        return self.flat_address(affine.ravel(parts, self.shape))

    def flat_address(self, offset: Expr) -> Address:
        return intern(Address, self, offset)

    def __repr__(self) -> str:
        return f"{self.name}: {self.scope} {self.dtype}{list(self.shape)}"
