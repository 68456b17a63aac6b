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


@pytest.mark.parametrize("route", ["--saved-model", "--tflite"])
def test_a_converted_model_is_right_and_loses_its_transposes(saved, route, tmp_path):
    model, source = saved
    if route == "--tflite":
        content = tf.lite.TFLiteConverter.from_saved_model(str(source)).convert()
        source = tmp_path / "model.tflite"
        source.write_bytes(content)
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
