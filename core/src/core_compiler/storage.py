"""The saved form of a module: an uncompressed zip file, whose CRCs cover every byte that is read.

`manifest.json` holds the format's version, the target, the plan and the report. `code/NAME` are
the artifact's files, and `constants/N` the packed weights. Nothing is pickled.
"""

from __future__ import annotations

import json
import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import pydantic

from .errors import FileError
from .planning import allocate_constants
from .program import Artifact, Plan, Program, Report

FORMAT = "core-compiler module"
VERSION = 1
_BLOCK = 1 << 18


@dataclass(frozen=True)
class _Manifest:
    format: str
    version: int
    target: dict[str, Any]
    plan: Plan
    files: tuple[str, ...]
    info: dict[str, Any]
    report: Report


@cache
def _schema() -> pydantic.TypeAdapter[_Manifest]:
    return pydantic.TypeAdapter(_Manifest)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    final = path.resolve()
    partial = final.with_name(f".{final.name[:100]}.{secrets.token_hex(6)}.partial")
    try:
        if final.exists() and not final.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        try:
            with partial.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def write_program(program: Program, path: Path, *, durable: bool = True) -> None:
    artifact = program.artifact
    manifest = _Manifest(
        FORMAT,
        VERSION,
        program.target,
        program.plan,
        tuple(artifact.files),
        artifact.info,
        program.report,
    )
    members: dict[str, Any] = {"manifest.json": _schema().dump_json(manifest)}
    members |= {f"code/{name}": content for name, content in artifact.files.items()}
    members |= {
        f"constants/{number}": constant.data for number, constant in enumerate(program.constants)
    }
    with replacing(path, durable=durable) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def read_program(path: Path) -> Program:
    try:
        with path.open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _read(file: IO[bytes], path: Path) -> Program:
    try:
        archive = zipfile.ZipFile(file)
        text = archive.read("manifest.json")
        header = json.loads(text)
        if header["format"] != FORMAT:
            raise ValueError("it is some other archive")
        if header["version"] > VERSION:
            raise FileError(
                f"{path} has format {header['version']}, newer than {VERSION}; upgrade core-compiler"
            )
        manifest = _schema().validate_json(text)
        sizes = manifest.plan.constants
        if any(archive.getinfo(f"constants/{n}").file_size != size for n, size in enumerate(sizes)):
            raise ValueError("its weights have the wrong size")
        constants = allocate_constants(sizes)
        for number, constant in enumerate(constants):
            with archive.open(f"constants/{number}") as member:
                for start in range(0, constant.size, _BLOCK):
                    constant.data[start : start + _BLOCK] = member.read(_BLOCK)
        files = {name: archive.read(f"code/{name}") for name in manifest.files}
    except (FileError, MemoryError):
        raise
    except Exception as error:  # zipfile has no one error for a damaged archive
        raise FileError(
            f"{path} is damaged, or is not a saved module ({error}); compile it again"
        ) from None
    return Program(
        manifest.target, manifest.plan, Artifact(files, manifest.info), constants, manifest.report
    )
