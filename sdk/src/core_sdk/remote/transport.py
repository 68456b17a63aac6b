"""The ways to reach a device. Each gives a shell there, and does its own authentication."""

from __future__ import annotations

import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pydantic

import core_compiler as cc

from ..export import architecture
from ..tools import Bundle

_QEMU_NAMES = {x: x for x in ("aarch64", "arm", "hexagon", "x86_64")} | {"x86": "i386"}

QEMU = Bundle(
    "qemu",
    "the emulator qemu-user",
    "bookworm",
    ("qemu-user-static",),
    keep=tuple(f"*/qemu-{name}-static" for name in _QEMU_NAMES.values()),
)

_RISCV_QEMU = Bundle(
    "qemu-riscv", "the emulator qemu-riscv64", "trixie", ("qemu-user",), keep=("*/qemu-riscv64",)
)
"""Version 7, which is Debian 12's, aborts at a vector of floats that is converted to integers."""

_EXAMPLES = "ssh://USER@HOST, adb://SERIAL, qemu:// or local://"
_SSH = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")


class Settings(pydantic.BaseModel):
    """The query of a URL."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    timeout: int = pydantic.Field(600, ge=1, le=10**6)
    """Seconds that one run may take."""
    dir: str | None = None
    """Where on the device to keep a folder of uploaded files."""
    libs: str | None = None
    """Folders on the device in which to look for shared libraries first."""
    launcher: str = ""
    """A shell command to put before the runner's, such as `taskset -c 4-7`."""
    config: str | None = None
    """An ssh configuration file to use in place of the user's."""


@dataclass(frozen=True)
class Transport:
    """`shell`, followed by a command line, runs that on the device with this process's pipes.

    `home` is a shell word for the folder to use unless the settings name one. A transport that
    knows what it runs states the `arch`; any other device is asked.
    """

    name: str
    shell: tuple[str, ...]
    home: str
    settings: Settings
    arch: str | None = None
    emulated: bool = False
    start: tuple[str, ...] = ()
    """What comes between the user's launcher and the runner."""

    @property
    def is_local(self) -> bool:
        return self.shell == ("sh", "-c")


@dataclass(frozen=True)
class Emulator:
    """How qemu runs the programs of `target`, or wasmtime if they are WebAssembly.

    Dynamically linked ones need a `sysroot`, which may be /, and more folders of `libraries`. Those
    also apply when this machine can run the programs itself.
    """

    target: cc.Target
    arch: str
    cpu: str = "max"
    sysroot: Path | None = None
    libraries: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        return "wasmtime" if self.arch == "wasm32" else f"qemu-{_QEMU_NAMES.get(self.arch, self.arch)}"

    def command(self, cpu: str = "") -> list[str]:
        name = self.name
        if name == "wasmtime":
            if not find_spec(name):
                raise cc.DeviceError("WebAssembly runs under the package wasmtime; `pip install wasmtime`")
            return [sys.executable, "-P", str(Path(__file__).with_name("wasi.py"))]
        bundle, file = (_RISCV_QEMU, name) if self.arch == "riscv64" else (QEMU, f"{name}-static")
        found = shutil.which(f"{name}-static") or shutil.which(name)
        if found and not bundle.path.is_dir() and (bundle is QEMU or _version(found) >= 9):
            program = found
        elif self.arch in _QEMU_NAMES or bundle is not QEMU:
            program = str(bundle.require(self.target) / "usr/bin" / file)
        elif found:
            program = found
        else:
            raise cc.DeviceError(f"{self.arch} programs need {name} on the PATH, or --remote")
        return [program, "-cpu", cpu or self.cpu]

    def loader(self, first: str | None = None) -> list[str]:
        """What starts a program with this sysroot and these libraries, or those in `first`."""
        if not self.sysroot:
            return []
        folders = [str(folder) for folder in (first, *self.libraries) if folder]
        loaders = sorted(self.sysroot.glob("lib*/ld-linux*.so*"))
        if not loaders:
            raise cc.DeviceError(f"the sysroot {self.sysroot} has no dynamic loader in lib/")
        for pattern in ("lib*/*-linux-*", "usr/lib*/*-linux-*", "lib*", "usr/lib*"):
            folders += map(str, sorted(self.sysroot.glob(pattern)))
        return [str(loaders[0]), "--library-path", ":".join(folders)]


def transport_for(url: str | None, emulator: Emulator) -> Transport:
    """With no `url`: this machine if it has the emulator's architecture, or else the emulator."""
    host = architecture(platform.machine())
    url = url or ("local" if host == emulator.arch else "qemu")
    try:
        parts = urlsplit(url if "://" in url else f"{url}://")
        settings = Settings.model_validate(dict(parse_qsl(parts.query, strict_parsing=True)))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        hint = problem["msg"] if key in Settings.model_fields else cc.suggest(key, Settings.model_fields)
        raise cc.InputError(f"cannot use {key!r} in the remote {url!r}. {hint}") from None
    except ValueError as error:
        raise cc.InputError(f"cannot read the remote {url!r}: {error}") from None
    place, name = unquote(parts.netloc), f"{parts.scheme}://{parts.netloc}"
    if parts.scheme and (parts.path.strip("/") or parts.fragment):
        raise cc.InputError(f"a remote has no path; name a folder with {name}?dir=FOLDER")
    match parts.scheme:
        case "ssh" if parts.password is not None:
            raise cc.InputError("a remote takes no password; give ssh a key, or use its agent")
        case "ssh" if place:
            flags = [*(f"-o{x}" for x in _SSH), *(["-F", settings.config] if settings.config else [])]
            home = '"${XDG_CACHE_HOME:-$HOME/.cache}"'
            return Transport(name, (_program("ssh"), "-T", *flags, "--", name), home, settings)
        case "adb":
            shell = (_program("adb"), *(["-s", place] if place else []), "shell", "-T")
            return Transport(name, shell, "/data/local/tmp", settings)
        case "local" | "qemu" if parts.scheme == "qemu" or not place:
            qemu = emulator.command(place) if parts.scheme == "qemu" else []
            start = (*qemu, *emulator.loader(settings.libs))
            name, arch = (emulator.name, emulator.arch) if qemu else ("this machine", host)
            return Transport(name, ("sh", "-c"), _local_home(), settings, arch, bool(qemu), start)
    raise cc.InputError(f"{url!r} is not a remote; write {_EXAMPLES}")


def _version(qemu: str) -> int:
    found = re.search(
        r"version (\d+)", subprocess.run([qemu, "--version"], capture_output=True, text=True).stdout
    )
    return int(found[1]) if found else 0


def _program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise cc.DeviceError(f"{name}:// needs the program {name}, which is not on the PATH")


def _local_home() -> str:
    if folder := cc.cache_folder("remote"):
        return shlex.quote(str(folder.absolute()))
    raise cc.FileError(f"{cc.cache_dir()} is not a folder of this user's alone; set CORE_CACHE_DIR")
