"""The ONNX front end."""

import core_compiler as cc

FRONTENDS: list[cc.Frontend] = []
