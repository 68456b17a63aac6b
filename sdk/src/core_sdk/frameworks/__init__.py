"""Models from training frameworks. Each comes in as ONNX, so there is one importer."""

import core_compiler as cc

from .frontends import ConversionAdvice, TorchFrontend

FRONTENDS: list[cc.Frontend] = [TorchFrontend(), ConversionAdvice()]
