"""Sessions: state that stays from run to run."""

import numpy as np
import pytest
from frontend.models import TARGETS, assert_close, model_of, onnx_runtime, real

import core_compiler as cc
from core_compiler import ops

ATTEND = """k = Gather(table, ids) present = Concat<axis=1>(past, k) t = Transpose<perm=[0,2,1]>(present)
    a = MatMul(k, t) b = Softmax(a) c = MatMul(b, present) old = ReduceSum(past, one) y = Add(c, old)"""
STATE = {"past": "present"}


def decoder():
    inputs = {"ids": np.zeros((1, 1), np.int64), "past": real(1, 1, 8)}
    free = {"ids": ("batch", "new"), "past": ("batch", "old", 8)}
    return model_of(ATTEND, inputs, "y present", free=free, table=real(20, 8), one=[1])


def ids(batch, count, seed=0):
    return np.random.default_rng(seed).integers(0, 20, (batch, count))


def by_hand(steps):
    past = np.zeros((steps[0].shape[0], 0, 8), np.float32)
    for step in steps:
        y, past = onnx_runtime(decoder())({"ids": step, "past": past})
        yield y


@pytest.mark.parametrize("target", TARGETS)
def test_a_cache_grows_and_sessions_are_independent(target):
    module = cc.compile(decoder(), target, state=STATE)
    first, second = module.session(), module.session()
    steps = [ids(2, n, n) for n in (5, 1, 1, 3)]
    for step, ours, theirs in zip(steps, by_hand(steps), by_hand([(x + 1) % 20 for x in steps]), strict=True):
        assert_close(first.run({"ids": step}), [ours])
        assert_close(second.run({"ids": (step + 1) % 20}), [theirs])
    first.reset()
    assert_close(first.run({"ids": steps[0]}), [next(by_hand(steps))])
    (only,) = module.modules.values()
    assert [x.input for x in only.program.plan.kept] == ["past"] * (target == "llvm")


def test_a_cache_outgrows_its_program_and_the_model_still_runs_by_hand():
    module = cc.compile(decoder(), state=STATE)
    session, steps = module.session(), [ids(1, n, n) for n in (500, 12, 1, 1, 2)]
    for step, expected in zip(steps, by_hand(steps), strict=True):
        assert_close(session.run({"ids": step}), [expected])
    feed = {"ids": ids(1, 2), "past": real(1, 7, 8)}
    assert_close(module.run(feed), onnx_runtime(decoder())(feed))
    assert len(module.modules) == 2


def test_lengths_that_keep_in_step_outgrow_their_limits_together():
    inputs, free = {"past": real(1, 2), "mask": real(1, 3)}, {"past": (1, "old"), "mask": (1, "total")}
    module = cc.compile(model_of("y = Concat<axis=1>(past, mask)", inputs, free=free))
    for n in (3, 512, 513, 514):
        past, mask = real(1, n - 1), real(1, n)
        assert_close(module.run({"past": past, "mask": mask}), [np.hstack([past, mask])])
    assert len(module.modules) == 2


def test_a_failed_run_leaves_a_saved_modules_session_as_it_was(tmp_path):
    cc.compile(decoder(), state=STATE, limits={"batch": 1, "new": 4, "old": 6}).save(tmp_path / "m.ccm")
    session, steps = cc.load(tmp_path / "m.ccm").session(), [ids(1, 4), ids(1, 3, 1)]
    for step, expected in zip(steps, by_hand(steps), strict=True):
        for bad in (np.int64([[99]]), ids(1, 5)):
            with pytest.raises(cc.InputError):
                session.run({"ids": bad})
        assert_close(session.run({"ids": step}), [expected])
    with pytest.raises(cc.InputError, match="limits"):
        session.run({"ids": ids(1, 1)})


def test_a_cache_of_fixed_size_is_written_in_place_and_says_when_it_is_spoilt():
    graph = cc.Graph()
    cache, row, at = (
        graph.input("cache", (2, 5, 3)),
        graph.input("row", (2, 1, 3)),
        graph.input("at", (2,), "int64"),
    )
    graph.require(ops.less(at, 5), "no room")
    graph.output("next", written := ops.update(cache, row, at, axis=1))
    graph.output("y", written * 2.0)
    module = cc.compile(graph, state={"cache": "next"})
    session, expected = module.session(), np.zeros((2, 5, 3), np.float32)
    for seed, places in enumerate([(0, 4), (1, 0), (0, 2)]):
        expected[[0, 1], places] = (rows := real(2, 1, 3, seed=seed))[:, 0]
        assert_close(session.run({"row": rows, "at": np.int64(places)}), [expected * 2])
    assert module.program.plan.kept
    for message in ("no room", "reset"):
        with pytest.raises(cc.InputError, match=message):
            session.run({"row": rows, "at": np.int64([9, 0])})


def test_a_stream_with_a_state_whose_batch_has_no_name():
    inputs, free = {"x": real(1, 4), "h": real(2, 1, 4)}, {"x": (None, 4), "h": (2, None, 4)}
    model = model_of("a = Add(h, x) next = Tanh(a) y = Neg(next)", inputs, "y next", free=free)
    session, h = cc.compile(model, state={"h": "next"}).session(), 0
    for seed in range(3):
        h = np.tanh(h + np.broadcast_to(x := real(3, 4, seed=seed), (2, 3, 4)))
        assert_close(session.run({"x": x}), [-h])


def test_mistakes_in_naming_the_state():
    with pytest.raises(cc.InputError, match=r"no output 'presant'\. Did you mean 'present'"):
        cc.compile(decoder(), state={"past": "presant"})
    with pytest.raises(cc.InputError, match="state="):
        cc.compile(decoder()).session()
    with pytest.raises(cc.InputError, match="not state"):
        cc.compile(decoder(), state=STATE).session().run({"ids": ids(1, 1), "past": real(1, 0, 8)})
