"""The saved form of a module: an uncompressed zip file, with a checksum on every byte that is read.

`manifest.json` holds the format's version, the target, each program's plan and report, and for a
dynamic module the flow between the programs. `code/P/NAME` are the files of program P's artifact,
and `constants/N` the packed weights, which programs share. Nothing is pickled.

From version 2 each weight starts at a multiple of 128 bytes, so that it can be used where it lies,
and the manifest has its XXH3, which is many times faster to check than the archive's CRC.
"""

from __future__ import annotations

import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, Protocol

import pydantic
from xxhash import xxh3_64_hexdigest

from ..dtypes import ALIGNMENT, Array, DType
from ..errors import FileError
from .constants import allocate_constants
from .files import replacing as replacing, spare
from .mapping import mapped
from .program import Artifact, Plan, Program, Report
from .routes import Parameter, Route, Segment

FORMAT = "core-compiler module"
VERSION = 2
SUFFIX = ".ccm"

_WORTH_MAPPING = 1 << 20
"""Bytes of weights. A mapped file stays open, so small ones are copied."""
_HEADER = struct.Struct("<26xHH")
"""What precedes a member's name, extra fields and data. It ends with the lengths of the first two."""
_PADDING = struct.Struct("<HH")
"""The start of an extra field: its kind, for which Android's zipalign uses 0xD935, and its length."""
_ZIP64_BYTES = 20


@dataclass(frozen=True)
class Flow:
    """A dynamic module's interface, and its segments with the number of each one's program."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    segments: tuple[tuple[Route, Segment, int | None], ...] = ()
    state: dict[str, str] = field(default_factory=dict)
    """The output that feeds each input, in a session."""


class Store(Protocol):
    """Keeps weights outside the files that use them."""

    def put(self, weight: Array) -> str | None:
        """Its name there, or None to leave it in the file."""

    def open(self, name: str) -> IO[bytes]: ...


@dataclass(frozen=True)
class _Entry:
    plan: Plan
    files: tuple[str, ...]
    info: dict[str, Any]
    constants: tuple[int, ...]
    report: Report


@dataclass(frozen=True)
class _Constant:
    xxh3: str
    stored: str | None = None


@dataclass(frozen=True)
class _Manifest:
    """A field that is added here, or to anything that this holds, needs a default for older files."""

    format: str
    version: int
    target: dict[str, Any]
    programs: tuple[_Entry, ...]
    flow: Flow | None
    constants: tuple[_Constant, ...] = ()


@cache
def _schema() -> pydantic.TypeAdapter[_Manifest]:
    return pydantic.TypeAdapter(_Manifest)


def write_program(
    program: Program, path: Path, *, sources: Iterable[Path] = (), store: Store | None = None
) -> None:
    write_module(path, program.target, [program], sources=sources, store=store)


def read_program(path: Path, store: Store | None = None) -> Program:
    _, programs, flow = read_module(path, store)
    if flow:
        raise FileError(f"{path} holds a dynamic module, where a single program is needed")
    return programs[0]


def write_module(
    path: Path,
    target: dict[str, Any],
    programs: Sequence[Program],
    flow: Flow | None = None,
    *,
    sources: Iterable[Path] = (),
    store: Store | None = None,
) -> None:
    """Replaces nothing but a saved module, and none of the `sources` whatever it is called."""
    spare(sources, path)
    if not _is_replaceable(Path(os.path.realpath(path))):
        raise FileError(f"saving would destroy {path}, which is not a saved module; name it NAME{SUFFIX}")
    weights = list({id(constant): constant for x in programs for constant in x.constants}.values())
    numbers = {id(weight): number for number, weight in enumerate(weights)}
    constants = tuple(_Constant(xxh3_64_hexdigest(x.data), store.put(x) if store else None) for x in weights)
    entries: list[_Entry] = []
    code: dict[str, bytes] = {}
    for number, x in enumerate(programs):
        used = tuple(numbers[id(constant)] for constant in x.constants)
        entries.append(_Entry(x.plan, tuple(x.artifact.files), x.artifact.info, used, x.report))
        code |= {f"code/{number}/{name}": content for name, content in x.artifact.files.items()}
    manifest = _schema().dump_json(_Manifest(FORMAT, VERSION, target, tuple(entries), flow, constants))
    with replacing(path, durable=not store) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {"manifest.json": manifest, **code}.items():
            archive.writestr(zipfile.ZipInfo(name), content)
        for number, weight in enumerate(weights):
            if not constants[number].stored:
                _write_aligned(archive, file.tell(), f"constants/{number}", weight)


def _is_replaceable(path: Path) -> bool:
    """A damaged module cannot be told by its content, so the suffix counts too."""
    with suppress(OSError):
        if path.suffix.lower() == SUFFIX or not path.is_file() or not path.stat().st_size:
            return True
        with path.open("rb") as file:
            return f'manifest.json{{"format":"{FORMAT}"'.encode() in file.read(128)
    return False


def _write_aligned(archive: zipfile.ZipFile, position: int, name: str, weight: Array) -> None:
    member = zipfile.ZipInfo(name)
    gap = -(position + _HEADER.size + len(name) + _PADDING.size + _ZIP64_BYTES) % ALIGNMENT
    member.extra = _PADDING.pack(0xD935, gap) + bytes(gap)
    with archive.open(member, "w", force_zip64=True) as stream:
        stream.write(weight.data)
    member.extra = b""  # the archive's directory needs no copy of it


def read_module(path: Path, store: Store | None = None) -> tuple[dict[str, Any], list[Program], Flow | None]:
    """The target, the programs, and the flow if the module is dynamic."""
    try:
        with path.open("rb") as file:
            return _read(file, path, store)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _read(
    file: IO[bytes], path: Path, store: Store | None
) -> tuple[dict[str, Any], list[Program], Flow | None]:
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
        constants = _read_constants(file, archive, manifest, store)
        programs = [
            Program(
                manifest.target,
                x.plan,
                Artifact({name: archive.read(f"code/{n}/{name}") for name in x.files}, x.info),
                tuple(constants[number] for number in x.constants),
                x.report if manifest.version > 1 else _with_dtypes(x.report),
            )
            for n, x in enumerate(manifest.programs)
        ]
    except (FileError, MemoryError):
        raise
    except Exception as error:  # zipfile has no one error for a damaged archive
        raise FileError(f"{path} is damaged, or is not a saved module ({error}); compile it again") from None
    return manifest.target, programs, manifest.flow


def _with_dtypes(report: Report) -> Report:
    """Format 1 has a group's types only within the text of its workload."""
    groups = (replace(x, dtypes=tuple(map(DType, re.findall(r"(\w+)\[", x.workload)))) for x in report.groups)
    return replace(report, groups=tuple(groups))


def _read_constants(
    file: IO[bytes], archive: zipfile.ZipFile, manifest: _Manifest, store: Store | None
) -> dict[int, Array]:
    """Each weight by its number, checked: in the mapped file if that can be, and otherwise copied."""
    uses = {use for x in manifest.programs for use in zip(x.constants, x.plan.constants, strict=True)}
    sizes = dict(sorted(uses))
    stored = {n: x.stored for n, x in enumerate(manifest.constants) if x.stored and store}
    members = {n: archive.getinfo(f"constants/{n}") for n in sizes if n not in stored}
    if len(sizes) != len(uses) or any(x.file_size != sizes[n] for n, x in members.items()):
        raise ValueError("its weights have the wrong size")
    starts = {n: _start(file, member) for n, member in members.items()}
    in_place = not store and sum(sizes.values()) >= _WORTH_MAPPING
    if in_place and all(x % ALIGNMENT == 0 for x in starts.values()) and (whole := mapped(file)) is not None:
        constants = {n: whole[start : start + sizes[n]] for n, start in starts.items()}
    else:
        constants = dict(zip(sizes, allocate_constants(list(sizes.values())), strict=True))
        for n, constant in constants.items():
            if store and n in stored:
                with store.open(stored[n]) as outside:
                    _fill(constant, outside, 0)
            else:
                _fill(constant, file, starts[n])
    for n, constant in constants.items():
        if manifest.version == 1:
            whole_and_right = zlib.crc32(constant.data) == members[n].CRC
        else:
            whole_and_right = xxh3_64_hexdigest(constant.data) == manifest.constants[n].xxh3
        if not whole_and_right:
            raise ValueError(f"constants/{n} fails its checksum")
    return constants


def _start(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset)
    return member.header_offset + _HEADER.size + int(sum(_HEADER.unpack(file.read(_HEADER.size))))


def _fill(constant: Array, file: Any, start: int) -> None:
    file.seek(start)
    if file.readinto(constant.data) != constant.size:
        raise ValueError("its weights are cut short")
