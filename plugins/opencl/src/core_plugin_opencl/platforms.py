"""Finds the device that a target means, and asks it for its limits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import pyopencl as cl

import core_compiler as cc
from core_sdk import driver

from .caches import lend_a_cache
from .options import FAMILIES, Family, Options
from .pocl import name_the_processor

_Named = TypeVar("_Named", cl.Platform, cl.Device)

DRIVER = "OpenCL"

_NO_PLATFORM = (
    "there is no OpenCL device. Install your GPU's OpenCL driver, or for a CPU device run "
    "`pip install 'pyopencl[pocl]'`. If a driver is installed, set OCL_ICD_VENDORS to the folder "
    "that holds its .icd file."
)


@contextmanager
def checked(doing: str) -> Iterator[None]:
    """Turns the driver's failures into `DeviceError`."""
    try:
        yield
    except cl.Error as error:
        exhausted = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE)
        if isinstance(error, cl.MemoryError) or error.code in exhausted:
            raise cc.DeviceError(
                f"the OpenCL device ran out of memory while {doing} ({error}). "
                "Free some, or use smaller inputs or a narrower precision."
            ) from None
        raise cc.DeviceError(f"the OpenCL driver failed while {doing}: {error}") from None


def _matching(choices: Sequence[_Named], wish: str | None) -> list[_Named]:
    if wish is None:
        return list(choices)
    if wish.isdecimal():
        return list(choices[int(wish) : int(wish) + 1])
    return [choice for choice in choices if wish.lower() in choice.name.lower()]


def choose(options: cc.Options) -> cl.Device:
    """Among the devices that fit: a GPU of the `-device`'s vendor, any GPU, or else the first."""
    assert isinstance(options, Options)
    driver.claim(DRIVER)
    try:
        lend_a_cache()
        devices = {platform: platform.get_devices() for platform in cl.get_platforms()}
    except cl.Error:
        devices = {}
    if not any(devices.values()):
        raise cc.DeviceError(_NO_PLATFORM)
    platforms = _matching(list(devices), options.platform)
    fitting = [d for platform in platforms for d in _matching(devices[platform], options.cl_device)]
    if not fitting:
        wishes = {"-platform": options.platform, "-cl-device": options.cl_device}
        asked = " ".join(f"{name}={wish}" for name, wish in wishes.items() if wish is not None)
        present = "; ".join(
            f"-platform={p} -cl-device={d} ({platform.name}: {device.name})"
            for p, platform in enumerate(devices)
            for d, device in enumerate(devices[platform])
        )
        raise cc.DeviceError(f"no OpenCL device fits {asked}. Choose from: {present}.")
    vendor = FAMILIES[options.device].vendor if options.device in FAMILIES else ""
    return min(fitting, key=lambda d: (not d.type & cl.device_type.GPU, vendor not in d.vendor.lower()))


@cache
def context(device: cl.Device) -> cl.Context:
    with checked(f"opening {device.name}"):
        name_the_processor(device)
        return cl.Context([device])


def identity(device: cl.Device) -> str:
    """Equal for devices that can share a binary."""
    return f"{device.name.strip()}, {device.platform.name} {device.driver_version}"


def describe(options: Options) -> cc.Machine:
    device = choose(options)
    features = set(device.extensions.split())
    is_cpu = bool(device.type & cl.device_type.CPU)
    own = (f for f in FAMILIES.values() if f.vendor in device.vendor.lower() and not is_cpu)
    family = FAMILIES.get(options.device or "") or next(own, Family("", 32, 128, 128))
    vector_bytes = 16
    if options.schedules == "cpu" or (is_cpu and not (options.schedules or options.device in FAMILIES)):
        features.add("cpu")
        vector_bytes = max(4 * device.native_vector_width_float, 16)
        family = Family("", warp=1, registers=32 if vector_bytes == 64 else 16, default_threads=1)
    elif "cl_nv_device_attribute_query" in features:
        features.add("ptx")
        family = family._replace(warp=device.warp_size_nv, registers=255)
    elif "cl_amd_device_attribute_query" in features and not is_cpu:
        family = family._replace(warp=device.wavefront_width_amd)
    threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    shared = device.local_mem_size
    missing = ["float64"] * ("cl_khr_fp64" not in features)
    if device.profile == "EMBEDDED_PROFILE" and "cles_khr_int64" not in features:
        missing += ["int64", "uint64"]
    return cc.Machine(
        execution="grid",
        name=identity(device),
        cores=options.num_cores or device.max_compute_units,
        features=frozenset(features),
        missing_dtypes=frozenset(missing),
        vector_bytes=vector_bytes,
        registers=family.registers,
        max_threads=min(threads, options.max_num_threads or threads),
        default_threads=family.default_threads,
        warp=family.warp,
        shared_bytes=min(shared, options.max_shared_memory_per_block or shared),
        max_buffer_bytes=device.max_mem_alloc_size,
        max_total_bytes=device.global_mem_size,
        max_arguments=device.max_parameter_size // 16,  # a pointer and an offset
        separate_buffers=True,
    )
