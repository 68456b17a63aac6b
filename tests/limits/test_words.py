"""Types that a machine lacks, made of words: every operation on the interpreter, against NumPy."""

from itertools import product

import numpy as np
import pytest

from core_compiler import DType, ir
from core_compiler.ir.words import in_words
from core_sdk import interpreter

NARROW = ["bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int64", "uint64"]
MACHINES = [{*NARROW, "int64", "uint64"}, {"int8", "float16", "int64", "bool"}, {"uint16", "int16", "uint64"}]


def values(dtype):
    """The edges of a type, and numbers of every length."""
    dtype, rng = DType(dtype), np.random.default_rng(0)
    if dtype.is_float:
        edges = [0, -0.0, 1, -2.5, 65519, 65520, 1e-7, 3e-5, np.inf, -np.inf, np.nan]
        with np.errstate(over="ignore"):
            return np.array([*edges, *rng.standard_normal(13) * 4.0 ** np.arange(13)]).astype(dtype.numpy)
    lo, hi = dtype.limits
    edges = (0, 1, -1, 7, hi, lo, hi - 1, 2**31, -(2**31), 2**32, 2**32 - 1, 2**56 + 2**32 + 1)
    drawn = (int(rng.integers(-(2**n), 2**n)) for n in range(7, 63, 5))
    return np.array([min(max(x, lo), hi) for x in (*edges, *drawn)], dtype.numpy)


def check(dtype, formula, missing, lanes=4):
    """Applies `formula(k, a, b)` to every pair of values, as it is written and in words."""
    pairs = np.array(list(product(values(dtype), repeat=2)), DType(dtype).numpy)
    pairs = pairs[: len(pairs) // lanes * lanes]
    a, b = (ir.Buffer(name, [len(pairs)], dtype, "input") for name in "ab")
    k, contents = ir.Builder(), {a: pairs[:, 0].copy(), b: pairs[:, 1].copy()}
    for (task,) in k.parallel(len(pairs) // lanes):
        value = formula(k, *(x[task * lanes + ir.lane(lanes)] for x in (a, b)))
        out = ir.Buffer("out", [len(pairs) // lanes, value.lanes], value.dtype, "global")
        k.store(out, (task, ir.lane(value.lanes)), value)
    kernels = k.finish()
    narrowed = in_words(kernels, out, missing)
    used = {x.dtype for kernel in narrowed for x in (*kernel.params, *kernel.allocations)}
    used |= {x.dtype for kernel in narrowed for x in kernel.exprs} - {"bool"}
    assert not used & missing
    (expected,), (found,) = (interpreter.run_kernels(x, contents, [out]) for x in (kernels, narrowed))
    if out.dtype.is_half:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected, strict=True)
    return narrowed


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operations(dtype):
    for op in sorted(ir.OPERATIONS.keys() - {*ir.MATH_FUNCTIONS, "neg", "pow", "fma", "select"}):

        def formula(_, a, b):
            b = b & 8 * a.dtype.size - 1 if op in ("shl", "shr") else b
            return ir.binary(op, a, ir.where(b.eq(0), 1, b) if op in ("div", "rem") else b)

        check(dtype, formula, MACHINES[0])


@pytest.mark.parametrize("missing", MACHINES)
def test_casts(missing):
    def formula(_, a, b):
        if a.dtype.is_float and DType(result).is_integer:
            lo, hi = DType(result).limits
            wide = a.cast("float64" if a.dtype == "float64" else "float32")
            a = ir.where((wide >= lo) & (wide < hi // 2), a, 0)
        return a.cast(result)

    types = [*NARROW, "int32", "uint32", "int64", "uint64", "float32", "float64"]
    for source, result in product(types, repeat=2):
        if source != result and {source, result} & missing:
            check(source, formula, missing)


@pytest.mark.parametrize("missing", MACHINES)
def test_bitcasts(missing):
    sources = ["int8", "uint16", "int32", "int64"]
    for source, result in product(sources, ["uint8", "int16", "uint32", "uint64"]):
        check(source, lambda _, a, b: ir.bitcast(a, result), missing, lanes=8)
    for whole, real in (("int16", "float16"), ("uint16", "bfloat16"), ("int64", "float64")):
        check(whole, lambda _, a, b: ir.bitcast(a, real), missing)
        check(real, lambda _, a, b: ir.bitcast(ir.where(a.ne(a), 1, a), whole), missing)


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_registers_and_local_memory(dtype, lanes):
    def formula(k, a, b):
        total, local = k.register(a), k.local([2, lanes], dtype)
        for turn in k.range(2):
            k.set(total, total * b + total)
            k.store(local, (turn, ir.lane(lanes)), total)
        return local[0, ir.lane(lanes)] - local[1, lanes - 1 - ir.lane(lanes)]

    packs = dtype != "int64" and lanes != 4
    assert len(check(dtype, formula, MACHINES[0], lanes)) == 1 + packs


def test_an_int64_of_known_range_takes_one_word():
    def formula(k, a, _):
        return (k.let(a.cast("int64") & 0xFFFF) / 7 + 5).cast("int32")

    (kernel,) = check("int32", formula, MACHINES[0])
    assert [type(x) for x in kernel.body] == [ir.Let, ir.Store]
