"""Every operation, printed as C and as OpenCL C, against NumPy."""

import ctypes
import subprocess
from itertools import product

import numpy as np
import pyopencl as cl
import pytest

import core_compiler as cc
from core_compiler import DType, ir
from core_plugin_opencl import platforms, programs
from core_plugin_opencl.dialect import GpuDialect, OpenCLDialect
from core_sdk import interpreter
from core_sdk.cfamily import CDialect, print_kernels


class PackedDialect(CDialect):
    """Vectors for memory only, as in CUDA."""

    max_lanes = 1
    access_bytes = 16


def run_c(dialect, kernel, arrays, folder):
    (folder / "k.c").write_text(print_kernels([kernel], dialect))
    checks = ["-fsanitize=signed-integer-overflow,shift", "-fsanitize-undefined-trap-on-error"]
    command = ["cc", *dialect.flags, "-O1", *checks, "-march=native", "-shared", "-fPIC", "k.c"]
    subprocess.run([*command, "-o", "k.so", "-lm"], cwd=folder, check=True)
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    ctypes.CDLL(str(folder / "k.so")).k0(pointers, ctypes.c_int64(0), ctypes.c_int64(kernel.tasks))


def run_opencl(dialect, kernel, arrays, _folder):
    device = platforms.choose(cc.Target.parse("opencl").options)
    context = platforms.context(device)
    queue = cl.CommandQueue(context)
    program = programs.build(device, print_kernels([kernel], dialect))
    raw = [array.reshape(-1).view(np.uint8) for array in arrays]
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in raw]
    cl.Kernel(program, "k0")(queue, (kernel.tasks,), (1,), *(x for b in buffers for x in (b, np.uint64(0))))
    for array, buffer in zip(raw, buffers, strict=True):
        cl.enqueue_copy(queue, array, buffer)


@pytest.fixture(params=[CDialect, PackedDialect, OpenCLDialect, GpuDialect])
def check(request, tmp_path):
    """Runs a builder's kernel, and compares the results with the interpreter's."""

    def check(k, contents, rtol=0):
        (kernel,) = k.finish()
        kernel.name = "k0"
        results = [buffer for buffer in kernel.params if buffer not in contents]
        expected = interpreter.run_kernels([kernel], contents, results)
        arrays = {b: cc.aligned_empty(b.nbytes).view(b.dtype.numpy) for b in kernel.params}
        for buffer, array in arrays.items():
            array[:] = np.ravel(contents.get(buffer, 0))
        run = run_c if request.param.language == "c" else run_opencl
        run(request.param(), kernel, list(arrays.values()), tmp_path)
        for buffer, wanted in zip(results, expected, strict=True):
            result = arrays[buffer].reshape(buffer.shape)
            if buffer.dtype.is_half:
                result, wanted = result.astype(np.float32), wanted.astype(np.float32)
            if rtol:
                np.testing.assert_allclose(result, wanted, rtol=rtol, err_msg=buffer.name)
            else:
                np.testing.assert_array_equal(result, wanted, err_msg=buffer.name)

    return check


def edges(dtype):
    if dtype.is_float:
        values = [0, -0.0, 1, -2.5, 0.3, 7.5, 65519, 65520, 1e-7, 3e-5, np.inf, -np.inf, np.nan]
        with np.errstate(over="ignore"):
            return np.array(values).astype(dtype.numpy)
    lo, hi = dtype.limits
    return np.array([min(max(x, lo), hi) for x in (0, 1, -1, 3, -7, 100, hi, lo, hi - 1)], dtype.numpy)


def tabulate(check, dtypes, formulas, lanes=5, rtol=0):
    """Applies `formulas(a, b)` to each pair of edge values of each type."""
    k, contents = ir.Builder(), {}
    for (task,) in k.parallel(-(-169 // lanes)):
        at, size = task * lanes + ir.lane(lanes), -(-169 // lanes) * lanes
        for dtype in dtypes:
            a, b = (ir.Buffer(name, [size], dtype, "input") for name in "ab")
            pairs = np.array(list(product(edges(dtype), repeat=2)), dtype.numpy)
            contents |= {a: np.resize(pairs[:, 0], size), b: np.resize(pairs[:, 1], size)}
            values = formulas(a[at], b[at])
            for result in dict.fromkeys(value.dtype for value in values):
                alike = [value for value in values if value.dtype is result]
                out = ir.Buffer(f"{result} from {dtype}", [len(alike), size], result, "global")
                for n, value in enumerate(alike):
                    k.store(out, (n, at), value)
    check(k, contents, rtol)


def comparisons(a, b):
    return [a < b, a <= b, a.eq(b), a.ne(b), ir.minimum(a, b), ir.maximum(a, b), ir.where(a < b, b, a)]


INTEGERS = [dtype for dtype in DType if dtype.is_integer and dtype is not DType.INDEX]


def test_integers_wrap(check):
    def formulas(a, b):
        count, divisor = b & (8 * a.dtype.size - 1), ir.where(b.eq(0), 1, b)
        quotients = [a / divisor, ir.binary("rem", a, divisor)]
        return [a + b, a - b, a * b, -a, ~a, a & b, a | b, a << count, a >> count, *quotients]

    tabulate(check, INTEGERS, lambda a, b: formulas(a, b) + comparisons(a, b), lanes=3)


def test_bools(check):
    def formulas(a, b):
        return [a & b, a | b, a ^ b, ~a, a.cast("float64"), a.cast("int8"), *comparisons(a, b)]

    tabulate(check, [DType.BOOL], formulas, lanes=23)


def test_floats_keep_nan_and_are_not_contracted(check):
    def formulas(a, b):
        exact = [ir.unary(name, a) for name in ("neg", "floor", "ceil", "rint", "fabs", "sqrt")]
        special = [a + np.inf, a + np.nan, a * -np.inf, a * 0.3 - b * 0.3]
        return [a + b, a * b, a / b, ir.binary("rem", a, b), *exact, *special, *comparisons(a, b)]

    tabulate(check, [dtype for dtype in DType if dtype.is_float], formulas, lanes=3)


def test_math_functions(check):
    def formulas(a, b):
        return [ir.binary("pow", a, b), ir.fma(a, b, a), *(ir.unary(f, a) for f in ir.MATH_FUNCTIONS)]

    tabulate(check, [DType.FLOAT32, DType.FLOAT64], formulas, lanes=3, rtol=2e-6)


def test_casts(check):
    def formulas(a, _):
        small = ir.where(ir.unary("fabs", a) < 100, a, 0) if a.dtype.is_float else a
        names = ("int8", "int64", "bool", "float32", "float64", "float16", "bfloat16")
        return [(small if "int" in name else a).cast(name) for name in names]

    types = ("uint8", "int16", "uint64", "float16", "bfloat16", "float32", "float64")
    tabulate(check, list(map(DType, types)), formulas, lanes=3)


@pytest.mark.parametrize("half", [DType.FLOAT16, DType.BFLOAT16])
def test_every_half_and_every_tie_between_two_converts_exactly(check, half):
    halves = np.arange(1 << 16, dtype=np.uint16).view(half.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = wide / 2 + np.roll(wide, 1) / 2
        floats = np.stack([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x, y = (ir.Buffer("x", halves.shape, half, "input"), ir.Buffer("y", floats.shape, "float32", "input"))
    widened = ir.Buffer("widened", x.shape, "float32", "global")
    narrowed = ir.Buffer("narrowed", y.shape, half, "global")
    k = ir.Builder()
    for (task,) in k.parallel(1 << 14):
        at = task * 4 + ir.lane(4)
        k.store(widened, at, x[at].cast("float32"))
        for row in k.range(4):
            k.store(narrowed, (row, at), y[row, at].cast(half))
    check(k, {x: halves, y: floats})


@pytest.mark.parametrize("lanes", [4, 22])
def test_masks_gathers_shuffles_and_registers(check, lanes):
    x, k = ir.Buffer("x", [128], "int32", "input"), ir.Builder()
    out = ir.Buffer("out", [7, 2, lanes], "int32", "global")
    for (task,) in k.parallel(2):
        at = ir.lane(lanes)
        far = ir.guard(task < 1, x.flat(task * 2**29 + at), 5)
        edge = ir.guard(at * 3 >= 4, x[at * 3 - 4 + task], 6)
        turned = k.register(x[at + task])
        for _ in k.range(3):
            k.set(turned, ir.shuffle([turned], [*range(1, lanes), 0]))
        bytes_ = ir.bitcast(x[task * 4 + at] * 0x01020304, "uint8")
        swapped = ir.bitcast(ir.shuffle([bytes_], range(4 * lanes)[::-1]), "int32")
        scratch = k.local([lanes + 1], "int32")
        k.store(scratch, ir.lane(lanes + 1), x[ir.lane(lanes + 1)])
        k.store(scratch, at + 1, scratch[at])
        k.store(scratch, at, 9, (at % 3).eq(task))
        k.prefetch(x, task * 1000)
        chased = x[x[at].cast("index")]
        values = (far, edge, turned, swapped, scratch[at], chased, (at // 3 + task).cast("int32"))
        for n, value in enumerate(values):
            k.store(out, (n, task, at), value)
    check(k, {x: np.random.default_rng(0).permutation(128).astype(np.int32)})


def test_a_load_of_written_memory_is_repeated_and_any_other_is_not():
    x, out = ir.Buffer("in0", [4], "float32", "input"), ir.Buffer("out", [4], "float32", "global")
    k = ir.Builder()
    for (i,) in k.parallel(4):
        for _ in range(2):
            k.store(out, i, out[i] * out[i] + x[i])
    text = print_kernels(k.finish(), CDialect())
    assert (text.count("in0[task]"), text.count("[task]")) == (1, 5)


def test_intrinsics_expand_their_templates(check):
    languages = ("c", "opencl")
    twice = ir.Intrinsic(
        "twice", "any", ("int32",), "int32", dict.fromkeys(languages, "twice($0)"), lambda x: 2 * x,
        declare=dict.fromkeys(languages, "static int twice(int x) { return 2 * x; }"),
    )  # fmt: skip
    peek = ir.Intrinsic(
        "peek", "any", ("int32*",), "int32", dict.fromkeys(languages, "$out = $0[1]"), lambda p: p[1]
    )
    x, out = ir.Buffer("x", [5], "int32", "input"), ir.Buffer("out", [4], "int32", "global")
    k = ir.Builder()
    for (i,) in k.parallel(4):
        k.store(out, i, k.call(twice, x[i] + 1) + k.call(twice, k.call(peek, x.address(i))))
    check(k, {x: np.arange(5, dtype=np.int32)})


def test_indices_widen_only_when_they_must():
    for size, index in ((2**31 - 1, "int task"), (2**31 + 1, "long long task")):
        out, k = ir.Buffer("out", [size], "uint8", "global"), ir.Builder()
        for (i,) in k.parallel(size):
            k.store(out, i, 1)
        assert f", {index})" in print_kernels(k.finish(), CDialect())
