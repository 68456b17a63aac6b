"""The ONNX front end. `InferenceSession` has ONNX Runtime's interface, and `backend` has ONNX's own."""

from typing import TYPE_CHECKING

import lazy_loader

import core_compiler as cc

from .frontend import OnnxFrontend

if TYPE_CHECKING:
    from .session import InferenceSession as InferenceSession, SessionOptions as SessionOptions
else:
    __getattr__, _, _ = lazy_loader.attach(__name__, [], {"session": ["InferenceSession", "SessionOptions"]})

FRONTENDS: list[cc.Frontend] = [OnnxFrontend()]
