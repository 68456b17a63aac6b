"""ONNX Runtime's dialect: the domain `com.microsoft`, and its additions to the default domain."""

from . import attention, blocks, decoding, experts, fused, hybrids, legacy, qlinear  # noqa: F401
