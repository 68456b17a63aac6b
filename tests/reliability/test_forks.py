"""A child that is forked while another thread is at work either works, or raises at once."""

import functools
import importlib
import os
import re
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import core_compiler as cc
from core_sdk import samples

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

TARGET = "llvm -num-cores=2"


def in_child(action):
    """0 if it is true there, 2 if it raises one of our errors, and -SIGALRM if it hangs."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if action() else 1)
        except BaseException as error:
            os._exit(2 if isinstance(error, cc.Error) else 3)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextmanager
def stalled(work):
    """Another thread runs `work(stall)`, and stays in `stall` while the block runs."""
    arrived, go, parent = threading.Event(), threading.Event(), os.getpid()

    def stall():
        if os.getpid() == parent:
            arrived.set(), go.wait()

    (thread := threading.Thread(target=work, args=[stall])).start()
    try:
        assert arrived.wait(60)
        yield
    finally:
        go.set(), thread.join()


def rectifier():
    net = samples._Net()
    return net.finish("rectifier", ("n", 4), net.node("Relu", "x"), ("n", 4))


def is_right(module):
    return module.run({"x": np.float32([[1, -2, 3, -4]])})[0].tolist() == [[1, 0, 3, 0]]


@pytest.mark.parametrize("function", ["dispatch", "_listed", "describe", "key", "load", "replacing"])
def test_a_child_uses_what_another_thread_was_making(function, tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path))
    target, made = cc.Target.parse(TARGET, cc.Registry()), []

    def use():
        made[:] = made or [cc.compile(rectifier(), target)]
        return is_right(made[0]) and is_right(cc.compile(rectifier(), target))

    def work(stall):
        def watch(frame, *_):
            if frame.f_code.co_name == function and "core_" in frame.f_code.co_filename:
                stall()

        sys.settrace(watch)
        use()

    with stalled(work):
        assert in_child(use) == 0


def test_forks_at_any_moment_of_other_threads_compiles():
    def compiles():
        graph = cc.Graph()
        graph.output("y", cc.ops.relu(graph.input("x", (1, 4))))
        return is_right(cc.compile(graph, TARGET))

    assert compiles()
    stop = threading.Event()
    threads = [
        threading.Thread(target=lambda: all(compiles() for _ in iter(stop.is_set, True))) for _ in "ab"
    ]
    for thread in threads:
        thread.start()
    try:
        assert [in_child(compiles) for _ in range(15)] == [0] * 15
    finally:
        stop.set(), [thread.join() for thread in threads]


def test_a_cached_property_that_another_thread_was_in(monkeypatch):
    class Slow:
        __module__ = samples.__name__

        def __init__(self, wait):
            self.wait = wait

        @functools.cached_property
        def value(self):
            return self.wait() or True

    monkeypatch.setattr(samples, "Slow", Slow, raising=False)
    with stalled(lambda stall: Slow(stall).value):
        assert in_child(lambda: Slow(bool).value) == 0


def test_an_import_that_another_thread_was_in_raises(tmp_path, monkeypatch):
    (tmp_path / "half_imported.py").write_text("import sys; sys.stall()")
    monkeypatch.syspath_prepend(tmp_path)

    def work(stall):
        monkeypatch.setattr(sys, "stall", stall, raising=False)
        importlib.import_module("half_imported")

    with stalled(work):
        assert in_child(lambda: importlib.import_module("half_imported")) == 2
        assert in_child(lambda: __import__("half_imported")) == 2
    del sys.modules["half_imported"]


def test_the_forking_thread_keeps_its_own_locks():
    def another_thread_gets_it():
        got = []
        (thread := threading.Thread(target=lambda: got.append(lock.acquire(blocking=False)))).start()
        return thread.join() or got[0]

    with (lock := cc.Lock()):
        assert in_child(another_thread_gets_it) == 1


def test_every_lock_of_ours_is_one_that_a_fork_frees_or_waits_for():
    root = Path(__file__).parents[2]
    sources = {
        x: x.read_text() for glob in ("*/src/**/*.py", "plugins/*/src/**/*.py") for x in root.glob(glob)
    }
    plain = re.compile(r"threading\.(R?Lock|Condition)\(")
    assert [
        str(x) for x, text in sources.items() if plain.search(text) and "hold_during_fork" not in text
    ] == []
