"""What is particular to PoCL."""

import ctypes
from importlib.util import find_spec

import pyopencl as cl

_WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_NAME_OFFSET = 640
"""Where that build's `struct _cl_device_id` has `llvm_cpu`, on x86-64."""


def keeps_its_own_cache(device: cl.Device) -> bool:
    """PoCL does, and to give a binary it would compile each kernel a second time."""
    return device.platform.name == "Portable Computing Language"


def name_the_processor(device: cl.Device) -> None:
    """Makes the PoCL wheel work on processors that are newer than it. Other drivers are left alone.

    Its LLVM calls a processor that it does not know "generic", and then refuses to compile for
    that. It has no setting for the name, so that of an older processor with the same vectors is put
    in the driver's record of the device.
    """
    is_wheel = device.platform.version == _WHEEL and find_spec("pocl_binary_distribution")
    if is_wheel and device.version.endswith("-x86_64-unknown-linux-gnu-generic"):
        field = ctypes.c_char_p.from_address(device.int_ptr + _NAME_OFFSET)
        if field.value == b"generic":
            names = {16: b"skylake-avx512", 8: b"haswell"}
            duplicate = ctypes.CDLL(None).strdup  # The driver owns the text.
            duplicate.restype = ctypes.c_void_p
            name = duplicate(names.get(device.native_vector_width_float, b"x86-64"))
            ctypes.c_void_p.from_address(ctypes.addressof(field)).value = name
