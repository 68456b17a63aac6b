"""Emulators and sysroots: Debian packages, unpacked in the user's data folder without root."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

import core_compiler as cc

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_MIRROR = "http://deb.debian.org/debian"


def data_dir() -> Path:
    folder = os.environ.get("CORE_DATA_DIR") or platformdirs.user_data_dir("core-compiler")
    return Path(folder).absolute()


class MissingToolError(cc.DeviceError):
    """A bundle has not been fetched. `sdk fetch` learns from this what a target needs."""

    def __init__(self, bundle: Bundle, target: str) -> None:
        super().__init__(f"{bundle.summary} is not installed; run `sdk fetch {shlex.quote(target)}`")
        self.bundle = bundle


@dataclass(frozen=True)
class Bundle:
    """Packages of a Debian `suite`, for `arch` in Debian's spelling, or else for this machine.

    A `sysroot` also gets all that they depend on. `keep` are patterns for the files to unpack.
    """

    name: str
    summary: str
    suite: str
    packages: tuple[str, ...]
    arch: str | None = None
    sysroot: bool = False
    keep: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return data_dir() / "tools-1" / self.name

    def require(self, target: object) -> Path:
        """The folder, or an error that names the command to fetch it for `target`."""
        if not self.path.is_dir():
            raise MissingToolError(self, str(target))
        return self.path

    def fetch(self) -> Path:
        """The folder, which appears only once it is whole."""
        if self.path.is_dir():
            return self.path
        if not (shutil.which("apt-get") and _KEYRING.exists()):
            raise cc.DeviceError(
                f"fetching {self.summary} needs apt-get and the package debian-archive-keyring; "
                f"install them, or fetch it on another machine and copy it to {self.path}"
            )
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"):
                if not self.path.is_dir():
                    with tempfile.TemporaryDirectory(dir=self.path.parent) as work:
                        self._unpack(self._download(Path(work)), Path(work, "root"))
        except OSError as error:
            raise cc.FileError(f"cannot write {self.path}: {error.strerror}") from None
        return self.path

    def _download(self, work: Path) -> list[Path]:
        """apt checks the signatures. Its state is private, so the system's is left alone."""
        archives = work / "archives"
        for folder in (archives, work / "lists"):
            (folder / "partial").mkdir(parents=True)
        (work / "status").touch()
        mirror = os.environ.get("CORE_DEBIAN_MIRROR", _MIRROR)
        (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {self.suite} main\n")
        (work / "apt.conf").write_text("#clear APT::Update;\n#clear APT::Architectures;\n")
        settings = {
            "Dir::State": work,
            "Dir::State::status": work / "status",
            "Dir::Cache": work,
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "Debug::NoLocking": 1,
        } | ({"APT::Architecture": self.arch} if self.arch else {})
        apt = ["apt-get", "-qqy", f"-c={work}/apt.conf", *(f"-o{k}={v}" for k, v in settings.items())]
        closure = ["install", "--download-only", "--no-install-recommends"]
        self._call([*apt, "update", "--error-on=any"], work)
        self._call([*apt, *(closure if self.sysroot else ["download"]), *self.packages], archives)
        return sorted(archives.glob("*.deb"))

    def _unpack(self, packages: list[Path], root: Path) -> None:
        (root / "usr/lib").mkdir(parents=True)
        (root / "lib").symlink_to("usr/lib")
        script = 'deb=$1; shift; dpkg-deb --fsys-tarfile "$deb" | tar -x "$@"'
        flags = ["--no-same-owner", "--keep-directory-symlink", "--exclude=./usr/share", "--wildcards"]
        for package in packages:
            self._call(["sh", "-c", script, "sh", str(package), *flags, *self.keep], root)
        for link in root.rglob("*"):
            if link.is_symlink() and (to := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(os.path.relpath(root / to.relative_to("/"), link.parent))
        root.rename(self.path)

    def _call(self, command: list[str], folder: Path) -> None:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise cc.DeviceError(
                f"cannot fetch {self.summary}; check the network, or name a Debian mirror in "
                f"CORE_DEBIAN_MIRROR:\n{done.stderr.strip()}"
            )


def provide(target: cc.TargetLike, announce: Callable[[Bundle], None] = lambda _: None) -> cc.Device:
    """Fetches whatever a target lacks to run a program here, and gives its device."""
    from .checking.doctor import probe

    while True:
        try:
            return probe(cc.Target.parse(target))
        except MissingToolError as missing:
            if missing.bundle.path.is_dir():
                raise
            announce(missing.bundle)
            missing.bundle.fetch()
