"""The ONNX front end. `core_sdk.onnx.backend` offers it through ONNX's standard interface."""

import core_compiler as cc

from .frontend import OnnxFrontend

FRONTENDS: list[cc.Frontend] = [OnnxFrontend()]
