"""Finds a build of the library, and links runners against it."""

from __future__ import annotations

import hashlib
import mmap
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path

import core_compiler as cc
from core_sdk.export import Compiler, architecture
from core_sdk.tools import Bundle

from .options import AclOptions

_TRIPLE = "aarch64-linux-gnu"
_HEADER = "arm_compute/runtime/NEON/functions/NEConvolutionLayer.h"
_SHARED = "libarm_compute.so"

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
    """The folders of the headers and of the shared library, and the root of the system for both."""

    sysroot: Path
    headers: Path
    libraries: Path

    @staticmethod
    def of(options: cc.Options) -> Installation:
        if not isinstance(options, AclOptions):
            raise cc.TargetError("a target with the key acl must have AclOptions, or a subclass")
        own = Path(options.library).expanduser().absolute() if options.library else None
        native = architecture(platform.machine()) == "aarch64" and not options.version
        if options.sysroot:
            root = Path(options.sysroot).expanduser().absolute()
        elif native and (own or _search(Path("/usr"))):
            root = Path("/")
        else:
            target = f"acl -version={options.version}" if options.version else "acl"
            root = SYSROOTS[options.version or "24.11"].require(target)
        if found := _search(own or root / "usr"):
            return _installation(root, *found)
        raise cc.TargetError(
            f"{own or root / 'usr'} does not hold both {_SHARED} and {_HEADER}; "
            "give -library the folder in which the library was built or installed"
        )

    @cached_property
    def version(self) -> str:
        """As the library itself states it."""
        path = self.libraries / _SHARED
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
    def _bridge(self) -> bytes:
        """bridge.cpp takes seconds to compile, so its object is kept."""
        source = files(__package__).joinpath("bridge.cpp").read_bytes()
        flags = ["-c", "-std=c++17", "-w", f'-DCORE_ACL_VERSION="{self.version}"']
        flags += [f"-idirafter{self.headers / 'include'}", f"-I{self.headers}"]
        stamp = (self.libraries / _SHARED).stat().st_mtime_ns
        digest = hashlib.sha256(repr((self, stamp, flags, source)).encode()).hexdigest()
        folder = cc.cache_folder("acl")
        kept = folder / f"{digest}.o" if folder else None
        if kept and kept.is_file():
            return kept.read_bytes()
        compiler = Compiler.for_sysroot(_TRIPLE, self.sysroot)
        code = compiler.build({"bridge.cpp": source}, *flags, output="bridge.o")
        if kept:
            with suppress(cc.FileError), cc.replacing(kept) as file:
                file.write(code)
        return code

    def link(self, parts: dict[str, bytes]) -> bytes:
        """Every symbol is bound at start, so that a wrong library shows before the model runs."""
        names = ["arm_compute", "stdc++", "m", "pthread"]
        if (self.libraries / "libarm_compute_core.so").exists():
            names.append("arm_compute_core")
        flags = [f"-L{self.libraries}", *(f"-l{name}" for name in names), "-Wl,-z,now"]
        compiler = Compiler.for_sysroot(_TRIPLE, self.sysroot)
        return compiler.build(parts | {"bridge.o": self._bridge}, *flags)


_installation = cache(Installation)


def _search(folder: Path) -> tuple[Path, Path] | None:
    """In a source tree, a release archive or an install prefix."""
    headers = (folder / x for x in (".", "include", f"include/{_TRIPLE}"))
    libraries = [folder / x for x in (".", "build", "lib", "lib64", f"lib/{_TRIPLE}")]
    libraries += sorted(folder.glob("lib/arm*"))
    include = next((x for x in headers if (x / _HEADER).is_file()), None)
    library = next((x for x in libraries if (x / _SHARED).is_file()), None)
    return (include, library) if include and library else None
