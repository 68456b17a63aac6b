"""Ctrl-C, kills, and other processes at the same files."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import core_compiler as cc
from core_compiler.runtime import cache
from core_sdk import samples

MODEL = samples.encoder(8, width=16, heads=2, layers=1)


def result(module):
    return module.run(samples.seeded_inputs(module.inputs))[0].tolist()


@pytest.fixture(scope="module")
def expected():
    return result(cc.compile(cc.read(MODEL), "llvm"))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@contextmanager
def python(script, *args):
    command = [sys.executable, "-c", script, *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def calls_of(action, stop=None):
    """Counts the calls that `action` makes of our functions, and presses Ctrl-C at call `stop`."""
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if frame.f_globals.get("__name__", "").startswith("core_"):
            count += 1
            if count == stop:
                raise KeyboardInterrupt

    sys.settrace(watch)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_compile_leaves_the_process_and_the_cache_sound(path, expected):
    folder = cc.cache_folder("modules")

    def compile_afresh():
        for entry in folder.glob("*.ccm"):
            entry.unlink()
        assert result(cc.compile(path, "llvm")) == expected

    compile_afresh()
    total, stopped = calls_of(compile_afresh), 0
    stops = {*np.linspace(1, total, 12, dtype=int), *(total - 2**n for n in range(12))}
    for stop in sorted(stops):
        try:
            calls_of(compile_afresh, stop)  # Python drops one that lands in a finaliser
        except KeyboardInterrupt:
            stopped += 1
        assert result(cc.compile(path, "llvm")) == expected
        assert [entry.suffix for entry in folder.iterdir()] == [".ccm"]
    assert stopped > len(stops) // 2


def test_ctrl_c_ends_the_command_quietly_and_keeps_the_earlier_output(path):
    script = """
import signal, sys, core_compiler as cc
from core_sdk.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
cc.Lowering.build = lambda *_, **__: signal.raise_signal(signal.SIGINT)
main(["compile", sys.argv[1], "-t", "llvm", "-o", sys.argv[2]])
"""
    (output := path.with_suffix(".ccm")).write_text("earlier")
    with python(script, path, output) as process:
        assert "Traceback" not in process.communicate(timeout=120)[1]
        assert (process.returncode, output.read_text()) == (130, "earlier")


@pytest.mark.parametrize("cores", [1, 2])
def test_ctrl_c_stops_a_run_that_would_take_an_hour(cores, expected):
    graph = cc.Graph()
    x = weights = graph.input("x", (3072, 3072))
    for _ in range(2000):
        x = x @ weights
    graph.output("y", x)
    module = cc.compile(graph, f"llvm -num-cores={cores}")
    inputs, _ = {"x": np.zeros(weights.shape, np.float32)}, module.executable
    threads, start = threading.active_count(), time.process_time()

    def press_once_it_is_busy():
        while time.process_time() < start + 0.3:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_once_it_is_busy).start()
    with pytest.raises(KeyboardInterrupt):
        module.run(inputs)
    signal.signal(signal.SIGINT, handler)
    del module, inputs, _
    assert result(cc.compile(MODEL, f"llvm -num-cores={cores}")) == expected
    deadline = time.monotonic() + 120
    while threading.active_count() > threads:
        assert time.monotonic() < deadline, "the run goes on in the background"
        time.sleep(0.01)


def test_processes_can_fill_one_cache_at_once(path, expected):
    script = """
import sys, core_compiler as cc
from core_sdk.samples import seeded_inputs
cc.compile(cc.read(sys.argv[1]), "llvm")
print(flush=True), input()
for cores in (1, 2, 3) * 2:
    module = cc.compile(sys.argv[1], f"llvm -num-cores={cores}")
    print(module.run(seeded_inputs(module.inputs))[0].tolist())
"""
    with python(script, path) as first, python(script, path) as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            print(file=process.stdin, flush=True)
        for process in (first, second):
            assert process.communicate(timeout=120) == (f"{expected}\n" * 6, "")
    programs = map(cache.fetch, cc.cache_folder("modules").iterdir())
    assert [result(cc.Module(x, cc.Target.parse(x.target))) for x in programs] == [expected] * 3


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_file(path, expected):
    script = """
import itertools, os, pathlib, signal, sys, core_compiler as cc
module, path = cc.compile(sys.argv[1], "llvm"), pathlib.Path(sys.argv[2])
module.save(path)
whole, outcomes = path.read_bytes(), set()
for stop in itertools.count(0, 13):
    path.write_bytes(b"earlier")
    if not (child := os.fork()):
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls) == stop and os.kill(os.getpid(), signal.SIGKILL))
        module.save(path)
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        break
    outcomes.add(path.read_bytes())
assert outcomes == {b"earlier", whole}
"""
    with python(script, path, saved := path.with_suffix(".ccm")) as process:
        assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)
    assert result(cc.load(saved)) == expected
