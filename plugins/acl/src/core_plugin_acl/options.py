"""The options of the acl target."""

from typing import Literal

import pydantic

from core_plugin_llvm import LlvmOptions


class AclOptions(LlvmOptions):
    """With none of the last four: the system's library on an Arm machine, or else Debian's 24.11."""

    mtriple: str = pydantic.Field("aarch64-linux-gnu", pattern=r"^aarch64(-\w+)?-linux-(gnu|android\d*)$")
    version: Literal["24.11", "20.08"] | None = None
    """One of the Debian builds that `sdk fetch` downloads."""
    library: str | None = None
    """The folder of the user's own build, which holds its headers and libarm_compute.so."""
    sysroot: str | None = None
    """A copy of the device's root, for its C and C++ libraries, and without `library` for this one."""
    ndk: str | None = None
    """For Android, the folder of the NDK. By default it is ANDROID_NDK_HOME."""

    @property
    def is_android(self) -> bool:
        return "-android" in self.mtriple

    @pydantic.model_validator(mode="after")
    def _suits_the_system(self) -> "AclOptions":
        if self.is_android and (self.version or self.sysroot or not self.library):
            raise ValueError(
                "for Android, give -library the folder of Arm's android-aarch64 release, "
                "and neither -version nor -sysroot"
            )
        if self.ndk and not self.is_android:
            raise ValueError("-ndk goes with -mtriple=aarch64-linux-android")
        return self
