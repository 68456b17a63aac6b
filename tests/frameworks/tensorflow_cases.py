"""The documented routes, with Keras as the oracle. `make test-tensorflow` runs these."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import relative_error

import core_compiler as cc

IMAGES = np.random.default_rng(0).standard_normal((8, 96, 96, 3), np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """MobileNetV2 with random weights, and statistics under which its signal does not die away."""
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(IMAGES.shape[1:], weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(IMAGES, training=True)
    folder = tmp_path_factory.mktemp("tensorflow") / "saved"
    model.export(folder, verbose=False)
    return model, folder


def test_a_converted_model_is_right_and_loses_its_transposes(saved, tmp_path):
    (model, source), route = saved, "--saved-model"
    with pytest.raises(cc.ModelError, match=f"tf2onnx.convert {route}"):
        cc.compile(source, "llvm")
    path = tmp_path / "model.onnx"
    command = [sys.executable, "-m", "tf2onnx.convert", route, source, "--output", path]
    subprocess.run(command, check=True)

    (name,) = (x.name for x in cc.compile(path, "llvm").inputs)
    module = cc.compile(path, "llvm", shapes={name: IMAGES[:2].shape})
    assert relative_error(module.run({name: IMAGES[:2]})[0], model(IMAGES[:2])) < 1e-4
    assert b"Transpose" in path.read_bytes()
    assert not [group.ops for group in module.program.report.groups if "transpose" in group.ops]


def test_a_tflite_model_is_read_directly(saved):
    model, source = saved
    module = cc.compile(tf.lite.TFLiteConverter.from_saved_model(str(source)).convert(), "llvm")
    (name,) = (x.name for x in module.inputs)
    for images in (IMAGES[:3], IMAGES[:2]):
        assert relative_error(module.run({name: images})[0], model(images)) < 1e-4
    assert not [group.ops for group in module.program.report.groups if "transpose" in group.ops]


@pytest.mark.parametrize("kind", ["float16", "dynamic", "int8", "uint8"])
def test_each_of_the_converters_quantisations(kind, tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            layers.Conv2D(48, 3, 4, "same", activation="relu6"),
            layers.SeparableConv2D(32, 3, dilation_rate=2, activation="hard_silu"),
            layers.Conv2DTranspose(8, 3, 2, "same"),
            layers.AveragePooling2D(9),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )
    model.export(tmp_path, verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16] * (kind == "float16")
    if "int8" in kind:
        converter.representative_dataset = lambda: ([x[None]] for x in IMAGES)
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(kind)
    content = converter.convert()
    runner, module = (
        tf.lite.Interpreter(model_content=content).get_signature_runner(),
        cc.compile(content, "llvm"),
    )
    (x,) = module.inputs
    feed = {x.name: (IMAGES * 30).astype(int).astype(kind) if "int8" in kind else IMAGES}
    (result,), (expected,) = module.run(feed), runner(**feed).values()
    if "int8" in kind:
        assert np.abs(result.astype(int) - expected).max() <= 2
    else:
        assert relative_error(result, expected) < (1e-4 if kind == "float16" else 3e-2)
