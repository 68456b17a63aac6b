"""A model from ONNX Runtime GenAI's builder, which needs a later transformers than Optimum allows."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from scipy.special import log_softmax

ROOT, CHAT = Path(__file__).parents[2], "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_perplexity_in_four_bits_is_onnx_runtimes(pytestconfig):
    builder = ["onnxruntime_genai.models.builder", "-m", CHAT, "-p", "int4", "-e", "cpu"]
    if not ((folder := pytestconfig.cache.mkdir("language") / "int4") / "model.onnx").exists():
        subprocess.run(
            [sys.executable, "-m", *builder, "-o", folder, "--extra_options", "hf_token=false"], check=True
        )
    model, peer = (
        runpy.run_path(ROOT / "examples/generate.py")["Model"](folder),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )
    tokens = model.tokenizer.encode((ROOT / "docs/architecture.md").read_text())[:501]
    read, text = model.reader(), tokens[:-1]
    ours = np.concatenate([read(text[:250]), *(read([x]) for x in text[250:])])
    inputs = {x.name: np.zeros((1, 3, 0, 64), np.float32) for x in peer.get_inputs()}
    inputs |= {"input_ids": np.int64([text]), "attention_mask": np.ones((1, len(text)), np.int64)}
    theirs = peer.run(["logits"], inputs)[0][0]
    found, right = (np.exp(-log_softmax(x, 1)[range(len(text)), tokens[1:]].mean()) for x in (ours, theirs))
    print(f"perplexity {found:.2f}, and ONNX Runtime's {right:.2f}")
    assert found == pytest.approx(right, rel=0.01)
