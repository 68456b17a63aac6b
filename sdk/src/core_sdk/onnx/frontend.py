"""Recognises and hashes ONNX models without importing `onnx`, which a cache hit never needs."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import core_compiler as cc

_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
"""How protobuf spells the entry that names a tensor's external file, up to the name's length."""


class OnnxFrontend(cc.Frontend):
    name = "onnx"

    def accepts(self, model: object) -> bool:
        if isinstance(model, str | os.PathLike):
            return Path(model).suffix.lower() == ".onnx"
        if isinstance(model, bytes):
            return model[4:8] != b"TFL3"  # ONNX has no signature, but TFLite does
        return type(model).__name__ == "ModelProto"

    def read(self, model: object, shapes: Mapping[str, cc.Shape]) -> cc.Traceable:
        from .model import Model

        return Model(model, shapes)

    def has_defaults(self, model: Any) -> bool:
        if isinstance(model, str | os.PathLike | bytes):
            return True  # finding out would cost more than holding on to it
        return not {x.name for x in model.graph.input}.isdisjoint(x.name for x in model.graph.initializer)

    def digest(self, model: Any) -> str | None:
        if isinstance(model, bytes):
            return hashlib.sha256(model).hexdigest()
        if not isinstance(model, str | os.PathLike):
            try:
                return hashlib.sha256(model.SerializeToString()).hexdigest()
            except Exception:  # protobuf's limit of 2 GB, for which each version has its own error
                return None
        try:
            return _file_digest(Path(model))
        except (OSError, ValueError, cc.Error):
            return None  # reading the model will say what is wrong

    def companions(self, path: Path) -> list[Path]:
        try:
            with _mapped(path) as data:
                return [path.parent / location for location in _locations(data) if "\0" not in location]
        except (OSError, ValueError, cc.Error):
            return []


def _mapped(path: Path) -> mmap.mmap:
    with regular(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _locations(data: mmap.mmap) -> list[str]:
    found = set()
    for match in _LOCATION.finditer(data):
        length = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(match[1]))
        found.add(os.fsdecode(data[match.end() : match.end() + length]))
    return sorted(found)


def _file_digest(path: Path) -> str:
    with _mapped(path) as data:
        digest, locations = hashlib.sha256(data), _locations(data)
    for location in locations:
        with external_file(path, location).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def regular(path: Path) -> Path:
    if not path.is_file():
        problem = "it is not a regular file" if path.exists() else "there is no such file"
        raise cc.FileError(f"cannot read {path}: {problem}")
    return path


def contents(path: Path) -> bytes:
    try:
        return regular(path).read_bytes()
    except OSError as error:
        raise cc.FileError(f"cannot read {path}: {error.strerror}") from None


def external_file(model: Path, location: str) -> Path:
    """The file of weights that a model names, which must lie in the model's folder."""
    path = model.parent / location
    folders = (model.parent.resolve(), model.resolve().parent)
    if "\0" in location or not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise cc.ModelError(f"{model} names the file {location!r}, which is outside its folder")
    if not path.is_file():
        raise cc.FileError(f"{model} keeps weights in {location!r}; put that file beside it")
    return path
