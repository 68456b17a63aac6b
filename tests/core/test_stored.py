"""Files that earlier releases wrote still open. Add one for each new version of a format; change none."""

from pathlib import Path

import numpy as np

import core_compiler as cc
from core_compiler.lowering.records import read_records

STORED = Path(__file__).with_name("stored")


def test_a_module_of_version_1_runs():
    """It is relu(x @ weights) for x of (batch, 8), compiled for batches of 1 and 200 on any x86-64."""
    module, weights = cc.load(STORED / "module-1.ccm"), np.arange(-64, 64, dtype=np.float32).reshape(8, 16)
    for batch in (1, 200):
        x = np.arange(batch * 8, dtype=np.float32).reshape(batch, 8)
        np.testing.assert_array_equal(module.run({"x": x})[0], np.maximum(x @ weights, 0))


def test_records_of_version_1_are_read_whole():
    records = read_records(STORED / "records-1.jsonl")
    assert [(x.status, x.schedule, x.final) for x in records] == [
        ("ok", "conv.cpu", n == 2) for n in range(3)
    ]
    assert all(x.time > 0 and x.config["rows"] and x.code for x in records)
