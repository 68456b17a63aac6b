"""A saved module's weights are used where they lie, whatever then becomes of the file."""

import fcntl
import gc
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import core_compiler as cc

X = np.ones((9, 600), np.float32)  # with fewer rows, whole weights are kept in a half type


def saved(path, weight):
    graph = cc.Graph()
    graph.output("y", graph.input("x", X.shape) @ np.full((600, 600), weight, np.float32) + X)
    cc.compile(graph, "llvm -num-cores=1").save(path)
    return path


@pytest.fixture(scope="module")
def twos(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("mapping") / "twos.ccm", 2)


@pytest.fixture
def path(twos, tmp_path):
    return Path(shutil.copy(twos, tmp_path / "m.ccm"))


def is_right(module):
    return (module.run({"x": X})[0] == 1201).all()


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def test_weights_are_mapped_and_aligned_until_the_module_is_dropped(path):
    module = cc.load(path)
    assert is_right(module) and is_mapped(path) and zipfile.ZipFile(path).testzip() is None
    assert all(x.ctypes.data % cc.ALIGNMENT == 0 for x in module.program.constants)
    del module
    gc.collect()
    assert not is_mapped(path)
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # which a lease would refuse


@pytest.mark.parametrize(
    "change",
    [
        lambda path: saved(path, 3),
        lambda path: cc.load(path).save(path),
        lambda path: path.unlink(),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: os.truncate(path, 0),
        lambda path: subprocess.run(["cp", __file__, path], check=True, timeout=30),
    ],
    ids=["save", "save itself", "delete", "overwrite", "truncate", "cp"],
)
def test_a_module_outlives_its_file(path, change):
    modules = [cc.load(path), cc.load(path)]
    change(path)
    assert all(map(is_right, modules))


def test_a_forked_child_outlives_the_file_and_its_parent(path):
    script = """
import os, sys, numpy as np, core_compiler as cc
module = cc.load(sys.argv[1])
if not os.fork():
    print(flush=True), input(), print(module.run({"x": np.ones((9, 600), "f")})[0].min())
"""
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline(), parent.wait()
        subprocess.run(["cp", __file__, path], check=True, timeout=30)
        assert parent.communicate("\n")[0] == "1201.0\n"


def test_weights_are_copied_where_there_is_no_lease(path, monkeypatch):
    with path.open("r+b") as writer:
        module = cc.load(path)
        assert not is_mapped(path)
        writer.truncate(0)
    assert is_right(module)

    def another_users_file(*_):
        raise PermissionError

    monkeypatch.setattr(fcntl, "fcntl", another_users_file)
    assert is_right(cc.load(saved(path, 2))) and not is_mapped(path)


def test_any_damaged_weight_is_found(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    first = whole.index(np.float32([2] * 8).tobytes())
    for at in [first, first + 600 * 600 * 4 - 1, *first + rng.integers(600 * 600 * 4, size=10)]:
        damaged = bytearray(whole)
        damaged[at] ^= 1 << rng.integers(8)
        path.unlink(), path.write_bytes(damaged)
        with pytest.raises(cc.FileError, match="damaged"):
            cc.load(path)


def test_an_archive_that_another_tool_repacked_still_opens(twos, path):
    with zipfile.ZipFile(twos) as old, zipfile.ZipFile(path, "w") as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert is_right(cc.load(path))
