import exports
import numpy as np
import pytest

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
def quantized(tmp_path_factory):
    return lambda model, *kind, **named: exports.quantized(
        model, tmp_path_factory.mktemp("int8"), *kind, **named
    )
