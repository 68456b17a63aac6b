import inspect

import numpy as np
import pytest

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import interpreter

X = ir.Buffer("x", (4, 64), "float32", "input")
OUT = ir.Buffer("out", (4, 64), "float32", "global")
DATA = np.arange(256, dtype=np.float32).reshape(4, 64)

SWAP = ir.Intrinsic(
    "swap", "toy", ("float32",), "float32", {}, lambda x: [x[n ^ 1] for n in range(32)], collective=32
)
SYNC = ir.Intrinsic("sync", "toy", (), None, {}, lambda: None, collective=32)


def _copy(to, source, count):
    to[:count] = source[:count]


COPY = ir.Intrinsic("copy", "toy", ("float32*", "float32*", "int32"), None, {}, _copy)


def interpret(schedule):
    k = ir.Builder()
    schedule(k)
    return interpreter.run_kernels(k.finish(), {X: DATA}, [OUT])[0]


def fault_of(schedule, kind):
    """The fault, which must point at the line marked `# here`."""
    with pytest.raises(interpreter.Fault) as caught:
        interpret(schedule)
    lines, first = inspect.getsourcelines(schedule)
    line = first + next(n for n, text in enumerate(lines) if "# here" in text)
    assert (caught.value.kind, caught.value.source) == (kind, f"{__file__}:{line}")
    return str(caught.value)


@pytest.mark.parametrize("execution", ["tasks", "grid"])
def test_a_model_runs_for_a_machine_that_is_not_here(execution):
    class Plugin:
        @cc.hookimpl
        def targets(self):
            machine = cc.Machine(execution, max_threads=64)
            return [cc.TargetKind("toy", describe=lambda _: machine)]

    rng = np.random.default_rng(0)
    graph = cc.Graph()
    weights = rng.normal(size=(3, 3, 3, 5)).astype("float32")
    y = ops.conv(graph.input("x", (1, 7, 9, 3)), weights, window=ops.Window.square(3, 2, 1))
    graph.output("y", ops.softmax(ops.relu(y), axis=3))
    inputs = {"x": rng.normal(size=(1, 7, 9, 3)).astype("float32")}
    lowering = cc.lower(graph, cc.Target.parse("toy", cc.Registry(Plugin())))
    np.testing.assert_allclose(interpreter.run(lowering, inputs), graph.evaluate(inputs), rtol=1e-4)


def test_loops_of_uneven_length_and_branches():
    def prefix_sums(k):
        for i, j in k.parallel(4, 64):
            total = k.register(0.0)
            for r in k.range(j + 1):
                with k.when((r % 2).eq(0)):
                    k.set(total, total + X[i, r])
            k.store(OUT, (i, j), total)

    assert np.array_equal(interpret(prefix_sums), (DATA * (np.arange(64) % 2 == 0)).cumsum(1))


def test_a_guarded_overrun_is_found():
    def shifted(k):
        for i, j in k.parallel(4, 64):
            k.store(OUT, (i, j), ir.guard(j < 65, X[i, j + 1]))  # here

    assert "task 255 is out of bounds at 256" in fault_of(shifted, "bounds")


def test_a_false_assumption_is_found():
    def hopeful(k):
        for i, j in k.parallel(4, 64):
            k.store(OUT, (i, j), X[i, k.assume(j, 0, 31)])  # here

    assert "assumes 0 to 31" in fault_of(hopeful, "bounds")


def test_a_missed_store_is_found():
    def short(k):
        for i, j in k.parallel(4, 63):
            k.store(OUT, (i, j), X[i, j])  # here

    assert "out[0, 63] is never written" in fault_of(short, "unwritten")


def test_unwritten_memory_is_a_fault_only_if_it_reaches_the_result():
    def staged(k, used=64):
        for (i,) in k.parallel(4):
            row = k.local((64,), "float32")
            k.store(row, ir.lane(60), X[i, ir.lane(60)])
            value = k.let(row[ir.lane(64)])  # here
            k.store(OUT, (i, ir.lane(64)), ir.where(ir.lane(64) < used, value, 0.0))

    assert "[60], which nothing has written" in fault_of(staged, "unwritten")
    assert np.array_equal(interpret(lambda k: staged(k, 60)), DATA * (np.arange(64) < 60))


def test_tasks_that_accumulate_into_one_place_race():
    def split(k):
        for i, j in k.parallel(4, 64):
            k.store(OUT, (i, j), 0.0)
        for i, j in k.parallel(4, 64):
            k.store(OUT, (0, j), OUT[0, j] + X[i, j])  # here

    assert "race" in fault_of(split, "race")


def test_tasks_may_write_one_place_only_if_they_agree():
    def overlapping(k, skew=1.0):
        for i, tile in k.parallel(4, 2):
            j = tile * 24 + ir.lane(40)
            k.store(OUT, (i, j), X[i, j] + tile.cast("float32") * skew)  # here

    fault_of(overlapping, "race")
    assert np.array_equal(interpret(lambda k: overlapping(k, 0.0)), DATA)


def test_shared_memory_needs_a_barrier_before_reading():
    def reverse(k, barrier=False):
        for block, thread in k.grid(4, 64):
            row = k.shared((64,), "float32")
            k.store(row, thread, X[block, thread])
            if barrier:
                k.barrier()
            k.store(OUT, (block, thread), row[63 - thread])  # here

    assert "with no barrier between" in fault_of(reverse, "race")
    assert np.array_equal(interpret(lambda k: reverse(k, True)), DATA[:, ::-1])


def test_shared_memory_needs_a_barrier_before_reuse():
    def reverse(k, barrier=False):
        for _, thread in k.grid(1, 64):
            row = k.shared((64,), "float32")
            for i in k.range(4):
                k.store(row, thread, X[i, thread])  # here
                k.barrier()
                k.store(OUT, (i, thread), row[63 - thread])
                if barrier:
                    k.barrier()

    fault_of(reverse, "race")
    assert np.array_equal(interpret(lambda k: reverse(k, True)), DATA[:, ::-1])


def test_a_barrier_does_not_order_blocks():
    def rotate(k):
        passed = k.workspace((4, 64), "float32")
        for block, thread in k.grid(4, 64):
            k.store(passed, (block, thread), X[block, thread])
            k.barrier()
            k.store(OUT, (block, thread), passed[(block + 1) % 4, thread])  # here

    fault_of(rotate, "race")


def test_a_collective_call_needs_its_whole_group():
    def swap(k, limit=40):
        for block, thread in k.grid(4, 64):
            with k.when(thread < limit):
                k.store(OUT, (block, thread), k.call(SWAP, X[block, thread]))  # here

    assert "thread 40 of block 0 never comes" in fault_of(swap, "divergence")
    assert np.array_equal(interpret(lambda k: swap(k, 64)), DATA[:, np.arange(64) ^ 1])


def test_a_group_barrier_orders_only_its_group():
    def exchange(k, distance=32):
        for block, thread in k.grid(4, 64):
            row = k.shared((64,), "float32")
            k.call(COPY, row.address(thread), X.address((block, thread)), 1)
            k.call(SYNC)
            k.store(OUT, (block, thread), row[thread ^ distance])  # here

    fault_of(exchange, "race")
    assert np.array_equal(interpret(lambda k: exchange(k, 1)), DATA[:, np.arange(64) ^ 1])


def test_a_pointer_ends_with_its_buffer():
    def rows(k, count=65):
        for (i,) in k.parallel(4):
            row = k.local((65,), "float32")
            k.call(COPY, row.address(), X.address((i, 0)), count)  # here
            k.call(COPY, OUT.address((i, 0)), row.address(), 64)

    assert "task 3" in fault_of(rows, "intrinsic")
    assert np.array_equal(interpret(lambda k: rows(k, 64)), DATA)
