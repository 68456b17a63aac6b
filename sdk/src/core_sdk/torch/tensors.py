"""PyTorch's tensors as arrays and back, without copies."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

import core_compiler as cc

_BFLOAT16 = cc.DType.BFLOAT16.numpy


@functools.cache
def dtype_of(kind: torch.dtype | type) -> cc.DType:
    """Of a tensor, or of a Python number."""
    name = np.dtype(kind).name if isinstance(kind, type) else str(kind).removeprefix("torch.")
    if name not in set(cc.DType):
        raise cc.ModelError(f"the type {name} is not supported")
    return cc.DType(name)


def to_array(tensor: torch.Tensor) -> Any:
    """What a module takes. A tensor on a GPU is handed over as it is, to go through DLPack."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cpu:
        return tensor.contiguous()
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.uint16)).view(_BFLOAT16)
    return np.from_dlpack(tensor)  # `numpy()` would stop the tensor from ever being resized


def to_tensor(array: Any) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)
