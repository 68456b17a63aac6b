"""The tensor cores' instructions: `mma` for a warp, and Hopper's `wgmma` for four.

Both multiply 32 bytes of depth at a time, whatever the type, and hold sums alike: of each 16 x 8
block, lane `4 * g + q` has columns `2 * q` and `2 * q + 1` of rows `g` and `g + 8`.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from core_compiler import Array, DType
from core_compiler.ir import Intrinsic

from .intrinsics import CHUNK, by_warp, intrinsic, ordered, shared

DEPTH_BYTES = 32

PTX_TYPES = {
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.INT8: "s8",
    DType.UINT8: "u8",
    DType.FLOAT32: "f32",
    DType.INT32: "s32",
}


def multiplies(a: DType, b: DType) -> bool:
    """Whether the tensor cores take these operands."""
    return (a.is_half and a is b) or {a, b} <= {DType.INT8, DType.UINT8}


def _list(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{start + n}" for n in range(count)) + "}"


def _operands(constraint: str, name: object, count: int) -> str:
    return ", ".join(f'"{constraint}"(${{{name}_{n}}})' for n in range(count))


def _in_place(total: DType, count: int, text: str, inputs: str = "") -> str:
    """Assembly that turns the sums in argument 0 into the result."""
    copies = " ".join(f"${{out_{n}}} = ${{0_{n}}};" for n in range(count))
    sums = _operands("+f" if total.is_float else "+r", "out", count)
    return f'{copies} asm volatile("{text}" : {sums} : {inputs} : "memory");'


def _spread(product: Array) -> Array:
    """A matrix of sums, as each thread holds it."""
    rows, columns = product.shape
    blocks = product.reshape(rows // 16, 2, 8, columns // 8, 4, 2)
    return blocks.transpose(0, 2, 4, 3, 1, 5).reshape(rows * 2, -1)


def _fragment(words: Array, dtype: DType) -> Array:
    """The 16 rows of a left operand that a warp holds in four registers."""
    return words.reshape(8, 4, 2, 2).transpose(3, 0, 2, 1).reshape(16, 8).copy().view(dtype.numpy)


def _product(a: Array, b: Array, total: DType) -> Array:
    """In float64, so that a sum does not depend on where in a tile it lies."""
    return _spread(a.astype(np.float64) @ b.astype(np.float64).T).astype(total.numpy)


@cache
def load_matrices(dtype: DType, transposed: bool = False) -> Intrinsic:
    """Four matrices of 8 chunks, from shared memory. Lane `8 * i + r` points at row r of matrix i."""

    def meaning(rows: Sequence[Array]) -> Array:
        pairs = np.stack([row[: CHUNK // dtype.size].view(np.uint16) for row in rows])
        matrices = pairs.reshape(4, 8, 8).transpose((0, 2, 1) if transposed else (0, 1, 2))
        return np.ascontiguousarray(matrices).view(np.uint32).reshape(4, 32).T

    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4];"
    template = f'asm volatile("{text}" : {_operands("=r", "out", 4)} : {shared("$0")} : "memory");'
    name = f"load_matrices_{dtype}{'_transposed' * transposed}"
    return by_warp(name, (f"{dtype}*",), "uint32x4", template, meaning)


@cache
def pack(dtype: DType) -> Intrinsic:
    """Two floats, rounded to a half type, as one register of an operand."""
    text = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 %0, %2, %1;"
    return by_warp(
        f"pack_{dtype}",
        ("float32x2",),
        "uint32",
        f'asm("{text}" : "=r"($out) : {_operands("f", 0, 2)});',
        lambda pair: pair.astype(dtype.numpy).view(np.uint32),
    )


@cache
def mma(a: DType, b: DType) -> Intrinsic:
    """Adds the product of 16 rows and 8 columns, given in registers, to a warp's sums."""
    total = a.accumulator

    def meaning(sums: Array, left: Array, right: Array) -> Array:
        columns = right.reshape(8, 4, 2).transpose(0, 2, 1).reshape(8, 8)
        product = _product(_fragment(left, a), columns.copy().view(b.numpy), total)
        return np.asarray(sums + product)

    types = ".".join(PTX_TYPES[dtype] for dtype in (total, a, b, total))
    shape = f"m16n8k{DEPTH_BYTES // a.size}"
    text = f"mma.sync.aligned.{shape}.row.col.{types} {_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(0, 4)};"  # noqa: E501
    template = _in_place(total, 4, text, f"{_operands('r', 1, 4)}, {_operands('r', 2, 2)}")
    params = (f"{total}x4", "uint32x4", "uint32x2")
    return by_warp(f"mma_{a}_{b}", params, f"{total}x4", template, meaning)


_DESCRIBE = """\
// Where wgmma finds a swizzled matrix whose rows are `span` bytes long, in panels `panel` bytes apart.
__device__ __forceinline__ unsigned long long describe(const void *rows, int offset, int span, int panel) {
  const unsigned start = ((unsigned)__cvta_generic_to_shared(rows) & 0x3ffff) >> 4 | panel >> 4 << 16;
  const unsigned long long mode = span == 128 ? 1 : span == 64 ? 2 : 3;
  return mode << 62 | (unsigned long long)(span / 2) << 32 | (start + (offset >> 4));
}"""


@cache
def wgmma(
    a: DType, b: DType, columns: int, span: int, *, panel: int = 0, held: bool = False, fresh: bool = False
) -> Intrinsic:
    """Starts to add the product of 64 rows and some columns to the sums, or to make `fresh` sums of it.

    An operand is `Swizzled` with `span` bytes to a row, and begins some bytes after its pointer. The
    left one may instead be `held` in registers, as `mma` takes it. If the bytes of a `panel` are given,
    the right one's rows are steps of depth.
    """
    total, count = a.accumulator, columns // 2

    def read(memory: Array, rows: int, offset: int, panel: int = 0) -> Array:
        row, byte = np.arange(rows)[:, None], np.arange(DEPTH_BYTES)
        at = offset + row * span + byte
        if panel:
            at = offset + 2 * row // span * panel + 2 * row % span + byte // 2 * span + byte % 2
        return np.asarray(memory.view(np.uint8)[at ^ (at >> 7) % (span // CHUNK) * CHUNK]).view(memory.dtype)

    def meaning(sums: Array, *operands: Any) -> Array:
        *left, right, to = operands
        if held:
            rows = np.concatenate([_fragment(words, a) for words in np.split(left[0], 4)])
        else:
            rows = read(left[0][0], 64, left[1][0])
        product = _product(rows, read(right[0], columns, to[0], panel), total)
        return product if fresh else np.asarray(sums + product)

    params = (f"{total}x{count}", *(["uint32x4"] if held else [f"{a}*", "int32"]), f"{b}*", "int32")
    first = _operands("r", 1, 4) if held else f'"l"(describe($1, $2, {span}, {CHUNK}))'
    second = f'"l"(describe(${len(params) - 2}, ${len(params) - 1}, {span}, {panel or CHUNK}))'
    types = ".".join(PTX_TYPES[dtype] for dtype in (total, a, b))
    operands = f"{_list(count, 4)}, %{count + 4}" if held else f"%{count}, %{count + 1}"
    signs = f", 1, 1{', 0' * (not held)}, {int(panel > 0)}" * a.is_float
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{DEPTH_BYTES // a.size}.{types} "
        f"{_list(0, count)}, {operands}, {int(not fresh)}{signs};"
    )
    return intrinsic(
        f"wgmma_{a}_{b}_{columns}_{span}",
        params,
        f"{total}x{count}",
        _in_place(total, count, text, f"{first}, {second}"),
        meaning,
        needs="wgmma",
        collective=128,
        declare=_DESCRIBE,
    )


def _step(name: str, text: str) -> Intrinsic:
    return intrinsic(name, (), None, ordered(text), needs="wgmma")


begin_products = _step("begin_products", "wgmma.fence.sync.aligned;")
commit_products = _step("commit_products", "wgmma.commit_group.sync.aligned;")


@cache
def await_products(pending: int) -> Intrinsic:
    return _step(f"await_products_{pending}", f"wgmma.wait_group.sync.aligned {pending};")


@cache
def settle(total: DType, count: int) -> Intrinsic:
    """Its argument. It keeps the compiler from reading sums before the wait for them."""
    spelling, template = f"{total}x{count}", _in_place(total, count, "")
    return by_warp(f"settle_{spelling}", (spelling,), spelling, template, lambda sums: sums)
