"""The CUDA driver: pycuda, and `cuda.bindings` for what pycuda lacks. Every call is checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver as api

import core_compiler as cc

_ELSEWHERE = "To compile without a GPU, name an architecture, as in `cuda -arch=sm_90`."
_forked = False


def call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    """The result, if any, of a function of `cuda.bindings`."""
    status, *results = function(*args)
    if status:
        raise cc.DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def pycuda() -> Any:
    """`pycuda.driver`, initialised."""
    if is_inherited():
        raise cc.DeviceError(
            "CUDA cannot be used in a process that was forked after it had been used. Start workers with "
            "`multiprocessing.get_context('spawn')`, or fork them before the first use of the GPU."
        )
    return _initialised()


def is_inherited() -> bool:
    """Whether the driver's state is a copy of the parent process's, which no call may touch."""
    return _forked


def _note_fork() -> None:
    global _forked
    _forked = bool(_initialised.cache_info().currsize)


cc.after_fork(_note_fork)


@cache
def _initialised() -> Any:
    try:
        (status,) = api.cuInit(0)
    except RuntimeError:
        raise cc.DeviceError(
            "there is no NVIDIA driver (libcuda). To run on a GPU, install a driver of version 580 "
            f"or later, and pycuda with `pip install './plugins/cuda[gpu]'`. {_ELSEWHERE}"
        ) from None
    if status:
        raise cc.DeviceError(
            f"the NVIDIA driver finds no usable GPU ({status.name}); "
            f"check `nvidia-smi` and CUDA_VISIBLE_DEVICES. {_ELSEWHERE}"
        )
    if call(api.cuDriverGetVersion) < 13000:
        raise cc.DeviceError("the NVIDIA driver predates CUDA 13; install version 580 or later")
    try:
        from pycuda import driver
    except ImportError as error:
        raise cc.DeviceError(
            f"running on a GPU needs pycuda ({error}). Install the CUDA toolkit, which pycuda "
            f"builds against, and then `pip install './plugins/cuda[gpu]'`. {_ELSEWHERE}"
        ) from None
    driver.init()
    return driver


@dataclass(frozen=True)
class Gpu:
    """One GPU. `with gpu:` makes its primary context, which PyTorch uses too, this thread's."""

    number: int
    name: str
    capability: int
    """90 for 9.0."""
    multiprocessors: int
    memory: int
    shared_bytes: int
    """The most that one block can have."""
    context: Any

    def __enter__(self) -> Any:
        driver = pycuda()
        self.context.push()
        return driver

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.context.pop()
        if error is None:
            return
        if isinstance(error, pycuda().MemoryError):
            raise cc.DeviceError(
                f"{self.name} is out of memory; free some, or use smaller inputs or precision='fp16'"
            ) from error
        if isinstance(error, pycuda().Error):
            raise cc.DeviceError(f"{self.name}: {error}") from error


@cache
def gpu(number: int) -> Gpu:
    driver = pycuda()
    if number >= (count := driver.Device.count()):
        raise cc.DeviceError(f"there is no GPU {number}; -gpu counts from 0 to {count - 1}")
    try:
        device = driver.Device(number)
        major, minor = device.compute_capability()
        return Gpu(
            number,
            device.name(),
            major * 10 + minor,
            device.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT),
            device.total_memory(),
            device.get_attribute(driver.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            device.retain_primary_context(),
        )
    except driver.Error as error:
        raise cc.DeviceError(f"GPU {number} cannot be opened: {error}") from error
