"""The disk cache of compiled programs. It is always safe to delete, and never needed."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from ..errors import FileError
from .program import Program
from .storage import read_program, write_program

_LIMIT = 4 << 30
"""Bytes. The entries that were used longest ago make room."""


def cache_dir() -> Path:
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


def entry(*key: object) -> Path | None:
    """Where the program for `key` belongs."""
    folder = cache_folder("modules")
    return folder and folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.ccm"


def fetch(path: Path) -> Program | None:
    try:
        program = read_program(path)
    except FileError:
        return None
    with suppress(OSError):
        path.touch()
    return program


def keep(path: Path, program: Program) -> None:
    with suppress(FileError, OSError):
        room = _LIMIT - sum(program.plan.constants)
        if room > 0:
            files = [(file.stat(), file) for file in path.parent.iterdir()]
            for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime):
                room -= status.st_size
                if room < 0:
                    file.unlink(missing_ok=True)
            write_program(program, path, durable=False)
