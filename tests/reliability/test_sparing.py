"""Nothing that writes destroys a model, its weights or any other input, under any name."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import core_compiler as cc
from core_sdk import cli, samples
from core_sdk.export import export
from core_sdk.tuning import tune


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Writes m.onnx with its weights, which are zeros, in a file of the given name."""

    def write(weights, batch=1):
        net = samples._Net()
        y = net.node("MatMul", "x", net.constant(np.zeros((32, 32), np.float32)))
        Path(weights).parent.mkdir(exist_ok=True)
        onnx.save(
            net.finish("m", (batch, 32), y, (batch, 32)),
            "m.onnx",
            save_as_external_data=True,
            location=weights,
        )
        return everything()

    monkeypatch.chdir(tmp_path)
    return write


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("name", ["m.onnx", "w.ccm", "soft.ccm", "hard.ccm", "no/../w.ccm", "r.ccm"])
def test_save(model, name, batch, monkeypatch):
    model("w.ccm", batch)
    Path("soft.ccm").symlink_to("m.onnx"), os.link("w.ccm", "hard.ccm"), Path("r.ccm").touch()
    before, here = everything(), Path.cwd()
    for _ in ("cold", "cached"):
        module = cc.compile("m.onnx", "llvm", records="r.ccm")
        module.run({"x": np.ones((1, 32), np.float32)})
        with monkeypatch.context() as patch, pytest.raises(cc.FileError, match="would destroy"):
            patch.chdir("/")
            module.save(here / name)
    assert everything() == before


def test_save_replaces_only_a_module_when_it_does_not_know_its_sources(model):
    before = model("w.data")
    module = cc.compile(onnx.load("m.onnx"), "llvm")
    for name in ("m.onnx", "w.data"):
        with pytest.raises(cc.FileError, match="not a saved module"):
            module.save(name)
    assert everything() == before
    Path("empty.bin").touch()
    module.save("empty.bin"), module.save("empty.bin")
    assert cc.load("empty.bin").inputs == module.inputs


@pytest.mark.parametrize(
    ("weights", "command"),
    [
        ("m.ccm", "compile m.onnx"),
        ("w.ccm", "compile m.onnx -o ./w.ccm"),
        ("w.pb", "run m.onnx -o w.pb"),
        ("model.safetensors", "run m.onnx -o model.safetensors"),
        ("w", "run m.onnx -i x=a=b.npy -o a=b.npy"),
        ("w", "run m.onnx --records r.npy -o r.npy"),
        ("w", "explain m.onnx --html w"),
        ("w", "explain m.onnx --html m.onnx"),
        ("w", "tune m.onnx --trials 1 --records w"),
        ("m.weights", "export m.onnx -o . --no-link"),
    ],
)
def test_commands(model, weights, command, capsys):
    np.save("a=b.npy", np.ones((1, 32), np.float32)), Path("r.npy").touch()
    before = model(weights)
    with pytest.raises(SystemExit) as stop:
        cli.main(command.split())
    assert re.search("destroy|replaced", f"{stop.value.code} {capsys.readouterr().err}")
    assert everything() == before


def test_tuning_from_python(model):
    before = model("w")
    with pytest.raises(cc.FileError, match="would destroy"):
        tune("m.onnx", "llvm", "w", trials=1)
    assert everything() == before


@pytest.mark.parametrize("weights", ["out/m.weights", "out/libm.so"])
def test_an_export_over_an_earlier_one(model, weights):
    model("w")
    export("m.onnx", "llvm", "out", link=False)
    Path(weights).unlink(missing_ok=True)
    before = model(weights)
    with pytest.raises(cc.FileError, match="would destroy"):
        export("m.onnx", "llvm", "out", link=False)
    assert everything() == before
