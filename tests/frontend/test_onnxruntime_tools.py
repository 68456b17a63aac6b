"""What ONNX Runtime's own tools make of a model."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from frontend.models import assert_close, fused_ops, model_of, onnx_runtime, real
from onnxruntime import quantization

import core_compiler as cc
from core_sdk import samples

IMAGE = {"x": real(1, 3, 32, 32)}


def kinds(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.fixture
def resnet(tmp_path):
    onnx.save(samples.resnet18(32, width=8, classes=10), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_operator_form_is_the_same_work_as_the_qdq_form(resnet):
    class Calibration(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter([IMAGE])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quant_pre_process(resnet, resnet, skip_symbolic_shape=True)
    paths = {form: resnet.with_name(f"{form.name}.onnx") for form in quantization.QuantFormat}
    for form, path in paths.items():
        quantization.quantize_static(
            resnet, path, Calibration(), form, activation_type=quantization.QuantType.QUInt8
        )
    path = paths[quantization.QuantFormat.QOperator]
    assert {"QLinearAdd", "QLinearGlobalAveragePool", "QGemm"} <= kinds(path)
    assert_close(cc.compile(path, "llvm").run(IMAGE), onnx_runtime(path)(IMAGE), 0.03)
    first, second = (
        [
            x.op.name
            for x in cc.optimize(cc.read(y), cc.Target.parse("llvm"), None).values()
            if not x.is_constant
        ]
        for y in paths.values()
    )
    assert sorted(first) == sorted(second)


@pytest.mark.slow
def test_a_saved_optimised_model(resnet):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := resnet.with_name("optimised.onnx"))
    expected = onnxruntime.InferenceSession(resnet, options).run(None, IMAGE)
    module = cc.compile(path, "llvm")
    assert "FusedConv" in kinds(path) and fused_ops(module).count("transpose") <= 1
    assert_close(module.run(IMAGE), expected)


def test_a_dynamically_quantised_lstm(tmp_path):
    feed, path = {"x": real(6, 1, 8)}, tmp_path / "lstm.onnx"
    model = model_of("y = LSTM<hidden_size=4>(x, w, r)", feed, w=real(1, 16, 8) / 3, r=real(1, 16, 4) / 3)
    quantization.quantize_dynamic(onnx.shape_inference.infer_shapes(model), path)
    assert "DynamicQuantizeLSTM" in kinds(path)
    assert_close(cc.compile(path, "llvm").run(feed), onnx_runtime(model)(feed), 0.02)


@pytest.mark.slow
def test_the_recipe_for_hexagon(resnet, monkeypatch):
    monkeypatch.chdir(resnet.parent)
    page = (Path(__file__).parents[2] / "docs/onnxruntime.md").read_text()
    names = {"images": [real(1, 3, 32, 32, seed=n) for n in range(3)]}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    layers = [x for x in names["module"].program.report.groups if {"conv", "matmul"} & set(x.ops)]
    assert len(layers) >= 21 and all(".hexagon" in x.implementation for x in layers)


def test_the_phase_of_a_real_frequency_is_the_frameworks():
    """As PyTorch's exporter spells `angle`, and Kokoro uses it."""
    text = """s = STFT(x, hop, "", size) r, i = Split<axis=-1, num_outputs=2>(s) q = Div(i, r) a = Atan(q)
        up = Greater(i, zero) left = Less(r, zero) more = Add(a, pi) less = Sub(a, pi)
        turned = Where(up, more, less) y = Where(left, turned, a)"""
    x = real(1, 60, 1)
    (y,) = cc.compile(model_of(text, {"x": x}, hop=6, size=6, zero=0.0, pi=np.pi), "llvm").run({"x": x})
    np.testing.assert_allclose(y[0, ..., 0], np.angle(np.fft.rfft(x.reshape(10, 6))), atol=1e-4)


def downloaded(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def loudness(audio):
    """In each frame and band, as a logarithm."""
    frames = audio.ravel()[: audio.size // 512 * 512].reshape(-1, 512) * np.hanning(512)
    return np.log(np.abs(np.fft.rfft(frames))[:, :256].reshape(-1, 32, 8).mean(2) + 1e-4).ravel()


@pytest.mark.slow
def test_piper_speaks():
    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    module, phonemes = (
        cc.compile(path, "llvm"),
        np.int64([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]]),
    )
    quiet = {"input": phonemes, "input_lengths": np.int64([phonemes.size]), "scales": np.float32([0, 1, 0])}
    (expected,) = onnx_runtime(path)(quiet)
    assert_close(module.run(quiet), [expected], 1e-3)
    first, second = (module.run(quiet | {"scales": np.float32([0.667, 1, 0])})[0] for _ in range(2))
    assert np.abs(first - second).max() > 0.01
    assert np.corrcoef(loudness(first), loudness(expected))[0, 1] > 0.8


@pytest.mark.slow
def test_the_quantised_kokoro_speaks():
    path = downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    feed = {
        "input_ids": np.int64([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": real(1, 256) / 10,
        "speed": np.float32([1]),
    }
    (audio,), (expected,) = cc.compile(path, "llvm").run(feed), onnx_runtime(path)(feed)
    assert audio.shape == expected.shape
    assert np.corrcoef(loudness(audio), loudness(expected))[0, 1] > 0.9
