"""The disk cache. It is always safe to delete, and never needed.

`modules/` holds programs, and `weights/` their packed weights, each once, named by its content. A
file's name ends in a digest of its own beginning, by which the cache knows what it may delete.
"""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import platformdirs

from ..errors import FileError
from .files import replacing
from .storage import SUFFIX, read_program, write_program

if TYPE_CHECKING:
    from ..dtypes import Array
    from .program import Program

_LIMIT = 4 << 30
"""Bytes of programs and weights. The files that were used longest ago make room."""
_FOLDER_LIMIT = 256 << 20
"""The same for each folder that `remember` fills."""
_MOST_FILES = 1 << 15
_NAME = re.compile(r"\.?([0-9a-f]{64})(\.ccm)?(\.[0-9a-f]{12}\.partial)?")
_BLOCK = 4096
"""A file takes this much of a disk, so a smaller weight stays with its program."""


def cache_dir() -> Path:
    """`$CORE_CACHE_DIR`, or else the user's own."""
    return Path(os.environ.get("CORE_CACHE_DIR") or platformdirs.user_cache_dir("core-compiler"))


def cache_folder(name: str) -> Path | None:
    """A folder of the cache, or None unless it can be had for this user alone: it holds code."""
    folder = cache_dir() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    private = not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
    return folder if private else None


def recall(folder: str, key: object) -> bytes | None:
    """What `remember` was given for a key of the same `repr`, if it is still there and whole."""
    if place := cache_folder(folder):
        with suppress(OSError), _used(place / _name(repr(key).encode())).open("rb") as file:
            digest, content = file.read(32), file.read()
            return content if hashlib.sha256(content).digest() == digest else None
    return None


def remember(folder: str, key: object, content: bytes) -> None:
    """Keeps bytes that are costly to make, such as a driver's binary, if the cache can."""
    if place := cache_folder(folder):
        with suppress(FileError, OSError):
            with replacing(place / _name(repr(key).encode()), durable=False) as file:
                file.write(hashlib.sha256(content).digest() + content)
            _trim(_FOLDER_LIMIT, place)


def entry(*key: object) -> Path | None:
    """Where the program for `key` belongs."""
    folder = cache_folder("modules")
    return folder and folder / f"{_name(repr(key).encode())}{SUFFIX}"


def fetch(path: Path) -> Program | None:
    with suppress(FileError):
        if folder := cache_folder("weights"):
            return read_program(_used(path), _Weights(folder))
    return None


def keep(path: Path, program: Program) -> None:
    with suppress(FileError, OSError):
        if sum(program.plan.constants) < _LIMIT and (folder := cache_folder("weights")):
            try:
                write_program(program, path, store=_Weights(folder))
            finally:
                _trim(_LIMIT, path.parent, folder)


@dataclass(frozen=True)
class _Weights:
    """Using a program uses its weights, so they last as long as any program that needs them."""

    folder: Path

    def put(self, weight: Array) -> str | None:
        if weight.size < _BLOCK:
            return None
        name = _name(weight.data)
        with suppress(OSError), self.open(name) as file:
            if _sealed(hashlib.file_digest(file, "sha256").hexdigest()) == name:  # type: ignore[call-overload]
                return name
        with replacing(self.folder / name, durable=False) as file:
            file.write(weight.data)
        return name

    def open(self, name: str) -> IO[bytes]:
        return _used(self.folder / name).open("rb")


def _name(content: bytes | memoryview) -> str:
    return _sealed(hashlib.sha256(content).hexdigest())


def _sealed(digest: str) -> str:
    return digest[:48] + hashlib.sha256(f"core-compiler {digest[:48]}".encode()).hexdigest()[:16]


def _used(path: Path) -> Path:
    with suppress(OSError):
        os.utime(path)
    return path


def _trim(limit: int, *folders: Path) -> None:
    """Deletes the cache's own files, oldest first, with those that a kill left half written."""
    files = []
    for file in (file for folder in folders for file in os.scandir(folder)):
        if (match := _NAME.fullmatch(file.name)) and _sealed(match[1]) == match[1]:
            with suppress(FileNotFoundError):
                status = file.stat(follow_symlinks=False)
                files.append((status.st_mtime_ns, max(status.st_size, limit // _MOST_FILES), file.path))
    for _, size, path in sorted(files, reverse=True):
        if (limit := limit - size) < 0:
            Path(path).unlink(missing_ok=True)
