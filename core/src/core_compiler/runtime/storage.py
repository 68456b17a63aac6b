"""The saved form of a module: an uncompressed zip file, whose CRCs cover every byte that is read.

`manifest.json` holds the format's version, the target, each program's plan and report, and for a
dynamic module the flow between the programs. `code/P/NAME` are the files of program P's artifact,
and `constants/N` the packed weights, which programs share. Nothing is pickled.
"""

from __future__ import annotations

import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import pydantic

from ..errors import FileError
from ..graph.tracing import Parameter, Route, Segment
from ..lowering.planning import allocate_constants
from .program import Artifact, Plan, Program, Report

FORMAT = "core-compiler module"
VERSION = 1
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Flow:
    """A dynamic module's interface, and its segments with the number of each one's program."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    segments: tuple[tuple[Route, Segment, int | None], ...] = ()


@dataclass(frozen=True)
class _Entry:
    plan: Plan
    files: tuple[str, ...]
    info: dict[str, Any]
    constants: tuple[int, ...]
    report: Report


@dataclass(frozen=True)
class _Manifest:
    format: str
    version: int
    target: dict[str, Any]
    programs: tuple[_Entry, ...]
    flow: Flow | None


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
    write_module(path, program.target, [program], durable=durable)


def read_program(path: Path) -> Program:
    _, programs, flow = read_module(path)
    if flow:
        raise FileError(f"{path} holds a dynamic module, where a single program is needed")
    return programs[0]


def write_module(
    path: Path,
    target: dict[str, Any],
    programs: Sequence[Program],
    flow: Flow | None = None,
    *,
    durable: bool = True,
) -> None:
    constants = {id(constant): constant for x in programs for constant in x.constants}
    numbers = {key: number for number, key in enumerate(constants)}
    members: dict[str, Any] = {}
    entries = []
    for number, x in enumerate(programs):
        used = tuple(numbers[id(constant)] for constant in x.constants)
        entries.append(_Entry(x.plan, tuple(x.artifact.files), x.artifact.info, used, x.report))
        members |= {f"code/{number}/{name}": code for name, code in x.artifact.files.items()}
    members |= {f"constants/{numbers[key]}": constant.data for key, constant in constants.items()}
    manifest = _schema().dump_json(_Manifest(FORMAT, VERSION, target, tuple(entries), flow))
    with replacing(path, durable=durable) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {"manifest.json": manifest, **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def read_module(path: Path) -> tuple[dict[str, Any], list[Program], Flow | None]:
    """The target, the programs, and the flow if the module is dynamic."""
    try:
        with path.open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _read(file: IO[bytes], path: Path) -> tuple[dict[str, Any], list[Program], Flow | None]:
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
        if not manifest.flow and len(manifest.programs) != 1:
            raise ValueError("it has no program")
        sizes = {}
        for x in manifest.programs:
            for number, size in zip(x.constants, x.plan.constants, strict=True):
                sizes[number] = archive.getinfo(f"constants/{number}").file_size
                if sizes[number] != size:
                    raise ValueError("its weights have the wrong size")
        constants = dict(zip(sizes, allocate_constants(list(sizes.values())), strict=True))
        for number, constant in constants.items():
            with archive.open(f"constants/{number}") as member:
                for start in range(0, constant.size, _BLOCK):
                    constant.data[start : start + _BLOCK] = member.read(_BLOCK)
        programs = [
            Program(
                manifest.target,
                x.plan,
                Artifact({name: archive.read(f"code/{n}/{name}") for name in x.files}, x.info),
                tuple(constants[number] for number in x.constants),
                x.report,
            )
            for n, x in enumerate(manifest.programs)
        ]
    except (FileError, MemoryError):
        raise
    except Exception as error:  # zipfile has no one error for a damaged archive
        raise FileError(f"{path} is damaged, or is not a saved module ({error}); compile it again") from None
    return manifest.target, programs, manifest.flow
