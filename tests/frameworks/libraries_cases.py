"""Libraries written for ONNX Runtime, unmodified, with our session. `make test-libraries` runs these."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from magika import Magika
from rapidocr_onnxruntime import RapidOCR

from core_sdk.onnx import InferenceSession


@pytest.fixture
def swap(monkeypatch):
    """Hands a library our class. Gives the sessions that it then makes."""
    made = []

    class Recorded(InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            made.append(self)

    return lambda name: monkeypatch.setattr(name, Recorded) or made


def test_magika_tells_kinds_of_file_apart(swap):
    root = Path(__file__).parents[2]
    paths = [root / name for name in ("README.md", "Makefile", "pyproject.toml", "examples/classify.py")]
    expected = Magika().identify_paths(paths)
    sessions = swap("onnxruntime.InferenceSession")
    found = Magika().identify_paths(paths)
    assert len(sessions) == 1
    assert [x.output.label for x in found] == [x.output.label for x in expected]
    np.testing.assert_allclose([x.score for x in found], [x.score for x in expected], atol=1e-4)


def test_rapidocr_reads_a_page(swap):
    page, lines = np.full((160, 480, 3), 255, np.uint8), ["Tensor", "compiler2027"]
    for row, line in enumerate(lines):
        cv2.putText(page, line, (20, 60 + 70 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.4, (0, 0, 0), 3)
    expected, _ = RapidOCR()(page)
    sessions = swap("rapidocr_onnxruntime.utils.infer_engine.InferenceSession")
    found, _ = RapidOCR()(page)
    assert len(sessions) == 3
    assert [x[:2] for x in found] == [x[:2] for x in expected]
    assert [text for _, text, _ in found] == lines
