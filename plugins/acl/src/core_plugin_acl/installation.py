"""Finds a build of the library, and links runners and exports against it."""

from __future__ import annotations

import mmap
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path

import core_compiler as cc
from core_sdk.export import Compiler, api_level, architecture
from core_sdk.tools import Bundle

from .options import AclOptions

_TRIPLE = "aarch64-linux-gnu"
_HEADER = "arm_compute/runtime/NEON/functions/NEConvolutionLayer.h"
_SHARED, _STATIC = "libarm_compute.so", "libarm_compute-static.a"

SYSROOTS = {
    version: Bundle(
        f"acl-{version}",
        f"Arm Compute Library {version}",
        suite,
        ("libarm-compute-dev", f"libstdc++-{gcc}-dev"),
        arch="arm64",
        sysroot=True,
    )
    for version, suite, gcc in (("24.11", "trixie", 14), ("20.08", "bookworm", 12))
}


@dataclass(frozen=True)
class Installation:
    """The folder of the headers, the library's file, and the compiler for its system.

    On Linux the library is shared, and needs that system's `sysroot`. On Android it is linked in, with
    libc++, so that nothing has to be put on the phone or can clash with an app's own.
    """

    compiler: Compiler
    headers: Path
    library: Path
    sysroot: Path | None = None

    @staticmethod
    def of(options: cc.Options) -> Installation:
        if not isinstance(options, AclOptions):
            raise cc.TargetError("a target with the key acl must have AclOptions, or a subclass")
        own = Path(options.library).expanduser().absolute() if options.library else None
        if options.is_android and own:
            return _installation(_ndk_compiler(options), *_require(own, _STATIC))
        native = architecture(platform.machine()) == "aarch64" and not options.version
        if options.sysroot:
            root = Path(options.sysroot).expanduser().absolute()
        elif native and (own or _search(Path("/usr"), _SHARED)):
            root = Path("/")
        else:
            target = f"acl -version={options.version}" if options.version else "acl"
            root = SYSROOTS[options.version or "24.11"].require(target)
        found = _require(own or root / "usr", _SHARED)
        return _installation(Compiler.for_sysroot(_TRIPLE, root), *found, root)

    @cached_property
    def version(self) -> str:
        """As the library itself states it."""
        path = self.library
        with (
            suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            start = data.rfind(b"arm_compute_version=")
            if found := re.match(rb"\w+=v?([\w.+-]+)", data[start : start + 100]):
                return found[1].decode()
        raise cc.TargetError(f"{path} is not Arm Compute Library: it states no version")

    @cached_property
    def is_old(self) -> bool:
        """Whether it is from before pooling could give minus infinity, as 20.08 is."""
        return b"use_inf_as_limit" not in (self.headers / "arm_compute/core/Types.h").read_bytes()

    @cached_property
    def bridge(self) -> bytes:
        """The object of bridge.cpp. That takes seconds to compile, so it is kept."""
        source = files(__package__).joinpath("bridge.cpp").read_bytes()
        flags = [
            "-c",
            "-std=c++17",
            "-w",
            "-fPIC",
            "-fvisibility=hidden",
            f'-DCORE_ACL_VERSION="{self.version}"',
        ]
        flags += [f"-idirafter{self.headers / 'include'}", f"-I{self.headers}"]
        key = (self, self.library.stat().st_mtime_ns, flags, source)
        if not (code := cc.recall("acl", key)):
            code = self.compiler.build({"bridge.cpp": source}, *flags, output="bridge.o")
            cc.remember("acl", key, code)
        return code

    @property
    def flags(self) -> tuple[str, ...]:
        """What the bridge is linked with. Symbols are bound at the start, where a wrong library shows."""
        # Releases before 23.08 come in two parts.
        core = self.library.with_name(self.library.name.replace("compute", "compute_core"))
        parts = [x for x in (self.library, core) if x.exists()]
        if self.sysroot:
            names = [*(x.stem.removeprefix("lib") for x in parts), "stdc++", "m", "pthread"]
            return (f"-L{self.library.parent}", *(f"-l{name}" for name in names), "-Wl,-z,now")
        return (
            *map(str, parts),
            "-lc++_static",
            "-lc++abi",
            "-lm",
            "-ldl",
            "-Wl,--exclude-libs,ALL,--gc-sections",
        )

    def link(self, parts: dict[str, bytes]) -> bytes:
        """A runner. For Android it is static, and so runs under the emulator too."""
        static = [] if self.sysroot else ["-static"]
        return self.compiler.build(parts | {"bridge.o": self.bridge}, *self.flags, *static)


_installation = cache(Installation)


def _ndk_compiler(options: AclOptions) -> Compiler:
    ndk = options.ndk or os.environ.get("ANDROID_NDK_HOME") or os.environ.get("ANDROID_NDK_ROOT")
    if not ndk:
        raise cc.TargetError("acl for Android needs the NDK; name its folder in -ndk or ANDROID_NDK_HOME")
    if not (found := sorted(Path(ndk).expanduser().absolute().glob("toolchains/llvm/prebuilt/*/bin/clang"))):
        raise cc.TargetError(f"{ndk} is not an NDK: it has no toolchains/llvm/prebuilt/*/bin/clang")
    return Compiler(
        (str(found[0]), f"--target=aarch64-linux-android{api_level(options.mtriple)}", "-O2", "-s")
    )


def _require(folder: Path, name: str) -> tuple[Path, Path]:
    if found := _search(folder, name):
        return found
    raise cc.TargetError(
        f"{folder} does not hold both {name} and {_HEADER}; "
        "give -library the folder in which the library was built or installed"
    )


def _search(folder: Path, name: str) -> tuple[Path, Path] | None:
    """In a source tree, an install prefix, or a release archive, of whose builds the plainest is taken."""
    headers = (folder / x for x in (".", "include", f"include/{_TRIPLE}"))
    libraries = [folder / x for x in (".", "build", "lib", "lib64", f"lib/{_TRIPLE}")]
    libraries += sorted(folder.glob("lib/*arm[6v][48]*"), key=lambda x: (len(x.name), x))
    include = next((x for x in headers if (x / _HEADER).is_file()), None)
    library = next((x / name for x in libraries if (x / name).is_file()), None)
    return (include, library) if include and library else None
