"""What a code generator implements so that its models can be exported, and the weights' format."""

from __future__ import annotations

import hashlib
import struct
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import core_compiler as cc
from core_compiler import ir

from .link import Compiler

WEIGHTS_VERSION = 1
_HEADER = struct.Struct("<8sQ32s80x")


@dataclass(frozen=True)
class Library:
    """An object file that defines the functions of `model.h`, and no other global symbol.

    Its `open` accepts only weights that begin with `header`. `threads` is how many the target asks
    for, if it says. `alignment` is what inputs and outputs need, if more than their elements do.
    `link` is whether zig should be used to make a shared library and the example.
    """

    triple: str
    code: bytes
    header: bytes
    threads: int | None = None
    alignment: int | None = None
    link: bool = True
    arena_bytes: int | None = None
    """If it is for a machine with no heap, and so has `init` in place of `open` and `close`."""
    linker: Compiler | None = None
    """To link with in place of zig."""
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """More object files, which are linked with it and written beside it."""
    flags: tuple[str, ...] = ()
    """For the linker, such as the libraries that those need."""
    templates: Mapping[str, str] = field(default_factory=dict)
    """More text files, by their paths. They are filled in like those of `sources.py`."""
    blanks: Mapping[str, object] = field(default_factory=dict)
    """What those need beside."""
    notes: tuple[str, ...] = ()
    """What is left for the user to do."""


class Exportable(cc.Codegen):
    """A code generator whose models can run without Python."""

    @abstractmethod
    def export(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target, name: str) -> Library:
        """Like `build`. The functions are called `name`_open, _run, _trace and _close."""


def weights_header(plan: cc.Plan, layout: str = "") -> bytes:
    """The first 128 bytes of a weights file. `layout` is whatever decides how they are packed."""
    digest = hashlib.sha256(repr((plan.constants, layout)).encode()).digest()
    return _HEADER.pack(b"CCWEIGHT", WEIGHTS_VERSION, digest)


def weights_file(program: cc.Program, header: bytes) -> Iterator[memoryview]:
    """The pieces of the file: the header, then each constant at its `cc.constant_offsets`."""
    yield memoryview(header)
    offsets = cc.constant_offsets(program.plan.constants)
    for constant, start, stop in zip(program.constants, offsets, offsets[1:], strict=False):
        yield constant.data
        yield memoryview(bytes(stop - start - constant.nbytes))
