"""Arrays that stay on the GPU, in and out, through DLPack."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import core_compiler as cc

CUDA = 2
"""DLPack's number for GPU memory."""
DEFAULT_STREAM = 1
"""The legacy default stream, to DLPack and to the driver alike."""

_KINDS = ("int", "uint", "float", "handle", "bfloat", "complex", "bool")


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Exchange(ctypes.Structure):
    """The table of C functions in a type's `__dlpack_c_exchange_api__`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        (
            "current_stream",
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t)),
        ),
    )


_open = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Resident(NamedTuple):
    """An input in GPU memory, ready once `stream` gets this far. `owner` keeps it alive."""

    pointer: int
    stream: int
    owner: object
    spec: cc.TensorSpec

    @property
    def shape(self) -> cc.Shape:
        return self.spec.shape

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes


@cache
def _exchange(kind: type) -> _Exchange | None:
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    table = capsule and _Exchange.from_address(_open(capsule, b"dlpack_exchange_api"))
    return table if table and table.major == 1 and table.describe else None


def adopt(spec: cc.TensorSpec, value: Any, gpu: int) -> Resident | None:
    """`value`, checked against `spec`, or None unless it is in the memory of a GPU."""
    if exchange := _exchange(type(value)):  # type: ignore[arg-type]
        tensor, stream = _Tensor(), ctypes.c_size_t()
        exchange.describe(value, tensor)
        if tensor.device_type != CUDA:
            return None
        exchange.current_stream(CUDA, tensor.device_id, stream)
        return Resident(_checked(spec, tensor, gpu), stream.value or DEFAULT_STREAM, value, spec)
    if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] != CUDA:
        return None
    try:
        capsule = value.__dlpack__(stream=DEFAULT_STREAM)
    except BufferError as error:
        raise cc.InputError(f"input {spec.name!r} cannot be shared: {error}") from None
    tensor = _Tensor.from_address(_open(capsule, b"dltensor"))
    return Resident(_checked(spec, tensor, gpu), DEFAULT_STREAM, capsule, spec)


def _checked(spec: cc.TensorSpec, tensor: _Tensor, gpu: int) -> int:
    """The address of a tensor that fits `spec`."""
    rank, strides = tensor.ndim, tensor.strides
    layout = tuple(tensor.shape[:rank]), tuple(strides[:rank]) if strides else ()
    found = tensor.code, tensor.bits, tensor.device_id, *layout
    if problem := _misfit(spec.dtype, spec.shape, gpu, *found):
        raise cc.InputError(f"input {spec.name!r} {problem}")
    return int(tensor.data + tensor.byte_offset)


@lru_cache
def _misfit(
    dtype: cc.DType, shape: cc.Shape, gpu: int,
    code: int, bits: int, place: int, extents: cc.Shape, strides: cc.Shape,
) -> str | None:  # fmt: skip
    kind = _KINDS[code] if code < len(_KINDS) else "float"
    if (found := kind if kind == "bool" else f"{kind}{bits}") != dtype:
        return f"must be {dtype}, not {found}"
    if extents != shape:
        return f"must have shape {shape}, not {extents}"
    if place != gpu:
        return f"is on GPU {place} and the module on GPU {gpu}; compile for `cuda -gpu={place}`"
    gaps = (shape[n] > 1 and step != math.prod(shape[n + 1 :]) for n, step in enumerate(strides))
    return "must be contiguous, in row-major order" if all(shape) and any(gaps) else None


class DeviceArray:
    """A finished result in GPU memory.

    `torch.from_dlpack` and its like share it, and `numpy.asarray` copies it to the host. When the
    last user drops it, `release` gets the streams on which it may still be in use.
    """

    def __init__(
        self,
        shape: cc.Shape,
        dtype: cc.DType,
        pointer: int,
        gpu: int,
        fetch: Callable[[cc.Shape, int], cc.Array],
        release: Callable[[set[int]], None],
    ) -> None:
        self.shape, self.dtype = shape, dtype.numpy
        self.pointer, self._gpu, self._fetch, self._release = pointer, gpu, fetch, release
        self._streams: set[int] = set()

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def __del__(self) -> None:
        self._release(self._streams)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> cc.Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be viewed from the host without a copy")
        return self._fetch(self.shape, self.pointer).astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array is shared where it is; numpy.asarray() copies it")
        self._streams.add(stream or DEFAULT_STREAM)
        # NumPy makes the capsule, over memory that it never reads, and keeps `self` alive for it.
        brain = self.dtype.name == "bfloat16"
        layout = {
            "version": 3,
            "data": (self.pointer, False),
            "shape": self.shape,
            "typestr": "<f2" if brain else self.dtype.str,
        }
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        tensor = _Tensor.from_address(_open(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if brain:
            tensor.code = _KINDS.index("bfloat")
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on GPU {self._gpu}>"
