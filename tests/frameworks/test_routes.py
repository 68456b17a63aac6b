"""What holds with no framework installed."""

import subprocess
import sys
from importlib import metadata

import pytest

import core_compiler as cc


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("frozen.pb", "tf2onnx.convert --graphdef"),
        ("saved/saved_model.pb", "tf2onnx.convert --saved-model"),
        ("saved", "tf2onnx.convert --saved-model"),
        ("net.keras", r"model\.export\(FOLDER\).*--saved-model"),
        ("NET.H5", r"model\.export"),
        ("net.pth", r"torch\.export\.export"),
    ],
)
def test_a_file_of_another_framework_names_its_route(name, route, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/saved_model.pb").touch()
    (tmp_path / name).touch()
    with pytest.raises(cc.ModelError, match=route):
        cc.compile(tmp_path / name, "llvm")


def test_so_does_a_subclass_of_its_model_class():
    base = type("Model", (), {"__module__": "keras.src.models.model"})
    with pytest.raises(cc.ModelError, match="this Mine seems to be a Keras model"):
        cc.compile(type("Mine", (base,), {})(), "llvm")


def test_a_pt2_file_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(cc.FileError, match="no such file"):
        cc.compile(tmp_path / "net.pt2", "llvm")
    (tmp_path / "net.pt2").touch()
    with pytest.raises(cc.ModelError, match="pip install torch"):
        cc.compile(tmp_path / "net.pt2", "llvm")


def test_recognising_a_model_imports_no_framework():
    script = """
import sys
from core_sdk.frameworks import FRONTENDS
assert [x.accepts("net.pt2") for x in FRONTENDS] == [True, False]
assert not {"torch", "onnx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_torch_compile_can_find_the_backend():
    (entry,) = metadata.entry_points(group="torch_dynamo_backends", name="core")
    assert entry.value == "core_sdk.torch.dynamo:backend"
