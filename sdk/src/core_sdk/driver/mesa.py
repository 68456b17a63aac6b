"""Mesa's software Vulkan, on which a target for Vulkan or WebGPU runs where Linux has no GPU."""

import ctypes
import json
import os
import sys
from functools import cache
from pathlib import Path

import core_compiler as cc

from ..tools import Bundle

BUNDLE = Bundle(
    "mesa-vulkan",
    "a Vulkan driver (Mesa's runs on the CPU)",
    "bookworm",
    ("mesa-vulkan-drivers",),
    sysroot=True,
)

MOST_TURNS = 65_535
"""After so many turns of all its loops, a thread of Mesa 22 leaves each one early, and says nothing."""


@cache
def stand_in(target: str) -> None:
    """Call this before using Vulkan. On a Linux with no driver it loads Mesa's, or says how to fetch it."""
    if sys.platform != "linux" or _has_a_device():
        return
    (driver,) = BUNDLE.require(target).glob("usr/lib/*/libvulkan_lvp.so")
    for name in (driver.name, "libvulkan.so.1"):
        _load(driver.with_name(name))
    if not (manifest := driver.with_suffix(".json")).exists():
        described = {"library_path": f"./{driver.name}", "api_version": "1.3.0"}
        with cc.replacing(manifest) as stream:
            stream.write(json.dumps({"file_format_version": "1.0.0", "ICD": described}).encode())
    os.environ["VK_ICD_FILENAMES"] = os.environ["VK_DRIVER_FILES"] = str(manifest)


def _has_a_device() -> bool:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return False
    request = (ctypes.c_uint32 * 16)(1)  # A VkInstanceCreateInfo that holds only its type.
    instance, count = ctypes.c_void_p(), ctypes.c_uint32()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) == 0:
        vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        vulkan.vkDestroyInstance(instance, None)
    return count.value > 0


def _load(library: Path) -> None:
    """Loads it, after those of its neighbours that it needs and the system lacks."""
    tried = {library}
    while True:
        try:
            ctypes.CDLL(str(library))
            return
        except OSError as error:
            needed = library.parent / str(error).partition(":")[0]
            if needed in tried or needed.parent != library.parent or not needed.exists():
                raise cc.DeviceError(f"cannot load Mesa's Vulkan driver: {error}") from None
            tried.add(needed)
            _load(needed)
