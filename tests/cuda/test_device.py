"""What only a GPU can show. PyTorch and CuPy stand for the caller."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frontend.models import assert_close, model_of
from frontend.test_state import STATE, by_hand, decoder, ids

import core_compiler as cc
from core_compiler import ops

pytestmark = pytest.mark.gpu

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def doubling(target="cuda"):
    graph = cc.Graph()
    x = graph.input("x", X.shape)
    graph.output("y", x * 2)
    graph.output("z", ops.cast(x, dtype="bfloat16"))
    graph.require(ops.less(x, 1e6), "x is too large")
    return cc.compile(graph, target)


def test_tensors_stay_on_the_device_and_outlive_their_module(torch):
    module = doubling()
    runs = [module.run({"x": torch.from_numpy(X + n).cuda()}) for n in range(3)]
    tensors = [[torch.from_dlpack(y) for y in outputs] for outputs in runs]
    np.testing.assert_array_equal(np.asarray(runs[1][0]), 2 * X + 2)
    del module, runs
    gc.collect()
    for n, (y, z) in enumerate(tensors):
        assert y.is_cuda and z.dtype is torch.bfloat16
        np.testing.assert_array_equal(y.cpu(), 2 * (X + n))
        np.testing.assert_array_equal(z.float().cpu(), X + n)


def test_a_run_follows_the_work_on_the_callers_stream(torch):
    module, x = doubling(), torch.zeros(X.shape, device="cuda")
    module.run({"x": x})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 5
        y = torch.from_dlpack(module.run({"x": x})[0])
        torch.cuda._sleep(100_000_000)
        late = y + 1
    del y
    module.run({"x": torch.zeros_like(x)})
    torch.cuda.synchronize()
    assert (late == 11).all()


def test_any_dlpack_producer_will_do():
    import cupy

    y, _ = doubling().run({"x": cupy.asarray(X)})
    np.testing.assert_array_equal(cupy.from_dlpack(y).get(), 2 * X)
    np.testing.assert_array_equal(doubling().run({"x": y})[0], 4 * X)


def test_a_tensor_that_does_not_fit_is_refused(torch):
    module, x = doubling(), torch.from_numpy(X).cuda()
    for value, problem in [
        (x.half(), "must be float32"),
        (x[:2], "must have shape"),
        (x.T.contiguous().T, "contiguous"),
        (x + 1e7, "too large"),
    ]:
        with pytest.raises(cc.InputError, match=problem):
            module.run({"x": value})
    np.testing.assert_array_equal(module.run({"x": x.cpu()})[0], 2 * X)


def test_a_saved_module_works_from_any_thread(tmp_path):
    doubling().save(tmp_path / "m.ccm")
    with ThreadPoolExecutor(4) as pool:
        module = pool.submit(cc.load, tmp_path / "m.ccm").result()
        results = list(pool.map(lambda n: module.run({"x": X + n})[0], range(64)))
    np.testing.assert_array_equal(results, [2 * (X + n) for n in range(64)])


@pytest.mark.parametrize("size", [0, 5, 1 << 20, 9_000_001])
def test_each_run_gives_new_arrays_of_any_size(size):
    graph = cc.Graph()
    graph.output("y", graph.input("x", (size,)) * 2)
    module, x = cc.compile(graph, "cuda"), np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal([module.run({"x": x + n})[0] for n in range(2)], [2 * x, 2 * x + 2])


def test_time_and_profile_cover_the_plan():
    module = doubling()
    assert len(module.executable.profile([X], 3)) == len(module.program.plan.steps)
    assert all(0 < seconds < 1 for seconds in module.executable.time([X], 3))


def test_code_for_another_architecture_is_refused():
    with pytest.raises(cc.DeviceError, match="built for sm_121"):
        doubling("cuda -arch=sm_121").run({"x": X})


def test_running_out_of_memory_is_a_clear_error():
    graph = cc.Graph()
    graph.output("y", ops.broadcast(graph.input("x", (1,)), shape=(1 << 37,)))
    with pytest.raises(cc.DeviceError, match="out of memory"):
        cc.compile(graph, "cuda").run({"x": X[0, :1]})


def test_arrays_that_come_again_are_read_afresh(torch):
    module, storage = doubling(), torch.zeros(64, device="cuda")
    for n in range(8):
        for start in (0, 13):  # The second is not aligned as the kernels need.
            x = storage[start : start + 12].view(3, 4).copy_(torch.from_numpy(X + n + start))
            np.testing.assert_array_equal(module.run({"x": x})[0], 2 * (X + n + start))
    storage[:12] = 1e7
    with pytest.raises(cc.InputError, match="too large"):
        module.run({"x": storage[:12].view(3, 4)})


def test_a_forked_child_raises_at_once_and_leaves_its_parent_working():
    def child(modules):
        for module in (modules[0], doubling()):
            with pytest.raises(cc.DeviceError, match="forked"):
                module.run({"x": X})
        with pytest.raises(cc.DeviceError, match="forked"):
            np.asarray(modules[1])
        del module
        modules.clear()
        gc.collect()

    import cupy

    held = [doubling(), doubling().run({"x": cupy.asarray(X)})[0]]
    held[0].run({"x": X})
    process = multiprocessing.get_context("fork").Process(target=child, args=(held,), daemon=True)
    process.start()
    process.join(20)
    assert process.exitcode == 0
    np.testing.assert_array_equal(held[0].run({"x": X})[0], held[1])


def test_sessions_keep_their_caches_on_the_device_as_they_grow(torch):
    module = cc.compile(decoder(), "cuda", state=STATE)
    for _ in range(2):  # The second pair takes the first pair's memory.
        sessions, steps = (module.session(), module.session()), [ids(1, n, n) for n in (5, 1, 500, 12, 1, 1)]
        others = [(x + 1) % 20 for x in steps]
        for x, y, first, second in zip(steps, others, by_hand(steps), by_hand(others), strict=True):
            assert_close(sessions[0].run({"ids": x}), [first])
            assert_close([np.asarray(sessions[1].run({"ids": torch.from_numpy(y).cuda()})[0])], [second])
    assert all(x.program.plan.kept for x in module.modules.values())


def test_a_counted_result_stays_on_the_device(torch):
    module = cc.compile(model_of("y = NonZero(x)", {"x": X}), "cuda")
    for floor in (3, 20, -1):
        x = torch.from_numpy(X * (floor < X)).cuda()
        assert torch.equal(torch.from_dlpack(module.run({"x": x})[0]), x.nonzero().T)
