"""`export`: a model in, a folder for a C programmer out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template

import core_compiler as cc
from core_compiler import ir

from .interface import Exportable, Library, weights_file
from .link import Compiler

_TAKEN = frozenset(("core", "core_pool", "dbm", "fts", "iconv", "mq", "pidfd", "sem", "shm"))
"""Names for which NAME_open or NAME_run belongs to a C library or to the runtime."""
_SIGNATURE = b"/* Exported by core-compiler"


@dataclass(frozen=True)
class Exported:
    """The files that were written, and `notes` on any that were not."""

    name: str
    triple: str
    files: tuple[Path, ...]
    notes: tuple[str, ...]


def export(
    model: object,
    target: cc.TargetLike,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    compiler: str | None = None,
    link: bool = True,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: cc.Precision | None = None,
    records: str | os.PathLike[str] | None = None,
) -> Exported:
    """Writes NAME.h, NAME.o, NAME.weights and main.c, and with `link` a library and the example.

    `name` begins every C name; by default it comes from the model's file. `compiler` is a command
    to link with in place of zig. Nothing is written until everything has been built.
    """
    target, folder = cc.Target.parse(target), Path(folder)
    codegen = target.registry.codegen(target)
    if not isinstance(codegen, Exportable):
        raise cc.TargetError(
            f"the target {target.kind.name} cannot export a model; "
            "save it with `sdk compile` and open it from Python, or export it for llvm"
        )
    name = _c_name(name, model)
    _check_folder(folder, name)
    linker = Compiler.given(compiler) if compiler is not None else None
    exporter = _Exporter(codegen, name)
    lowering = cc.lower(model, target, shapes=shapes, precision=precision, records=records)
    program = lowering.build(exporter)
    library, notes = exporter.library, []

    weights = list(weights_file(program, library.header))
    blanks = _blanks(name, program.plan, library, sum(piece.nbytes for piece in weights))
    made = {
        f"{name}.h": _filled("model.h", blanks),
        f"{name}.o": library.code,
        "main.c": _filled("main.c", blanks),
    }
    linker = linker or (Compiler.bundled(library.triple) if library.link else None)
    linked = _linked(linker, made, name, library.triple) if link and linker else {}
    if link and not linker:
        notes.append(f"Link {name}.o with your own compiler for {library.triple}, or name it with --cc.")
    example = folder / "main.c"
    if example.is_file() and example.read_bytes() != made["main.c"]:
        notes.append(f"{example} differs from this model's example, and was kept as it is.")
        del made["main.c"]

    contents = {key: [memoryview(data)] for key, data in (made | linked).items()}
    contents[f"{name}.weights"] = weights
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for key, pieces in contents.items():
            with cc.replacing(folder / key) as file:
                file.writelines(pieces)
                if key in linked:
                    os.fchmod(file.fileno(), 0o755)
        for stale in _linked_names(name, library.triple):
            if stale not in linked:
                (folder / stale).unlink(missing_ok=True)
    except OSError as error:
        raise cc.FileError(f"cannot write to {folder}: {error.strerror}") from None
    return Exported(name, library.triple, tuple(folder / key for key in contents), tuple(notes))


class _Exporter(cc.Codegen):
    """Exports in place of building, so that a rejected kernel is scheduled again as usual."""

    library: Library

    def __init__(self, codegen: Exportable, name: str) -> None:
        self._codegen, self._name = codegen, name

    def source(self, kernel: ir.Kernel, target: cc.Target) -> str:
        return self._codegen.source(kernel, target)

    def build(self, kernels: Sequence[ir.Kernel], plan: cc.Plan, target: cc.Target) -> cc.Artifact:
        self.library = self._codegen.export(kernels, plan, target, self._name)
        return cc.Artifact({})


def _c_name(given: str | None, model: object) -> str:
    def usable(name: str) -> bool:
        return bool(re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII)) and name not in _TAKEN

    if given is None:
        stem = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
        name = re.sub(r"\W+", "_", stem, flags=re.ASCII)[:90]
        return name if usable(name) else f"model_{name.strip('_')}".rstrip("_")
    if not usable(given):
        raise cc.InputError(
            f"{given!r} cannot begin C names; use a letter and then letters, digits or _, "
            f"and none of {', '.join(sorted(_TAKEN))}"
        )
    return given


def _check_folder(folder: Path, name: str) -> None:
    """Only the files of an earlier export are replaced."""
    if folder.exists() and not folder.is_dir():
        raise cc.FileError(f"cannot export to {folder}: it is not a folder")
    header = folder / f"{name}.h"
    if header.is_file() and header.read_bytes().startswith(_SIGNATURE):
        return
    for pattern in ("{}.h", "{}.o", "{}.weights", "lib{}.so", "lib{}.dylib", "{}_example"):
        if (path := folder / pattern.format(name)).exists():
            raise cc.FileError(
                f"{path} is not from an export, and would be replaced; choose another folder or --name"
            )


def _linked_names(name: str, triple: str) -> tuple[str, str]:
    suffix = "dylib" if re.search("darwin|apple|macos", triple) else "so"
    return f"lib{name}.{suffix}", f"{name}_example"


def _linked(linker: Compiler, made: Mapping[str, bytes], name: str, triple: str) -> dict[str, bytes]:
    shared, example = _linked_names(name, triple)
    code, libraries = {f"{name}.o": made[f"{name}.o"]}, ("-lm", "-pthread")
    return {
        shared: linker.build(code, "-shared", *libraries, output=shared),
        example: linker.build(made, *libraries, output=example),
    }


def _blanks(name: str, plan: cc.Plan, library: Library, weights_bytes: int) -> dict[str, object]:
    tensors = plan.inputs + plan.outputs[: len(plan.outputs) - len(plan.checks)]
    rows = (
        f'  {{{_literal(x.name)}, "{x.dtype}", {x.nbytes}, {len(x.shape)}, {_braced(x.shape or (0,))}}},'
        for x in tensors
    )
    return {
        "name": name,
        "NAME": name.upper(),
        "triple": library.triple,
        "input_count": len(plan.inputs),
        "output_count": len(tensors) - len(plan.inputs),
        "weights_bytes": weights_bytes,
        "threads": library.threads or 0,
        "alignment": f"{library.alignment} bytes" if library.alignment else "its element's size",
        "max_rank": max(1, *(len(x.shape) for x in tensors)),
        "tensors": "\n".join(rows),
    }


def _braced(numbers: Iterable[int]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"


def _literal(text: str) -> str:
    escaped = re.sub(rb"[^\w ./:-]", lambda x: b"\\%03o" % x[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _filled(template: str, blanks: Mapping[str, object]) -> bytes:
    return Template(files(__package__).joinpath(template).read_text()).substitute(blanks).encode()
