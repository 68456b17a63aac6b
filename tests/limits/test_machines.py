"""Each limit that a machine can state, obeyed on the interpreter and on PoCL."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from frontend import random_graphs
from support import check_against_definition, random_array, random_inputs, relative_error

import core_compiler as cc
from core_compiler import ir, ops
from core_sdk import conformance, interpreter

WORDS_ONLY = frozenset(cc.DType) - {"int32", "uint32", "float32", "index"}
LIMITS = {
    "arguments": dict(max_arguments=5),
    "alignment": dict(alignment=512, separate_buffers=False),
    "grid": dict(max_blocks=3),
    "types": dict(missing_dtypes=WORDS_ONLY),
}
TIGHT = reduce(dict.__or__, LIMITS.values()) | {"separate_buffers": True}


def limited(**limits):
    target = cc.Target.parse("opencl -schedules=gpu")
    machine = replace(target.machine, **limits)
    return replace(target, kind=replace(target.kind, describe=lambda _: machine))


def obeys(lowering):
    machine, plan = lowering.target.machine, lowering.build().plan
    parts = plan.allocations
    for kernel in lowering.kernels:
        used = {x.dtype for x in (*kernel.params, *kernel.allocations)}
        assert not (used | {x.dtype for x in kernel.exprs} - {"bool"}) & machine.missing_dtypes
    for step in plan.steps:
        assert len(step.args) <= machine.max_arguments and step.tasks <= machine.max_blocks
        offsets = [ref.at for ref in step.args if ref.space == "arena"]
        assert not any(at % machine.alignment for at in offsets)
        if machine.separate_buffers:
            assert len({n for at in offsets for n, part in enumerate(parts) if at in part}) == len(offsets)
    assert max(map(len, parts), default=0) <= machine.max_buffer_bytes


def check(graph, **limits):
    lowering, inputs = cc.lower(graph, limited(**limits)), random_inputs(graph)
    obeys(lowering)
    for found, expected in zip(interpreter.run(lowering, inputs), graph.evaluate(inputs), strict=True):
        assert relative_error(found, expected) < 1e-5
    return check_against_definition(graph, limited(**limits))


def graph_of(build):
    graph = cc.Graph()
    graph.output("y", build(lambda *a: graph.input(f"x{len(graph.inputs)}", *a)))
    return graph


def test_fusion_stops_at_the_limit_on_arguments():
    graph = graph_of(lambda new: sum((new((33,)) * 2.0 for _ in range(20)), new((33,))))
    assert len(check(graph, max_arguments=8).program.plan.steps) == 4


def test_a_long_concatenation_becomes_a_tree():
    check(
        graph_of(lambda new: ops.concat(*(new((2, n % 3 + 1)) for n in range(30)), axis=1)), max_arguments=6
    )


def test_a_group_that_no_schedule_can_build_is_split():
    @cc.op
    def looked_up(x):
        tables = [cc.Table(np.arange(9) * n, "float32") for n in range(3)]
        return cc.Compute(x.shape, lambda i: sum((table[i] for table in tables), x[i]))

    graph = graph_of(lambda new: looked_up(new((9,))) + new((9,)))
    assert [group.ops for group in check(graph, max_arguments=5).program.report.groups] == [
        ("looked_up",),
        ("add",),
    ]
    with pytest.raises(cc.ScheduleError, match=r"looked_up.*needs 5 buffers, and the machine allows 4"):
        cc.lower(graph, limited(max_arguments=4))


def test_the_arena_may_exceed_the_greatest_buffer():
    def build(new):
        x = new((64, 64))
        return sum((ops.softmax(x * float(n), axis=1) for n in range(2, 6)), ops.softmax(x, axis=0))

    assert check(graph_of(build), max_buffer_bytes=64 * 64 * 4).program.plan.arena_bytes > 64 * 64 * 4
    with pytest.raises(cc.TargetError, match="in one buffer"):
        cc.compile(graph_of(build), limited(max_buffer_bytes=64 * 64 * 4, separate_buffers=False))


def test_a_weight_that_no_buffer_can_hold_is_cut():
    table = np.random.default_rng(0).standard_normal((300, 70), np.float32)
    graph = graph_of(lambda new: ops.gather(cc.constant(table), new((2, 3), "int64"), axis=0) @ table.T)
    assert max(check(graph, max_buffer_bytes=1 << 14, max_arguments=6).program.plan.constants) <= 1 << 14


@pytest.mark.parametrize("dtype", ["int8", "float16", "int64"])
def test_free_sizes_under_every_limit(dtype):
    graph, rows = cc.Graph(), cc.Size.free("rows", 40)
    x = graph.input("x", (rows, 7), dtype)
    graph.output("y", ops.transpose(x + x, axes=(1, 0)))
    graph.output("z", ops.less(ops.reduce(x, kind="max", axes=(0,)), 50))
    module = cc.compile(graph, limited(**TIGHT))
    for count in (40, 3, 1):
        array = random_array(np.random.default_rng(count), (count, 7), dtype)
        y, z = module.run({"x": array})
        np.testing.assert_array_equal(y, (array + array).T)
        np.testing.assert_array_equal(z, array.max(0, keepdims=True) < 50)


def test_a_run_copies_only_the_live_bytes(monkeypatch):
    graph, copied = cc.Graph(), []
    graph.output("y", graph.input("x", (cc.Size.free("n", 1000),)) * 2.0)
    module = cc.compile(graph, "opencl")
    copy_in, copy_out = module.device.copy_in, module.device.copy_out
    monkeypatch.setattr(module.device, "copy_in", lambda to, x: (copied.append(x.size), copy_in(to, x)))
    monkeypatch.setattr(module.device, "copy_out", lambda x, of: (copied.append(x.size), copy_out(x, of)))
    assert module.run({"x": [1, 2, 3]})[0].tolist() == [2, 4, 6]
    assert copied == [12, 4, 12]


def test_a_schedule_whose_workspace_is_too_large_is_passed_over():
    graph = graph_of(lambda new: new((4, 2048)) @ new((2048, 4)))
    workload = cc.lower(graph, limited(max_buffer_bytes=1 << 15)).selections[0].workload

    def hoard(k, w):
        spare = k.workspace([1 << 14], "float32")
        for (i,) in k.parallel(1 << 14):
            k.store(spare, i, 0.0)
        cc.default_schedule.default(k, w)

    with pytest.raises(cc.ScheduleError, match="65,536 bytes in one buffer"):
        cc.build_kernels(workload, cc.Schedule("hoard", hoard), {})


def test_blocks_that_share_memory_take_turns():
    check(graph_of(lambda new: ops.softmax(new((70, 40)) @ new((40, 90)), axis=1)), max_blocks=2)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_embeddings_argmax_and_sorts_need_no_int64(dtype):
    def build(new):
        rows = ops.gather(new((50, 111), dtype), new((3,), "int64"), axis=0)
        return ops.argsort(rows, count=111) + ops.arg_reduce(rows, kind="max", axis=1)

    check(graph_of(build), missing_dtypes=WORDS_ONLY)
    assert all(kernel.fits_int32 for kernel in cc.lower(graph_of(build), limited()).kernels)


def test_an_index_from_data_is_wide_if_its_high_bits_matter():
    x, out, k = ir.Buffer("x", [4], "int32", "input"), ir.Buffer("out", [4], "bool", "global"), ir.Builder()
    for (i,) in k.parallel(4):
        k.store(out, i, x[i].cast("index") * 4 + i < 9)
    assert not k.finish()[0].fits_int32


def test_float64_is_refused_by_name():
    with pytest.raises(cc.ScheduleError, match="the machine has no float64"):
        cc.lower(graph_of(lambda new: new((3,), "float64") * 2.0), limited(missing_dtypes=WORDS_ONLY))


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)])
@pytest.mark.parametrize("limit", [*LIMITS, "buffers", "all"])
def test_random_graphs_agree_with_onnx_runtime(limit, seeds):
    for seed in seeds:
        model, inputs, expected = random_graphs.generate(seed + 100 * len(limit))
        largest = max(x.nbytes for x in cc.optimize(cc.read(model), limited()).values())
        buffers = {"buffers": dict(max_buffer_bytes=max(largest, 1024))}
        target = limited(**(LIMITS | buffers).get(limit, TIGHT))
        lowering = cc.lower(model, target)
        obeys(lowering)
        for found, wanted in zip(interpreter.run(lowering, inputs), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 0, 3e-4 * max(np.abs(wanted).max(), 1))
        random_graphs.compare(target, model, inputs, expected)


@pytest.mark.slow
def test_conformance_under_every_limit():
    assert conformance.check(limited(**TIGHT)).ok


def test_a_plan_with_one_arena_runs_on_a_device_with_separate_buffers():
    """As do those of modules that were saved before there were such devices."""
    graph = graph_of(
        lambda new: ops.softmax(ops.softmax(new((9, 40)) @ new((40, 90)), axis=0), axis=1) @ new((90, 7))
    )
    module, inputs = cc.compile(graph, limited(separate_buffers=False)), random_inputs(graph)
    device = cc.Registry.installed().device(cc.Target.parse("opencl"))
    found = device.load(module.program).run(module.arguments(inputs))
    np.testing.assert_array_equal(found, module.run(inputs))
