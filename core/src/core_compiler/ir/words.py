"""Makes the types that a machine lacks out of 32-bit words.

A value of 8 or 16 bits is held in a word, and a half type as its bits. One of 64 bits is a pair, of
which only the low word is computed wherever ranges show that to be enough.

In memory, narrow elements share words, as the host lays them out. Tasks must not write parts of one
word, so a buffer that is not written in whole words gets a word for each element. If it is the
result, one more kernel packs it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import cast

from ..dtypes import DType, ceil_div
from ..errors import ScheduleError
from . import pairs
from .affine import lane, lane_stride, multiple_of
from .arith import (
    binary,
    bitcast,
    clamp,
    const,
    guard,
    join,
    lanes_of,
    load_if,
    rebuilt,
    shuffle,
    splat,
    where,
)
from .builder import Builder
from .halves import half_bits, half_value
from .instructions import Issue
from .kernel import Kernel
from .nodes import Address, Apply, Call, Const, Expr, Load, Register, Shuffle, Var
from .pairs import Pair
from .statements import Allocate, Assign, Effect, For, If, Let, Prefetch, Stmt, Store, statements
from .tensors import Buffer

_U32, _I32 = DType.UINT32, DType.INT32
_Words = tuple[Expr, ...]


def in_words(
    kernels: Sequence[Kernel], result: Buffer, missing: Set[str], live: int | None = None
) -> list[Kernel]:
    """Kernels that compute the same `result`, or its first `live` elements, without the `missing` types."""
    buffers = dict.fromkeys(b for kernel in kernels for b in (*kernel.params, *kernel.allocations))
    used = {b.dtype for b in buffers} | {x.dtype for k in kernels for x in k.exprs} - {DType.BOOL}
    if used.isdisjoint(missing):
        return list(kernels)
    stores = [x for kernel in kernels for x in statements(kernel.body) if isinstance(x, Store)]
    ragged = {x.buffer for x in stores if not _fills_words(x.index, x.mask, _share(x.buffer.dtype, missing))}
    ragged |= {b for kernel in kernels for b in kernel.allocations if b.dtype.size < 4}
    memory = {b: _spread(b) if b in ragged else _view(b, missing) for b in buffers if b.dtype in missing}
    narrower = _Narrower(memory, missing)
    narrowed = [replace(kernel, body=narrower.block(kernel.body)) for kernel in kernels]
    if result in memory and memory[result].base is not result:
        narrowed += _packing(memory[result], _view(result, missing), result.size if live is None else live)
    return narrowed


# Memory


def _unsigned(size: int) -> DType:
    return DType(f"uint{8 * size}")


def _share(dtype: DType, missing: Set[str]) -> int:
    """How many elements lie in one unit of memory."""
    return 4 // dtype.size if dtype.size < 4 and _unsigned(dtype.size) in missing else 1


def _view(buffer: Buffer, missing: Set[str]) -> Buffer:
    unit = _unsigned(min(buffer.dtype.size * _share(buffer.dtype, missing), 4))
    view = Buffer(buffer.name, [ceil_div(buffer.nbytes, unit.size)], unit, buffer.scope)
    view.view_of = buffer
    return view


def _spread(buffer: Buffer) -> Buffer:
    return Buffer(f"{buffer.name}_spread", [buffer.size], _U32, buffer.scope)


def _per_unit(words: Buffer) -> int:
    return words.dtype.size // words.base.dtype.size


def _fills_words(index: Expr, mask: Expr | None, share: int) -> bool:
    split = lane_stride(index)
    whole = split and split[1] == 1 and not index.lanes % share and not multiple_of(split[0]) % share
    return share == 1 or bool(whole and (mask is None or mask.lanes == 1))


def _packed(value: Expr, share: int) -> Expr:
    """A word of each `share` lanes."""
    bits, value = 32 // share, value.cast(_U32)
    return _merged([part & (1 << bits) - 1 for part in _columns(value, share)], bits)


def _merged(parts: Sequence[Expr], bits: int) -> Expr:
    return reduce(or_, (part << n * bits for n, part in enumerate(parts)))


def _packing(source: Buffer, view: Buffer, count: int) -> list[Kernel]:
    k, share = Builder(), _per_unit(view)
    for (word,) in k.parallel(ceil_div(count, share)):
        at = word * share + lane(share)
        k.store(view, word, _packed(guard(at < count, source.flat(at)), share))
    return k.finish()


def _read(buffer: Buffer, index: Expr, mask: Expr | None) -> Expr:
    load = buffer.flat(index)
    assert isinstance(load, Load)
    return load if mask is None else load_if(mask, load)


def _unpacked(words: Buffer, index: Expr, mask: Expr | None) -> Expr:
    """The elements at `index`, each at the low end of a word."""
    lanes, split, share = index.lanes, lane_stride(index), _per_unit(words)
    if share == 1:
        return _read(words, index, mask)
    if split and _fills_words(index, mask, share):
        whole = _read(words, split[0] // share + lane(lanes // share), mask)
        word, place = shuffle([whole], [n // share for n in range(whole.lanes * share)]), lane(lanes) % share
    elif index.lo < -(2**30):  # It comes from data, so the offset that `//` would add could overflow.
        position = index.cast(_U32)
        word, place = _read(words, (position / share).cast(_I32), mask), position & share - 1
    else:
        word, place = _read(words, index // share, mask), index % share
    return binary("shr", word, place.cast(_U32) * (32 // share))


def _halves_of(index: Expr) -> tuple[Expr, Expr]:
    """Where the words of a 64-bit element lie."""
    return index * 2, index * 2 + 1


# Values


def _held(dtype: DType) -> DType:
    return _I32 if dtype.is_signed and dtype.size < 8 else _U32


def _wrapped(x: Expr, dtype: DType) -> Expr:
    """The low bits of a word, as a value of a narrow type."""
    spare, x = 32 - 8 * dtype.size, x.cast(_held(dtype))
    lo, hi = (0, 0xFFFF) if dtype.is_half else dtype.limits
    if lo <= x.lo and x.hi <= hi:
        return x
    return x << spare >> spare if dtype.is_signed else x & 2 ** (32 - spare) - 1


def _fits(x: Expr) -> bool:
    return bool(x.dtype.is_integer and _I32.limits[0] <= x.lo and x.hi <= _I32.limits[1])


class _Narrower:
    """Restates statements. A value of a missing type becomes one word or two, and any other is itself."""

    def __init__(self, memory: dict[Buffer, Buffer], missing: Set[str]) -> None:
        self.memory, self.missing = memory, missing - {"bool"}
        self.variables: dict[Expr, _Words] = {}
        self.known: dict[Expr, _Words] = {}
        self.k = Builder()
        """Takes the loops that the current statement's values need before it."""

    def block(self, block: Iterable[Stmt]) -> list[Stmt]:
        body: list[Stmt] = []
        for stmt in block:
            self.known = {}
            values = [] if isinstance(stmt, Prefetch) else [self.value(x) for x in stmt.exprs]
            body += [x for kernel in self.k.finish() for x in kernel.body]
            self.k = Builder()
            for new in self.statement(stmt, values):
                new.source = stmt.source
                body.append(new)
        return body

    def statement(self, stmt: Stmt, values: list[_Words]) -> Sequence[Stmt]:
        match stmt:
            case Let(var) if var.dtype in self.missing:
                words = values[0][: 1 if _fits(var) else 2]
                lets = [Let(type(var)(var.name, x.dtype, var.lanes), x) for x in words]
                self.variables[var] = tuple(let.var for let in lets)
                return lets
            case Let(var):
                return [Let(var, values[0][0])]
            case Assign():
                # Each word of a pair may be computed from both.
                lets = [Let(Var("v", x.dtype, x.lanes), x) for x in values[1][:-1]]
                news = zip(values[0], [*(let.var for let in lets), values[1][-1]], strict=True)
                return [*lets, *[Assign(r, x) for r, x in news if isinstance(r, Register)][::-1]]
            case Allocate(buffer):
                return [Allocate(self.memory.get(buffer, buffer))]
            case Store(buffer):
                return self.store(buffer, values[0][0], values[1], values[2][0] if values[2:] else None)
            case Effect():
                return [Effect(cast(Call, values[0][0]))]
            case Issue():
                raise ScheduleError(
                    "a kernel that issues instructions cannot use a type that the machine lacks"
                )
            case If(_, then, otherwise):
                return [If(values[0][0], self.block(then), self.block(otherwise))]
            case For(var, _, _, unroll, body):
                return [For(var, values[0][0], values[1][0], unroll, self.block(body))]
        return [] if isinstance(stmt, Prefetch) else [replace(stmt)]

    def store(self, buffer: Buffer, index: Expr, value: _Words, mask: Expr | None) -> list[Stmt]:
        words = self.memory.get(buffer, buffer)
        if len(value) == 2:
            high = Let(Var("v", _U32, index.lanes), value[1])  # It may read the word that is written first.
            low_at, high_at = _halves_of(index)
            return [high, Store(words, low_at, value[0], mask), Store(words, high_at, high.var, mask)]
        if (share := _per_unit(words)) == 1:
            return [Store(words, index, value[0].cast(words.dtype), mask)]
        split = lane_stride(index)
        assert split
        return [Store(words, split[0] // share + lane(index.lanes // share), _packed(value[0], share), mask)]

    def value(self, x: Expr) -> _Words:
        if x not in self.known:
            words = self.variables.get(x) or self.compute(x, [self.value(arg) for arg in x.args])
            if x.dtype in self.missing and x.dtype.size == 8 and _fits(x):
                words = pairs.extended(words[0].cast(_I32))
            self.known[x] = tuple(splat(word, x.lanes) for word in words)
        return self.known[x]

    def compute(self, x: Expr, args: list[_Words]) -> _Words:
        if isinstance(x, Load) and x.buffer in self.memory:
            return self.load(x.buffer, args[0][0], args[1][0] if args[1:] else None)
        if all(y.dtype not in self.missing for y in (x, *x.args)):
            plain = tuple(arg[0] for arg in args)
            return (x if plain == x.args else rebuilt(x, plain),)
        match x:
            case Const(value=float(value)):
                return (half_bits(const(value, "float32"), x.dtype),)
            case Const(value=int(value)):
                return pairs.literal(value) if x.dtype.size == 8 else (const(value, _held(x.dtype)),)
            case Shuffle():
                return tuple(shuffle(column, x.picks) for column in zip(*args, strict=True))
            case Apply(op="select"):
                return tuple(where(args[0][0], a, b) for a, b in zip(*args[1:], strict=True))
            case Apply(op="cast"):
                return self.cast(x.args[0], args[0], x)
            case Apply(op="bitcast"):
                return self.bitcast(x.args[0].dtype, args[0], x)
            case Apply():
                return self.apply(x, args)
        assert isinstance(x, Call | Address)
        raise ScheduleError(f"`{x}` hands an intrinsic a type that the machine lacks")

    def load(self, buffer: Buffer, index: Expr, mask: Expr | None) -> _Words:
        words, dtype = self.memory[buffer], buffer.dtype
        if dtype.size == 8:
            return tuple(_read(words, at, mask) for at in _halves_of(index))
        word = _wrapped(_unpacked(words, index, mask), dtype)
        return (word.ne(0) if dtype is DType.BOOL else word,)

    def apply(self, x: Apply, args: list[_Words]) -> _Words:
        dtype = x.args[0].dtype
        if dtype.size < 8:
            result = binary(x.op, args[0][0], args[1][0])
            overflows = x.op in ("add", "sub", "mul", "div", "shl") and (x.lo, x.hi) == dtype.limits
            return (_wrapped(result, dtype) if overflows else result,)
        a, b = (Pair(*arg) for arg in args)
        if x.op in ("lt", "le", "min", "max", "div", "rem") and all(
            _fits(y) and y.lo > -(2**31) for y in x.args
        ):
            result = binary(x.op, a.low.cast(_I32), b.low.cast(_I32))
            return (result,) if x.dtype is DType.BOOL else pairs.extended(result)
        if x.dtype is DType.BOOL:
            return (pairs.compare(x.op, a, b, signed=dtype.is_signed),)
        return pairs.combine(self.k, x.op, a, b, signed=dtype.is_signed)

    def cast(self, source: Expr, words: _Words, result: Expr) -> _Words:
        dtype, x = result.dtype, words[0]
        if source.dtype.is_half and source.dtype in self.missing:
            return (half_value(x, source.dtype),)
        if len(words) == 2:
            if dtype.size == 8 and dtype in self.missing:
                return words
            if dtype.is_float and not _fits(source):
                return (pairs.to_float(Pair(*words), dtype, signed=source.dtype.is_signed),)
            x = x.cast(_I32)
            if dtype.size == 8 and dtype is not DType.INDEX and not _fits(source):
                return (words[1].cast(dtype) << 32 | words[0].cast(dtype),)
        if dtype is DType.INDEX:  # Keeps the range, on which 32-bit addresses depend.
            lost = _fits(result) and (x.lo < result.lo or x.hi > result.hi)
            return ((clamp(x, result.lo, result.hi) if lost else x).cast(dtype),)
        if dtype not in self.missing:
            return (x.cast(dtype),)
        if dtype.is_half:
            return (half_bits(x, dtype),)
        if dtype.size < 8:
            return (_wrapped(x, dtype),)
        if x.dtype.is_float:
            return pairs.from_float(x)
        if x.dtype.size == 8 and x.dtype is not DType.INDEX:
            return x.cast(_U32), (x >> 32).cast(_U32)
        return pairs.extended(x.cast(_U32 if x.dtype is _U32 else _I32))

    def bitcast(self, source: DType, words: _Words, result: Expr) -> _Words:
        """Cuts the lanes into pieces that both types are made of, and puts those together again."""
        dtype = result.dtype
        if source not in self.missing:
            words = (_bits(words[0]),) if source.size < 8 else _columns(bitcast(words[0], _U32), 2)
        if source.size != dtype.size:
            step = 8 * min(source.size, dtype.size, 4)
            shifts = range(0, 8 * min(source.size, 4), step)
            lanes = (lanes_of(x, n).cast(_U32) for n in range(words[0].lanes) for x in words)
            pieces = join([x >> shift & 2**step - 1 for x in lanes for shift in shifts])
            count = 8 * min(dtype.size, 4) // step
            whole = _merged(_columns(pieces, count), step)
            words = _columns(whole, ceil_div(dtype.size, 4))
        if dtype in self.missing:
            return words if dtype.size == 8 else (_wrapped(words[0], dtype),)
        if dtype.size == 8:
            return (bitcast(join([lanes_of(x, n) for n in range(result.lanes) for x in words]), dtype),)
        word = words[0].cast(_U32)
        if dtype.is_half:
            return (half_value(word, dtype).cast(dtype),)
        return (bitcast(word, dtype) if dtype.is_float else word.cast(dtype),)


def _bits(x: Expr) -> Expr:
    if x.dtype.is_half:
        return half_bits(x.cast(DType.FLOAT32), x.dtype)
    return bitcast(x, _U32) if x.dtype.is_float else x.cast(_U32)


def _columns(x: Expr, count: int) -> _Words:
    """Every `count`th lane, from each of the first `count`."""
    return tuple(shuffle([x], range(n, x.lanes, count)) for n in range(count))
