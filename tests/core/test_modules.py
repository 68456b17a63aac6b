"""Running, saving and caching, on good days and bad."""

import gc
import os
import weakref

import numpy as np
import pytest
from support import random_array

import core_compiler as cc

WEIGHTS = random_array(np.random.default_rng(0), (40, 24))
X = random_array(np.random.default_rng(1), (8, 40))


@pytest.fixture(scope="module")
def module():
    graph = cc.Graph()
    graph.output("y", graph.input("image", X.shape) @ WEIGHTS)
    return cc.compile(graph, "llvm")


def is_right(module):
    return np.allclose(module.run({"image": X})[0], X @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"imag": X}, "Did you mean 'image'"),
        ({"image": X, "more": X}, "no input 'more'"),
        ({}, "no array was given for 'image'"),
        ({"image": X.T}, r"shape \(8, 40\), not \(40, 8\)"),
        ({"image": X.astype("float64")}, "float32, not float64"),
        ({"image": "cat.png"}, "float32"),
        ([X], "takes a dict"),
        (X, "takes a dict"),
    ],
)
def test_wrong_inputs_are_named(module, inputs, message):
    with pytest.raises(cc.InputError, match=message):
        module.run(inputs)


def test_arrays_of_any_layout_work_and_results_are_never_reused(module):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    forms = [np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2], unaligned, X.astype(">f4"), X.tolist()]
    results = [module.run({"image": form})[0] for form in forms]
    module.run({"image": X * 0})
    for result in results:
        np.testing.assert_allclose(result, X @ WEIGHTS, atol=1e-4)


def test_a_saved_module_runs_and_explains_as_before(module, tmp_path):
    module.save(tmp_path / "m.ccm")
    loaded = cc.load(tmp_path / "m.ccm")
    assert is_right(loaded)
    assert loaded.explain() == module.explain()


def test_a_damaged_file_is_an_error_or_harmless(module, tmp_path):
    path, rng = tmp_path / "m.ccm", np.random.default_rng(0)
    module.save(path)
    whole, refused = path.read_bytes(), 0
    for _ in range(1500):
        at, data = rng.integers(len(whole)), bytearray(whole)
        data[at : at + rng.choice([1, 1, 1, 9, len(whole)])] = rng.bytes(rng.choice([1, 1, 1, 0, 4]))
        path.write_bytes(data)
        try:
            assert is_right(cc.load(path))
        except cc.FileError:
            refused += 1
    assert refused > 1200


def test_a_failed_save_leaves_the_earlier_file(module, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "m.ccm"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(cc.FileError, match="No space left"):
        module.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_code_for_another_cpu_is_refused_at_load(tmp_path):
    graph = cc.Graph()
    graph.output("y", graph.input("x", (64,)) * 3)
    cc.compile(graph, "llvm -mcpu=bdver2 -mattr=+avxvnniint16").save(tmp_path / "m.ccm")
    with pytest.raises(cc.DeviceError, match=r"lacks: .*(xop|avxvnniint16)"):
        cc.load(tmp_path / "m.ccm")


def test_compiling_leaves_the_callers_graph_whole_and_keeps_none_of_it():
    graph, weights = cc.Graph(), np.ones((200, 200), np.float32)
    graph.output("y", graph.input("x", (3, 200)) @ (cc.constant(weights) * 2))
    modules = [cc.compile(graph, "llvm") for _ in range(2)]
    watched = weakref.ref(weights)
    del graph, weights
    gc.collect()
    assert watched() is None
    assert all((x.run({"x": np.ones((3, 200), np.float32)})[0] == 400).all() for x in modules)
