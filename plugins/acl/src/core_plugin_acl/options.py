"""The options of the acl target."""

from typing import Literal

import pydantic

from core_plugin_llvm import LlvmOptions


class AclOptions(LlvmOptions):
    """With none of the last three: the system's library on an Arm machine, or else Debian's 24.11."""

    mtriple: str = pydantic.Field("aarch64-linux-gnu", pattern=r"^aarch64(-\w+)?-linux-gnu$")
    version: Literal["24.11", "20.08"] | None = None
    """One of the Debian builds that `sdk fetch` downloads."""
    library: str | None = None
    """The folder of the user's own build, which holds its headers and libarm_compute.so."""
    sysroot: str | None = None
    """A copy of the device's root, for its C and C++ libraries, and without `library` for this one."""
