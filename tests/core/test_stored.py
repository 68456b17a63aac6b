"""Files that earlier releases wrote still open. Add one for each new version of a format; change none."""

from pathlib import Path

import numpy as np
import pytest

import core_compiler as cc
from core_compiler.lowering.records import read_records

STORED = Path(__file__).with_name("stored")


def test_a_module_of_version_1_runs():
    """It is relu(x @ weights) for x of (batch, 8), compiled for batches of 1 and 200 on any x86-64."""
    module, weights = cc.load(STORED / "module-1.ccm"), np.arange(-64, 64, dtype=np.float32).reshape(8, 16)
    for batch in (1, 200):
        x = np.arange(batch * 8, dtype=np.float32).reshape(batch, 8)
        np.testing.assert_array_equal(module.run({"x": x})[0], np.maximum(x @ weights, 0))


def test_a_static_module_of_version_1_keeps_its_checks_and_its_report(tmp_path):
    """With p = x @ weights, it gives p[i] and relu(p)."""
    x, weights = np.arange(32, dtype=np.float32).reshape(4, 8), np.arange(-64, 64).reshape(8, 16)
    cc.load(STORED / "module-1-static.ccm").save(tmp_path / "again.ccm")
    for module in map(cc.load, [STORED / "module-1-static.ccm", tmp_path / "again.ccm"]):
        rows, positive = module.run({"x": x, "i": [3, -4]})
        np.testing.assert_array_equal(rows, (x @ weights)[[3, 0]])
        np.testing.assert_array_equal(positive, np.maximum(x @ weights, 0))
        assert "runs matmul.cpu" in module.explain()
        with pytest.raises(cc.InputError, match="range"):
            module.run({"x": x, "i": [0, 4]})


@pytest.mark.parametrize(("batch", "flag"), [(1, True), (1, False), (3, True), (3, False)])
def test_a_module_of_version_1_keeps_its_branch_its_loop_and_its_size_from_data(batch, flag):
    x, weights = (
        np.arange(batch * 8, dtype=np.float32).reshape(batch, 8) % 5,
        np.arange(-64, 64).reshape(8, 16),
    )
    branch, doubled, places = cc.load(STORED / "module-1-flow.ccm").run({"x": x, "flag": np.array(flag)})
    np.testing.assert_array_equal(branch, x @ weights if flag else -x)
    np.testing.assert_array_equal(doubled, x * 32)  # doubled until it reaches 100
    np.testing.assert_array_equal(places, np.nonzero(x))


def test_a_damaged_weight_of_version_1_is_found(tmp_path):
    whole, weight = (STORED / "module-1-static.ccm").read_bytes(), np.float32([-63, -62]).tobytes()
    (tmp_path / "m.ccm").write_bytes(whole.replace(weight, bytes(8)))
    with pytest.raises(cc.FileError, match="damaged"):
        cc.load(tmp_path / "m.ccm")


def test_records_of_version_1_are_read_whole():
    records = read_records(STORED / "records-1.jsonl")
    assert [(x.status, x.schedule, x.final) for x in records] == [
        ("ok", "conv.cpu", n == 2) for n in range(3)
    ]
    assert all(x.time > 0 and x.config["rows"] and x.code for x in records)
