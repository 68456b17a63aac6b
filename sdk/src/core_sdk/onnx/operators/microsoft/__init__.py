"""ONNX Runtime's dialect: the domain `com.microsoft`, and its additions to the default domain."""

from . import attention, blocks, fused, legacy, qlinear  # noqa: F401
