import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from core_sdk import tools


@pytest.fixture(autouse=True, scope="session")
def emulator(private_cache):
    tools.provide("hexagon")


@pytest.fixture(scope="session")
def image():
    """Makes an input for a model of one image."""

    def make(model, seed=0):
        shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
        return {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}

    return make


@pytest.fixture(scope="session")
def quantized(tmp_path_factory, image):
    """Quantises a model with ONNX Runtime."""

    def quantize(model, activations="QUInt8"):
        class Calibration(quantization.CalibrationDataReader):
            batches = (image(model, seed) for seed in range(1, 4))

            def get_next(self):
                return next(self.batches, None)

        folder = tmp_path_factory.mktemp("quantized")
        onnx.save(model, folder / "float.onnx")
        kind = quantization.QuantType[activations]
        paths = folder / "float.onnx", folder / "int8.onnx"
        quantization.quantize_static(*paths, Calibration(), activation_type=kind, per_channel=True)
        return onnx.load(paths[1])

    return quantize
