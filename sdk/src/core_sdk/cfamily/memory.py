"""Prints loads and stores."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

from core_compiler import DType, ir
from core_compiler.ir import Expr

from .pieces import Piece, Pieces, Value, bare, cut


class Access(NamedTuple):
    """One read or write. `mask` is the text of its condition, if it has one."""

    offset: str
    lanes: int
    mask: str
    aligned: bool
    part: str = ""
    """Where it reads one lane of an array of vectors: which."""


class Memory(Pieces, ABC):
    @abstractmethod
    def value(self, x: Expr) -> Value: ...

    def scalar(self, x: Expr) -> str:
        return self.value(x)[0].text

    def lanes(self, x: Expr, lanes: int) -> list[Piece]:
        if x.lanes == lanes:
            return self.scatter(self.value(x))
        return [self.named(self.value(x)[0])] * lanes

    @cached_property
    def stores(self) -> list[ir.Store]:
        return [stmt for stmt in ir.statements(self.kernel.body) if isinstance(stmt, ir.Store)]

    @cached_property
    def widths(self) -> dict[ir.Buffer, int]:
        """Without pointers, the lanes of each array's elements. No store may write only some of them."""
        widths: dict[ir.Buffer, int] = {}
        loads = (x for x in self.kernel.exprs if isinstance(x, ir.Load))
        accesses: list[ir.Load | ir.Store] = [*loads, *self.stores]
        for pick, some in ((max, accesses), (min, self.stores)):
            for x in some:
                run = 1 if x.buffer.scope == "local" else min(self.run(x.buffer, x.index, x.mask), 4)
                widths[x.buffer] = pick(widths.get(x.buffer, 1), run)
        return widths

    def run(self, buffer: ir.Buffer, index: Expr, mask: Expr | None) -> int:
        """The widest aligned vectors into which an access can be cut."""
        proved = min(self.dialect.access_bytes, ir.alignment(buffer, index)) // buffer.dtype.size
        return max(min(proved, index.lanes & -index.lanes), 1) if _is_contiguous(index, mask) else 1

    def accesses(self, buffer: ir.Buffer, index: Expr, mask: Expr | None, lanes: int) -> list[Access]:
        """The fewest reads or writes that cover the lanes of `index`."""
        accesses = self._cover(buffer, index, mask, lanes)
        if self.dialect.pointers or (
            index.lo >= 0 and (index.hi < buffer.size or buffer in self.kernel.params)
        ):
            return accesses
        # An array's index may be refused if it is a constant out of bounds, even where it is never reached.
        return [x._replace(offset=self._variable("at", DType.INDEX, 1, x.offset)) for x in accesses]

    def _variable(self, wish: str, dtype: DType, lanes: int, value: str) -> str:
        name = self.identifier(wish)
        self.line(self.dialect.variable(name, self.type(dtype, lanes), value, False))
        return name

    def _cover(self, buffer: ir.Buffer, index: Expr, mask: Expr | None, lanes: int) -> list[Access]:
        masks = [piece.text for piece in self.lanes(mask, lanes)] if mask is not None else [""] * lanes
        if not self.dialect.pointers and (width := self.widths[buffer]) > 1:
            return self._in_vectors(index, masks, width, self.run(buffer, index, mask) >= width)
        split = ir.lane_stride(index) if lanes > 1 else None
        if split is None:
            offsets = [piece.text for piece in self.lanes(index, lanes)]
        else:
            base = self.named(self.value(split[0])[0]).text
            offsets = [f"{base} + {n * split[1]}" if n else base for n in range(lanes)]
        size, proved, widest = buffer.dtype.size, ir.alignment(buffer, index), 1
        if self.dialect.pointers and _is_contiguous(index, mask):
            widest = max(self.dialect.max_lanes, min(self.dialect.access_bytes, proved) // size)
        return [Access(bare(offsets[at]), n, masks[at], proved >= n * size) for at, n in cut(lanes, widest)]

    def _in_vectors(self, index: Expr, masks: list[str], width: int, whole: bool) -> list[Access]:
        accesses = []
        for n in range(0, len(masks), width if whole else 1):
            at = split[0] + n * split[1] if (split := ir.lane_stride(index)) else ir.lanes_of(index, n)
            # Of an index from data, the offset that `//` adds to make it positive could overflow.
            vector, lane = (
                (at // width, at % width) if at.lo > -(2**30) else (at >> width // 2, at & width - 1)
            )
            part = "" if whole else bare(self.scalar(lane))
            accesses.append(Access(bare(self.scalar(vector)), width if whole else 1, masks[n], True, part))
        return accesses

    def load(self, x: ir.Load) -> Value:
        name, dtype, pieces = self.names[x.buffer], self.dialect.stored(x.dtype), []
        for offset, lanes, mask, aligned, part in self.accesses(x.buffer, x.index, x.mask, x.lanes):
            self.declared(dtype, lanes)
            if lanes > 1 and self.dialect.pointers:
                text = self.dialect.load(self.dialect.address(name, offset), x.buffer, dtype, lanes, aligned)
            else:
                text = self.dialect.read(name, x.buffer, offset) + f"[{part}]" * bool(part)
            pieces.append(
                self._masked(mask, Piece(text, dtype, lanes)) if mask else Piece(text, dtype, lanes)
            )
        if len(pieces) != len(self.cut(x.lanes)):
            pieces = list(self.regroup(self.scatter(pieces)))
        if x.dtype is DType.BOOL:
            return tuple(self.compare("!=", p, self.zero(dtype, p.lanes)) for p in pieces)
        return tuple(self.convert(piece, x.dtype) for piece in pieces)

    def _masked(self, mask: str, load: Piece) -> Piece:
        zero = self.zero(load.dtype, load.lanes)
        if self.dialect.pointers:
            return self.select(Piece(mask, DType.BOOL), load, zero)
        # A shading language's select reads both operands.
        name = self._variable("masked", load.dtype, load.lanes, zero.text)
        self.line(f"{self.dialect.branch(bare(mask))} {{ {name} = {load.text}; }}")
        return load._replace(text=name)

    def store(self, stmt: ir.Store) -> None:
        buffer, name, dtype = stmt.buffer, self.names[stmt.buffer], self.dialect.stored(stmt.buffer.dtype)
        value = self.value(stmt.value if buffer.dtype.is_half else stmt.value.cast(dtype))
        accesses = self.accesses(buffer, stmt.index, stmt.mask, stmt.index.lanes)
        if len(accesses) != len(value):
            scalars = iter(self.scatter(value))
            value = tuple(self.gather([next(scalars) for _ in range(a.lanes)]) for a in accesses)
        for (offset, lanes, mask, aligned, _), piece in zip(accesses, value, strict=True):
            if lanes > 1 and self.dialect.pointers:
                text = self.dialect.store(
                    self.dialect.address(name, offset), piece.text, buffer, dtype, lanes, aligned
                )
            else:
                text = self.dialect.write(name, buffer, offset, bare(piece.text))
            self.line(f"{self.dialect.branch(bare(mask))} {{ {text} }}" if mask else text)


def _is_contiguous(index: Expr, mask: Expr | None) -> bool:
    split = ir.lane_stride(index)
    return bool(split and split[1] == 1 and (mask is None or mask.lanes == 1))
