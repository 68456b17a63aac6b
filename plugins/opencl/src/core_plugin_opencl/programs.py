"""Builds OpenCL programs, through a cache of binaries."""

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path
from typing import cast

import pyopencl as cl

import core_compiler as cc

from .platforms import context, identity
from .pocl import keeps_its_own_cache

_CACHE_BYTES = 256 << 20
"""The binaries that were used longest ago make room."""


def _flags(device: cl.Device) -> list[str]:
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]


def _built(device: cl.Device, program: cl.Program) -> cl.Program:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        program.build(_flags(device), cache_dir=False)  # type: ignore[arg-type]
    return program


def build(device: cl.Device, source: str) -> cl.Program:
    """Raises `cl.Error`, with the driver's log, if the source does not build."""
    folder = None if keeps_its_own_cache(device) else cc.cache_folder("opencl")
    key = repr((identity(device), device.version, _flags(device), source))
    path = folder and folder / hashlib.sha256(key.encode()).hexdigest()
    if path:
        with suppress(OSError, cl.Error):
            content = path.read_bytes()
            digest, binary = content[:32], content[32:]
            if hashlib.sha256(binary).digest() == digest:  # A driver may crash on a damaged binary.
                path.touch()
                return _built(device, cl.Program(context(device), [device], [binary]))
    program = _built(device, cl.Program(context(device), source))
    if path:
        (binary,) = cast("list[bytes]", program.get_info(cl.program_info.BINARIES))
        with suppress(OSError, cc.FileError):
            with cc.replacing(path) as stream:
                stream.write(hashlib.sha256(binary).digest() + binary)
            _trim(path.parent)
    return program


def _trim(folder: Path) -> None:
    room = _CACHE_BYTES
    for file in sorted(folder.glob("[!.]*"), key=lambda file: -file.stat().st_mtime):
        if (room := room - file.stat().st_size) < 0:
            file.unlink()
