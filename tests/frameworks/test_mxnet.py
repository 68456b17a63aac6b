"""MXNet's checkpoints. The slow tests need MXNET_PYTHON, a Python with MXNet, from `make test-slow`."""

import json
import os
import random
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from frontend.models import TARGETS, assert_close, real

import core_compiler as cc

X, WEIGHTS = real(2, 3, 2, 2), {"arg:fc_weight": real(4, 12), "arg:fc_bias": real(4)}


@pytest.fixture
def checkpoint(tmp_path):
    """One layer and a loss, as MXNet 1.9.1 lays its files out."""
    nodes = [{"op": "null", "name": name, "inputs": []} for name in ("data", "fc_weight", "fc_bias", "label")]
    layer = {"op": "FullyConnected", "name": "fc", "attrs": {"num_hidden": "4", "flatten": "True"}}
    nodes.append(layer | {"inputs": [[n, 0, 0] for n in range(3)]})
    nodes.append({"op": "SoftmaxOutput", "name": "odds", "inputs": [[4, 0, 0], [3, 0, 0]]})
    (tmp_path / "net-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[5, 0, 0]]}))
    content = struct.pack("<QQQ", 0x112, 0, len(WEIGHTS))
    for x in WEIGHTS.values():
        content += struct.pack(f"<IiI{x.ndim}qiii", 0xF993FAC9, 0, x.ndim, *x.shape, 1, 0, 0) + x.tobytes()
    content += struct.pack("<Q", len(WEIGHTS))
    content += b"".join(struct.pack("<Q", len(name)) + name.encode() for name in WEIGHTS)
    (tmp_path / "net-0012.params").write_bytes(content)
    (tmp_path / "net-0003.params").write_bytes(b"")
    return tmp_path / "net-symbol.json", tmp_path / "net-0012.params"


def test_either_file_names_the_checkpoint(checkpoint):
    powers = np.exp(X.reshape(2, -1) @ WEIGHTS["arg:fc_weight"].T + WEIGHTS["arg:fc_bias"])
    for path in checkpoint:
        module = cc.compile(path, "llvm")
        assert [x.name for x in (*module.inputs, *module.outputs)] == ["data", "odds_output"]
        assert_close(module.run({"data": X}), [powers / powers.sum(1, keepdims=True)])


def test_what_is_missing_is_named(checkpoint):
    symbol, parameters = checkpoint
    text = symbol.read_text()
    for old, new, problem in [
        ("FullyConnected", "RNN", "the operator 'RNN', in 'fc'"),
        ("fc_bias", "other_bias", "lacks 'other_bias'"),
        ("flatten", "mystery", "node 'fc'.*mystery"),
    ]:
        symbol.write_text(text.replace(old, new))
        with pytest.raises(cc.ModelError, match=problem):
            cc.read(symbol, shapes={"data": X.shape})
    symbol.unlink()
    with pytest.raises(cc.FileError, match=r"no file .*net-symbol\.json"):
        cc.compile(parameters, "llvm")


@pytest.mark.parametrize("which", [0, 1])
def test_a_damaged_file_gives_a_clear_error(checkpoint, which):
    path, chance, refused = checkpoint[which], random.Random(which), 0
    whole = path.read_bytes()
    for _ in range(400):
        damaged = bytearray(whole[: chance.randrange(1, len(whole))] if chance.random() < 0.1 else whole)
        damaged[chance.randrange(len(damaged))] = chance.choice([0, 255, *b"0159-[", chance.randrange(256)])
        path.write_bytes(damaged)
        try:
            cc.read(path, shapes={"data": X.shape})
        except cc.Error:
            refused += 1
    assert refused > 80


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxnet")
    # With MKL-DNN, SoftmaxOutput takes another axis than MXNet's manual and its other kernels do.
    plain = os.environ | {"MXNET_MKLDNN_ENABLED": "0", "MXNET_SUBGRAPH_BACKEND": "NONE"}
    script = Path(__file__).with_name("mxnet_checkpoints.py")
    subprocess.run([os.environ["MXNET_PYTHON"], script, folder], env=plain, check=True)
    return folder


def both(folder, name, target):
    image, *expected = np.load(folder / f"{name}.npz").values()
    return cc.compile(folder / f"{name}-symbol.json", target).run({"data": image}), expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["operators", "resnet18_v2", "mobilenetv2_0.25", "squeezenet1.1"])
def test_networks_agree_with_mxnet(written, name):
    assert_close(*both(written, name, "llvm"))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_ssd_agrees_with_mxnet(written, target):
    (*heads, found), (*expected, wanted) = both(written, "ssd", target)
    assert_close(heads, expected)
    assert found.shape == wanted.shape == (1, 8732, 6)
    # Scores that differ by a rounding may change places.
    found, wanted = (x[x[..., 0] >= 0] for x in (found, wanted))
    assert len(found) == len(wanted) > 50
    assert np.abs(found[:, None] - wanted).max(2).min(0).max() < 1e-3
