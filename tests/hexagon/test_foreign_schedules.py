"""A third party's schedule may use vectors in ways that ours do not."""

import numpy as np
from support import random_inputs

import core_compiler as cc
from core_compiler import ir


def compile_copy(build, dtype, size):
    """A module that copies a vector by a plugin's schedule, and an input for it."""

    class Plugin:
        @cc.hookimpl
        def strategies(self):
            return [cc.Strategy("copy", "hexagon", cc.Schedule("copy.mine", build), priority=9)]

    graph = cc.Graph()
    graph.output("y", graph.input("x", (size,), dtype))
    return cc.compile(graph, "hexagon", registry=cc.Registry(Plugin())), random_inputs(graph)


def run_copy(build, dtype, size):
    module, inputs = compile_copy(build, dtype, size)
    assert "rejected" not in module.explain()
    return inputs["x"], module.run(inputs)[0]


def test_lanes_are_all_read_before_any_is_written():
    def reverse_thrice(k, w):
        lane, local = ir.lane(4), k.local((4,), w.dtype)
        register = k.register(w.inputs[0][lane])
        k.set(register, ir.shuffle([register], [3, 2, 1, 0]))
        k.store(local, lane, register)
        k.store(local, lane, local[3 - lane])
        w.store(k, lane, local[3 - lane])

    x, y = run_copy(reverse_thrice, "int8", 4)
    np.testing.assert_array_equal(y, x[::-1])


def test_a_bitcast_regroups_the_lanes():
    def swap_halves(k, w):
        halves = ir.bitcast(ir.bitcast(w.inputs[0][ir.lane(4)], "float32"), "int16")
        w.store(k, ir.lane(4), ir.bitcast(ir.shuffle([halves], [1, 0]), "int8"))

    x, y = run_copy(swap_halves, "int8", 4)
    np.testing.assert_array_equal(y, np.roll(x, 2))


def test_an_intrinsic_on_short_vectors_is_rejected():
    emit = {"llvm": "add <4 x i8> $0, zeroinitializer"}
    same = ir.Intrinsic("same", "hexagon", ("int8x4",), "int8x4", emit, lambda x: x)

    def call(k, w):
        w.store(k, ir.lane(4), k.call(same, w.inputs[0][ir.lane(4)]))

    module, inputs = compile_copy(call, "int8", 4)
    assert "the scalar core cannot pass vectors to or from same" in module.explain()
    np.testing.assert_array_equal(module.run(inputs)[0], inputs["x"])


def test_hvx_rejects_a_bitcast_of_bytes_to_one_word():
    def through_a_word(k, w):
        w.store(k, ir.lane(32), w.inputs[0][ir.lane(32)])
        word = k.let(ir.bitcast(w.inputs[0][ir.lane(4)], "int32"))
        w.store(k, 0, word.cast("int8"))

    module, inputs = compile_copy(through_a_word, "int8", 32)
    assert "HVX has no int32 from int8" in module.explain()
    np.testing.assert_array_equal(module.run(inputs)[0], inputs["x"])


def test_hvx_does_not_store_regrouped_lanes_one_by_one():
    def through_bytes(k, w):
        backwards = 7 - ir.lane(8)
        flipped = ~ir.bitcast(w.inputs[0][backwards], "int8")
        k.store(w.output, backwards, ~ir.bitcast(flipped, "int32"))

    module, inputs = compile_copy(through_bytes, "int32", 8)
    np.testing.assert_array_equal(module.run(inputs)[0], inputs["x"])


def test_hvx_does_not_store_one_by_one_over_lanes_still_to_be_read():
    def reverse_twice(k, w):
        lane = ir.lane(8)
        k.store(w.output, lane, w.inputs[0][7 - lane])
        k.store(w.output, lane, w.output[7 - lane])

    module, inputs = compile_copy(reverse_twice, "int32", 8)
    np.testing.assert_array_equal(module.run(inputs)[0], inputs["x"])
