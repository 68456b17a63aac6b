"""PyTorch's tensors as arrays without copies, and a way to tell whether a weight has changed."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import torch

import core_compiler as cc

from .frontends import require

require("onnxscript", "xxhash")

import xxhash  # noqa: E402

_BFLOAT16 = cc.DType.BFLOAT16.numpy


def to_array(tensor: torch.Tensor) -> Any:
    """What a module takes. A tensor on a GPU is handed over as it is, to go through DLPack."""
    tensor = tensor.detach().contiguous()
    if not tensor.is_cpu:
        return tensor
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.uint16)).view(_BFLOAT16)
    return np.from_dlpack(tensor)  # `numpy()` would stop the tensor from ever being resized


def to_tensor(array: Any) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


_digests: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_hashing = threading.Lock()


def fingerprint(tensor: torch.Tensor) -> tuple[int, int]:
    """Differs when the tensor's elements do, and reads them only if they may have been written to.

    A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write,
    with nobody to share it: PyTorch then clears the mark, and copies nothing, whenever it hands out
    a pointer for writing. Memory that NumPy or a mapped file shares is hashed every time.
    """
    storage = tensor.untyped_storage()
    with _hashing:
        digest = _digests.get(storage) if torch._C._is_cow_tensor(tensor) else None
        if digest is None:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            digest = _digests[storage] = xxhash.xxh3_128_intdigest(to_array(whole.cpu()))
            if storage.resizable():
                with suppress(RuntimeError):  # some allocators' memory cannot be marked
                    torch._lazy_clone(whole)
    return digest, tensor.storage_offset()
