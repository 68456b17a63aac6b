"""Shared libraries for Android, with or without the NDK.

Like the NDK's own, the libc.so and libm.so that we link against only name bionic's functions.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import core_compiler as cc
from core_compiler import ir

from .link import Compiler, zig
from .triples import architecture

OLDEST_API = 21
"""The first level with 64-bit devices, and the oldest that the NDK still builds for."""

PAGES = ("-Wl,-z,max-page-size=16384", "-Wl,-z,common-page-size=16384")
"""Android 15 runs on devices with 16 KB pages, which load no library that is laid out for smaller."""

_LIBC = """calloc free madvise memcpy memmove memset getauxval syscall snprintf fopen fscanf fclose
sched_yield sched_getaffinity sched_setaffinity pthread_create pthread_join pthread_mutex_init
pthread_mutex_lock pthread_mutex_unlock pthread_cond_init pthread_cond_wait pthread_cond_broadcast"""
_LIBM = (*ir.MATH_FUNCTIONS, "pow", "fmod", "fma", "sincos", "trunc")
BIONIC = {"libc.so": _LIBC.split(), "libm.so": [name + suffix for name in _LIBM for suffix in ("", "f")]}
"""All that a model may call. Each has been in bionic since before the oldest level."""


def api_level(triple: str) -> int:
    stated = re.search(r"-android[a-z]*(\d+)", triple)
    if stated and int(stated[1]) < OLDEST_API:
        raise cc.TargetError(f"{triple} is too old: Android's API level must be {OLDEST_API} or later")
    return int(stated[1]) if stated else OLDEST_API


def shared_library(objects: Mapping[str, bytes], triple: str, name: str) -> bytes:
    """Linked by zig. A call to anything but `BIONIC` is an error here, and not on the phone."""
    arch = architecture(triple)
    target = f"{arch}-linux-musl{'eabi' * (arch == 'arm')}"  # but no musl is linked
    compiler = Compiler(tuple(zig("cc", "-target", target, "-O2", "-s", "-nostdlib", "-shared", "-fPIC")))
    stubs = {}
    for library, functions in BIONIC.items():
        source = "".join(f"void {function}(void) {{}}\n" for function in functions).encode()
        naming = f"-Wl,-soname,{library}"
        stubs[library] = compiler.build({"stub.c": source}, "-w", "-fno-builtin", naming, output=library)
    division = ["-rtlib=compiler-rt"] * (arch == "arm")
    flags = (*PAGES, *division, "-Wl,-z,defs", f"-Wl,-soname,{name}")
    return compiler.build({**objects, "note.s": _note(api_level(triple)), **stubs}, *flags, output=name)


def _note(level: int) -> bytes:
    """How a library states its API level."""
    lines = ('.section .note.android.ident,"a",%note', ".balign 4", ".long 8, 4, 1", '.asciz "Android"')
    return "\n".join([*lines, f".long {level}", '.section .note.GNU-stack,"",%progbits', ""]).encode()
