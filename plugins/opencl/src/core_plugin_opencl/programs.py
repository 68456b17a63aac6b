"""Builds OpenCL programs, through a cache of binaries."""

import warnings
from contextlib import suppress
from typing import cast

import pyopencl as cl

import core_compiler as cc

from .platforms import context, identity
from .pocl import keeps_its_own_cache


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
    cached = not keeps_its_own_cache(device)
    key = identity(device), device.version, _flags(device), source
    if cached and (kept := cc.recall("opencl", key)):
        with suppress(cl.Error):
            return _built(device, cl.Program(context(device), [device], [kept]))
    program = _built(device, cl.Program(context(device), source))
    if cached:
        (binary,) = cast("list[bytes]", program.get_info(cl.program_info.BINARIES))
        cc.remember("opencl", key, binary)
    return program
