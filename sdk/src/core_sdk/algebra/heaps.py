"""Finds the best few of many without sorting them: a sieve in vectors, and a heap of integer keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from core_compiler import DType, ir
from core_compiler.ir import Expr

_MOST = 2**31 - 1


def grade(x: Expr) -> Expr:
    """An int32 that orders as an element of up to 32 bits does, with NaN the greatest."""
    if x.dtype is DType.UINT32:
        return ir.bitcast(x ^ 2**31, "int32")
    if not x.dtype.is_float:
        return x.cast("int32")
    x = x.cast("float32")
    bits = ir.bitcast(x, "int32")
    return ir.where(x.ne(x), _MOST, ir.where(bits < 0, -(bits & _MOST), bits))


def key_of(graded: Expr, position: Expr) -> Expr:
    """An int64 that is greater for a greater grade, and among equal grades for an earlier position."""
    return graded.cast("int64") << 32 | (_MOST - position.cast("int64"))


def position_of(key: Expr) -> Expr:
    return _MOST - (key & _MOST)


def sieve(k: ir.Builder, extent: int, lanes: int, hopeful: Callable[[Expr, int], Expr]) -> Iterator[Expr]:
    """The positions of `range(extent)`, less each run of `lanes` that is not `hopeful(start, length)`."""
    for start, length in k.tiles(extent, lanes):
        with k.when(hopeful(start, length) if length > 1 else True):
            for i in k.range(length):
                yield start + i


@dataclass(frozen=True)
class Heap:
    """One row of a buffer of int64, whose least key is its first."""

    k: ir.Builder
    keys: ir.Buffer
    row: Expr

    def __getitem__(self, place: Expr | int) -> Expr:
        return self.keys[self.row, place]

    def put(self, place: Expr | int, key: Expr | int) -> None:
        self.k.store(self.keys, (self.row, place), key)

    def sink(self, place: Expr | int, key: Expr, size: Expr | int) -> None:
        """Puts a key in the place of another, and restores the order of the first `size` below it."""
        k = self.k
        key, at, end = k.let(key), k.register(place), k.register(size)
        for _ in k.range(self.keys.shape[1].bit_length() - 1):
            with k.when(2 * at + 1 < end):
                left = k.let(2 * at + 1)
                right = k.let(ir.minimum(left + 1, end - 1))
                lesser = k.let(ir.minimum(self[left], self[right]))
                with k.when(lesser < key):
                    child = k.let(ir.where(self[left].eq(lesser), left, right))
                    self.put(at, lesser)
                    k.set(at, child)
                with k.otherwise():
                    k.set(end, 0)
        self.put(at, key)

    def pop(self, size: Expr) -> Expr:
        """Takes the least key from a heap of `size`, which leaves its last place free."""
        least = self.k.let(self[0])
        self.sink(0, self[size - 1], size - 1)
        return least
