"""Makes the PoCL wheel work on processors that are newer than it.

Its LLVM calls any processor that it does not know "generic", and then refuses to compile for that.
The wheel has no setting for the name, so it is replaced in the driver's record of the device.
"""

import ctypes
from importlib.util import find_spec

import pyopencl as cl

_WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_NAME_OFFSET = 640
"""Where that build's `struct _cl_device_id` has `llvm_cpu`, on x86-64."""


def name_the_processor(device: cl.Device) -> None:
    """Names an older processor with the same vectors. Any other driver is left alone."""
    is_wheel = device.platform.version == _WHEEL and find_spec("pocl_binary_distribution")
    if is_wheel and device.version.endswith("-x86_64-unknown-linux-gnu-generic"):
        field = ctypes.c_char_p.from_address(device.int_ptr + _NAME_OFFSET)
        if field.value == b"generic":
            names = {16: b"skylake-avx512", 8: b"haswell"}
            duplicate = ctypes.CDLL(None).strdup  # The driver owns the text.
            duplicate.restype = ctypes.c_void_p
            name = duplicate(names.get(device.native_vector_width_float, b"x86-64"))
            ctypes.c_void_p.from_address(ctypes.addressof(field)).value = name
